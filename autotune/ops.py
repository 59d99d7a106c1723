"""Producers: each computes a layer's input and quantizes it, in one kernel. `Linear` takes the result.

`recipe` must be that of the layers it feeds, and `scale` is the static activation scale of tensorwise. Give
it as a tensor on the GPU, such as `layer.input_scale`: a number costs a launch. On a device with no FP8
kernels, torch computes the same thing. No gradient flows through these functions.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, overload

import torch
from torch import Tensor
from torch.nn import functional

from autotune._errors import InputError
from autotune._resolve.dispatch_table import make_problem
from autotune.layers.dispatch import gpu_behind
from autotune.layers.quantized_input import QuantizedInput, static_scale
from autotune_kernels import reference
from autotune_kernels.problem import Scaling

__all__ = ["QuantizedInput", "quantize", "rms_norm_quantize", "silu_mul_quantize"]

_kernels: dict[Hashable, Any] = {}


def quantize(x: Tensor, *, recipe: str = "rowwise", scale: float | Tensor | None = None) -> QuantizedInput:
    """`x[..., K]` in FP8, for several layers to share."""
    scaling, scale = _admit(x, recipe, scale)
    rows = _rows(x).contiguous()
    if not _has_kernels(x):
        return QuantizedInput(reference.quantize_input(rows, scaling, scale), scaling, x)
    from autotune_kernels.gpu.quantize import Quantizer

    with torch.cuda.device_of(x):
        return QuantizedInput(_kernel(Quantizer, scaling, [rows], tile_rows=None)(rows, scale), scaling, x)


def silu_mul_quantize(
    gate: Tensor, up: Tensor | None = None, *, recipe: str = "rowwise", scale: float | Tensor | None = None
) -> QuantizedInput:
    """`silu(gate) * up` in FP8. With no `up`, `gate[..., 2 * K]` holds the gate and then the up half."""
    if up is None:
        if gate.dim() == 0 or gate.shape[-1] % 2:
            raise InputError(f"a joined gate and up must have an even width, not {list(gate.shape)}")
        gate, up = gate.tensor_split(2, -1)
    scaling, scale = _admit(gate, recipe, scale)
    _match(up, "up", gate, gate.shape)
    gates, ups = _rows(gate), _rows(up)
    if not _has_kernels(gate):
        product = functional.silu(gates.float()) * ups.float()
        return QuantizedInput(reference.quantize_input(product, scaling, scale), scaling, gate)
    from autotune_kernels.gpu.producers import SiluMul

    with torch.cuda.device_of(gate):
        kernel = _kernel(SiluMul, scaling, [gates, ups], gates.stride(0), ups.stride(0))
        return QuantizedInput(kernel(gates, ups, scale), scaling, gate)


@overload
def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float = ...,
    *,
    residual: None = ...,
    recipe: str = ...,
    scale: float | Tensor | None = ...,
) -> QuantizedInput: ...


@overload
def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float = ...,
    *,
    residual: Tensor,
    recipe: str = ...,
    scale: float | Tensor | None = ...,
) -> tuple[QuantizedInput, Tensor]: ...


def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    recipe: str = "rowwise",
    scale: float | Tensor | None = None,
) -> QuantizedInput | tuple[QuantizedInput, Tensor]:
    """`x / sqrt(mean(x ** 2) + eps) * weight` in FP8.

    With a `residual` it normalizes `x + residual`, and returns that sum too, as a new tensor.
    """
    from autotune_kernels.gpu.producers import RmsNorm
    from autotune_kernels.gpu.quantize import MAX_BLOCK

    scaling, scale = _admit(x, recipe, scale)
    _match(weight, "weight", x, x.shape[-1:], any_float=True)
    if residual is not None:
        _match(residual, "residual", x, x.shape)
    rows, gain = _rows(x), weight.detach().contiguous()
    residuals = None if residual is None else _rows(residual)
    if _has_kernels(x) and x.shape[-1] <= MAX_BLOCK:
        strides = rows.stride(0), 0 if residuals is None else residuals.stride(0)
        with torch.cuda.device_of(x):
            kernel = _kernel(RmsNorm, scaling, [rows, gain, residuals], *strides)
            out, total = kernel(rows, gain, float(eps), residuals, scale)
    else:
        total = rows if residuals is None else rows + residuals
        normed = functional.rms_norm(total.float(), x.shape[-1:], gain.float(), eps)
        out = reference.quantize_input(normed, scaling, scale)
    result = QuantizedInput(out, scaling, x)
    return result if residual is None else (result, total.reshape(x.shape))


def _admit(x: Tensor, recipe: str, scale: float | Tensor | None) -> tuple[Scaling, Tensor | None]:
    if x.dtype not in (torch.bfloat16, torch.float16):
        raise InputError(f"the input must be bfloat16 or float16, not {x.dtype}")
    if x.dim() == 0 or x.shape[-1] == 0:
        raise InputError(f"the input must be [..., K] with K at least 1, not {list(x.shape)}")
    scaling = make_problem(1, x.shape[-1], recipe, False, scale is not None).scaling
    return scaling, None if scale is None else static_scale(scale, x.device)


def _match(other: Tensor, name: str, x: Tensor, shape: torch.Size, any_float: bool = False) -> None:
    right_type = other.dtype == x.dtype or (any_float and other.is_floating_point())
    if other.shape != shape or other.device != x.device or not right_type:
        raise InputError(
            f"{name} must be {list(shape)}, {x.dtype}, on {x.device}; "
            f"it is {list(other.shape)}, {other.dtype}, on {other.device}"
        )


def _rows(x: Tensor) -> Tensor:
    """`[M, K]`, copied only if a row's values are not side by side or the rows lie far apart."""
    rows = x.detach().reshape(-1, x.shape[-1])
    # The stride is compiled in, so one that grows with the batch, as in `hidden[:, -1]`, must not get there.
    usable = rows.stride(1) == 1 and rows.stride(0) in (rows.shape[1], 2 * rows.shape[1])
    return rows if usable else rows.clone(memory_format=torch.contiguous_format)


def _has_kernels(x: Tensor) -> bool:
    device = gpu_behind(x.device)
    return device is not None and device.has_fp8 and x.numel() > 0


def _kernel(
    make: Callable[..., Any], scaling: Scaling, tensors: list[Any], *strides: int, **options: None
) -> Any:
    """The kernel for these types, strides and alignments, which are all compiled in."""
    x = tensors[0]
    kinds = tuple(None if t is None else (t.dtype, t.data_ptr() % 16 == 0) for t in tensors)
    key = make, x.shape[1], x.device, scaling, kinds, strides
    if key not in _kernels:
        from autotune_kernels.gpu.common import BY_SIZE

        device = gpu_behind(x.device)
        assert device is not None
        _kernels[key] = make(
            x.shape[1], scaling, BY_SIZE.value * device.has_dependent_launch, *strides, **options
        )
    return _kernels[key]
