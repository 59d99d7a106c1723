"""Activations that are already in FP8."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autotune.runtime.handle import DTYPES
from autotune.runtime.producers import dequantize
from autotune_kernels.internals import register_container
from autotune_kernels.problem import Scaling


class QuantizedInput:
    """What the functions in `autotune.ops` return. A `Linear` of the same recipe takes it for a tensor.

    `shape` and `dtype` are those of the 16-bit tensor that it stands for.
    """

    __slots__ = ("_dtype", "_k", "_padded", "_scales", "_scaling")

    def __init__(self, padded: Tensor, scales: Tensor, k: int, dtype: str, scaling: Scaling) -> None:
        """`padded` and `scales` are laid out as the kernels take them: see `autotune.runtime.producers`."""
        self._padded, self._scales, self._k, self._dtype, self._scaling = padded, scales, k, dtype, scaling

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._padded.shape[:-1], self._k))

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self._dtype == "bfloat16" else torch.float16

    @property
    def device(self) -> torch.device:
        return self._padded.device

    @property
    def values(self) -> Tensor:
        """E4M3 `[..., K]`."""
        return self._padded[..., : self._k]

    @property
    def scale(self) -> Tensor:
        """FP32 `[..., 1]`, or `[..., ceil(K / 128)]` for blockwise."""
        scale: Tensor = torch.atleast_2d(self._scales)
        return scale.t().reshape(*self._padded.shape[:-1], scale.shape[0])

    def dequantize(self) -> Tensor:
        return dequantize(self._padded, self._scales, self._k, self.dtype)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        slots = state[1]
        if "_rows" in slots:  # pickled by release 0.1.0
            (values, scales), (*leading, k) = slots["_rows"], slots["shape"]
            padded = values.view(*leading, values.shape[1])
            slots = {"_padded": padded, "_scales": scales, "_k": k, "_dtype": DTYPES[slots["dtype"]]}
            slots["_scaling"] = state[1]["_scaling"]
        for name, value in slots.items():
            setattr(self, name, value)

    def __repr__(self) -> str:
        return f"QuantizedInput(shape={list(self.shape)}, dtype={self.dtype}, scaling={self._scaling})"


register_container(
    QuantizedInput, "autotune.ops.QuantizedInput", ("_padded", "_scales"), ("_k", "_dtype", "_scaling")
)
# A saved program holds its example inputs, which `torch.export.load` reads with `weights_only`.
torch.serialization.add_safe_globals([QuantizedInput])
