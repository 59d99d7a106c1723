"""Producers on plain tensors: each computes a layer's input and quantizes it, in one kernel.

They return E4M3 values `[..., pad_k(K)]` and FP32 scales, `[M]` or `[pad_k(K) / GROUP, M]`, as
`quantized_linear` takes them. A tracer sees each producer as one op. No gradient flows through them.

Some take `prefetch`, the FP8 weight that will multiply their result, and start it on its way to L2.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from autotune._errors import InputError
from autotune._resolve.dispatch_table import make_problem
from autotune.runtime.torch_ops import custom_op
from autotune_kernels import reference
from autotune_kernels.device import Device, device_of
from autotune_kernels.problem import GROUP, RECIPES, Problem, Scaling, pad_k
from autotune_kernels.reference import FP8, Quantized

Scale = float | Tensor | None

_DYNAMIC_SCALINGS = {recipe: Problem(1, 1, recipe).scaling for recipe in RECIPES}
_kernels: dict[Hashable, Any] = {}


@cache
def gpu_of(device: torch.device) -> Device | None:
    """The kind of GPU that a torch device is; None for any other device."""
    return device_of(torch.cuda.get_device_properties(device)) if device.type == "cuda" else None


def quantize(x: Tensor, recipe: str, scale: Scale = None) -> Quantized:
    scaling = _validate_input(x, recipe, scale)
    if torch.compiler.is_compiling():
        return Quantized(*quantize_op(x.detach(), recipe, _traced_scale(scale, x)))
    return _quantize(x, scaling, scale)


def silu_mul_quantize(gate: Tensor, up: Tensor, recipe: str, scale: Scale = None) -> Quantized:
    scaling = _validate_input(gate, recipe, scale, up=up)
    if torch.compiler.is_compiling():
        return Quantized(*silu_mul_quantize_op(gate.detach(), up.detach(), recipe, _traced_scale(scale, up)))
    return _silu_mul(gate, up, scaling, scale)


def rms_norm_quantize(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, recipe: str, scale: Scale = None
) -> tuple[Quantized, Tensor | None]:
    """The quantized norm of `x` and None; or, with a residual, that of `x + residual` and the sum."""
    scaling = _validate_input(x, recipe, scale, weight=weight, residual=residual)
    if not torch.compiler.is_compiling():
        return _rms_norm(x, weight, eps, residual, scaling, scale)
    x, weight, scale = x.detach(), weight.detach(), _traced_scale(scale, x)
    if residual is None:
        return Quantized(*rms_norm_quantize_op(x, weight, float(eps), recipe, scale)), None
    values, scales, total = add_rms_norm_quantize_op(x, weight, float(eps), residual.detach(), recipe, scale)
    return Quantized(values, scales), total


def dequantize(values: Tensor, scale: Tensor, k: int, dtype: torch.dtype) -> Tensor:
    """The 16-bit `[..., K]` that a producer's result stands for."""
    run: Callable[..., Tensor] = dequantize_op if torch.compiler.is_compiling() else _dequantize
    return run(values, scale, k, dtype)


def scaling_of(recipe: str, scale: Scale) -> Scaling:
    if recipe not in RECIPES or (scale is not None and recipe != "tensorwise"):
        make_problem(1, 1, recipe, False, scale is not None)  # raises the error that says which it is
    return _DYNAMIC_SCALINGS[recipe] if scale is None else "static"


def static_scale(scale: float | Tensor, device: torch.device) -> Tensor:
    """`scale` as FP32 `[1]` on `device`. One already on that GPU is not checked, which would synchronize."""
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise InputError(f"a static scale is one number, not {list(scale.shape)}")
        if scale.device == device and device.type != "cpu":
            ready = scale.detach().float().reshape(1)
            return ready.clone() if ready.data_ptr() % 16 else ready
    value = float(scale)
    if not 0 < value < math.inf:
        raise InputError(f"a static scale must be positive and finite, not {value}")
    return torch.full((1,), value, dtype=torch.float32, device=device)


def not_a_tensor(name: str, value: object) -> InputError:
    return InputError(f"{name} must be a tensor, not {type(value).__name__}")


def _traced_scale(scale: Scale, x: Tensor) -> Tensor | None:
    """A tracer cannot read a tensor's value or address, so a tensor is checked when the op runs."""
    if isinstance(scale, Tensor):
        return scale.detach()
    return None if scale is None else static_scale(scale, x.device)


