"""Runs against a clock. It is the fake backend's work that moves it, so nothing here depends on real time."""

import math
import threading
from collections import Counter
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autotune import AutotuneError, InputError, tune
from autotune._resolve.records import bucket_of
from autotune.tuner import scheduling
from autotune.tuner.budget import Clock, seconds_of
from autotune.tuner.run import Run
from autotune.tuner.scheduling import DevicePool
from autotune_db.store import Store
from autotune_kernels.device import SHORT_NAMES
from autotune_kernels.operations.dense import DENSE, default_fp8
from autotune_kernels.problem import Problem
from fake_backend import PROBLEM, FakeBackend, plain_cost, stepped_cost

SMALL = Problem(1024, 4096)
WEIGHTS = {**scheduling.problem_weights(SMALL, 1, [1, 16]), **scheduling.problem_weights(PROBLEM, 1, [1, 16])}


def run_for(budget_s, db, weights=WEIGHTS, trials=None, cost=plain_cost, **options):
    """Each config that is timed takes a second."""
    timed = []
    backend = FakeBackend(lambda *args: timed.append(args) or cost(*args), **options)
    backend.concurrency = 1
    clock = Clock(budget_s, now=lambda: len(timed))
    with Store(db) as store:
        run = Run(store, [backend], scheduling.deepening(weights, trials), clock)
        run.tune()
        return run, backend, clock.elapsed_s, store.winners()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("90s", 90), (" 5M", 300), ("5 min", 300), ("1h30m", 5400), ("1.5h", 5400), (2.5, 2.5)],
)
def test_budgets_as_people_write_them(text, seconds):
    assert seconds_of(text) == seconds


@pytest.mark.parametrize("bad", ["", "0", "-5m", "5ms", "1m30", "soon", "9999h", math.nan, math.inf, True])
def test_a_bad_budget_is_named(bad):
    with pytest.raises(InputError, match="90s, 5m"):
        seconds_of(bad)


@settings(derandomize=True, max_examples=200)
@given(st.text("0123456789.hms -e", max_size=8))
def test_any_text_is_a_finite_time_or_a_clear_error(text):
    try:
        assert 0 < seconds_of(text) < math.inf
    except InputError as error:
        assert repr(text) in str(error)


@pytest.mark.parametrize(("budget_s", "up_s"), [(30, 27), (3600, 3570)])
def test_the_finals_are_left_time_inside_the_budget(budget_s, up_s):
    now = [0]
    clock = Clock(budget_s, now=lambda: now[0])
    states = []
    for now[0] in (up_s - 0.1, up_s, budget_s):
        states.append((clock.is_up, clock.is_over))
    assert states == [(False, False), (True, False), (True, True)]


def test_a_budget_is_spent_but_not_overspent(db):
    run, backend, elapsed_s, winners = run_for(700, db)
    assert 0.9 * 700 <= elapsed_s <= 1.1 * 700
    assert (run.tuned, run.unreached, len(winners)) == (4, 0, 8)
    depths = Counter((problem, m) for problem, m, _ in backend.measured)
    assert depths[PROBLEM, 1] > depths[SMALL, 16] >= scheduling.TRIALS


def test_a_short_budget_goes_to_the_heaviest_and_a_later_one_goes_on(db):
    run, first, _, winners = run_for(15, db)
    assert {(winner.key.layer.n, winner.m_max) for winner in winners} == {(PROBLEM.n, 1)}
    assert (run.tuned, run.unreached) == (1, 3)
    run, second, _, winners = run_for(300, db)
    assert (run.unreached, len(winners)) == (0, 8)
    assert not set(first.measured) & set(second.measured)


def test_a_run_ends_early_once_its_trials_or_its_space_are_used_up(db):
    assert run_for(10**6, db, space_size=12)[0].statuses.total() == 4 * 12
    assert run_for(10**6, db, space_size=30, trials=20)[0].statuses.total() == 4 * 8


def test_halves_that_the_budget_left_out_are_tuned_later(db):
    weights = scheduling.problem_weights(PROBLEM, 1, [1024])
    winners = run_for(10, db, weights, trials=9, cost=stepped_cost)[3]
    assert {bucket_of(winner) for winner in winners} == {(513, 1024)}
    winners = run_for(10**6, db, weights, trials=9, cost=stepped_cost)[3]
    assert {bucket_of(winner) for winner in winners} >= {(513, 768), (769, 1024)}


