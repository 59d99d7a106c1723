"""A run that starts from shipped winners, on a fake GPU."""

from dataclasses import replace
from functools import cache
from importlib.metadata import version

import pytest

import autotune
from autotune._resolve.records import config_of
from autotune.tuner.backends import opening
from autotune.tuner.backends.base import Outcome
from autotune.tuner.scheduling import TRIALS
from autotune.tuner.task import SHORT_TRIALS
from autotune_db.records import Pick
from autotune_kernels.config import BF16
from autotune_kernels.fingerprint import kernel_hash
from fake_backend import PROBLEM, FakeBackend, plain_cost, stepped_cost
from lookup.samples import H200, MEASURED, OLD_TRITON, ship, winner

space = cache(FakeBackend().space)


def needle(m=16):
    """A config that a search does not come upon."""
    return space(PROBLEM, m)[-1]


def needle_takes(time_us):
    return lambda config, m, mode: time_us if config == needle() else plain_cost(config, m, mode)


def shipped(config=None, time_us=5.0, n=4096, **changes):
    config = config or needle()
    best = Pick(config.kernel, dict(config.params), kernel_hash(config.kernel), time_us)
    found = winner(n=n, k=4096, best=best, **{"baseline_us": 20.0, **changes})
    return [replace(found, mode=mode) for mode in ("graph", "eager")]


@pytest.fixture
def tune(monkeypatch, db):
    def run(cost, m=16, replayed=False, **options):
        backend = FakeBackend(cost, triton=version("triton"), replayed=replayed)
        backend.space = space
        monkeypatch.setattr(opening, "LocalBackend", lambda: backend)
        run.compared = backend.compared
        return autotune.tune(shapes="4096x4096", m=[m], progress=False, **options)

    return run


def best_of(summary):
    return {config_of(found.best) for found in summary._winners}


@pytest.mark.parametrize("provenance", [MEASURED, OLD_TRITON])
def test_a_short_search_keeps_the_shipped_config_and_its_winner_serves(tune, provenance):
    ship(*shipped(provenance=provenance))
    run = tune(needle_takes(5.2))
    assert (run.measured, best_of(run)) == (SHORT_TRIALS, {needle()})
    for mode in ("graph", "eager"):
        choice = autotune.lookup(16, 4096, 4096, gpu="h100", mode=mode)
        assert (choice.source, choice.time_us, choice.stale) == ("tuned", 5.2, False)
    # The shipped search says nothing of another Triton, so there a colleague's full search is better founded.
    assert {found.trials for found in run._winners} == {TRIALS if provenance is MEASURED else SHORT_TRIALS}
    assert tune(needle_takes(5.2)).already_tuned == 1


def test_only_the_leader_of_a_short_search_challenges_the_shipped_config_and_it_can_win(tune):
    ship(*shipped(time_us=16.0, provenance=OLD_TRITON))
    run = tune(needle_takes(16.0))
    [leader] = best_of(run)
    assert run.measured == SHORT_TRIALS and leader != needle()
    for _, _, configs in tune.compared:
        assert {BF16, leader, needle()} <= set(configs) and len(configs) <= 4
    tune(needle_takes(16.0), trials=TRIALS)
    assert all(len(configs) > 4 for _, _, configs in tune.compared)


def first_of(kernel, skip=0):
    return [config for config in space(PROBLEM, 16) if config.kernel == kernel][skip]


def ship_by_mode(graph, eager, eager_runner_up=None):
    graphed, _ = shipped(graph, provenance=OLD_TRITON)
    _, eagerly = shipped(eager, 9.0, provenance=OLD_TRITON)
    ship(graphed, replace(eagerly, runner_up=eager_runner_up and shipped(eager_runner_up, 9.5)[0].best))


def fast_eagerly(config, graph_winner):
    """In a graph it is not even the fastest portable config."""

    def cost(other, m, mode):
        if other == BF16:
            return 20.0
        if mode == "eager":
            return 9.0 if other == config else 25.0
        return {graph_winner: 5.0, config: 16.0}.get(other, plain_cost(other, m, mode))

    return cost


def test_a_stale_winner_of_ones_own_does_not_keep_the_shipped_eager_config_out(tune, monkeypatch):
    old = FakeBackend(triton="3.1.0")
    old.space = lambda *_: [first_of("hopper", 1), first_of("swapped", 1)]
    monkeypatch.setattr(opening, "LocalBackend", lambda: old)
    autotune.tune(shapes="4096x4096", m=[16], progress=False)
    ship_by_mode(first_of("hopper"), first_of("swapped"))
    assert tune(fast_eagerly(first_of("swapped"), first_of("hopper"))).measured == SHORT_TRIALS
    assert autotune.lookup(16, 4096, 4096, gpu="h100", mode="eager").time_us == 9.0


