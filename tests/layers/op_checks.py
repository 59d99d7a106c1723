"""`torch.library.opcheck` for each op, on whichever device the tensors are."""

import math
from unittest import mock

import torch

ALLCLOSE = torch.allclose
OPS = torch.ops.autotune


def allclose(a, b, *args, **keywords):
    """Opcheck compares an op's inputs before and after with a function that cannot take FP8."""
    return ALLCLOSE(a.float(), b.float(), *args, **keywords)


def opcheck(op, *arguments):
    with mock.patch.object(torch, "allclose", allclose):
        torch.library.opcheck(op, arguments)


def check_producers(gate, up, recipe, scale):
    gain = gate.new_ones(gate.shape[-1])
    opcheck(OPS.quantize, gate, recipe, scale)
    opcheck(OPS.silu_mul_quantize, gate, up, recipe, scale)
    opcheck(OPS.rms_norm_quantize, gate, gain, 1e-5, recipe, scale)
    opcheck(OPS.add_rms_norm_quantize, gate, gain, 1e-5, up, recipe, scale)


def check_ops(layer, recipe, joined, lead):
    """`layer` is the linear ops' arguments after the input, and `joined` has rows of a gate and an up."""
    gate, up = joined[: math.prod(lead)].view(*lead, joined.shape[1]).chunk(2, -1)
    if not gate.numel():  # opcheck cannot copy an empty view with gaps between its rows
        gate, up = gate.new_empty(gate.shape), up.new_empty(up.shape)
    _, weight, weight_scale, input_scale, *_ = layer
    check_producers(gate, up, recipe, input_scale)
    quantized = OPS.quantize(gate, recipe, input_scale)
    opcheck(OPS.linear, gate.detach().requires_grad_(), *layer)
    opcheck(OPS.quantized_linear, *quantized, *layer)
    opcheck(OPS.silu_mul_linear, gate, up, *layer)
    opcheck(OPS.dequantize, *quantized, gate.shape[-1], gate.dtype)
    opcheck(OPS.dequantize_weight, weight, weight_scale, gate.shape[-1], gate.dtype)
