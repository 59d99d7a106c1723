"""What `save` knows of a model beyond the compressed-tensors format. Every version must stay readable."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from autotune._errors import InputError
from autotune._resolve.dispatch_table import MODES
from autotune.checkpoints.tensor_files import read_object, write_object
from autotune_kernels.experts_problem import EXPERT_RECIPES
from autotune_kernels.problem import RECIPES

# Engines load every safetensors file at the top of a checkpoint, so our extra files go in this subfolder.
EXTRAS = "autotune"
# Where the whole checkpoint goes, if the folder itself is in the layout of another library.
NESTED = f"{EXTRAS}/checkpoint"
# Version 2 adds experts. It is written only if there are any, so that older releases read all else.
FORMAT, VERSION = "fp8-autotune checkpoint", 2
EXPERTS_COPIES = ("gate_up_proj", "down_proj")
"""The names of experts' 16-bit stacks under `EXTRAS`."""
_NAME = "manifest.json"
_STORED_NAMES = {"high_precision": "wide"}


@dataclass(frozen=True)
class SavedLayer:
    """`high_precision`, stored as "wide", is whether the layer's 16-bit weight is saved under `EXTRAS`.

    `only_16_bits` marks a layer that stayed in 16 bits although FP8 wins at some M. Without `margin`,
    eager calls run FP8 even where it lacks the margin for other CPUs.
    """

    recipe: str
    static: bool
    precise: bool
    mode: str | None
    high_precision: bool
    invariant: bool
    only_16_bits: bool
    margin: bool


@dataclass(frozen=True)
class SavedExperts:
    """Expert `i` is stored as `{stored_as}.{i}.{name}`, for the gate, up and down `projections`.

    `recipe` is None for experts that were left alone, which are stored in their own type.
    """

    recipe: str | None
    high_precision: bool
    only_16_bits: bool
    stored_as: str
    projections: tuple[str, ...]


@dataclass(frozen=True)
class Manifest:
    """`memory_budget` is the memory of the FP8 layers as a share of their BF16 size; None with none.

    `renamed` gives the model's key for each other tensor, such as a router, that is stored under another.
    """

    layers: dict[str, SavedLayer]
    memory_budget: float | None
    experts: dict[str, SavedExperts] = field(default_factory=dict)
    experts_memory_budget: float | None = None
    renamed: dict[str, str] = field(default_factory=dict)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    contents = asdict(manifest, dict_factory=lambda pairs: {_STORED_NAMES.get(k, k): v for k, v in pairs})
    if not manifest.experts:
        contents = {name: contents[name] for name in ("layers", "memory_budget")}
    version = VERSION if manifest.experts else 1
    write_object(folder / EXTRAS / _NAME, {"format": FORMAT, "version": version, **contents})


def read_manifest(folder: Path) -> Manifest | None:
    """None for a checkpoint that `save` did not write."""
    path = folder / EXTRAS / _NAME
    if not path.exists():
        return None
    found = read_object(path)
    version, layers, budget = found.get("version"), found.get("layers"), found.get("memory_budget")
    if found.get("format") != FORMAT or type(version) is not int or version < 1:
        raise InputError(f"{path} is not the manifest of an {FORMAT}")
    if version > VERSION:
        raise InputError(f"{path} is version {version}, which needs a newer fp8-autotune than this one")
    if not isinstance(layers, dict) or not _is_share(budget):
        raise InputError(f"{path} is damaged: layers must be an object, and memory_budget a share or null")
    saved = {name: _layer(path, name, fields) for name, fields in layers.items()}
    match found:
        case {"version": 1}:
            return Manifest(saved, budget)
        case {"experts": dict(experts), "experts_memory_budget": share, "renamed": dict(renamed)} if (
            _is_share(share) and all(isinstance(key, str) for key in renamed.values())
        ):
            experts = {name: _experts(path, name, fields) for name, fields in experts.items()}
            return Manifest(saved, budget, experts, share, renamed)
    raise InputError(f"{path} is damaged, or needs a newer fp8-autotune: its list of experts cannot be read")


def _is_share(value: Any) -> bool:
    return value is None or (type(value) in (int, float) and value >= 0)


def _experts(path: Path, name: str, fields: object) -> SavedExperts:
    match fields:
        case {
            "recipe": recipe,
            "wide": bool(high_precision),
            "only_16_bits": bool(only_16_bits),
            "stored_as": str(stored_as),
            "projections": [str(gate), str(up), str(down)],
        } if recipe in (None, *EXPERT_RECIPES):
            return SavedExperts(recipe, high_precision, only_16_bits, stored_as, (gate, up, down))
    raise InputError(f"{path} is damaged: the entry of {name} is {fields!r}")


def _layer(path: Path, name: str, fields: object) -> SavedLayer:
    if_absent = {"invariant": False, "only_16_bits": False, "margin": True}
    match if_absent | fields if isinstance(fields, dict) else fields:
        case {
            "recipe": recipe,
            "static": bool(static),
            "precise": bool(precise),
            "mode": mode,
            "wide": bool(high_precision),
            "invariant": bool(invariant),
            "only_16_bits": bool(only_16_bits),
            "margin": bool(margin),
        } if recipe in RECIPES and mode in (None, *MODES):
            return SavedLayer(recipe, static, precise, mode, high_precision, invariant, only_16_bits, margin)
    raise InputError(f"{path} is damaged: the entry of {name} is {fields!r}")
