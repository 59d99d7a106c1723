"""The dense Hopper kernels in the simulator, and faults put into them that it must find."""

from dataclasses import replace

import pytest
import torch

from autotune_kernels import reference
from autotune_kernels.device import SHORT_NAMES
from autotune_kernels.operations.gated_check import hidden_activations
from autotune_kernels.operations.gated_mlp import GatedMlp
from autotune_kernels.plans import make_gated_plan, make_plan
from autotune_kernels.problem import Problem
from autotune_kernels.reference import Quantized, UpProjection
from kernel_cases import RECIPES, configs_for, gated_configs_for
from rig import randn, worst_row_error
from simulated.machine import KernelFault
from simulated.simulator import Simulator

# With two SMs, each program has several tiles.
DEVICE = replace(SHORT_NAMES["h100"], sm_count=2)


def quantized_layer(m, problem):
    torch.manual_seed(0)
    x, weight = randn(m, problem.k).cpu(), randn(problem.n, problem.k).cpu() / 16
    return x, reference.quantize_weight(weight, problem.recipe)


def dense_error(simulator, name, recipe, m=140, n=264, k=488):
    problem = Problem(n, k, bias=True, **RECIPES[recipe])
    plan = make_plan(configs_for(problem, DEVICE, pdl=True)[name], problem, DEVICE)
    x, weight = quantized_layer(m, problem)
    bias = torch.randn(n).bfloat16()
    with simulator.running(x):
        y = x.new_empty(m, n)
        plan(x, weight, bias, y)
    return worst_row_error(y, reference.linear(x, weight, bias, k, problem.scaling))


def gluon_cases(configs_in):
    """Each Hopper config, in the first of these recipes that it is legal in."""
    recipes = {
        name: recipe
        for recipe in ("rowwise", "precise", "blockwise")
        for name, config in configs_in(RECIPES[recipe]).items()
        if "hopper" in config.kernel
    }
    return pytest.mark.parametrize(("name", "recipe"), list(recipes.items()))


@gluon_cases(lambda recipe: configs_for(Problem(264, 488, bias=True, **recipe), DEVICE, pdl=True))
def test_a_dense_kernel_is_right(name, recipe):
    m = 13 if "folded" in name else 140
    assert dense_error(Simulator(seed=name), name, recipe, m) < 0.005


@gluon_cases(lambda recipe: gated_configs_for(GatedMlp(488, 256, **recipe), DEVICE, pdl=True))
def test_a_gated_kernel_is_right(name, recipe):
    mlp = GatedMlp(488, 256, **RECIPES[recipe])
    plan = make_gated_plan(gated_configs_for(mlp, DEVICE, pdl=True)[name], mlp.gate_up, DEVICE)
    x, weight = quantized_layer(13 if "folded" in name else 140, mlp.gate_up)
    x = reference.quantize_input(x, mlp.gate_up.scaling)
    with Simulator(seed=name).running(*x):
        hidden = plan.hidden(x, weight, UpProjection(weight, mlp.width))
    want = hidden_activations(x, weight, mlp.hidden)
    if isinstance(hidden, Quantized):
        assert worst_row_error(reference.dequantize_input(hidden, mlp.width), want) < 0.04
    else:
        assert worst_row_error(hidden, want) < 0.005


# The old text, the new text, and what the simulator must report.
FAULTS = {
    "no wait for data": ("mbarrier.wait(pipeline.full.index(stage), phase)", "pass", "race"),
    "no wait for room": ("mbarrier.wait(pipeline.empty.index(stage), phase ^ 1)", "pass", "race|wrong count"),
    "no wait for scales": ("async_copy.mbarrier_arrive", "", "race.*cp.async"),
    "no wait for a store": ("tma.store_wait(0)  #", "#", "race.*TMA store"),
    "no wait at the end": ("await_stores(staging, STORE_PARTS)", "pass", "ends while a TMA store"),
    "no wait for a product": ("mma_wait(0,", "mma_wait(1,", "accumulator is read before|race.*wgmma"),
    "no wait for the quantizer": ("    await_previous_kernel(PDL)", "    pass", "before the previous"),
    "no proxy fence": ("fence_async_shared()", "pass", "no proxy fence"),
    "too few readers": ("count=READERS", "count=1", "race|deadlock"),
    "too many readers": ("count=READERS", "count=3", "deadlock"),
    "too many bytes": ("(X_ROWS + W_ROWS)", "(X_ROWS + W_ROWS + 1)", "deadlock"),
    "an arrival per thread": (
        "arrive(pipeline.full.index(stage)",
        "arrive(pipeline.full.index(stage), False",
        "race|wrong count",
    ),
    "a turn not taken": ("CONSUMERS == 2 and CONSUMER == 0", "False", "wrong count"),
    "a mask off by one": ("n, n < N", "n, n <= N", "out of bounds.*bias_ptr"),
    "a 32-bit offset": (".to(gl.int64) * M", " * 2**30 // 2**30 * M", "int32 overflow"),
}


@pytest.mark.parametrize(("old", "new", "report"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_found(old, new, report):
    with pytest.raises(KernelFault, match=report):
        dense_error(Simulator(edits=[(old, new)]), "precise-two-consumers", "blockwise", m=5)


def test_a_stage_that_is_released_while_a_wgmma_reads_it_is_found():
    edit = "warpgroup_mma_wait(1,", "warpgroup_mma_wait(2,"
    with pytest.raises(KernelFault, match=r"race.*TMA load.*wgmma"):
        dense_error(Simulator(edits=[edit]), "hopper", "rowwise", m=5)