def _validate_input(x: Tensor, recipe: str, scale: Scale, **others: Tensor | None) -> Scaling:
    """`others` must be like `x`, except a norm's `weight`, which is `[K]` of any floating-point dtype."""
    if not isinstance(x, Tensor):
        raise not_a_tensor("the input", x)
    if x.dtype not in (torch.bfloat16, torch.float16):
        raise InputError(f"the input must be bfloat16 or float16, not {x.dtype}")
    if x.dim() == 0 or x.shape[-1] == 0:
        raise InputError(f"the input must be [..., K] with K at least 1, not {list(x.shape)}")
    for name, other in others.items():
        if other is None and name == "residual":
            continue
        if not isinstance(other, Tensor):
            raise not_a_tensor(name, other)
        shape = x.shape[-1:] if name == "weight" else x.shape
        right_dtype = other.is_floating_point() if name == "weight" else other.dtype == x.dtype
        if other.shape != shape or other.device != x.device or not right_dtype:
            raise InputError(
                f"{name} must be {list(shape)}, {x.dtype}, on {x.device}; "
                f"it is {list(other.shape)}, {other.dtype}, on {other.device}"
            )
    return scaling_of(recipe, scale)


# Running: Triton's kernels on a GPU with FP8, and torch anywhere else


def _quantize(x: Tensor, scaling: Scaling, scale: Scale) -> Quantized:
    return _shaped_like(x, quantize_rows(_rows(x).contiguous(), scaling, _ready_scale(scale, x)))


def quantize_rows(
    x: Tensor, scaling: Scaling, scale: Tensor | None, prefetch: Tensor | None = None
) -> Quantized:
    """`quantize` for a contiguous `x[M, K]` that has been checked."""
    if not _has_kernels(x):
        return reference.quantize_input(x, scaling, scale)
    from autotune_kernels.gpu.quantize import Quantizer

    with torch.cuda.device_of(x):
        return _kernel(Quantizer, scaling, [x], tile_rows=None)(x, scale, prefetch=prefetch)  # type: ignore[no-any-return]


def _silu_mul(gate: Tensor, up: Tensor, scaling: Scaling, scale: Scale) -> Quantized:
    return _shaped_like(gate, silu_mul_rows(gate, up, scaling, _ready_scale(scale, gate)))


def silu_mul_rows(
    gate: Tensor, up: Tensor, scaling: Scaling, scale: Tensor | None, prefetch: Tensor | None = None
) -> Quantized:
    """`silu_mul_quantize` for operands that have been checked. The values are `[M, pad_k(K)]`."""
    gates, ups = _rows(gate), _rows(up)
    if not _has_kernels(gate):
        return reference.quantize_input(functional.silu(gates.float()) * ups.float(), scaling, scale)
    from autotune_kernels.gpu.producers import SiluMul

    with torch.cuda.device_of(gate):
        kernel: SiluMul = _kernel(SiluMul, scaling, [gates, ups], gates.stride(0), ups.stride(0))
        return kernel(gates, ups, scale, prefetch)


def _rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None,
    scaling: Scaling,
    scale: Scale,
    prefetch: Tensor | None = None,
) -> tuple[Quantized, Tensor | None]:
    rows, gain, scale = _rows(x), weight.detach().contiguous(), _ready_scale(scale, x)
    residuals = None if residual is None else _rows(residual)
    if _has_kernels(x) and _fits_norm_kernel(x):
        from autotune_kernels.gpu.producers import RmsNorm

        strides = rows.stride(0), 0 if residuals is None else residuals.stride(0)
        with torch.cuda.device_of(x):
            kernel = _kernel(RmsNorm, scaling, [rows, gain, residuals], *strides)
            out, total = kernel(rows, gain, float(eps), residuals, scale, _weight_for(x, prefetch))
    else:
        total = rows if residuals is None else rows + residuals
        normed = functional.rms_norm(total.float(), x.shape[-1:], gain.float(), eps)
        out = reference.quantize_input(normed, scaling, scale)
    return _shaped_like(x, out), None if residual is None else total.reshape(x.shape)


def _dequantize(values: Tensor, scale: Tensor, k: int, dtype: torch.dtype) -> Tensor:
    rows = reference.dequantize_input(Quantized(values.reshape(-1, values.shape[-1]), scale), k)
    return rows.to(dtype).reshape(*values.shape[:-1], k).contiguous()


def _weight_for(x: Tensor, weight: Tensor | None) -> Tensor | None:
    """Prefetching is only a hint, so a tensor that could not be the next layer's weight is ignored."""
    if weight is None or weight.dtype is not FP8 or weight.device != x.device or not weight.numel():
        return None
    return weight if weight.shape[1:] == (pad_k(x.shape[-1]),) and weight.is_contiguous() else None


def _fits_norm_kernel(x: Tensor) -> bool:
    from autotune_kernels.gpu.quantize import MAX_BLOCK

    return x.shape[-1] <= MAX_BLOCK


