"""The `experts_hopper` family in the simulator: all its launches, on awkward shapes and routings."""

from dataclasses import replace

import pytest
import torch

from autotune_kernels import experts_reference as reference
from autotune_kernels.config import Config
from autotune_kernels.device import SHORT_NAMES
from autotune_kernels.experts_plans import Routing, make_experts_plan
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.experts_reference import ExpertWeights
from autotune_kernels.operations.experts_check import random_routing, random_weights
from rig import randn, worst_row_error
from simulated.machine import KernelFault
from simulated.simulator import Simulator

# With three SMs, each program has several tiles.
DEVICE = replace(SHORT_NAMES["h100"], sm_count=3)
SHORT = {"block_m": 64, "down_block_n": 128, "stages": 3, "down_stages": 8}
TALL = {"block_m": 128, "down_block_n": 256, "stages": 4, "down_stages": 3}
CONFIGS = {
    "short": SHORT,
    "short-wide": SHORT | {"down_block_n": 256, "stages": 5, "down_stages": 4},
    "tall": TALL | {"down_block_n": 128, "stages": 3, "down_stages": 5},
    "tall-wide": TALL,
}


class Layer:
    def __init__(self, problem, params=TALL, weights=None):
        torch.manual_seed(0)
        self.problem, self.dtype = problem, getattr(torch, problem.dtype)
        self.plan = make_experts_plan(Config.of("experts_hopper", **params, pdl=1), problem, DEVICE)
        self.weights = weights or random_weights(problem, "cpu")

    def input(self, m):
        return randn(m, self.problem.hidden, self.dtype).cpu()

    def route(self, m):
        return random_routing(self.problem, m, 0, "cpu")

    def __call__(self, x, routing, simulator=None):
        with (simulator or Simulator()).running(x, routing.ids, routing.weights):
            y = x.new_empty(x.shape)
            self.plan(x, routing, self.weights, y)
        return y

    def assert_right(self, y, x, routing):
        ids = reference.local_ids(routing.ids, self.problem.experts, routing.expert_map)
        want = reference.routed_experts(x, ids, routing.weights, self.weights, round_to_fp8=True)
        # A hidden value that is nearly halfway between two of FP8's may round either way.
        assert worst_row_error(y, want) < 0.02

    def check(self, routing, simulator=None):
        x = self.input(len(routing.ids))
        self.assert_right(self(x, routing, simulator), x, routing)


@pytest.mark.parametrize(("recipe", "width"), [("rowwise", 176), ("blockwise", 256)])
@pytest.mark.parametrize("name", CONFIGS)
def test_full_ragged_and_empty_experts_are_right(name, recipe, width):
    layer = Layer(ExpertsProblem(6, 2, 400, width, recipe), CONFIGS[name])
    # -1 and 6 name no expert.
    rows = {0: 129, 2: 64, 3: 1, 5: 66, -1: 15, 6: 5}
    ids = torch.tensor(list(rows)).repeat_interleave(torch.tensor(list(rows.values())))
    routing = layer.route(140)._replace(ids=ids[torch.randperm(280)].view(140, 2))
    layer.check(routing, Simulator(seed=name + recipe))


@pytest.mark.parametrize(
    ("problem", "m"),
    [
        (ExpertsProblem(8, 6, 80, 1408), 1),
        (ExpertsProblem(129, 10, 80, 96, dtype="float16"), 4),
        (ExpertsProblem(512, 1, 16, 16), 20),
    ],
    ids=["wide", "129-experts", "512-experts"],
)
def test_odd_shapes_are_right(problem, m):
    layer = Layer(problem)
    layer.check(layer.route(m))


def test_one_plan_serves_every_routing():
    layer = Layer(ExpertsProblem(4, 1, 144, 96), SHORT)
    ids, weights, _ = layer.route(70)
    layer.check(Routing(torch.full_like(ids, 3), weights))
    layer.check(Routing(torch.full_like(ids, -1), weights))
    layer.check(Routing(ids * 2, weights, expert_map=torch.tensor([3, 2, -1, 1, 0])))


def test_a_token_depends_on_neither_the_schedule_nor_a_nan_beside_it():
    layer = Layer(ExpertsProblem(3, 2, 272, 128, "blockwise"))
    x, routing = layer.input(9), layer.route(9)
    clean = layer(x, routing, Simulator(seed=1))
    x[-1, 5] = torch.nan
    y = layer(x, routing, Simulator(seed=2))
    assert torch.equal(y[:-1], clean[:-1])
    assert y[-1].isnan().all()


def test_the_last_expert_is_right_past_two_billion_weights():
    problem = ExpertsProblem(1025, 1, 2048, 1024, "blockwise")
    last = random_weights(replace(problem, experts=1), "cpu")
    # The other experts' pages are never touched, so they take no memory.
    weights = ExpertWeights(*(part.new_empty(problem.experts, *part.shape[1:]) for part in last))
    for stack, part in zip(weights, last, strict=True):
        stack[-1:] = part
    Layer(problem, SHORT, weights).check(Routing(torch.tensor([[1024]]), torch.ones(1, 1)))


FAULTS = {
    "no proxy fence": ("fence_async_shared()", "pass", "no proxy fence between a cp.async"),
    "no arrival for TMA": ("32 * PRODUCER_WARPS + 1", "32 * PRODUCER_WARPS", "wrong count"),
    "a row too many": ("gl.minimum(row, end_row - 1)", "gl.minimum(row, end_row)", "out of bounds"),
}


@pytest.mark.parametrize(("old", "new", "report"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_found(old, new, report):
    layer = Layer(ExpertsProblem(2, 1, 144, 96))
    with pytest.raises(KernelFault, match=report):
        layer.check(layer.route(3), Simulator(edits=[(old, new)]))