@pytest.mark.parametrize("options", [{}, {"trials": SHORT_TRIALS}])
def test_measurements_that_outlive_an_upgrade_do_not_crowd_out_the_shipped_configs(
    tune, monkeypatch, options
):
    old = FakeBackend(triton=version("triton"))
    old.space = lambda *_: [first_of("hopper", 1), *(first_of("swapped", 1 + i) for i in range(SHORT_TRIALS))]
    old.cost = fast_eagerly(first_of("hopper", 1), first_of("hopper", 1))
    old.kernel_hash = lambda problem, kernel: "older" if kernel == "hopper" else kernel_hash(kernel)
    monkeypatch.setattr(opening, "LocalBackend", lambda: old)
    autotune.tune(shapes="4096x4096", m=[16], progress=False)
    ship_by_mode(first_of("hopper"), first_of("swapped"))
    cost = fast_eagerly(first_of("swapped"), first_of("hopper"))
    assert tune(cost, **options).measured == 2
    assert autotune.lookup(16, 4096, 4096, gpu="h100").time_us == 5.0
    if not options:
        assert autotune.lookup(16, 4096, 4096, gpu="h100", mode="eager").time_us == 9.0
    assert tune(cost, **options).already_tuned == 1


def test_an_upper_half_tries_its_own_shipped_configs(tune, monkeypatch):
    old = FakeBackend(stepped_cost, triton="3.1.0")
    old.space = space
    monkeypatch.setattr(opening, "LocalBackend", lambda: old)
    winners = autotune.tune(shapes="4096x4096", m=[1024], progress=False)._winners
    config = needle(1024)
    best = Pick(config.kernel, dict(config.params), kernel_hash(config.kernel), 1.0)
    upper = max((w for w in winners if w.mode == "eager"), key=lambda w: w.m_min)
    ship(*(replace(w, best=best) if w is upper else w for w in winners))

    def cost(other, m, mode):
        return 1.0 if (other, mode) == (config, "eager") else stepped_cost(other, m, mode)

    tune(cost, m=1024)
    choice = autotune.lookup(1024, 4096, 4096, gpu="h100", mode="eager")
    assert (choice.source, choice.time_us) == ("tuned", 1.0)
    assert tune(cost, m=1024).already_tuned == 1


def test_the_shipped_configs_do_not_lengthen_a_search_from_nothing(tune):
    ship_by_mode(first_of("hopper"), first_of("hopper", 1), first_of("swapped"))
    assert tune(plain_cost, trials=2).measured == 2


def test_the_shipped_runner_up_can_replace_an_eager_winner_that_has_slowed(tune):
    ship_by_mode(first_of("hopper"), first_of("hopper", 1), first_of("swapped"))
    assert tune(fast_eagerly(first_of("swapped"), first_of("hopper"))).measured == SHORT_TRIALS
    assert autotune.lookup(16, 4096, 4096, gpu="h100", mode="eager").time_us == 9.0


def test_trials_ask_for_the_whole_search_which_goes_on_from_the_short_one(tune):
    ship(*shipped())
    tune(needle_takes(5.0))
    assert tune(needle_takes(5.0), trials=TRIALS).measured == TRIALS - SHORT_TRIALS


@pytest.mark.parametrize("now", [6.0, Outcome("compile_error")])
def test_a_shipped_config_that_has_slowed_or_fails_gets_the_whole_search(tune, now):
    ship(*shipped(provenance=OLD_TRITON))
    assert tune(needle_takes(now)).measured == TRIALS
    assert tune(needle_takes(now)).already_tuned == 1


def test_a_slower_card_is_no_reason_to_search_longer(tune):
    ship(*shipped())
    assert tune(lambda *call: 2 * needle_takes(5.0)(*call)).measured == SHORT_TRIALS


def test_a_bucket_that_must_now_be_halved_gets_the_whole_search(tune):
    config = needle(1024)
    times = {"time_us": stepped_cost(config, 1024, "graph"), "baseline_us": stepped_cost(BF16, 1024, "graph")}
    ship(*shipped(config, bucket=(513, 1024), provenance=OLD_TRITON, **times))
    trials = {(found.m_min, found.m_max): found.trials for found in tune(stepped_cost, m=1024)._winners}
    assert trials[513, 1024] == TRIALS
    assert trials[513, 768] > SHORT_TRIALS


@pytest.mark.parametrize(("gpu", "other"), [("h100", {"n": 6144}), ("h200", {"device": H200})])
def test_a_similar_layer_or_another_gpu_seeds_a_whole_search(tune, gpu, other):
    ship(*shipped(**other), gpu=gpu)
    run = tune(needle_takes(5.0))
    assert (run.measured, best_of(run)) == (TRIALS, {needle()})


def test_a_replay_is_not_seeded(tune):
    ship(*shipped())
    run = tune(needle_takes(5.0), replayed=True)
    assert run.measured == TRIALS
    assert needle() not in best_of(run)


def test_an_illegal_shipped_config_is_not_run(tune):
    ship(*(replace(w, best=replace(w.best, kernel="retired")) for w in shipped()))
    assert tune(plain_cost).measured == TRIALS


def test_a_damaged_table_gets_a_warning_and_the_others_still_seed(tune):
    ship(*shipped())
    ship(*shipped(), model="damaged").write_bytes(b"not a table")
    with pytest.warns(autotune.AutotuneWarning, match="going on without it"):
        assert tune(needle_takes(5.0)).measured == SHORT_TRIALS
