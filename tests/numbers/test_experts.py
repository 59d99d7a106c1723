"""The kernels for routed experts, on awkward routings, shapes and values, in both recipes and in 16 bits."""

import random
from dataclasses import replace

import pytest
import torch

from autotune.runtime import experts as runtime
from autotune.runtime.experts_harness import ExpertsData, ExpertsHarness
from autotune.runtime.experts_runner import ExpertsRunner
from autotune_kernels import experts_reference as reference
from autotune_kernels.config import BF16
from autotune_kernels.experts_plans import Routing
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.legality import legal_configs
from autotune_kernels.operations.experts_check import ExpectedExperts, random_routing, random_weights
from kernel_cases import expert_configs_for
from rig import DEVICE, INTERPRETED, ON_GPU, WHERE, needs_gpu, needs_kernels, randn, worst_row_error

pytestmark = [needs_kernels, pytest.mark.usefixtures("poisoned_scratch")]
GUARD = 4096
SMALL = (4, 2, 192, 128) if INTERPRETED else (16, 4, 1216, 384)


def cases(*sizes, recipes=("rowwise", "blockwise"), interpret=("gemv", "swapped", "tiled"), **fields):
    """The interpreter is slow, so it runs only the kernels whose names begin as one in `interpret` does."""
    problems = [ExpertsProblem(*sizes, recipe, **fields) for recipe in recipes]
    return [
        pytest.param(problem, config, id=f"{'x'.join(map(str, sizes))}-{problem.recipe}-{name}")
        for problem in problems
        for name, config in expert_configs_for(
            problem, DEVICE, ON_GPU and DEVICE.has_dependent_launch
        ).items()
        if not INTERPRETED or name.startswith(interpret)
    ]


every_kernel = pytest.mark.parametrize(("problem", "config"), cases(*SMALL))
one_recipe = pytest.mark.parametrize(
    ("problem", "config"), cases(*SMALL, recipes=["blockwise"], interpret=("gemv", "swapped"))
)


class Layer:
    def __init__(self, problem, config, fp8=True, weights=None):
        self.problem, self.dtype = problem, getattr(torch, problem.dtype)
        self.weights = weights or random_weights(problem, WHERE)
        if not fp8:
            self.weights = reference.dequantize_experts(self.weights, self.dtype)
        self.rounds = fp8 and config.kernel != "experts_gemv"
        self.runner = ExpertsRunner((config,), problem, DEVICE, fp8)

    def input(self, m, skew=1.0):
        return randn(m, self.problem.hidden, self.dtype), random_routing(self.problem, m, skew, WHERE)

    def __call__(self, x, routing):
        """It also checks that nothing is stored before or after the output."""
        memory = torch.full((x.numel() + 2 * GUARD,), 7.0, dtype=self.dtype, device=WHERE)
        y = self.runner(x, routing, self.weights, memory[GUARD:-GUARD].view(x.shape))
        assert (memory[:GUARD] == 7).all() and (memory[-GUARD:] == 7).all()
        return y

    def assert_right(self, x, routing, y=None):
        y = self(x, routing) if y is None else y
        expected = ExpectedExperts(x, routing, self.weights, self.rounds)
        assert expected.fault_in(y, slack=0.75 if self.rounds else 0.25) is None
        return y


def tokens(config):
    """Enough that an expert which gets them all has a whole tile and a part of one."""
    return config.params.get("block_m", 0) + 3


@every_kernel
def test_skewed_routing(problem, config):
    layer = Layer(problem, config)
    layer.assert_right(*layer.input(tokens(config) if INTERPRETED else 9 * tokens(config)))


@one_recipe
def test_every_slot_names_one_expert(problem, config):
    layer = Layer(problem, config)
    x, routing = layer.input(tokens(config))
    layer.assert_right(x, routing._replace(ids=torch.full_like(routing.ids, problem.experts - 1)))


@one_recipe
def test_a_slot_that_names_no_expert_here_adds_nothing_whatever_its_weight(problem, config):
    layer = Layer(problem, config)
    x, (ids, weights, _) = layer.input(3)
    ids = ids.long()
    ids[0], ids[1, 0], ids[2, 1] = -1, problem.experts, 2**32 + 1
    weights[0, 0] = weights[1, 0] = float("nan")
    assert not layer.assert_right(x, Routing(ids, weights.bfloat16()))[0].any()
    assert not layer(x, Routing(torch.full_like(ids, -1), weights.bfloat16())).any()


