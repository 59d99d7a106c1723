"""Which winner answers a lookup."""

import pickle
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

import autotune
from autotune._resolve import precedence
from autotune_kernels.config import Config, Params
from autotune_kernels.device import Device
from autotune_kernels.legality import why_illegal
from autotune_kernels.problem import Problem
from autotune_kernels.registry import FAMILIES
from lookup.samples import H100, H200, LATER, MEASURED, OLD_TRITON, REPLAYED, K, N, pick, store, winner

pytestmark = pytest.mark.filterwarnings("error::autotune.AutotuneWarning")


def ask(m=16, n=N, k=K, **keywords):
    return autotune.lookup(m, n, k, **{"gpu": "h100"} | keywords)


def test_a_winner_answers_with_its_config_and_times():
    store(winner(20.0))
    assert ask() == autotune.Choice("fp8", pick().kernel, pick().config, "tuned", False, 20.0, 40.0)


def test_an_untuned_static_layer_borrows_the_rowwise_winners_config_but_not_its_times():
    static = {"recipe": "tensorwise", "static": True}
    unusual = pick(m=4096, portable=True)
    assert ask(**static).config != unusual.config
    store(winner(best=unusual))
    autotune.reload()
    found = ask(**static)
    assert (found.config, found.source, found.time_us) == (unusual.config, "default", None)
    assert ask(m=17, **static).reason == ask(recipe="tensorwise").reason == "untuned"
    store(winner(**static))
    autotune.reload()
    assert ask(**static).source == "tuned"


@pytest.mark.parametrize(("m", "source"), [(8, "default"), (9, "tuned"), (16, "tuned"), (17, "default")])
def test_a_winner_answers_for_its_bucket_alone(m, source):
    store(winner(bucket=(9, 16)))
    assert ask(m).source == source


def test_the_first_bucket_serves_an_empty_batch_and_the_open_one_any_size():
    store(winner(1.0, (1, 1)), winner(2.0, (4097, None)))
    assert [ask(m).time_us for m in (0, 4096, 4097, 2**40)] == [1.0, None, 2.0, 2.0]


@pytest.mark.parametrize(
    "other",
    [{"n": K, "k": N}, {"k": K + 128}, {"precise": True}, {"mode": "eager"}, {"gpu": "h200"}],
    ids=str,
)
def test_a_winner_answers_for_its_own_key_alone(other):
    store(winner())
    assert (ask().source, ask(**other).source) == ("tuned", "default")


def test_each_mode_and_accumulation_has_its_own_winner():
    store(winner(1.0), winner(2.0, mode="eager"), winner(3.0, precise=True))
    assert [ask().time_us, ask(mode="eager").time_us, ask(precise=True).time_us] == [1.0, 2.0, 3.0]


def test_each_recipe_has_its_own_winner_and_blockwise_is_always_precise():
    store(winner(1.0), winner(2.0, recipe="tensorwise"), winner(3.0, recipe="tensorwise", static=True))
    store(winner(4.0, recipe="blockwise", precise=True))
    assert [ask(recipe="tensorwise", static=static).time_us for static in (False, True)] == [2.0, 3.0]
    assert [ask(recipe="blockwise", precise=precise).time_us for precise in (False, True)] == [4.0, 4.0]


def test_the_narrowest_bucket_wins():
    store(winner(1.0, (65, 128)), winner(2.0, (65, 100)), winner(3.0, (1, None)), winner(4.0, (4097, None)))
    assert [ask(m).time_us for m in (64, 65, 100, 101, 128, 129, 5000)] == [3.0, 2.0, 2.0, 1.0, 1.0, 3.0, 4.0]


def test_the_table_outranks_a_newer_narrower_winner_and_the_database_fills_its_gaps(serve_table):
    store(winner(1.0, (16, 16), provenance=LATER), winner(2.0, (17, 32)))
    serve_table(winner(3.0, (9, 16)))
    assert [ask(m).time_us for m in (16, 17)] == [3.0, 2.0]


@pytest.mark.parametrize("replay_in_table", [False, True])
def test_a_replayed_winner_never_displaces_a_measured_one(serve_table, replay_in_table):
    store(winner(30.0, (1, 16), provenance=OLD_TRITON))
    replayed = replace(LATER, replayed=True)
    put = serve_table if replay_in_table else store
    put(*(winner(1.0, bucket, provenance=replayed) for bucket in [(1, 16), (16, 16), (17, 32)]))
    assert (ask(16).source, ask(16).time_us) == ("tuned", 30.0)
    assert (ask(17).source, ask(17).time_us) == ("replayed", 1.0)


