"""`routed_experts`, the function under `Experts` and the engines' plug-ins, and its dispatch."""

import pytest
import torch

import autotune
from autotune import AutotuneError, AutotuneWarning, InputError
from autotune.runtime import experts_runner
from autotune.runtime.experts import routed_experts, warm_up
from autotune_kernels.config import Config, Params
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.experts_reference import ExpertWeights, quantize_experts
from autotune_kernels.operations.experts import default_experts
from fused_winners import winner_of
from layers.moe import SHAPE, TOP_K, expected, routed, stacks
from layers.tiny import error, same_bits


@pytest.fixture
def pair():
    return ExpertWeights(*stacks())


@pytest.fixture
def fp8(pair):
    return quantize_experts(*pair[:2], "rowwise")


@pytest.fixture(params=["gpu", "cpu"])
def anywhere(request, gpu):
    if request.param == "cpu":
        gpu.device = None


def test_any_layout_of_the_inputs_gives_the_same_result(anywhere, pair, fp8):
    call = routed(6)
    want = routed_experts(*call, fp8)
    assert error(want, expected(*pair[:2], *call)) < 0.1
    assert same_bits(routed_experts(*(t.T.contiguous().T for t in call), fp8), want)
    assert same_bits(routed_experts(*(t.unflatten(0, (2, 3)) for t in call), fp8), want.unflatten(0, (2, 3)))
    assert error(routed_experts(*(t[1] for t in call), fp8), want[1]) < 0.01


def test_no_tokens_launch_nothing(gpu, fp8):
    assert routed_experts(*routed(0), fp8).shape == (0, 128) and not gpu.routed


def test_out_may_be_strided_or_the_input(anywhere, fp8):
    x, ids, weights = routed(5)
    want = routed_experts(x, ids, weights, fp8)
    for out in (torch.empty_like(x), x.new_empty(128, 5).T, x.new_empty(641)[1:].view(5, 128), x):
        assert routed_experts(x, ids, weights, fp8, out=out) is out and same_bits(out, want)


def test_ids_that_name_no_expert_here_add_nothing(anywhere, pair):
    x, _, weights = routed(4)
    ids, table = torch.tensor([[0, 5], [-1, 6], [1, 2], [4, 3]]), torch.tensor([-1, 3, -1, 0, 1, 2])
    local = torch.tensor([[-1, 2], [-1, -1], [3, -1], [1, 0]])
    assert error(routed_experts(x, ids, weights, pair), expected(*pair[:2], x, ids, weights)) < 0.01
    y = routed_experts(x, ids, weights, pair, expert_map=table, ep=2)
    assert error(y, expected(*pair[:2], x, local, weights)) < 0.01 and not y[1].any()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("x", lambda x: x[:, :64], r"x must be \[3, 128\]"),
        ("x", lambda x: x.float(), "bfloat16 or float16"),
        ("x", lambda x: None, "x"),
        ("ids", lambda ids: ids.float(), "int32 or int64"),
        ("ids", lambda ids: ids[:2], r"ids must be \[3, 2\]"),
        ("ids", lambda ids: ids.to("meta"), "on meta"),
        ("weights", lambda weights: weights.double(), "weights must be float32"),
        ("weights", lambda weights: weights[:, :1], r"weights must be \[3, 2\]"),
        ("experts", lambda fp8: fp8._replace(gate_up=fp8.gate_up[:3]), "gate_up must be"),
        ("experts", lambda fp8: fp8._replace(down=fp8.down.mT), "contiguous"),
        ("experts", lambda fp8: fp8._replace(down_scale=fp8.down_scale.half()), "down_scale must be"),
        ("experts", lambda fp8: fp8._replace(gate_up_scale=None), "gate_up_scale"),
        ("experts", lambda fp8: ExpertWeights(*stacks(), *fp8[2:]), "take no scales"),
        ("high_precision", lambda _: ExpertWeights(*stacks(dtype=torch.float16)), "gate_up in 16 bits"),
        ("expert_map", lambda _: torch.zeros(4), "expert_map must list"),
        ("expert_map", lambda _: torch.zeros(2, 2).long(), r"expert_map must be \[4\]"),
        ("out", lambda _: torch.zeros(3, 128), "out must be"),
        ("ep", lambda _: 0, "ep must be"),
    ],
)
def test_bad_arguments_reach_no_kernel(gpu, fp8, name, change, message):
    arguments = dict(zip(("x", "ids", "weights", "experts"), (*routed(3), fp8), strict=True))
    with pytest.raises(InputError, match=message):
        routed_experts(**arguments | {name: change(arguments.get(name))})
    assert not gpu.routed


