"""The linear layer as functions of plain tensors, for a caller that owns its weights.

Each function runs eagerly, and a tracer sees it as one opaque op that chooses its kernel when it runs. So
one compiled graph serves every M. They share these arguments:

    handle          which layer this is: see `autotune.runtime.handle`
    weight          E4M3 `[N, pad_k(K)]`, zero past K
    weight_scale    FP32 `[N]`, or `[cdiv(N, GROUP), cdiv(K, GROUP)]` for blockwise; all equal for tensorwise
    input_scale     FP32 `[1]` if the handle is static, else None
    bias            `[N]` in the handle's dtype, or None
    high_precision  the weight in 16 bits, to run where BF16 is faster; with None, FP8 runs at every M

All but the last must be contiguous and 16-byte aligned. No tensor is kept between calls. A kernel may start
to read the weight before earlier kernels have finished, so synchronize after writing to it.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.nn import functional

from autotune._errors import InputError
from autotune.runtime import producers
from autotune.runtime.dispatch import Dispatch, dispatch_for
from autotune.runtime.handle import parse_handle
from autotune.runtime.invariance import linear_by_rows
from autotune.runtime.producers import not_a_tensor
from autotune.runtime.runner import Runner
from autotune.runtime.torch_ops import custom_op
from autotune_kernels.internals import has_values, is_current
from autotune_kernels.problem import GROUP, cdiv
from autotune_kernels.reference import FP8, Quantized, Weight, dequantize_weight

INPUTS = ("plain", "quantized", "silu_mul", "rms_norm")
"""What `warm_up` can prepare for: 16-bit input, FP8 input, and the output of two more producers."""

# Unless a kernel says otherwise, Triton compiles it once for 1, for multiples of 16 and for other integers.
_SPECIALIZED_M = (1, 16, 17)


def linear(
    x: Tensor,
    handle: str,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    high_precision: Tensor | None = None,
) -> Tensor:
    """`y[..., N]` from a 16-bit `x[..., K]`. Gradients are as if nothing had been rounded."""
    if not isinstance(x, Tensor):
        raise not_a_tensor("x", x)
    as_op = torch.compiler.is_compiling() or (
        torch.is_grad_enabled() and any(map(needs_gradient, (x, bias, high_precision)))
    )
    run: Callable[..., Tensor] = linear_op if as_op else _linear
    return run(x, handle, weight, weight_scale, input_scale, bias, high_precision)


def quantized_linear(
    x: Tensor,
    x_scale: Tensor,
    handle: str,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    high_precision: Tensor | None = None,
) -> Tensor:
    """`y[..., N]` from an E4M3 `x[..., pad_k(K)]`. It runs FP8 at every M, since quantizing is paid for.

    `x_scale` is FP32: a value for each row or one for all, or `[cdiv(K, GROUP), M]` for blockwise. That is
    the transpose of a `QuantizedInput`'s `scale`, and when both sizes are equal no check can tell them apart.
    """
    if not torch.compiler.is_compiling():
        return _quantized_linear(x, x_scale, handle, weight, weight_scale, input_scale, bias, high_precision)
    arguments = x, x_scale, handle, weight, weight_scale, input_scale, bias, high_precision
    detached = [value.detach() if needs_gradient(value) else value for value in arguments]
    return quantized_linear_op(*detached)  # type: ignore[no-any-return]


def silu_mul_linear(
    gate: Tensor,
    up: Tensor,
    handle: str,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    high_precision: Tensor | None = None,
) -> Tensor:
    """`linear(silu(gate) * up)`. At an M that runs FP8, one kernel does the SiLU, product and quantizing."""
    layer = handle, weight, weight_scale, input_scale, bias, high_precision
    if not isinstance(gate, Tensor) or not isinstance(up, Tensor):
        raise not_a_tensor("up", up) if isinstance(gate, Tensor) else not_a_tensor("gate", gate)
    if (gate.requires_grad or up.requires_grad) and torch.is_grad_enabled():
        return linear(functional.silu(gate) * up, *layer)
    if not torch.compiler.is_compiling():
        return _silu_mul_linear(gate, up, *layer)
    if any(needs_gradient(value) for value in layer):  # the fused op has no backward pass
        return linear(functional.silu(gate) * up, *layer)
    return silu_mul_linear_op(gate, up, *layer)  # type: ignore[no-any-return]


def needs_gradient(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()


def warm_up(
    handle: str,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    high_precision: Tensor | None = None,
    *,
    inputs: Collection[str] = INPUTS,
) -> None:
    """Compiles every kernel that the layer can run on these kinds of input, at any M and in either mode."""
    if isinstance(inputs, str) or not set(inputs) <= set(INPUTS):
        raise InputError(f"inputs takes a list of {', '.join(INPUTS)}, not {inputs!r}")
    dispatch, fp8 = bind(handle, weight, weight_scale, input_scale, bias, high_precision)
    # Comparing the values synchronizes, so the other functions cannot check this.
    is_tensorwise = dispatch.problem.recipe == "tensorwise"
    if is_tensorwise and has_values(weight_scale) and (weight_scale != weight_scale[0]).any():
        raise InputError(
            "a tensorwise weight_scale must hold one value N times, since a kernel may read only the first: "
            "for shards that have a scale each, use recipe='rowwise'"
        )
    compile_kernels(dispatch, fp8, bias, inputs)
    if weight.is_cuda:
        torch.cuda.current_stream(weight.device).synchronize()


# Steps that `autotune.Linear` shares. It checks its tensors when they change, and not on every call.


def gradients(
    grad: Tensor, x: Tensor | None, weight: Tensor, for_bias: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Those of the input, of the weight if `x` is given, and of the bias."""
    if x is None and not for_bias:
        return grad @ weight, None, None
    rows = grad.reshape(-1, grad.shape[-1])
    of_weight = None if x is None else rows.T @ x.reshape(-1, x.shape[-1])
    return grad @ weight, of_weight, rows.sum(0) if for_bias else None