@one_recipe
def test_a_map_gives_the_place_of_each_of_this_rank_s_experts(problem, config):
    layer = Layer(replace(problem, ep=2), config)
    x, routing = layer.input(4)
    places = torch.randperm(2 * problem.experts, device=WHERE).int() - problem.experts
    routing.ids[0, :2] = torch.stack([places.argmax(), torch.tensor(len(places), device=WHERE)])
    layer.assert_right(x, routing._replace(expert_map=places.clamp_min(-1)))


@pytest.mark.parametrize(("dtype", "fp8"), [("bfloat16", True), ("float16", False)])
@pytest.mark.parametrize(
    ("problem", "config"),
    [
        *cases(3, 6, 72, 200, recipes=["rowwise"], interpret=("gemv",), ep=4),
        *cases(2, 3, 272, 256, recipes=["blockwise"], interpret=("gemv",), ep=2),
        *cases(8, 1, 32, 20, recipes=["rowwise"], interpret=("gemv",), ep=2),
        *cases(4, 8, 7168, 2048, interpret=(), ep=8),
    ],
)
def test_a_token_may_have_none_some_or_all_of_its_slots_on_this_rank(problem, config, dtype, fp8):
    if config.kernel == "experts_hopper" and not fp8:
        pytest.skip("it takes only FP8")
    layer = Layer(replace(problem, dtype=dtype), config, fp8)
    x, routing = layer.input(5)
    routing.ids[:3] = -1
    routing.ids[1, -1] = problem.experts - 1
    routing.ids[2] = torch.arange(problem.top_k) % problem.experts
    routing.weights[0] = float("nan")
    assert not layer.assert_right(x, routing)[0].any()


@pytest.mark.parametrize(
    ("problem", "config"),
    [
        *cases(8, 10, 72, 96, recipes=["rowwise"]),
        *cases(129, 6, 48, 176, recipes=["rowwise"], interpret=("gemv", "swapped")),
        *cases(512, 1, 32, 20, recipes=["rowwise"], interpret=("gemv",)),
        *cases(2, 1, 130, 1408, recipes=["rowwise"], interpret=("swapped",)),
        *cases(3, 3, 272, 256, recipes=["blockwise"]),
        *cases(512, 10, 2048, 512, interpret=()),
        *cases(64, 6, 2048, 1408, interpret=()),
    ],
)
def test_odd_sizes(problem, config):
    layer = Layer(problem, config)
    for m in (1,) if INTERPRETED else (1, 7, 700):
        layer.assert_right(*layer.input(m))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(("problem", "config"), cases(2, 2, 72, 96, recipes=["rowwise"]))
def test_weights_in_16_bits(problem, config, dtype):
    if config.kernel == "experts_hopper":
        pytest.skip("it takes only FP8")
    layer = Layer(replace(problem, dtype=dtype), config, fp8=False)
    layer.assert_right(*layer.input(2))


@one_recipe
def test_a_bad_token_spoils_no_other_and_a_zero_one_gives_zeros(problem, config):
    layer = Layer(problem, config)
    x, routing = layer.input(4)
    x[0] = 0
    clean = layer(x, routing)
    x[1, 5], x[2, 130] = float("nan"), float("inf")
    y = layer(x, routing)
    assert not y[0].any() and torch.equal(y[3], clean[3])
    assert not y[1].isfinite().any() and not y[2].isfinite().any()


@one_recipe
def test_large_and_small_values(problem, config):
    layer = Layer(problem, config)
    x, routing = layer.input(3)
    x *= torch.tensor([[1e-6], [449], [1e6]], device=WHERE)
    want = reference.routed_experts(x, *routing[:2], layer.weights, round_to_fp8=layer.rounds)
    assert worst_row_error(layer(x, routing), want) < 0.06


@one_recipe
def test_the_result_may_overwrite_the_input(problem, config):
    layer = Layer(problem, config)
    x, routing = layer.input(2)
    y = x.clone()
    layer.assert_right(x, routing, layer.runner(y, routing, layer.weights, y))