def test_gradients_reach_the_input_and_the_router(gpu, pair, fp8):
    x, ids, weights = routed(5)
    inputs, grad = (x.requires_grad_(), weights.requires_grad_()), torch.randn(5, 128)
    got = torch.autograd.grad(routed_experts(x, ids, weights, fp8).float(), inputs, grad)
    want = torch.autograd.grad(expected(*pair[:2], x, ids, weights), inputs, grad)
    assert all(error(a, b) < 0.1 for a, b in zip(got, want, strict=True))


def in_fp8(gpu, *weights):
    """At M of 1, 5 and 40."""
    found = []
    for m in (1, 5, 40):
        routed_experts(*routed(m), *weights)
        found.append(gpu.routed[-1][1])
    return found


def test_bf16_runs_where_it_won_if_there_are_16_bit_weights(gpu, pair, fp8):
    gpu.tune_experts(SHAPE, few=50.0)
    assert in_fp8(gpu, fp8, pair) == [True, False, True]
    assert in_fp8(gpu, fp8) == [True] * 3 and in_fp8(gpu, pair) == [False] * 3


def test_a_capture_runs_what_an_eager_call_did_and_compiles_nothing(gpu, pair, fp8):
    gpu.tune_experts(SHAPE, few=50.0)
    eagerly = in_fp8(gpu, fp8, pair)
    compiled, gpu.capturing = len(gpu.compiled), True
    assert in_fp8(gpu, fp8, pair) == eagerly and len(gpu.compiled) == compiled


def test_the_warm_up_covers_every_m(gpu, pair, fp8):
    gpu.tune_experts(SHAPE, few=50.0)
    warm_up(TOP_K, fp8, pair, id_dtype=torch.int64)
    compiled = len(gpu.compiled)
    for m in (1, 2, 3, 9, 16, 17, 100, 1000, 5000):
        routed_experts(*routed(m), fp8, pair)
    assert len(gpu.compiled) == compiled


def test_new_winners_serve_after_a_reload(gpu, pair, fp8):
    assert in_fp8(gpu, fp8, pair) == [False] * 3  # too small for FP8 to be the default
    gpu.tune_experts(SHAPE)
    assert in_fp8(gpu, fp8, pair) == [True] * 3


def test_strict_mode_runs_only_what_is_tuned(gpu, fp8, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_STRICT", "1")
    autotune.reload()
    with pytest.raises(AutotuneError, match="not tuned at every M"):
        routed_experts(*routed(1), fp8)
    gpu.tune_experts(SHAPE)
    assert in_fp8(gpu, fp8) == [True] * 3


def test_disabled_it_launches_no_fp8_kernel(gpu, pair, fp8, monkeypatch):
    gpu.tune_experts(SHAPE)
    monkeypatch.setenv("AUTOTUNE_DISABLE", "1")
    autotune.reload()
    assert in_fp8(gpu, fp8, pair) == [False] * 3
    gpu.routed.clear()
    assert (
        error(routed_experts(*(call := routed(3)), fp8), expected(*pair[:2], *call)) < 0.1 and not gpu.routed
    )


def test_a_winner_that_fails_gives_way_with_one_warning(gpu, pair, fp8, monkeypatch):
    problem = ExpertsProblem(*SHAPE)
    default = default_experts(problem, 16, gpu.device)
    winner = Config(default.kernel, Params(dict(default.params) | {"stages": 2}))
    gpu.store(winner_of(problem, winner, (9, 16)))

    def make_plan(config, *rest):
        if config == winner:
            raise RuntimeError("the compiler failed")
        return gpu.make_experts_plan(config, *rest)

    monkeypatch.setattr(experts_runner, "make_experts_plan", make_plan)
    with pytest.warns(AutotuneWarning, match="does not work here") as warned:
        for call in (routed(16), routed(12)):
            assert error(routed_experts(*call, fp8), expected(*pair[:2], *call)) < 0.1
    assert len(warned) == 1 and gpu.compiled == [(default, problem)]


def test_untuned_only_fp8_runs_the_hopper_kernel_and_only_if_it_works(gpu, pair, fp8, monkeypatch):
    call = routed(512)
    for weights in (fp8, pair):
        routed_experts(*call, weights)
    assert gpu.routed == [("experts_hopper", True), ("experts_tiled", False)]

    def make_plan(config, *rest):
        if config.kernel == "experts_hopper":
            raise ImportError("no Gluon")
        return gpu.make_experts_plan(config, *rest)

    monkeypatch.setattr(experts_runner, "make_experts_plan", make_plan)
    x, ids, shares = call
    with pytest.warns(AutotuneWarning, match="experts_hopper kernel does not work here"):
        routed_experts(x, ids, shares.half(), fp8)  # another dtype, so it compiles again
    assert gpu.routed[-1] == ("experts_tiled", True)


def test_with_no_kernel_left_the_compilers_error_is_raised(gpu, fp8):
    gpu.broken = lambda problem: True
    with pytest.raises(RuntimeError, match="the compiler failed"):
        routed_experts(*routed(1), fp8)