def _ready_scale(scale: Scale, x: Tensor) -> Tensor | None:
    return None if scale is None else static_scale(scale, x.device)


def _rows(x: Tensor) -> Tensor:
    """`x` as `[M, K]`. It is copied unless it is contiguous or one half of a joined gate and up."""
    rows = x.detach().reshape(-1, x.shape[-1])
    # The row stride is compiled in. One that varies with the batch, as in `hidden[:, -1]`, would recompile.
    usable = rows.stride(1) == 1 and rows.stride(0) in (rows.shape[1], 2 * rows.shape[1])
    return rows if usable else rows.clone(memory_format=torch.contiguous_format)


def _shaped_like(x: Tensor, rows: Quantized) -> Quantized:
    """A view and not a copy, so the values keep the spare memory behind them that speeds up TMA loads."""
    if x.dim() == 2:
        return rows
    return Quantized(rows.values.view(*x.shape[:-1], rows.values.shape[1]), rows.scale)


def _has_kernels(x: Tensor) -> bool:
    gpu = gpu_of(x.device)
    return gpu is not None and gpu.has_fp8 and x.numel() > 0


def _kernel(
    make: Callable[..., Any], scaling: Scaling, tensors: list[Any], *strides: int, **options: None
) -> Any:
    """The kernel for these dtypes, strides and alignments, which are all compiled in."""
    x = tensors[0]
    kinds = tuple(None if t is None else (t.dtype, t.data_ptr() % 16 == 0) for t in tensors)
    key = make, x.shape[1], x.device, scaling, kinds, strides
    if key not in _kernels:
        _kernels[key] = make(x.shape[1], scaling, producer_pdl(gpu_of(x.device)), *strides, **options)
    return _kernels[key]


def producer_pdl(gpu: Device | None) -> int:
    from autotune_kernels.gpu.common import BY_SIZE

    return int(BY_SIZE.value) if gpu is not None and gpu.has_dependent_launch else 0


# The ops. They take inputs of any strides, and their outputs are contiguous. Saved programs name them, so
# their names and arguments must not change.


@custom_op("quantize")
def quantize_op(x: Tensor, recipe: str, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    values, scales = _quantize(x, _validate_input(x, recipe, scale), scale)
    return values, scales


@custom_op("silu_mul_quantize")
def silu_mul_quantize_op(
    gate: Tensor, up: Tensor, recipe: str, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    values, scales = _silu_mul(gate, up, _validate_input(gate, recipe, scale, up=up), scale)
    return values, scales


@custom_op("rms_norm_quantize")
def rms_norm_quantize_op(
    x: Tensor, weight: Tensor, eps: float, recipe: str, scale: Tensor | None, prefetch: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    scaling = _validate_input(x, recipe, scale, weight=weight)
    (values, scales), _ = _rms_norm(x, weight, eps, None, scaling, scale, prefetch)
    return values, scales


@custom_op("add_rms_norm_quantize")
def add_rms_norm_quantize_op(
    x: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor,
    recipe: str,
    scale: Tensor | None,
    prefetch: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    scaling = _validate_input(x, recipe, scale, weight=weight, residual=residual)
    (values, scales), total = _rms_norm(x, weight, eps, residual, scaling, scale, prefetch)
    assert total is not None
    return values, scales, total


def _fake_quantized(x: Tensor, recipe: str) -> tuple[Tensor, Tensor]:
    m, groups = math.prod(x.shape[:-1]), (x.shape[-1] + GROUP - 1) // GROUP
    values = x.new_empty((*x.shape[:-1], groups * GROUP), dtype=FP8)
    return values, x.new_empty((groups, m) if recipe == "blockwise" else (m,), dtype=torch.float32)


quantize_op.register_fake(lambda x, recipe, scale: _fake_quantized(x, recipe))
silu_mul_quantize_op.register_fake(lambda gate, up, recipe, scale: _fake_quantized(gate, recipe))
rms_norm_quantize_op.register_fake(lambda x, weight, eps, recipe, *_: _fake_quantized(x, recipe))
add_rms_norm_quantize_op.register_fake(
    lambda x, weight, eps, residual, recipe, *_: (*_fake_quantized(x, recipe), x.new_empty(x.shape))
)

# Traced as plain torch, blockwise scales are miscompiled by torch 2.11's Inductor on the CPU: it leaves the
# last, partial group of each row unwritten.
dequantize_op = custom_op("dequantize")(_dequantize)
dequantize_op.register_fake(
    lambda values, _, k, dtype: values.new_empty((*values.shape[:-1], k), dtype=dtype)
)
