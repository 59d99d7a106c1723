"""Awkward shapes and views, in every kernel and recipe."""

import random

import pytest
import torch

from autotune.runtime import launch_cache
from autotune.runtime.runner import runner_for
from autotune_kernels import internals
from autotune_kernels.config import Config
from autotune_kernels.gpu.launcher import Launcher
from autotune_kernels.legality import legal_configs
from autotune_kernels.plans import make_plan
from autotune_kernels.problem import Problem
from autotune_kernels.registry import FAMILIES
from kernel_cases import RECIPES
from rig import DEVICE, INTERPRETED, WHERE, Layer, cases, needs_gpu, needs_kernels, runnable

pytestmark = needs_kernels
SHAPES = [(2, 64), (130, 192), (576, 320), (130, 1368), (40 if INTERPRETED else 4200, 2520), (24, 781)]
GUARD = 4096


def run_between_guards(layer, m):
    x = layer.input(m)
    memory = torch.full((2 * GUARD + m * layer.problem.n,), 7.0, dtype=layer.dtype, device=WHERE)
    y = memory[GUARD:-GUARD].view(m, -1)
    make_plan(layer.config, layer.problem, DEVICE)(x, layer.weight, layer.bias, y)
    layer.assert_right(y, x)
    assert (memory[:GUARD] == 7).all()
    assert (memory[-GUARD:] == 7).all()


@pytest.mark.parametrize(("problem", "config"), [case for n, k in SHAPES for case in cases(n, k, bias=True)])
def test_odd_shapes_are_right_and_stay_inside_the_output(problem, config):
    layer = Layer(problem, config)
    for m in ([2] if config.kernel == "gemv" else [67]) if INTERPRETED else (1, 19, 1300):
        run_between_guards(layer, m)


@needs_gpu
@pytest.mark.parametrize("seed", range(120))
def test_a_random_legal_config_is_right_on_a_random_shape(seed):
    draw = random.Random(seed)
    n, k = draw.choice([(4200, 2520), (2304, 1024), (1001, 333), (768, 4096)])
    problem = Problem(n, k, **draw.choice(list(RECIPES.values())))
    legal = legal_configs(problem, DEVICE)
    kernel = draw.choice([config.kernel for config in legal if config.kernel != "scaled_mm"])
    layer = Layer(problem, draw.choice([config for config in legal if config.kernel == kernel]))
    for m in (draw.randint(1, 20), draw.randint(21, 2100)):
        run_between_guards(layer, m)


@pytest.fixture
def poisoned_scratch(monkeypatch):
    def poisoning(allocate):
        def poisoned(*args, **kwargs):
            scratch = allocate(*args, **kwargs)
            scratch.view(torch.uint8).fill_(random.choice([0x01, 0x7F, 0xFF]))
            return scratch

        return poisoned

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
    monkeypatch.setattr(launch_cache, "new_empty", lambda device: poisoning(internals.new_empty(device)))
    runner_for.cache_clear()  # a cached launch keeps the allocator that it was made with
    yield
    runner_for.cache_clear()


def assert_repeats_exactly(layer, m):
    x = layer.input(m)
    first = layer(x)
    layer.assert_right(first, x)
    assert all(torch.equal(layer(x), first) for _ in range(1 if INTERPRETED else 100))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("split_k", FAMILIES["swapped"].parameters["split_k"])
def test_split_k_repeats_exactly(recipe, split_k, poisoned_scratch):
    problem = Problem(130, 1368, **RECIPES[recipe], bias=True)
    config = Config.of("swapped", **runnable(problem)["swapped"].params | {"split_k": split_k})
    assert_repeats_exactly(Layer(problem, config), 19)


@needs_gpu
@pytest.mark.parametrize(("problem", "config"), cases(1000, 1368, ["rowwise", "blockwise"], bias=True))
def test_every_kernel_repeats_exactly(problem, config, poisoned_scratch):
    assert_repeats_exactly(Layer(problem, config), 200)


@pytest.mark.parametrize(("problem", "config"), cases(16 if INTERPRETED else 144, 512, bias=True))
def test_views_give_what_a_contiguous_copy_gives(problem, config):
    layer = Layer(problem, config)
    x = layer.input(12)
    views = [
        x[:4].t().contiguous().t(),
        x[::3],
        x.repeat_interleave(2, 1)[:4, ::2],
        x[:1].expand(4, -1),
        x.flatten()[1 : 1 + 4 * 512].view(4, 512),
        x[0],
        x[:4].view(2, 2, 512).transpose(0, 1),
        x[:4].view(2, 1, 2, 512),
    ]
    for view in views:
        y = layer(view)
        assert y.shape == (*view.shape[:-1], problem.n)
        rows = view.reshape(-1, 512).clone(memory_format=torch.contiguous_format)
        assert torch.equal(y.view(-1, problem.n), layer(rows))


@pytest.mark.parametrize(("problem", "config"), cases(144, 512, ["rowwise"]))
def test_no_rows_launch_nothing(problem, config, monkeypatch):
    layer = Layer(problem, config)
    monkeypatch.setattr(Launcher, "__call__", lambda *args: pytest.fail("a kernel was launched"))
    assert layer(torch.empty(3, 0, 512, dtype=layer.dtype, device=WHERE)).shape == (3, 0, 144)


@needs_gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_last_rows_are_right_past_two_billion_elements(recipe):
    m = 65_600
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GB of free GPU memory")
    for n, k in ((32768, 128), (16, 32768)):
        problem = Problem(n, k, **RECIPES[recipe])
        x = torch.empty(m, k, dtype=torch.bfloat16, device="cuda").uniform_(-1, 1)
        x[-1, 0] = 2  # so that a scale for the whole tensor is also that of the last rows
        for config in runnable(problem).values():
            if config.params.get("split_k", 1) > 1 and n > k:
                continue  # its partial sums would take 32 GB
            layer = Layer(problem, config)
            layer.assert_right(layer(x)[-100:].clone(), x[-100:], 0.02)
        del x
        torch.cuda.empty_cache()
