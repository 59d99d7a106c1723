"""A replayed call gives the bits of one that goes through Triton, on other tensors than were recorded."""

import copy
from unittest import mock

import pytest
import torch
import triton
from torch import nn
from torch.nn import functional

import autotune
from autotune.runtime import launch_cache, producers
from autotune.runtime.runner import runner_for
from autotune_kernels import bound_launch
from autotune_kernels.gpu.launcher import Launcher
from autotune_kernels.reference import Quantized
from autotune_kernels.triton_releases import has_cheap_launch
from rig import DEVICE, Layer, cases, needs_gpu, randn

pytestmark = [
    needs_gpu,
    pytest.mark.skipif(not has_cheap_launch(triton.__version__), reason="this Triton's launcher is unknown"),
]


@pytest.fixture(autouse=True)
def _fresh_runners():
    runner_for.cache_clear()
    yield
    runner_for.cache_clear()


def without_triton():
    return mock.patch.object(Launcher, "__call__", side_effect=AssertionError("not replayed"))


@pytest.mark.parametrize(("problem", "config"), cases(1024, 1024, ["static", "blockwise"], bias=True))
def test_an_entry_serves_another_layer_and_input(problem, config):
    first, second = Layer(problem, config), Layer(problem, config)
    x = second.input(38)
    want = second(x)
    first(first.input(38))
    if config.kernel == "scaled_mm":  # torch does its work, so it is never replayed
        got = second(x.view(2, 19, -1))
    else:
        with without_triton():
            got = second(x.view(2, 19, -1))
    assert torch.equal(got, want.view(2, 19, -1))
    second.assert_right(want, x)


@pytest.mark.parametrize(("problem", "config"), cases(1024, 1024, ["rowwise", "blockwise"], bias=True))
def test_quantized_input_is_replayed_with_and_without_spare_memory_behind_it(problem, config):
    layer = Layer(problem, config)
    run = runner_for((config,), problem, DEVICE, 0).quantized
    for place in (lambda values: values, torch.clone):
        for _ in range(3):
            values, scale = producers.quantize(layer.input(38), problem.recipe)
            x = Quantized(place(values), scale)
            layer.assert_right(run(x, layer.weight, layer.bias), x)
    # In these two, torch does some of the work.
    if config.kernel != "scaled_mm" and config.params.get("split_k", 1) == 1:
        with without_triton():
            layer.assert_right(run(x, layer.weight, layer.bias), x)


@pytest.mark.parametrize(("problem", "config"), cases(1024, 1024, ["rowwise"]))
def test_results_stay_right_while_entries_and_descriptors_are_evicted(problem, config, monkeypatch):
    monkeypatch.setattr(launch_cache, "CAPACITY", 4)
    monkeypatch.setattr(bound_launch, "MAX_TENSOR_MAPS", 8)
    monkeypatch.setattr(bound_launch, "_slots", [])
    layers = [Layer(problem, config) for _ in range(4)]
    for m in [*range(60, 70), 130, 60]:
        for layer in layers:
            x = layer.input(m)
            layer.assert_right(layer(x), x)


@pytest.mark.parametrize(("problem", "config"), cases(1024, 1024, ["rowwise"], bias=True))
def test_the_ordinary_launch_gives_the_same_bits(problem, config, monkeypatch):
    layer = Layer(problem, config)
    x = layer.input(38)
    want = layer(x)
    runner_for.cache_clear()
    monkeypatch.setattr(bound_launch, "_c_launcher_of", lambda launch: None)
    run = runner_for((config,), problem, DEVICE, 0)
    run(layer.input(38), layer.weight, layer.bias)
    assert torch.equal(run(x, layer.weight, layer.bias), want)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up, self.down = nn.Linear(2048, 8192), nn.Linear(4096, 2048)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(functional.silu(gate) * up)


@pytest.mark.skipif(DEVICE.capability != 90, reason="needs an untuned FP8 default")
@pytest.mark.parametrize("m", [1, 20])
@torch.no_grad()
def test_a_fused_mlp_is_replayed_whole(m):
    mlp = Mlp().to("cuda", torch.bfloat16)
    autotune.convert(mlp, mode="graph")
    twin, x = copy.deepcopy(mlp), randn(m, 2048)
    want = mlp.down(autotune.ops.silu_mul_quantize(mlp.gate_up(x)))
    mlp(randn(m, 2048))
    with without_triton():
        assert torch.equal(twin(x), want)
