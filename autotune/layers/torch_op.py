"""A layer as one opaque torch op, so that a compiled graph serves every M and still chooses at run time."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autotune.layers.dispatch import NAMED
from autotune.layers.weight_copies import WATCHED
from autotune.layers.wide import wide_linear
from autotune_kernels.reference import Weight, dequantize_weight


@torch.library.custom_op("autotune::_linear", mutates_args=())
def linear_op(
    x: Tensor,
    wide: Tensor | None,
    values: Tensor,
    scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    dispatch: str,
) -> Tensor:
    m = x.numel() // x.shape[-1]
    if m == 0:
        return _output(x, wide, values)
    if wide is not None and (layer := WATCHED.get(id(values))) is not None:
        layer._follow_weight()
    weight = Weight(values, scale, input_scale)
    runner, unprepared = NAMED[dispatch].now(m, quantized=False)
    with torch.cuda.device_of(x):
        if unprepared is not None:
            unprepared(x, weight, bias)
        if runner is not None:
            return runner(x, weight, bias)
    assert wide is not None
    return wide_linear(x, wide, bias).contiguous()


def _output(x: Tensor, wide: Tensor | None, values: Tensor, *rest: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], values.shape[0]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.k = inputs[0].shape[-1]
    ctx.save_for_backward(*inputs[1:4])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    wide, values, scale = ctx.saved_tensors
    if wide is None:
        wide = dequantize_weight(Weight(values, scale), ctx.k).to(grad.dtype)
    return grad @ wide, *[None] * 6


linear_op.register_fake(_output)
linear_op.register_autograd(_backward, setup_context=_remember)
