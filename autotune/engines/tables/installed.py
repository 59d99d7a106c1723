"""Finds an installed engine's kernel and tables, without importing the engine."""

from __future__ import annotations

import ast
import hashlib
import importlib.metadata
import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from autotune._errors import AutotuneError
from autotune.engines.audit.loading import load_table
from autotune.engines.tables.families import EngineFamily

TESTED_VERSIONS = {"vllm": ("0.22.1", "0.35.0"), "sglang": ("1.0.1",)}
KERNEL_FILES = {
    "vllm": "model_executor/layers/quantization/utils/fp8_utils.py",
    "sglang": "kernels/ops/gemm/fp8_kernel.py",
}


class Entries(NamedTuple):
    """The engine's functions that launch the kernel and that read its table."""

    launcher: str
    loader: str


_ENTRIES = {
    "vllm-blockwise": Entries("w8a8_triton_block_scaled_mm", "get_w8a8_block_fp8_configs"),
    "sglang-blockwise": Entries("w8a8_block_fp8_matmul_triton", "get_w8a8_block_fp8_configs"),
    "sglang-channelwise": Entries("triton_scaled_mm", "get_w8a8_channelwise_fp8_config"),
}


@dataclass(frozen=True, eq=False)
class Installed:
    family: EngineFamily
    version: str
    file: Path
    tree: ast.Module

    @property
    def entries(self) -> Entries:
        return _ENTRIES[self.family.name]

    @property
    def folder(self) -> Path:
        """Where the engine looks for tables."""
        return self.file.resolve().parent / "configs"

    @property
    def is_tested(self) -> bool:
        return self.version.partition("+")[0] in TESTED_VERSIONS[self.family.format.engine]

    def functions(self, names: Iterable[str]) -> list[ast.FunctionDef]:
        """These, and all in the file that they use, in the file's order."""
        defined = {node.name: node for node in self.tree.body if isinstance(node, ast.FunctionDef)}
        wanted = [name for name in names if name in defined]
        for name in wanted:
            used = {node.id for node in ast.walk(defined[name]) if isinstance(node, ast.Name)}
            wanted += (used & defined.keys()).difference(wanted)
        return [node for name, node in defined.items() if name in wanted]

    @cached_property
    def kernel_hash(self) -> str:
        """Covers the launcher and the kernels it names. Comments and formatting do not count."""
        used = [node for node in self.functions([self.entries.launcher]) if node.name != self.entries.loader]
        return hashlib.sha256("\n".join(map(ast.unparse, used)).encode()).hexdigest()[:16]

    def table(self, n: int, k: int, gpu: str) -> dict[int, object]:
        """The rows that the engine has now for this layer; none if it has no table."""
        return load_table(self.folder / str(self.family.table_name(n, k, gpu))).rows or {}

    def unsupported(self, cause: str) -> AutotuneError:
        return _unsupported(self.family, self.version, cause)


def installed(family: EngineFamily) -> Installed:
    engine = family.format.engine
    spec = importlib.util.find_spec(engine)
    if spec is None or spec.origin is None:
        raise AutotuneError(
            f"{family.format.title} is not installed for this Python, and its own kernel is what gets tuned: "
            "install fp8-autotune in the environment that serves the model"
        )
    return _read(family, Path(spec.origin).parent)


@cache
def _read(family: EngineFamily, package: Path) -> Installed:
    engine = family.format.engine
    found = importlib.metadata.distributions(name=engine)
    version = next((each.version for each in found), None) or "of an unknown version"
    file = package / KERNEL_FILES[engine]
    try:
        source = Installed(family, version, file, ast.parse(file.read_bytes()))
    except (OSError, SyntaxError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise _unsupported(family, version, f"{file} cannot be read ({cause})") from None
    for name in source.entries:
        if not source.functions([name]):
            raise source.unsupported(f"{file} has no function {name}")
    return source


def _unsupported(family: EngineFamily, version: str, cause: str) -> AutotuneError:
    known = " and ".join(TESTED_VERSIONS[family.format.engine])
    return AutotuneError(f"cannot tune {family.format.title} {version}: {cause}. Known to work: {known}")