@pytest.mark.parametrize(
    "other", [H200, Device("NVIDIA H100 PCIe", 90, 114), replace(H100, sm_count=60)], ids=lambda d: d.name
)
def test_another_gpus_table_is_never_counted_as_tuned(serve_table, other):
    serve_table(winner(device=other))
    assert ask().source == "default"


def test_a_gpu_is_found_by_its_full_name_in_any_case():
    store(winner(1.0), winner(2.0, device=Device("NVIDIA L40S", 89, 142)))
    assert [ask(gpu=name).time_us for name in ("H100", H100.name, " nvidia l40s")] == [1.0, 1.0, 2.0]


def test_a_name_that_two_gpus_share_is_refused():
    store(winner(device=replace(H100, sm_count=60)))
    with pytest.raises(autotune.InputError, match="60 and 132 SMs"):
        ask(gpu=H100.name)


@pytest.mark.parametrize("field", ["sm_count", "capability"])
def test_but_a_gpu_that_cannot_exist_shares_no_name(field):
    store(winner(1.0), winner(device=replace(H100, **{field: 2**31 - 1})))
    assert ask(gpu=H100.name).time_us == 1.0


@pytest.mark.parametrize(
    ("changes", "stale"),
    [
        ({"provenance": OLD_TRITON}, True),
        ({"best": replace(pick(), kernel_hash=FAMILIES[pick().kernel].source_hash())}, True),
        ({"best": replace(pick(), kernel_hash="0000")}, True),
        ({"provenance": replace(MEASURED, triton=".".join([*MEASURED.triton.split(".")[:2], "99"]))}, False),
        ({"provenance": replace(MEASURED, torch="2.0.0", driver="1.0")}, False),
    ],
    ids=["triton minor", "timing method", "kernel source", "triton patch", "torch and driver"],
)
def test_a_stale_winner_is_flagged_and_still_serves(changes, stale):
    store(winner(**changes))
    assert (ask().source, ask().time_us, ask().stale) == ("tuned", 20.0, stale)


@pytest.mark.parametrize(("runner_up_us", "precision"), [(30.0, "fp8"), (39.5, "bf16"), (88.0, "bf16")])
def test_a_runner_up_serves_only_if_it_beat_bf16(runner_up_us, precision):
    store(winner(best=replace(pick(), kernel="gone"), runner_up=pick(runner_up_us, portable=True)))
    with pytest.warns(autotune.AutotuneWarning, match="gone"):
        assert (ask().precision, ask().source) == (precision, "tuned")
    assert (ask(fallback=False).precision, ask(fallback=False).time_us) == ("fp8", runner_up_us)


@pytest.mark.parametrize(
    ("installed", "timed_on", "mode", "bf16_us", "precision"),
    [
        ("3.99.0", "3.6.0", "eager", 40.0, "bf16"),
        ("3.99.0", "3.6.0", "eager", 400.0, "fp8"),
        ("3.99.0", "3.6.0", "graph", 40.0, "fp8"),
        ("3.99.0", "3.99.0", "eager", 40.0, "fp8"),
        ("3.8.0", "3.6.0", "eager", 40.0, "fp8"),
    ],
)
def test_a_winner_that_needs_the_cheap_launch_steps_aside_without_it(
    installed, timed_on, mode, bf16_us, precision, monkeypatch
):
    monkeypatch.setattr(precedence, "installed_triton", lambda: installed)
    store(winner(mode=mode, baseline_us=bf16_us, provenance=replace(MEASURED, triton=timed_on)))
    found = ask(mode=mode)
    assert (found.precision, "cheap launch" in found.reason) == (precision, precision == "bf16")
    assert ask(mode=mode, fallback=False).precision == "fp8"


def test_where_bf16_won_only_no_fallback_gives_fp8():
    store(winner(50.0, beats_baseline=False))
    assert ask() == autotune.Choice("bf16", "bf16", {}, "tuned", False, 40.0, 40.0)
    assert ask(fallback=False) == autotune.Choice(
        "fp8", pick().kernel, pick().config, "tuned", False, 50.0, 40.0
    )


def test_no_fallback_gives_a_default_where_no_fp8_kernel_worked():
    store(winner(beats_baseline=False, best=None))
    assert (ask(fallback=False).precision, ask(fallback=False).source) == ("fp8", "default")