def run_on(device: torch.device, run: Callable[..., Tensor], *operands: Any) -> Tensor:
    """Calls a runner's method with `device` as the current one."""
    if is_current(device):
        return run(*operands)
    with torch.cuda.device(device):
        return run(*operands)


def high_precision_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, invariant: bool, transposed: Tensor | None = None
) -> Tensor:
    """The layer in 16 bits. A kept `weight.t()` saves the host about as much as choosing the kernel cost."""
    if invariant:
        return linear_by_rows(x, weight, bias)  # type: ignore[no-any-return]
    # Given a frozen weight and an input such as `hidden[:, -1:]`, whose strides do not flatten to rows, torch
    # would run a batched product that reads the whole weight once for each batch entry.
    if (rank := x.dim()) > 2 and not x.is_nested:
        strides = x.stride()
        if rank > 3 or strides[0] != strides[1] * x.shape[1]:
            x = x.reshape(-1).view(x.shape)
    if transposed is None or bias is not None or weight.requires_grad:
        return functional.linear(x, weight, bias)
    return torch.matmul(x, transposed)


def compile_kernels(dispatch: Dispatch, weight: Weight, bias: Tensor | None, inputs: Collection[str]) -> None:
    """Runs each kernel that no layer has run yet. One row is enough for ours, which do not compile M in."""
    k, recipe, scale = dispatch.problem.k, dispatch.problem.recipe, weight.input_scale

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dispatch.dtype, device=dispatch.device)

    def runs(pairs: list[tuple[Runner | None, Runner | None]], quantized: bool) -> list[tuple[Runner, int]]:
        """Each runner that may have something to compile, with each M to run it at."""
        found = []
        for runner in filter(None, dict.fromkeys(runner for pair in pairs for runner in pair)):
            if runner.is_third_party:
                found += [(runner, m) for m in _SPECIALIZED_M]
            elif not runner.is_ready(quantized):
                found.append((runner, 1))
        return found

    if "plain" in inputs:
        for runner, m in runs(dispatch.best.pairs, quantized=False):
            run_on(dispatch.device, runner, zeros(m, k), weight, bias)
    x, pairs = None, dispatch.fp8.pairs
    if "silu_mul" in inputs:
        # The row stride is compiled in: 2K for the halves of a joined projection, and K for separate ones.
        for gate, up in (zeros(2, 2 * k).chunk(2, -1), (zeros(2, k), zeros(2, k))):
            x = producers.silu_mul_quantize(gate, up, recipe, scale)
    if "rms_norm" in inputs:
        for residual in (None, zeros(1, k)):
            x, _ = producers.rms_norm_quantize(zeros(1, k), zeros(k), 1e-6, residual, recipe, scale)
    if "quantized" in inputs:
        x = producers.quantize(zeros(1, k), recipe, scale)
    elif "rms_norm" not in inputs:
        # `silu_mul_linear` quantizes only at an M where the layer would run FP8 anyway.
        starts = [1, *(edge + 1 for edge in dispatch.fp8.edges)]
        pairs = [pair for pair, m in zip(pairs, starts, strict=True) if any(dispatch.best.at(m))]
    if x is not None:
        for runner, m in runs(pairs, quantized=True):
            rows = producers.quantize(zeros(m, k), recipe, scale) if runner.is_third_party else x
            run_on(dispatch.device, runner.quantized, rows, weight, bias)


