"""Awkward values, in every kernel and recipe."""

import pytest
import torch
import triton
import triton.language as tl

from autotune import ops
from autotune_kernels import reference
from autotune_kernels.gpu.swapped import fp8_to_bf16
from rig import STATIC_SCALE, WHERE, Layer, cases, needs_gpu, needs_kernels, randn, worst_row_error

pytestmark = needs_kernels
N, K = 144, 512
every_kernel = pytest.mark.parametrize(("problem", "config"), cases(N, K, bias=True))


@every_kernel
def test_is_within_quantization_error_of_the_unquantized_layer(problem, config):
    weight = randn(N, K)
    layer = Layer(problem, config, weight)
    x = layer.input(5)
    assert worst_row_error(layer(x), x.float() @ weight.float().t() + layer.bias.float()) < 0.06


@every_kernel
def test_zeros_give_exactly_the_bias(problem, config):
    weight = randn(N, K)
    weight[3] = weight[128:] = weight[:128, 128:256] = 0
    layer = Layer(problem, config, weight)
    x = layer.input(4)
    x[1] = x[2, :128] = 0
    y = layer(x)
    layer.assert_right(y, x)
    assert torch.equal(y[1], layer.bias)
    assert torch.equal(y[:, 3], layer.bias[3].expand(4))
    assert torch.equal(y[:, 128:], layer.bias[128:].expand(4, -1))


@every_kernel
def test_huge_and_tiny_values_stay_finite_and_right(problem, config):
    layer = Layer(problem, config)
    layer.bias.zero_()
    x = layer.input(5)
    x[0, 7], x[1, 200], x[2, 300] = 449, 6e4, -1e6
    x[3] *= 1e-6
    y = layer(x)
    assert y.isfinite().all()
    layer.assert_right(y, x)
    assert layer.weight.scale.dtype == torch.float32
    if problem.static:
        assert torch.equal(y, layer(x.clamp(-448 * STATIC_SCALE, 448 * STATIC_SCALE)))
    elif layer.scaling != "tensor":
        unquantized = reference.linear(x, layer.weight, None, K, None)
        assert worst_row_error(y, unquantized) < 0.05


@every_kernel
def test_nan_and_infinity_stay_in_their_rows(problem, config):
    layer = Layer(problem, config)
    x = layer.input(5)
    clean = layer(x)
    x[1, 5], x[3, 400] = float("nan"), float("inf")
    y = layer(x)
    assert not y[[1, 3]].isfinite().any()
    if layer.scaling != "tensor":
        assert torch.equal(y[::2], clean[::2])


@every_kernel
def test_takes_input_that_is_already_quantized(problem, config):
    layer = Layer(problem, config)
    x = layer.input(5)
    quantized = ops.quantize(x, recipe=problem.recipe, scale=layer.module.input_scale)
    layer.assert_right(
        layer(quantized), reference.quantize_input(x, problem.scaling, layer.weight.input_scale)
    )


@pytest.mark.parametrize(
    ("problem", "config"), cases(N, K, ["rowwise", "blockwise"], dtype="float16", bias=True)
)
def test_float16(problem, config):
    layer = Layer(problem, config)
    x = layer.input(3)
    x[0, 0] = 6e4
    layer.assert_right(layer(x), x, 0.005)


@pytest.mark.parametrize(("problem", "config"), cases(16, 28672, ["precise", "blockwise"]))
def test_precise_accumulation_holds_on_positive_data(problem, config):
    layer = Layer(problem, config, torch.rand(16, 28672, device=WHERE).bfloat16())
    x = torch.rand(2, 28672, device=WHERE).bfloat16()
    layer.assert_right(layer(x), x, 0.005)


@needs_gpu
def test_widening_is_exact_for_every_fp8_value():

    @triton.jit
    def widen(source, target, convert: tl.constexpr):
        index = tl.arange(0, 256)
        tl.store(target + index, convert(tl.load(source + index)))

    values = torch.arange(256, dtype=torch.uint8, device="cuda").view(reference.FP8)
    widened = torch.empty(256, dtype=torch.bfloat16, device="cuda")
    widen[(1,)](values, widened, fp8_to_bf16, num_warps=1)
    numbers = ~values.float().isnan()
    assert torch.equal(widened[numbers], values.bfloat16()[numbers])
