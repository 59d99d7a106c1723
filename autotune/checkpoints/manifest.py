"""What `save` knows of a model beyond the compressed-tensors format. Every version must stay readable."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path

from autotune._errors import InputError
from autotune._resolve.dispatch_table import MODES
from autotune.checkpoints.tensor_files import read_object, write_object
from autotune_kernels.problem import RECIPES

# Engines load every safetensors file at the top of a checkpoint, so our extra files go in this subfolder.
EXTRAS = "autotune"
# Where the whole checkpoint goes, if the folder itself is in the layout of another library.
NESTED = f"{EXTRAS}/checkpoint"
FORMAT, VERSION = "fp8-autotune checkpoint", 1
_NAME = "manifest.json"
_STORED_NAMES = {"high_precision": "wide"}


@dataclass(frozen=True)
class SavedLayer:
    """`high_precision`, stored as "wide", is whether the layer's 16-bit weight is saved under `EXTRAS`.

    `only_16_bits` marks a layer that stayed in 16 bits although FP8 wins at some M.
    """

    recipe: str
    static: bool
    precise: bool
    mode: str | None
    high_precision: bool
    invariant: bool
    only_16_bits: bool


@dataclass(frozen=True)
class Manifest:
    """`memory_budget` is the memory of the FP8 layers as a share of their BF16 size; None with none."""

    layers: dict[str, SavedLayer]
    memory_budget: float | None


def write_manifest(folder: Path, manifest: Manifest) -> None:
    layers = {
        name: {_STORED_NAMES.get(field, field): value for field, value in asdict(layer).items()}
        for name, layer in manifest.layers.items()
    }
    contents = {"layers": layers, "memory_budget": manifest.memory_budget}
    write_object(folder / EXTRAS / _NAME, {"format": FORMAT, "version": VERSION, **contents})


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
    if not isinstance(layers, dict) or not (budget is None or (type(budget) in (int, float) and budget >= 0)):
        raise InputError(f"{path} is damaged: layers must be an object, and memory_budget a share or null")
    return Manifest({name: _layer(path, name, fields) for name, fields in layers.items()}, budget)


def _layer(path: Path, name: str, fields: object) -> SavedLayer:
    match {"invariant": False, "only_16_bits": False} | fields if isinstance(fields, dict) else fields:
        case {
            "recipe": recipe,
            "static": bool(static),
            "precise": bool(precise),
            "mode": mode,
            "wide": bool(high_precision),
            "invariant": bool(invariant),
            "only_16_bits": bool(only_16_bits),
        } if recipe in RECIPES and mode in (None, *MODES):
            return SavedLayer(recipe, static, precise, mode, high_precision, invariant, only_16_bits)
    raise InputError(f"{path} is damaged: the entry of {name} is {fields!r}")
