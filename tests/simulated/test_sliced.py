"""The `sliced` kernel in the simulator, and faults put into it that the simulator must find."""

import pytest
import torch

from autotune_kernels import reference
from autotune_kernels.device import SHORT_NAMES
from autotune_kernels.plans import make_plan
from autotune_kernels.problem import Problem
from kernel_cases import KERNELS, RECIPES, configs_for
from rig import randn, worst_row_error
from simulated.machine import KernelFault
from simulated.simulator import Simulator

DEVICE = SHORT_NAMES["h100"]
STATIC_SCALE = 1 / 448  # small, so that many values saturate

every_config = pytest.mark.parametrize("name", [name for name in KERNELS if KERNELS[name][0] == "sliced"])
every_recipe = pytest.mark.parametrize("recipe", RECIPES)
either_input = pytest.mark.parametrize("quantized", [False, True], ids=["16-bit", "quantized"])


class Layer:
    def __init__(self, n, k, recipe="rowwise", name="sliced", bias=True, **fields):
        torch.manual_seed(0)
        self.problem = problem = Problem(n, k, bias=bias, **RECIPES[recipe], **fields)
        self.dtype = getattr(torch, problem.dtype)
        input_scale = torch.tensor([STATIC_SCALE]) if problem.static else None
        self.weight = reference.quantize_weight(randn(n, k).cpu() / 16, problem.recipe, input_scale)
        self.bias = torch.randn(n).to(self.dtype) / 16 if bias else None
        self.plan = make_plan(configs_for(problem, DEVICE, pdl=True)[name], problem, DEVICE)

    def input(self, m):
        return randn(m, self.problem.k, self.dtype).cpu()

    def given(self, x, quantized):
        return reference.quantize_input(x, self.problem.scaling, self.weight.input_scale) if quantized else x

    def __call__(self, x, quantized=False, edits=()):
        given = self.given(x, quantized)
        with Simulator(edits=edits).running(*(given if quantized else [given])):
            y = x.new_empty(len(x), self.problem.n)
            self.plan(given, self.weight, self.bias, y)
        return y

    def error(self, m, quantized=False):
        x = self.input(m)
        want = reference.linear(self.given(x, quantized), self.weight, self.bias, self.problem.k, None)
        return worst_row_error(self(x, quantized), want)


@every_recipe
@either_input
@every_config
def test_is_right_on_an_odd_shape(name, quantized, recipe):
    m = KERNELS[name][1]["block_m"] + 3
    assert Layer(130, 781, recipe, name).error(m, quantized) < 0.005


# With two warps a step is 128 columns, and the loop starts after 1,024. With eight they are 512 and 4,096.
@pytest.mark.parametrize(
    ("name", "k"),
    [("sliced-two-warps", k) for k in (1, 64, 127, 128, 129, 512, 513, 1024, 1025, 1536, 1537, 2600)]
    + [("sliced", k) for k in (7, 512, 520, 640, 4096, 4097, 6784)],
)
@pytest.mark.parametrize(("recipe", "quantized"), [("rowwise", False), ("blockwise", True)])
def test_is_right_wherever_k_ends(recipe, quantized, name, k):
    assert Layer(17, k, recipe, name, bias=False).error(2, quantized) < 0.005


@pytest.mark.parametrize(("m", "n"), [(1, 1), (16, 16), (17, 15), (300, 3)])
def test_is_right_wherever_a_tile_ends(m, n):
    assert Layer(n, 200).error(m) < 0.005


@every_recipe
@either_input
def test_float16(quantized, recipe):
    assert Layer(24, 333, recipe, dtype="float16").error(3, quantized) < 0.001


@every_recipe
@either_input
def test_zeros_give_the_bias_and_nan_and_infinity_stay_in_their_rows(quantized, recipe):
    layer = Layer(24, 333, recipe)
    x = layer.input(5)
    x[2] = 0
    clean = layer(x, quantized)
    assert torch.equal(clean[2], layer.bias)
    x[1, 0], x[3, -1] = torch.nan, torch.inf
    y = layer(x, quantized)
    assert not y[1::2].isfinite().any()
    assert torch.equal(y[::2], clean[::2])


# The old text, the new text, and what the simulator must report.
FAULTS = {
    "a mask off by one": ("START + k < END", "START + k <= END", "out of bounds.*w_ptr"),
    "a token too many": ("2, X), M - 1)", "2, X), M)", "out of bounds.*x_ptr"),
    "a weight's row too many": ("1, W), N - 1)", "1, W), N)", "out of bounds.*w_ptr"),
    "a block scale too many": ("GROUPS - 1", "GROUPS", "out of bounds.*scale_ptr"),
    "no wait for the input": ("await_previous_kernel(PDL)", "pass", "before the previous"),
}


@pytest.mark.parametrize(("old", "new", "report"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_found(old, new, report):
    layer = Layer(24, 333, "blockwise")
    with pytest.raises(KernelFault, match=report):
        layer(layer.input(3), quantized=True, edits=[(old, new)])
