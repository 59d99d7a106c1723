"""Finds an installed engine's kernel and tables, without importing the engine."""

from __future__ import annotations

import ast
import hashlib
import importlib.metadata
import importlib.util
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from autotune._errors import AutotuneError
from autotune._resolve.records import installed_triton
from autotune.engines.audit.loading import load_table
from autotune.engines.formats import TableName
from autotune.engines.tables.families import EngineFamily

TESTED_VERSIONS = {"vllm": ("0.22.1", "0.26.0", "0.35.0", "0.36.0"), "sglang": ("1.0.1",)}
KERNEL_FILES = {
    "vllm": "model_executor/layers/quantization/utils/fp8_utils.py",
    "sglang": "kernels/ops/gemm/fp8_kernel.py",
}
MOE_FOLDER_VARIABLES = {"vllm": "VLLM_TUNED_CONFIG_FOLDER", "sglang": "SGLANG_MOE_CONFIG_DIR"}


class Entries(NamedTuple):
    """The engine's functions that launch the kernel, that read its table, and any others that we call."""

    launcher: str
    loader: str
    others: tuple[str, ...]
    files: tuple[str, ...]
    """Where they are. The first has the loader, and the engine's own tables are beside it."""
    versions: tuple[str, ...]
    """The releases that are known to work."""


def _linear(engine: str, launcher: str, loader: str) -> Entries:
    return Entries(launcher, loader, (), (KERNEL_FILES[engine],), TESTED_VERSIONS[engine])


_VLLM_MOE = Entries(
    "invoke_fused_moe_triton_kernel",
    "get_moe_configs",
    ("get_default_config", "_prepare_expert_assignment"),
    ("model_executor/layers/fused_moe/fused_moe.py", "model_executor/layers/fused_moe/utils.py"),
    ("0.26.0", "0.35.0", "0.36.0"),
)
_SGLANG_MOE = Entries(
    "invoke_fused_moe_kernel",
    "get_moe_configs",
    ("get_default_config",),
    (
        "srt/layers/moe/moe_runner/triton_utils/fused_moe_triton_config.py",
        "kernels/ops/moe/fused_moe_triton_kernels.py",
    ),
    TESTED_VERSIONS["sglang"],
)
ENTRIES = {
    "vllm-blockwise": _linear("vllm", "w8a8_triton_block_scaled_mm", "get_w8a8_block_fp8_configs"),
    "sglang-blockwise": _linear("sglang", "w8a8_block_fp8_matmul_triton", "get_w8a8_block_fp8_configs"),
    "sglang-channelwise": _linear("sglang", "triton_scaled_mm", "get_w8a8_channelwise_fp8_config"),
    "vllm-experts-blockwise": _VLLM_MOE,
    "vllm-experts-rowwise": _VLLM_MOE,
    "sglang-experts-blockwise": _SGLANG_MOE,
    "sglang-experts-rowwise": _SGLANG_MOE,
}


@dataclass(frozen=True, eq=False)
class Installed:
    family: EngineFamily[Any]
    version: str
    trees: Mapping[Path, ast.Module]

    @property
    def entries(self) -> Entries:
        return ENTRIES[self.family.name]

    @property
    def folder(self) -> Path:
        """Where the engine keeps the tables that it ships."""
        return next(iter(self.trees)).resolve().parent / "configs"

    @property
    def is_tested(self) -> bool:
        return self.version.partition("+")[0] in self.entries.versions

    def functions(self, names: Iterable[str]) -> list[ast.FunctionDef]:
        """These, and all in the files that they use, in the files' order."""
        nodes = (node for tree in self.trees.values() for node in tree.body)
        defined = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
        wanted = [name for name in names if name in defined]
        for name in wanted:
            used = {node.id for node in ast.walk(defined[name]) if isinstance(node, ast.Name)}
            wanted += (used & defined.keys()).difference(wanted)
        return [node for name, node in defined.items() if name in wanted]

    @cached_property
    def kernel_hash(self) -> str:
        """Covers all that a timed call runs. Comments and formatting do not count."""
        entries = self.entries
        used = [n for n in self.functions([entries.launcher, *entries.others]) if n.name != entries.loader]
        return hashlib.sha256("\n".join(map(ast.unparse, used)).encode()).hexdigest()[:16]

    def path(self, name: TableName) -> Path | None:
        """The file of this name that the engine would read now, in this environment."""
        places = (folder / str(name) for folder in self._folders())
        return next(filter(os.path.exists, places), None)

    def table(self, name: TableName) -> dict[int, object]:
        """The rows that the engine has now; none if it has no table."""
        path = self.path(name)
        return (path and load_table(path).rows) or {}

    def unsupported(self, cause: str) -> AutotuneError:
        return _unsupported(self.family, self.version, cause)

    def _folders(self) -> list[Path]:
        """In the order in which the engine looks."""
        format = self.family.format
        chosen = os.environ.get(MOE_FOLDER_VARIABLES[format.engine]) if format.moe else None
        if not (format.moe and format.engine == "sglang"):
            return [self.folder] if chosen is None else [Path(chosen), self.folder]
        root = self.folder if chosen is None else Path(chosen, "configs")

        def release(folder: Path) -> list[int]:
            return [int(part) for part in folder.name.split("_") if part.isdecimal()]

        others = sorted(root.glob("triton_*"), key=release, reverse=True)
        return [root / triton_folder(installed_triton() or ""), *others]


def triton_folder(version: str) -> str:
    """SGLang keeps MoE tables by Triton's release, and crashes on a folder's name that is not all numbers."""
    return "_".join(["triton", *(re.findall("[0-9]+", version)[:3] or ["0"])])


def installed(family: EngineFamily[Any]) -> Installed:
    engine = family.format.engine
    spec = importlib.util.find_spec(engine)
    if spec is None or spec.origin is None:
        raise AutotuneError(
            f"{family.format.title} is not installed for this Python, and its own kernel is what gets tuned: "
            "install fp8-autotune in the environment that serves the model"
        )
    return _read(family, Path(spec.origin).parent)


@cache
def _read(family: EngineFamily[Any], package: Path) -> Installed:
    found, entries = importlib.metadata.distributions(name=family.format.engine), ENTRIES[family.name]
    version = next((each.version for each in found), None) or "of an unknown version"
    trees = {}
    for file in (package / name for name in entries.files):
        try:
            trees[file] = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise _unsupported(family, version, f"{file} cannot be read ({cause})") from None
    source = Installed(family, version, trees)
    for name in (entries.launcher, entries.loader, *entries.others):
        if not source.functions([name]):
            raise source.unsupported(f"{' or '.join(map(str, trees))} has no function {name}")
    return source


def _unsupported(family: EngineFamily[Any], version: str, cause: str) -> AutotuneError:
    known = ", ".join(ENTRIES[family.name].versions)
    return AutotuneError(f"cannot tune {family.format.title} {version}: {cause}. Known to work: {known}")