@pytest.mark.parametrize("m", [1, 2, 16, 33, 1104, 100_000])
@pytest.mark.parametrize(("n", "k"), [(2, 64), (130, 1368), (N, K)])
def test_an_fp8_default_can_run(m, n, k):
    choice = ask(m, n, k, fallback=False)
    assert (choice.precision, choice.source, choice.time_us, choice.bf16_us) == ("fp8", "default", None, None)
    assert why_illegal(Config(choice.kernel, Params(choice.config)), Problem(n, k), H100) is None


def test_the_default_is_fp8_only_for_a_large_layer():
    assert (ask(16, N, K).precision, ask(16, 64, 64).precision) == ("fp8", "bf16")


@pytest.mark.parametrize(
    ("device", "without_fallback", "reason"),
    [
        (Device("Future GPU", 170, 200), "fp8", "no measured default"),
        (Device("A100", 80, 108), "bf16", "no FP8"),
    ],
)
def test_an_unmeasured_gpu_defaults_to_bf16_with_a_reason(device, without_fallback, reason):
    store(winner(n=64, gpu=replace(winner().gpu, **vars(device)), provenance=REPLAYED))
    assert ask(gpu=device.name).precision == "bf16"
    assert reason in ask(gpu=device.name).reason
    assert ask(gpu=device.name, fallback=False).precision == without_fallback


def test_sources_are_read_once_until_reload():
    path = store(winner(1.0), winner(2.0, n=1024))
    assert ask().time_us == 1.0
    path.unlink()
    store(winner(3.0))
    assert (ask().time_us, ask(n=1024).time_us) == (1.0, 2.0)
    autotune.reload()
    assert (ask().time_us, ask(n=1024).time_us) == (3.0, None)


def test_sizes_may_be_numpy_integers_or_too_large_to_store(serve_table):
    store(winner(1.0))
    serve_table(winner(2.0, (1, 1)))
    assert [ask(m, np.int64(N), np.int32(K)).time_us for m in (16, 1)] == [1.0, 2.0]
    assert ask(n=2**70).source == "default"


def test_a_caller_cannot_change_later_answers():
    store(winner())
    with pytest.raises(TypeError):
        ask().config["anything"] = 1
    with pytest.raises(FrozenInstanceError):
        ask().kernel = "other"


def test_a_choice_can_be_hashed_and_sent_to_another_process():
    store(winner())
    assert pickle.loads(pickle.dumps(ask())) in {ask()}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"m": -1}, "M cannot be negative"),
        ({"n": 0}, "at least 1"),
        ({"n": "64"}, "whole numbers"),
        ({"k": -4}, "at least 1"),
        ({"recipe": "int4"}, "unknown recipe 'int4'.*rowwise"),
        ({"mode": "lazy"}, "'graph' or 'eager'"),
        ({"static": True}, "static"),
    ],
    ids=str,
)
def test_a_bad_argument_is_named(bad, message):
    with pytest.raises(autotune.InputError, match=message):
        ask(**bad)


@pytest.mark.parametrize("mode", ["graph", "eager"])
@pytest.mark.parametrize(
    ("n", "k", "last_fp8_m"), [(128, 256, 0), (4096, 512, 16), (576, 2048, 128), (1024, 4096, 1024)]
)
def test_the_smaller_an_untuned_layer_the_sooner_it_gives_up_fp8(n, k, last_fp8_m, mode):
    ms = [1, 2, 16, 17, 128, 129, 1024, 1025]
    in_fp8 = [m for m in ms if autotune.lookup(m, n, k, gpu="h100", mode=mode).precision == "fp8"]
    assert in_fp8 == [m for m in ms if m <= last_fp8_m]


@pytest.mark.parametrize(("m", "kernel"), [(1, "gemv"), (2, "sliced"), (16, "sliced"), (17, "hopper")])
def test_a_few_tokens_on_a_small_untuned_layer_take_one_launch(m, kernel):
    assert autotune.lookup(m, 2048, 1368, gpu="h100").kernel == kernel


@pytest.mark.parametrize(("n", "k"), [(2304, 4096), (2048, 1368)])
def test_a_warm_up_at_each_power_of_two_reaches_every_untuned_config(n, k):
    def configs(ms):
        return {str(autotune.lookup(m, n, k, gpu="h100")) for m in ms}

    assert configs(range(1, 5000)) == configs(1 << power for power in range(14))