@pytest.mark.parametrize("m", [0, 1, 20])
def test_the_function_runs_the_default_on_views_of_any_rank(m):
    problem = ExpertsProblem(2, 2, 64, 128, "blockwise")
    weights, x = random_weights(problem, WHERE), randn(2 * m, 65)[::2, 1:]
    ids, shares = torch.randint(2, (2, m), device=WHERE).T, torch.rand(m, 4, device=WHERE)[:, ::2]
    y = runtime.routed_experts(x[None], ids[None], shares[None], weights)
    assert y.shape == (1, m, 64)
    assert not m or ExpectedExperts(x, Routing(ids, shares), weights, m > 1).fault_in(y[0]) is None


def test_the_tuner_s_check_passes_right_output_and_no_other(monkeypatch):
    monkeypatch.setattr(ExpertsHarness, "where", WHERE)
    problem = ExpertsProblem(4, 2, 64, 128, "blockwise", ep=2)
    harness = ExpertsHarness(problem, DEVICE, copies=2)
    for config in (BF16, expert_configs_for(problem, DEVICE, pdl=False)["swapped"]):
        call = harness.call(config, 9)
        other_routing, y = call(0), call(1)
        assert harness.fault_in(y, config) is None
        assert harness.fault_in(other_routing, config) and harness.fault_in(y * 1.03, config)
        y[y.float().norm(dim=1).argmax(), 0] = float("nan")
        assert harness.fault_in(y, config)


def test_values_of_m_that_take_turns_keep_their_routings_and_references():
    data = ExpertsData(ExpertsProblem(8, 2, 16, 16), copies=1, device=WHERE)

    def turn(m):
        ids = data.call(lambda x, routing, weights: routing.ids, m, data.copies)(0)
        return ids, data.expected(True)

    (ids, first), (_, other) = turn(9), turn(5)
    assert turn(9)[1] is first
    data.release()
    again, anew = turn(9)
    assert torch.equal(again, ids) and anew is not first and turn(5)[1] is other


@needs_gpu
@every_kernel
def test_the_same_input_gives_the_same_bits(problem, config):
    layer = Layer(problem, config)
    x, routing = layer.input(1000)
    first = layer.assert_right(x, routing)
    assert all(torch.equal(layer.runner(x, routing, layer.weights), first) for _ in range(100))


@needs_gpu
@every_kernel
def test_a_graph_is_replayed_with_another_routing(problem, config):
    layer = Layer(problem, config)
    x, routing = layer.input(300, skew=0)
    layer.runner(x, routing, layer.weights)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer.runner(x, routing, layer.weights)
    for skew in (3, 0, 1):
        routing.ids.copy_(layer.input(300, skew)[1].ids)
        graph.replay()
        layer.assert_right(x, routing, y)


@needs_gpu
@pytest.mark.parametrize(("problem", "config"), cases(300, 2, 4096, 2048, interpret=()))
def test_the_last_expert_of_more_than_2_31_weights(problem, config):
    few = random_weights(replace(problem, experts=2), WHERE)
    many = few._make(torch.zeros(problem.experts, *t.shape[1:], dtype=t.dtype, device=WHERE) for t in few)
    for whole, last in zip(many, few, strict=True):
        whole[-2:] = last
    layer = Layer(problem, config, weights=many)
    x, routing = layer.input(3)
    layer.assert_right(x, routing._replace(ids=routing.ids % 2 + problem.experts - 2))


@needs_gpu
@pytest.mark.parametrize(("problem", "config"), cases(8, 8, 8192, 128, recipes=["blockwise"], interpret=()))
def test_the_last_token_of_more_than_2_31_outputs(problem, config):
    layer = Layer(problem, config)
    x, routing = layer.input(33000)
    y = layer(x, routing)
    layer.assert_right(x[-64:], Routing(routing.ids[-64:], routing.weights[-64:]), y[-64:])


@needs_gpu
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_a_sample_of_the_legal_configs(recipe):
    problem = ExpertsProblem(*SMALL, recipe)
    weights, legal = random_weights(problem, WHERE), legal_configs(problem, DEVICE)
    for kernel in {config.kernel for config in legal}:
        for config in random.Random(0).sample([c for c in legal if c.kernel == kernel], 4):
            layer = Layer(problem, config, weights=weights)
            layer.assert_right(*layer.input(333))
