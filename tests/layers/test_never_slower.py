"""`convert` weighs FP8 against staying in BF16, over the values of M that a layer will run."""

import copy
import json

import pytest
import torch

import autotune
from autotune._resolve import precedence
from autotune._resolve.dispatch_table import eager_without_margin
from autotune.runtime import runner
from autotune_kernels.problem import Problem
from autotune_kernels.reference import Quantized
from layers.tiny import IDS, LLAMA_SHAPES, Mlp, causal_lm, reasons, rows, same_state, stack, weights
from lookup import samples

SQUARE = (128, 128)


@pytest.fixture
def wins_at_one(gpu):
    """BF16 takes 40 us at every M."""
    gpu.tune(SQUARE, one=20.0, few=50.0, many=50.0)


@pytest.mark.parametrize(("few", "expected"), [(41.0, "fp8"), (41.5, "bf16")])
def test_a_default_accepts_a_loss_of_three_percent_at_most(gpu, few, expected):
    gpu.tune(SQUARE, few=few)
    assert weights(autotune.convert(stack(SQUARE))) == [expected]


def test_a_layer_that_stays_in_bf16_is_exact_at_every_m_and_says_why(gpu, wins_at_one):
    model = stack(SQUARE)
    plain = copy.deepcopy(model)
    summary = autotune.convert(model)
    assert "would lose over 3%" in reasons(summary)["0"] and "graph: FP8 would win at M=1\n" in str(summary)
    for twin in (model, copy.deepcopy(model), copy.deepcopy(model).half().bfloat16()):
        assert twin[0].weight_fp8 is None
    assert all(torch.equal(model(x), plain(x)) for x in (rows(1), rows(8))) and gpu.launched == []


def test_a_loss_that_was_never_timed_is_not_accepted(gpu):
    gpu.tune(SQUARE, modes=["graph"])
    assert weights(autotune.convert(stack(SQUARE))) == ["bf16"]
    assert weights(autotune.convert(stack(SQUARE), mode="graph")) == ["fp8"]


def test_room_that_other_layers_make_goes_to_the_layer_that_fp8_helps_most(gpu):
    gpu.tune((2048, 128))
    gpu.tune(SQUARE, one=35.0, few=50.0, many=50.0)
    gpu.tune((64, 256), one=10.0, few=50.0, many=50.0)
    summary = autotune.convert(stack((2048, 128), SQUARE, (64, 256)))
    assert weights(summary) == ["fp8", "bf16", "both"] and "slower than BF16" not in str(summary)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"m": [1]}, "fp8"),
        ({"m": [1, 8]}, "bf16"),
        ({"m": [1, 8], "memory_budget": 0.6}, "fp8"),
        ({"m": [1, 8], "memory_budget": 2}, "both"),
        ({"m": [8, 300], "memory_budget": 0.5}, "bf16"),
        ({"samples": rows(1)}, "fp8"),
        ({"samples": [rows(1), rows(8)]}, "bf16"),
        ({"samples": rows(8), "memory_budget": 2}, "bf16"),
        ({"samples": rows(8), "m": [1]}, "fp8"),
    ],
)
def test_only_the_m_that_are_named_or_sampled_count(wins_at_one, options, expected):
    assert weights(autotune.convert(stack(SQUARE), **options)) == [expected]


@pytest.mark.parametrize(("n", "calls", "expected"), [(128, 2, "fp8"), (128, 9, "bf16"), (64, 1, "bf16")])
def test_recorded_calls_are_weighed_by_their_number(wins_at_one, tmp_path, n, calls, expected):
    shapes = [{"n": n, "k": 128, "m": m, "calls": count} for m, count in ((1, 1), (8, calls))]
    path = tmp_path / "traffic.json"
    path.write_text(json.dumps({"format": "fp8-autotune-traffic", "version": 1, "shapes": shapes}))
    assert weights(autotune.convert(stack(SQUARE), traffic=path)) == [expected]


