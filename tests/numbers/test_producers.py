"""The quantizer and the fused producers, against torch."""

import pytest
import torch
from torch.nn import functional

from autotune import ops
from autotune_kernels import reference
from layers.op_checks import check_producers
from rig import INTERPRETED, WHERE, needs_gpu, needs_kernels, randn, worst_row_error

pytestmark = needs_kernels
OPTIONS = {"token": {}, "static": {"recipe": "tensorwise", "scale": 0.01}, "group": {"recipe": "blockwise"}}
every_scaling = pytest.mark.parametrize("scaling", OPTIONS)
every_width = pytest.mark.parametrize("k", [1, 781, 4096, 14336, 40000])
M = 3 if INTERPRETED else 70


def expected(values, scaling):
    return reference.quantize_input(values, scaling, torch.tensor([0.01], device=WHERE))


def assert_quantizes(got, values, scaling):
    """A value near a tie may round the other way, but the rest must agree."""
    want = expected(values, scaling)
    k = values.shape[1]
    assert got.shape == values.shape
    torch.testing.assert_close(got.scale, torch.atleast_2d(want.scale).t(), rtol=1e-4, atol=0)
    assert (got.values.float() != want.values[:, :k].float()).float().mean() < 0.002
    assert worst_row_error(got.dequantize(), reference.dequantize_input(want, k)) < 0.03
    assert not got._padded[:, k:].float().any()


def misaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@every_scaling
@every_width
def test_quantize_gives_the_very_bits_that_torch_gives(scaling, k):
    x = randn(M, k)
    for view in (x, misaligned(x)):
        got = ops.quantize(view, **OPTIONS[scaling])
        assert torch.equal(got._padded.float(), expected(x, scaling).values.float())
        assert_quantizes(got, x, scaling)


@every_scaling
@every_width
def test_silu_mul(scaling, k):
    joined = 3 * randn(M, 2 * k)
    joined[0, 0], joined[1, 0] = -200, 200
    gate, up = joined.chunk(2, 1)
    values = functional.silu(gate.float()) * up.float()
    for operands in ([joined], [misaligned(joined)], [gate.contiguous(), misaligned(up)]):
        assert_quantizes(ops.silu_mul_quantize(*operands, **OPTIONS[scaling]), values, scaling)


@every_scaling
@every_width
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rms_norm(scaling, k, dtype):
    x, residual, weight = randn(M, k, dtype), randn(M, k, dtype), randn(1, k, dtype)[0]

    def normed(values):
        return functional.rms_norm(values.float(), [k], weight.float(), 1e-2)

    assert_quantizes(ops.rms_norm_quantize(x, weight, 1e-2, **OPTIONS[scaling]), normed(x), scaling)
    for place in (torch.clone, misaligned):
        operand = place(residual)
        got, total = ops.rms_norm_quantize(
            place(x), place(weight), 1e-2, residual=operand, **OPTIONS[scaling]
        )
        assert torch.equal(total, x + residual)
        assert torch.equal(operand, residual)
        assert_quantizes(got, normed(total), scaling)


@every_scaling
def test_leading_dimensions_strides_and_empty_batches(scaling):
    x = randn(12, 256).view(3, 4, 256)
    for view in (x, x[:, -1], x.transpose(0, 1), x[0, 0], x[..., ::2], x[:0]):
        got = ops.silu_mul_quantize(view, **OPTIONS[scaling])
        assert got.dequantize().shape == (*view.shape[:-1], view.shape[-1] // 2)
        assert torch.equal(
            got.dequantize(), ops.silu_mul_quantize(view.contiguous(), **OPTIONS[scaling]).dequantize()
        )


@every_scaling
def test_the_ops_describe_what_the_kernels_return(scaling):
    scale = torch.tensor([0.01], device=WHERE) if scaling == "static" else None
    gate, up = randn(6, 400).view(2, 3, 400).chunk(2, -1)
    check_producers(gate, up, OPTIONS[scaling].get("recipe", "rowwise"), scale)


def test_compiled_values_keep_the_spare_rows_that_fill_a_tile():
    torch.compiler.reset()
    x = randn(6, 200).view(2, 3, 200)
    got = torch.compile(ops.quantize, fullgraph=True, dynamic=True)(x)
    assert torch.equal(got.values.float(), ops.quantize(x).values.float())
    assert got._padded.untyped_storage().nbytes() == 64 * 256


@needs_gpu
def test_the_last_rows_are_right_past_two_billion_elements():
    x = torch.empty(132_000, 16384, dtype=torch.bfloat16, device="cuda").uniform_(-1, 1)
    weight = x[0].clone()
    for produce in (ops.silu_mul_quantize, lambda rows: ops.rms_norm_quantize(rows, weight)):
        assert torch.equal(produce(x).values[-2:].float(), produce(x[-2:]).values.float())
    del x
    torch.cuda.empty_cache()
