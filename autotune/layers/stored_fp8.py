"""FP8 values and scales as other tools store them, checked and laid out as the kernels take them."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from autotune._errors import InputError
from autotune.layers.fp8_tensor import Encoding, Fp8Tensor
from autotune_kernels.problem import GROUP, cdiv, pad_k
from autotune_kernels.reference import FP8, Weight

WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")  # both multiply
INPUT_SCALES = ("input_scale", "activation_scale")
ZERO_POINTS = ("weight_zero_point", "input_zero_point")
# These describe an FP8 KV cache or output, or a cap on dynamic scales. A 16-bit model has no use for them.
_UNUSED = ("k_scale", "v_scale", "q_scale", "kv_scale", "prob_scale", "output_scale", "input_scale_ub")
QUANTIZATION_NAMES = frozenset((*WEIGHT_SCALES, *INPUT_SCALES, *ZERO_POINTS, *_UNUSED))


def quantization_keys(key: str) -> dict[str, str]:
    """The keys that a weight's scales and zero points may have, each with its name in QUANTIZATION_NAMES."""
    if key.endswith(".weight"):
        return {key.removesuffix("weight") + name: name for name in QUANTIZATION_NAMES}
    # A stack of experts is no module of its own, so they stand beside it, as `down_proj_scale_inv` does.
    return {
        f"{key}_{end}": name for name in QUANTIZATION_NAMES for end in (name, name.removeprefix("weight_"))
    }


class StoredFp8:
    """One layer. `tensors` are its E4M3 `[N, K]` weight and its scales, by their names within it.

    Anything that would give a wrong output raises `InputError`, which names the tensor.
    """

    def __init__(self, path: str, tensors: Mapping[str, Tensor], recipe: str, static: bool) -> None:
        self._path, self._bytes = path, tensors["weight"].detach().view(torch.uint8)
        for name in ZERO_POINTS:
            if name in tensors and tensors[name].float().any():
                raise InputError(f"{path}.{name} is not zero, and only symmetric FP8 is supported")
        scale_name, scale = self._read_scale(tensors, WEIGHT_SCALES)
        recipe, self.scale = self._laid_out(scale, recipe)
        input_scale = None
        if static and recipe == "tensorwise":
            name, given = self._read_scale(tensors, INPUT_SCALES)
            if given.numel() != 1 or not (input_scale := given.item()) > 0:
                raise InputError(f"the static activation scale {path}.{name} is not one positive number")
        self.encoding = Encoding(self._bytes.shape[1], recipe, input_scale=input_scale)
        # E4M3 has no infinity, and its two NaNs are the largest signed and the largest unsigned byte.
        if self._bytes.numel() and (self._bytes.max() == 0xFF or self._bytes.view(torch.int8).max() == 0x7F):
            raise InputError(f"{path}.weight holds NaN")
        if self._erases_values():
            raise InputError(f"{path}.{scale_name} is zero where the weight is not")

    def _read_scale(self, tensors: Mapping[str, Tensor], names: tuple[str, ...]) -> tuple[str, Tensor]:
        found = [name for name in names if name in tensors]
        if len(found) != 1:
            raise InputError(f"{self._path} needs one of {' and '.join(names)}, and has {len(found)}")
        stored = tensors[found[0]].detach()
        scale = stored.to(torch.float32, copy=True)
        if not stored.is_floating_point() or not (scale.isfinite() & (scale >= 0)).all():
            raise InputError(f"{self._path}.{found[0]} must hold finite floating-point scales, none negative")
        return found[0], scale

    def _laid_out(self, scale: Tensor, recipe: str) -> tuple[str, Tensor]:
        n, k = self._bytes.shape
        grid = cdiv(n, GROUP), cdiv(k, GROUP)
        if recipe == "blockwise":
            if [size for size in scale.shape if size != 1] == [size for size in grid if size != 1]:
                return recipe, scale.reshape(grid)
        elif scale.numel() == 1:
            return recipe, scale.reshape(1).repeat(n)
        elif scale.shape in ((n,), (n, 1)):
            return "rowwise", scale.reshape(n)
        raise InputError(
            f"the scale of {self._path} is {list(scale.shape)}, which does not fit a {recipe} {n}x{k}"
        )

    def _erases_values(self) -> bool:
        """Some quantizers give a row or a block of zeros a scale of zero, which is harmless."""
        if self.scale.all():
            return False
        erased = self.scale == 0
        if erased.dim() == 2:
            n, k = self._bytes.shape
            erased = erased.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)[:n, :k]
        return bool((self._bytes[erased] & 0x7F).any())

    def tensor(self, dtype: torch.dtype) -> Fp8Tensor:
        """It may share the memory of the stored values."""
        k = self.encoding.k
        values = self._bytes.contiguous() if pad_k(k) == k else functional.pad(self._bytes, (0, pad_k(k) - k))
        return Fp8Tensor.of(Weight(values.view(FP8), self.scale), None, self.encoding, dtype)


class StoredStack:
    """The same for one E4M3 weight that holds a matrix for each expert. Activation scales are dynamic.

    A scale has an entry for each expert, or is one number for all. The matrices may be stored transposed.
    """

    def __init__(self, path: str, tensors: Mapping[str, Tensor], recipe: str) -> None:
        count, _, columns = tensors["weight"].shape
        own = {name: t for name, t in tensors.items() if name in ("weight", *WEIGHT_SCALES, *ZERO_POINTS)}
        own = {name: t.reshape(1).expand(count) if t.numel() == 1 else t for name, t in own.items()}
        for name, tensor in own.items():
            if len(tensor) != count:
                raise InputError(f"the {name} of {path} is {list(tensor.shape)}, and it has {count} experts")
        self._by_column = recipe != "blockwise" and any(t.shape == (count, 1, columns) for t in own.values())
        if self._by_column:
            own = {name: t.mT if t.dim() == 3 else t for name, t in own.items()}
        self._experts = [
            StoredFp8(f"{path}.{expert}", {name: t[expert] for name, t in own.items()}, recipe, static=False)
            for expert in range(count)
        ]

    def tensor(self, dtype: torch.dtype) -> Tensor:
        """In the stored shape."""
        stack = torch.stack([stackable(expert.tensor(dtype)) for expert in self._experts])
        return stack.mT if self._by_column else stack


def stackable(weight: Fp8Tensor) -> Fp8Tensor:
    weight.encoding = weight.encoding._replace(stackable=True)
    return weight