def test_a_decoders_sample_stands_for_its_decode_steps_too(gpu):
    gpu.tune(*LLAMA_SHAPES, one=50.0)
    assert set(weights(autotune.convert(causal_lm(), samples=IDS))) == {"bf16", None}
    assert set(weights(autotune.convert(causal_lm().model, samples=IDS))) == {"fp8"}


def test_the_decision_is_saved(gpu, wins_at_one, tmp_path):
    gpu.tune((256, 128))
    source, model = stack(SQUARE, (256, 128)), stack(SQUARE, (256, 128))
    assert weights(autotune.convert(source)) == ["bf16", "fp8"]
    autotune.save(source, tmp_path)
    assert weights(autotune.load(model, tmp_path)) == ["bf16", "fp8"] and same_state(model, source)


@pytest.fixture
def winner_fails(gpu, monkeypatch):
    """The winner above M = 16 does not compile. The next config does, and is not known to beat BF16."""
    gpu.tune(SQUARE)
    winner = autotune.lookup(32, *SQUARE, gpu="h100")

    def make_plan(config, *args):
        if (config.kernel, config.params) == (winner.kernel, winner.config):
            raise RuntimeError("the compiler failed")
        return gpu.make_plan(config, *args)

    monkeypatch.setattr(runner, "make_plan", make_plan)
    with pytest.warns(autotune.AutotuneWarning, match="does not work here"):
        yield


@pytest.mark.parametrize("drop_in", [False, True])
@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "bf16"), ({"memory_budget": 2}, "both"), ({"memory_budget": 0.6}, "fp8"), ({"m": [1]}, "fp8")],
)
def test_a_winner_that_does_not_compile_is_not_counted_on(winner_fails, options, expected, drop_in):
    model, x = stack(SQUARE, SQUARE), rows(32)
    want = model(x)
    summary = autotune.convert(model, drop_in=drop_in, **options)
    assert weights(summary) == [expected] * 2 and torch.equal(model(x), want) == (expected != "fp8")
    assert ("does not compile" in reasons(summary)["1"]) == ("m" not in options)
    assert "would win" not in str(summary)


@pytest.mark.parametrize("drop_in", [False, True])
@pytest.mark.parametrize(("budget", "expected"), [(None, "bf16"), (2, "both")])
def test_a_winner_that_fails_only_in_the_fused_mlp_is_not_counted_on(
    gpu, monkeypatch, budget, expected, drop_in
):
    def make_plan(config, *args):
        def plan(x, *rest):
            if isinstance(x, Quantized) and (config.kernel, config.params) == (winner.kernel, winner.config):
                raise RuntimeError("the compiler failed")
            run(x, *rest)

        run = gpu.make_plan(config, *args)
        return plan

    gpu.tune((128, 256))
    winner, model, x = autotune.lookup(32, 128, 256, gpu="h100"), Mlp(), rows(32)
    want = model(x)
    monkeypatch.setattr(runner, "make_plan", make_plan)
    with pytest.warns(autotune.AutotuneWarning, match="does not work here"):
        summary = autotune.convert(
            model, filter=lambda name, layer: name == "down", memory_budget=budget, drop_in=drop_in
        )
    assert weights(summary)[-1] == expected and torch.equal(model(x), want)


@pytest.mark.parametrize("then", ["nothing", "pickle", "move"])
def test_bf16_serves_for_a_failed_winner_while_the_layer_holds_that_weight(gpu, winner_fails, then):
    gpu.forget_winners()
    gpu.tune(SQUARE, one=50.0)
    source, x = stack(SQUARE)[0], rows(32)
    layer = autotune.Linear.from_linear(source)
    gpu.forget_winners()
    gpu.tune(SQUARE)
    layer.bias = source.bias  # which looks the choices up again, and drops no copy
    layer = copy.deepcopy(layer) if then == "pickle" else layer.cpu() if then == "move" else layer
    layer(x)
    gpu.launched.clear()
    y = layer(x)
    assert (layer.weight is None) == bool(gpu.launched) == (not torch.equal(y, source(x))) == (then == "move")