def call_before_use(weight: Tensor, method: Callable[[], None]) -> None:
    """Has the functions here call `method` before they read this FP8 weight, while its object is alive.

    A compiled graph runs none of a module's Python, so this is the module's only chance to notice that its
    16-bit weight was written to. The reference is kept on the weight's storage, which every view shares and
    which neither `pickle` nor `deepcopy` takes attributes from.
    """
    kept = vars(weight.untyped_storage())
    others = [reference for reference in kept.get(_BEFORE_USE, ()) if reference() not in (None, method)]
    kept[_BEFORE_USE] = [*others, weakref.WeakMethod(method)]


_BEFORE_USE = "_autotune_before_use"


# The ops. Saved programs name them, so their names and arguments must not change.


def _linear(
    x: Tensor,
    handle: str,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    high_precision: Tensor | None,
) -> Tensor:
    dispatch, fp8 = bind(handle, weight, weight_scale, input_scale, bias, high_precision)
    m = validate_input("x", x, dispatch, dispatch.dtype, dispatch.problem.k)
    runner, unready = dispatch.best.select(m, quantized=False) if m else (None, None)
    if unready is not None:
        run_on(dispatch.device, unready, x, fp8, bias)
    if runner is not None:
        return run_on(dispatch.device, runner, x, fp8, bias)
    return _without_fp8(dispatch, x, fp8, bias, high_precision)


def _quantized_linear(
    x: Tensor,
    x_scale: Tensor,
    handle: str,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    high_precision: Tensor | None,
) -> Tensor:
    dispatch, fp8 = bind(handle, weight, weight_scale, input_scale, bias, high_precision)
    m = validate_input("x", x, dispatch, FP8, dispatch.problem.padded_k)
    quantized = Quantized(x, validate_scale(x_scale, dispatch, m))
    runner, unready = dispatch.fp8.select(m, quantized=True) if m else (None, None)
    if unready is not None:
        run_on(dispatch.device, unready.quantized, quantized, fp8, bias)
    if runner is not None:
        return run_on(dispatch.device, runner.quantized, quantized, fp8, bias)
    x = producers.dequantize(*quantized, dispatch.problem.k, dispatch.dtype)
    return _without_fp8(dispatch, x, fp8, bias, high_precision)


def _silu_mul_linear(
    gate: Tensor,
    up: Tensor,
    handle: str,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    high_precision: Tensor | None,
) -> Tensor:
    dispatch, fp8 = bind(handle, weight, weight_scale, input_scale, bias, high_precision)
    m = validate_input("gate", gate, dispatch, dispatch.dtype, dispatch.problem.k)
    validate_input("up", up, dispatch, dispatch.dtype, dispatch.problem.k)
    if up.shape != gate.shape:
        raise InputError(f"up must be {list(gate.shape)}, as gate is, not {list(up.shape)}")
    runner, unready = dispatch.select_after_silu(m) if m else (None, None)
    if unready is not None:
        run_on(dispatch.device, unready.silu_mul, gate, up, fp8, bias)
    if runner is not None:
        return run_on(dispatch.device, runner.silu_mul, gate, up, fp8, bias)
    return _without_fp8(dispatch, functional.silu(gate) * up, fp8, bias, high_precision)


def _without_fp8(
    dispatch: Dispatch, x: Tensor, fp8: Weight, bias: Tensor | None, high_precision: Tensor | None
) -> Tensor:
    if not x.numel():
        return x.new_empty((*x.shape[:-1], dispatch.problem.n))
    if high_precision is None:
        high_precision = dequantize_weight(fp8, dispatch.problem.k).to(dispatch.dtype)
    return high_precision_linear(x, high_precision, bias, dispatch.invariant).contiguous()


