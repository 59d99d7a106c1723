"""`torch.library.opcheck` for each op, on whichever device the tensors are."""

import math
from unittest import mock

import torch

ALLCLOSE = torch.allclose


def allclose(a, b, *args, **keywords):
    """Opcheck compares an op's inputs before and after with a function that cannot take FP8."""
    return ALLCLOSE(a.float(), b.float(), *args, **keywords)


def check_ops(layer, recipe, joined, lead):
    """`layer` is the linear ops' arguments after the input, and `joined` has rows of a gate and an up."""
    gate, up = joined[: math.prod(lead)].view(*lead, joined.shape[1]).chunk(2, -1)
    if not gate.numel():  # opcheck cannot copy an empty view with gaps between its rows
        gate, up = gate.new_empty(gate.shape), up.new_empty(up.shape)
    ours, scale, gain = torch.ops.autotune, layer[3], joined[0, : gate.shape[-1]].clone()
    for op, arguments in [
        (ours.quantize, (gate, recipe, scale)),
        (ours.silu_mul_quantize, (gate, up, recipe, scale)),
        (ours.rms_norm_quantize, (gate, gain, 1e-5, recipe, scale)),
        (ours.add_rms_norm_quantize, (gate, gain, 1e-5, up, recipe, scale)),
        (ours.linear, (gate.detach().requires_grad_(), *layer)),
        (ours.quantized_linear, (*ours.quantize(gate, recipe, scale), *layer)),
        (ours.dequantize, (*ours.quantize(gate, recipe, scale), gate.shape[-1], gate.dtype)),
        (ours.dequantize_weight, (*layer[1:3], gate.shape[-1], gate.dtype)),
        (ours.silu_mul_linear, (gate, up, *layer)),
    ]:
        with mock.patch.object(torch, "allclose", allclose):
            torch.library.opcheck(op, arguments)
