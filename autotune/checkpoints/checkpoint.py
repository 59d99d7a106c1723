"""An FP8 checkpoint on disk, whichever of the formats it is in."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from autotune._errors import InputError
from autotune.checkpoints.manifest import EXTRAS, read_manifest
from autotune.checkpoints.tensor_files import TensorFiles
from autotune.models.configs import local_config
from autotune.models.quantization import implied_scheme
from autotune_kernels.problem import GROUP, cdiv, pad_k
from autotune_kernels.reference import FP8, Weight, dequantize_weight

_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")  # both multiply
_INPUT_SCALES = ("input_scale", "activation_scale")
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
# These describe an FP8 KV cache or output, or a cap on dynamic scales. A 16-bit model has no use for them.
_UNUSED = ("k_scale", "v_scale", "q_scale", "kv_scale", "prob_scale", "output_scale", "input_scale_ub")
QUANTIZATION_NAMES = frozenset((*_WEIGHT_SCALES, *_INPUT_SCALES, *_ZERO_POINTS, *_UNUSED))

_DEQUANTIZED_ROWS = 8 * GROUP


@dataclass(frozen=True)
class Fp8Layer:
    """A layer's checked scales, laid out as the kernels take them. Its values are still on disk."""

    n: int
    k: int
    recipe: str
    scale: Tensor
    input_scale: Tensor | None


class Checkpoint:
    """The tensors say which layers are FP8, so the formats' lists of ignored layers need no reading."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = as_folder(folder)
        if not os.path.isdir(self.folder):  # noqa: PTH112 (Path's method raises for a name that is too long)
            raise InputError(
                f"{self.folder} is not a folder; for a model on the Hub, pass the folder that "
                "huggingface_hub.snapshot_download returns"
            )
        self.files = TensorFiles(self.folder)
        self.manifest = read_manifest(self.folder)
        self.saved = self.manifest.layers if self.manifest else {}
        has_extras = any(layer.high_precision for layer in self.saved.values())
        self._extras = TensorFiles(self.folder / EXTRAS) if has_extras else None

        recipe, static, notes = (
            (None, False, ()) if self.manifest else implied_scheme(local_config(self.folder).quantization)
        )
        if notes:
            raise InputError(f"cannot load {self.folder}: {' '.join(notes)}")
        keys = [key for key, entry in self.files.entries.items() if entry.dtype.startswith("F8")]
        keys = [key for key in keys if key.rpartition(".")[2] not in QUANTIZATION_NAMES]
        if not keys:
            raise InputError(f"{self.folder} holds no FP8 weight: load it as usual and use autotune.convert")
        self.layers = {key.removesuffix(".weight"): self._layer(key, recipe, static) for key in keys}

    def _layer(self, key: str, recipe: str | None, static: bool) -> Fp8Layer:
        path, entry = key.removesuffix(".weight"), self.files.entries[key]
        if entry.dtype != "F8_E4M3" or len(entry.shape) != 2 or path == key:
            raise self.fault(f"{key} is {entry.dtype} {list(entry.shape)}, not a layer's E4M3 [N, K] weight")
        if saved := self.saved.get(path):
            recipe, static = saved.recipe, saved.static
            extra = self._extras and self._extras.entries.get(key)
            if saved.high_precision and not (
                extra and extra.shape == entry.shape and extra.dtype in ("BF16", "F16")
            ):
                raise self.fault(f"{EXTRAS}/ lacks the 16-bit copy of {key}")
        if recipe is None:
            raise self.fault(f"{key} is FP8, but no quantization config or manifest says how it is scaled")
        for name in _ZERO_POINTS:
            if f"{path}.{name}" in self.files.entries and self.files.read(f"{path}.{name}").float().any():
                raise self.fault(f"{path}.{name} is not zero, and only symmetric FP8 is supported")
        n, k = entry.shape
        recipe, scale = self._laid_out(path, self._scale(path, _WEIGHT_SCALES), n, k, recipe)
        input_scale = None
        if static and recipe == "tensorwise":
            input_scale = self._scale(path, _INPUT_SCALES).reshape(-1)
            if len(input_scale) != 1 or not input_scale > 0:
                raise self.fault(f"the static activation scale of {path} is not one positive number")
        return Fp8Layer(n, k, recipe, scale, input_scale)

    def _scale(self, path: str, names: tuple[str, ...]) -> Tensor:
        keys = [f"{path}.{name}" for name in names if f"{path}.{name}" in self.files.entries]
        if len(keys) != 1:
            raise self.fault(f"{path} needs one of {' and '.join(names)}, and has {len(keys)}")
        stored = self.files.read(keys[0])
        scale = stored.to(torch.float32, copy=True)
        if not stored.is_floating_point() or not (scale.isfinite() & (scale >= 0)).all():
            raise self.fault(f"{keys[0]} must hold finite floating-point scales, none negative")
        return scale

    def _laid_out(self, path: str, scale: Tensor, n: int, k: int, recipe: str) -> tuple[str, Tensor]:
        grid = cdiv(n, GROUP), cdiv(k, GROUP)
        if recipe == "blockwise":
            if [size for size in scale.shape if size != 1] == [size for size in grid if size != 1]:
                return recipe, scale.reshape(grid)
        elif scale.numel() == 1:
            return recipe, scale.reshape(1).repeat(n)
        elif scale.shape in ((n,), (n, 1)):
            return "rowwise", scale.reshape(n)
        raise self.fault(f"the scale of {path} is {list(scale.shape)}, which does not fit a {recipe} {n}x{k}")

    def fault(self, message: str) -> InputError:
        return InputError(f"cannot load {self.folder}: {message}")

    def fp8_weight(self, path: str, device: torch.device) -> Weight:
        layer = self.layers[path]
        values = torch.zeros(layer.n, pad_k(layer.k), dtype=torch.uint8, device=device)
        values[:, : layer.k] = self.files.read(f"{path}.weight").view(torch.uint8)
        return Weight(values.view(FP8), layer.scale.to(device), layer.input_scale)

    def high_precision_weight(self, path: str, fp8: Weight, dtype: torch.dtype) -> Tensor:
        """The 16-bit weight that `save` kept, or else `fp8` dequantized a few rows at a time."""
        layer = self.layers[path]
        weight = torch.empty(layer.n, layer.k, dtype=dtype, device=fp8.values.device)
        if self._extras and path in self.saved and self.saved[path].high_precision:
            return weight.copy_(self._extras.read(f"{path}.weight"))
        scales = fp8.scale.split(_DEQUANTIZED_ROWS // (GROUP if layer.recipe == "blockwise" else 1))
        chunks = zip(
            weight.split(_DEQUANTIZED_ROWS), fp8.values.split(_DEQUANTIZED_ROWS), scales, strict=True
        )
        for out, values, scale in chunks:
            out.copy_(dequantize_weight(Weight(values, scale), layer.k))
        return weight


def as_folder(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder) or "\0" in os.fspath(folder):
        raise InputError(f"folder must be a path, not {folder!r:.80}")
    return Path(os.path.expanduser(folder))  # noqa: PTH111 (Path's method raises for an unknown user)