def store_one_loss(gpu, bucket, fp8_us, mode="graph"):
    """FP8 wins everywhere, except that BF16, at 40 us, was chosen in this bucket and mode."""
    gpu.tune(SQUARE)
    best = samples.pick(fp8_us, m=bucket[1], problem=Problem(*SQUARE))
    gpu.store(samples.winner(fp8_us, bucket, n=128, k=128, best=best, beats_baseline=False, mode=mode))


@pytest.mark.parametrize(
    ("bucket", "fp8_us", "m", "expected"),
    [
        ((2049, 4096), 39.5, [1, 2049], "bf16"),
        ((2049, 4096), 39.5, None, "bf16"),
        ((2049, 4096), 39.5, [1, 4096], "fp8"),
        ((2049, 4096), 39.5, [1, 2048], "fp8"),
        ((65, 128), 39.5, None, "fp8"),
        ((65, 128), 30.0, None, "bf16"),
        ((65, 128), 30.0, [1, 128], "fp8"),
    ],
)
def test_a_buckets_top_does_not_vouch_for_its_bottom(gpu, bucket, fp8_us, m, expected):
    store_one_loss(gpu, bucket, fp8_us)
    assert weights(autotune.convert(stack(SQUARE), m=m)) == [expected]


@pytest.mark.parametrize(("decode_calls", "expected"), [(1000, "fp8"), (1, "bf16")])
def test_a_hidden_loss_is_weighed_by_its_recorded_calls(gpu, tmp_path, decode_calls, expected):
    store_one_loss(gpu, (2049, 4096), 38.0)
    shapes = [{"n": 128, "k": 128, "m": m, "calls": calls} for m, calls in ((1, decode_calls), (2049, 10))]
    path = tmp_path / "traffic.json"
    path.write_text(json.dumps({"format": "fp8-autotune-traffic", "version": 1, "shapes": shapes}))
    assert weights(autotune.convert(stack(SQUARE), traffic=path)) == [expected]


@pytest.mark.parametrize(
    ("fp8_us", "amount"), [(38.0, "expected, not timed"), (44.0, "by up to 10% where it was timed")]
)
def test_a_budget_is_told_of_a_loss_that_the_stored_times_hide(gpu, fp8_us, amount):
    store_one_loss(gpu, (2049, 4096), fp8_us)
    summary = autotune.convert(stack(SQUARE), memory_budget=0.6)
    assert f"slower than BF16 at M=2049-4096 ({amount})" in str(summary)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "fp8"), ({"mode": "eager"}, "bf16"), ({"memory_budget": float("inf")}, "both")],
)
def test_the_margin_for_other_cpus_counts_where_it_costs_no_graph_anything(gpu, options, expected):
    store_one_loss(gpu, (65, 128), 36.0, "eager")
    assert weights(autotune.convert(stack(SQUARE), **options)) == [expected]


WIDE = (2048, 128)


def store_eager_bf16(gpu, shape, fp8_us, bucket=(65, 128)):
    (n, k), best = shape, samples.pick(fp8_us, m=bucket[1], problem=Problem(*shape))
    gpu.store(samples.winner(fp8_us, bucket, n=n, k=k, best=best, beats_baseline=False, mode="eager"))