def run_out_at(db, top, m, cost):
    """The searches' time is up from the first config that is timed at that M."""
    now = [0]
    backend = FakeBackend(lambda *args: now.append(95 if args[1] == m else now[-1]) or cost(*args))
    with Store(db) as store:
        jobs = scheduling.deepening(scheduling.problem_weights(PROBLEM, 1, [top]), 9)
        Run(store, [backend], jobs, Clock(100, now=lambda: now[-1])).tune()
        return [config for _, at, config in backend.measured if at == m], store.winners()


def test_a_search_that_is_cut_short_has_the_default_and_a_runner_up(db):
    measured, winners = run_out_at(
        db, 128, 128, lambda c, *_: {"bf16": 20.0, "hopper": 10.0}.get(c.kernel, 15.0)
    )
    assert default_fp8(PROBLEM, 128, SHORT_NAMES["h100"]) in measured
    assert len(measured) < 9
    assert {(w.best.kernel, w.runner_up is None) for w in winners} == {("hopper", False)}


def test_a_half_is_not_cut_short(db):
    *before_the_last, _ = run_out_at(db, 1024, 768, stepped_cost)[0]
    assert default_fp8(PROBLEM, 768, SHORT_NAMES["h100"]) in before_the_last
    assert any(map(DENSE.is_portable, before_the_last))


def test_a_run_gives_late_gpus_a_tenth_of_its_budget(db, monkeypatch):
    opener = Mock(side_effect=AutotuneError("enough"))
    monkeypatch.setattr("autotune.tuner.tune.open_backends", opener)
    for budget, patience_s in (("5m", 30), ("10s", 3), (None, None)):
        with pytest.raises(AutotuneError, match="enough"):
            tune(shapes="64x64", budget=budget)
        assert opener.call_args.args[-1] == patience_s


def run_until_cut(db, ms, hangs_at, cost):
    """The first config timed at that M outlasts the budget, and ends only when its backend is closed."""
    now, closed = [0], threading.Event()

    def cost_or_hang(config, m, mode):
        if m == hangs_at:
            now[0] = 200
            assert closed.wait(60)
            raise AutotuneError("the run was stopped")
        return cost(config, m, mode)

    backend = FakeBackend(cost_or_hang)
    backend.close = closed.set
    with Store(db) as store:
        jobs = scheduling.deepening(scheduling.problem_weights(PROBLEM, 1, ms), None)
        run = Run(store, [backend], jobs, Clock(100, now=lambda: now[0]))
        run.tune()
        assert closed.is_set()
        return run, store.winners()


def test_a_measurement_that_outlasts_the_budget_is_cut_off(db):
    run, winners = run_until_cut(db, [1, 16], 16, plain_cost)
    assert {winner.m_max for winner in winners} == {1}
    assert (run.tuned, run.unreached) == (1, 1)


def test_a_cut_inside_a_half_keeps_the_whole_buckets_verdict(db):
    run, winners = run_until_cut(db, [1024], 769, stepped_cost)
    assert {bucket_of(winner) for winner in winners} == {(513, 1024)}
    assert (run.tuned, run.unreached) == (1, 0)


def test_free_threads_go_to_the_heavy_layer_before_a_light_one_gets_more():
    backend = FakeBackend()
    backend.concurrency = 6
    weights = {**scheduling.problem_weights(SMALL, 1, [1]), **scheduling.problem_weights(PROBLEM, 1000, None)}
    started = [
        job for _, job in DevicePool([backend], scheduling.deepening(weights, None), in_order=True).assign()
    ]
    assert [(job.task.problem, job.task.bucket.m, job.trials) for job in started] == [
        (PROBLEM, 1 << power, 9) for power in range(6)
    ]


def test_a_later_pass_replaces_an_earlier_one_in_a_merge(db, tmp_path):
    weights = scheduling.problem_weights(PROBLEM, 1, [16])
    early, late = (run_for(10**6, db, weights, trials)[3] for trials in (2, 40))
    with Store(tmp_path / "central.db") as central:
        assert [central.merge(winners) for winners in (early, late, early)] == [2, 2, 0]