def bind(
    handle: str,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    high_precision: Tensor | None,
) -> tuple[Dispatch, Weight]:
    """Checks the layer's tensors, of which the kernels get only the addresses."""
    if not isinstance(weight, Tensor):
        raise not_a_tensor("weight", weight)
    device = weight.device
    dispatch = dispatch_for(handle, device, bias is not None, high_precision is not None)
    problem = dispatch.problem
    n, padded_k = problem.n, problem.padded_k
    if high_precision is not None:
        for reference in getattr(weight.untyped_storage(), _BEFORE_USE, ()):
            if (method := reference()) is not None:
                method()
        check_tensor("high_precision", high_precision, (n, problem.k), dispatch.dtype, device, packed=False)
    check_tensor("weight", weight, (n, padded_k), FP8, device)
    scales = (cdiv(n, GROUP), padded_k // GROUP) if problem.blockwise else (n,)
    check_tensor("weight_scale", weight_scale, scales, torch.float32, device)
    if problem.static != (input_scale is not None):
        raise InputError("an input_scale must be given if the handle is static, and only then")
    if input_scale is not None:
        check_tensor("input_scale", input_scale, (1,), torch.float32, device)
    if bias is not None:
        check_tensor("bias", bias, (n,), dispatch.dtype, device)
    return dispatch, Weight(weight, weight_scale, input_scale)


def check_tensor(
    name: str,
    t: Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    packed: bool = True,
) -> None:
    if not isinstance(t, Tensor):
        raise not_a_tensor(name, t)
    if t.shape != shape or t.dtype is not dtype or t.device != device:
        raise InputError(
            f"{name} must be {list(shape)}, {dtype}, on {device}; "
            f"it is {list(t.shape)}, {t.dtype}, on {t.device}"
        )
    if packed and (not t.is_contiguous() or t.data_ptr() % 16):
        raise InputError(f"{name} must be contiguous and 16-byte aligned")


def validate_input(name: str, x: Tensor, dispatch: Dispatch, dtype: torch.dtype, width: int) -> int:
    """Returns M."""
    if not isinstance(x, Tensor):
        raise not_a_tensor(name, x)
    shape = x.shape
    if not shape or shape[-1] != width or x.dtype is not dtype or x.device != dispatch.device:
        raise InputError(
            f"{name} must be [..., {width}], {dtype}, on {dispatch.device}; "
            f"it is {list(shape)}, {x.dtype}, on {x.device}"
        )
    return x.numel() // width


def validate_scale(scale: Tensor, dispatch: Dispatch, m: int) -> Tensor:
    """Returns the input's scales in the shape that kernels take."""
    if not isinstance(scale, Tensor):
        raise not_a_tensor("x_scale", scale)
    problem = dispatch.problem
    shape = (problem.padded_k // GROUP, m) if problem.blockwise else (m,)
    if not problem.blockwise and scale.shape != shape and scale.numel() in (1, m):
        scale = scale.reshape(-1).expand(m)
    check_tensor("x_scale", scale, shape, torch.float32, dispatch.device, packed=False)
    return scale


def fake_output(x: Tensor, handle: str) -> Tensor:
    problem = parse_handle(handle).problem
    return x.new_empty((*x.shape[:-1], problem.n), dtype=getattr(torch, problem.dtype))


@custom_op("dequantize_weight")
def dequantize_weight_op(weight: Tensor, weight_scale: Tensor, k: int, dtype: torch.dtype) -> Tensor:
    """An op for the reason that `producers.dequantize_op` is one."""
    return dequantize_weight(Weight(weight, weight_scale), k).to(dtype).contiguous()


dequantize_weight_op.register_fake(
    lambda weight, _, k, dtype: weight.new_empty((weight.shape[0], k), dtype=dtype)
)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, _, weight, weight_scale, _, _, high_precision = inputs
    ctx.k = x.shape[-1]
    trains_weight = high_precision is not None and high_precision.requires_grad
    ctx.save_for_backward(x if trains_weight else None, weight, weight_scale, high_precision)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, weight_scale, high_precision = ctx.saved_tensors
    if high_precision is None:
        high_precision = dequantize_weight_op(weight, weight_scale, ctx.k, grad.dtype)
    of_x, of_weight, of_bias = gradients(grad, x, high_precision, ctx.needs_input_grad[5])
    return of_x, None, None, None, None, of_bias, of_weight


linear_op = custom_op("linear")(_linear)
linear_op.register_fake(lambda x, handle, *layer: fake_output(x, handle))
linear_op.register_autograd(_backward, setup_context=_save_for_backward)

quantized_linear_op = custom_op("quantized_linear")(_quantized_linear)
quantized_linear_op.register_fake(lambda x, x_scale, handle, *layer: fake_output(x, handle))

silu_mul_linear_op = custom_op("silu_mul_linear")(_silu_mul_linear)
silu_mul_linear_op.register_fake(lambda gate, up, handle, *layer: fake_output(gate, handle))