@pytest.mark.parametrize(
    ("wide_us", "square_us", "options", "runs_fp8"),
    [
        (36.0, 36.0, {}, True),
        (36.0, 36.0, {"drop_in": True}, True),
        (36.0, 41.0, {}, False),
        (None, 36.0, {}, False),
        (36.0, 36.0, {"memory_budget": float("inf")}, False),
        (39.5, 36.0, {"memory_budget": float("inf")}, False),
        (36.0, 36.0, {"m": [1, 3000]}, False),
        (36.0, 36.0, {"mode": "eager", "memory_budget": 0.6}, False),
    ],
)
def test_a_second_copy_puts_no_bf16_call_among_fp8_ones_for_a_margin_that_the_model_has_given_up(
    gpu, wide_us, square_us, options, runs_fp8, tmp_path
):
    gpu.tune(WIDE)
    store_one_loss(gpu, (2049, 4096), 50.0)
    store_eager_bf16(gpu, SQUARE, 39.0, (2049, 4096))
    store_eager_bf16(gpu, SQUARE, square_us)
    if wide_us:
        store_eager_bf16(gpu, WIDE, wide_us)
    summary = autotune.convert(model := stack(SQUARE, WIDE), **options)
    assert weights(summary)[0] == "both"
    assert ("bf16 at M=65-128" in str(summary).split("2048x128")[0]) != runs_fp8
    autotune.save(model, tmp_path / "saved")
    loaded = stack(SQUARE, WIDE)
    assert weights(autotune.load(loaded, tmp_path / "saved")) == weights(summary)
    for layer in (model[0], loaded[0], copy.deepcopy(model[0]), copy.deepcopy(model[0]).half().bfloat16()):
        for m, expected in ((100, runs_fp8), (3000, False)):
            gpu.launched.clear()
            with torch.no_grad():
                layer(rows(m))
            assert bool(gpu.launched) == expected


def test_layers_that_were_built_one_by_one_keep_their_margins_when_loaded(gpu, tmp_path):
    gpu.tune(SQUARE, WIDE)
    for shape in (SQUARE, WIDE):
        store_eager_bf16(gpu, shape, 36.0)
    model = stack(SQUARE, WIDE)
    model[0], model[1] = (autotune.Linear.from_linear(model[i], fallback=not i) for i in (0, 1))
    autotune.save(model, tmp_path / "saved")
    autotune.load(loaded := stack(SQUARE, WIDE), tmp_path / "saved")
    with torch.no_grad():
        x = rows(100)
        assert torch.equal(loaded(x), model(x))


def test_a_model_that_was_saved_with_no_gpu_loads_as_convert_would_make_it(gpu, tmp_path):
    gpu.tune(SQUARE, WIDE)
    for shape in (SQUARE, WIDE):
        store_eager_bf16(gpu, shape, 36.0)
    device, gpu.device = gpu.device, None
    autotune.convert(model := stack(SQUARE, WIDE))
    autotune.save(model, tmp_path / "saved")
    gpu.device = device
    autotune.reload()
    converted = autotune.convert(stack(SQUARE, WIDE))
    loaded = autotune.load(stack(SQUARE, WIDE), tmp_path / "saved")
    assert weights(loaded) == weights(converted) == ["fp8", "fp8"]


@pytest.mark.parametrize(("triton", "precision"), [("3.6.0", "fp8"), ("3.99.0", "bf16")])
def test_the_margin_is_never_given_up_without_the_cheap_launch(gpu, monkeypatch, triton, precision):
    monkeypatch.setattr(precedence, "installed_triton", lambda: triton)
    store_one_loss(gpu, (65, 128), 36.0, "eager")
    assert eager_without_margin(Problem(*SQUARE), gpu.device).at(100).choice.precision == precision


@pytest.mark.parametrize(("mode", "expected"), [(None, "bf16"), ("graph", "fp8")])
def test_eager_times_do_not_count_without_the_cheap_launch(gpu, monkeypatch, mode, expected):
    monkeypatch.setattr(precedence, "installed_triton", lambda: "3.99.0")
    gpu.tune(SQUARE)
    summary = autotune.convert(stack(SQUARE), mode=mode)
    assert weights(summary) == [expected]
    assert ('with mode="graph" it would be FP8' in reasons(summary)["0"]) == (mode is None)
