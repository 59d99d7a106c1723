"""What a run takes from the runs before it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from autotune._resolve.records import is_stale
from autotune.tuner.backends.base import OUT_OF_MEMORY
from autotune_kernels.config import BF16
from autotune_kernels.fingerprint import kernel_hash
from autotune_kernels.problem import Problem
from fake_backend import BackToBackBackend, FakeBackend, plain_cost, run_on


def test_a_second_run_has_nothing_to_do_and_writes_nothing(db):
    _, winners = run_on(FakeBackend(), db, [1, 16])
    before, backend = db.read_bytes(), FakeBackend()
    run, again = run_on(backend, db, [1, 16])
    assert (run.tuned, run.already_tuned, backend.measured, backend.compared) == (0, 2, [], [])
    assert again == winners
    assert db.read_bytes() == before


@pytest.mark.parametrize("calls", [0, 7, 22, 45])
def test_an_interrupted_run_repeats_no_measurement_of_its_search(calls, db):
    left = iter(range(calls))

    def cost(config, m, mode):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return plain_cost(config, m, mode)

    first, second = FakeBackend(cost), FakeBackend()
    with pytest.raises(KeyboardInterrupt):
        run_on(first, db, [8, 16])
    _, winners = run_on(second, db, [8, 16])
    measured = first.measured + second.measured
    assert len(measured) == len(set(measured)) == 40
    assert len(winners) == 4


def test_more_trials_continue_the_search(db):
    first, second = FakeBackend(), FakeBackend()
    _, [before, _] = run_on(first, db, trials=10)
    _, [after, _] = run_on(second, db, trials=50)
    assert len(set(first.measured + second.measured)) == 50
    assert after.best.time_us <= before.best.time_us


def test_a_new_triton_or_kernel_is_measured_anew(db):
    run_on(FakeBackend(), db)
    assert run_on(FakeBackend(triton="3.6.1"), db)[0].statuses.total() == 0
    edited = FakeBackend()
    edited.kernel_hash = lambda problem, kernel: "edited" if kernel == "swapped" else kernel_hash(kernel)
    assert run_on(edited, db)[0].statuses.total() > 0
    assert run_on(FakeBackend(triton="3.7.0"), db)[0].statuses.total() == 20


def test_times_from_another_method_are_taken_anew(db):
    assert all(map(is_stale, run_on(BackToBackBackend(), db)[1]))
    run, winners = run_on(FakeBackend(), db)
    assert run.statuses.total() == 20 and not any(map(is_stale, winners))


def test_a_replay_neither_displaces_a_measured_winner_nor_spares_a_real_run_work(db):
    def replay(fp8_us):
        return FakeBackend(lambda config, m, mode: 20.0 if config == BF16 else fp8_us, replayed=True)

    run_on(replay(2.0), db)
    run, winners = run_on(FakeBackend(), db)
    assert run.statuses.total() == 20
    measured = [winner for winner in winners if not winner.provenance.replayed]
    assert min(winner.best.time_us for winner in measured) >= 10
    _, winners = run_on(replay(1.0), db, trials=30)
    assert [winner for winner in winners if not winner.provenance.replayed] == measured


def test_another_gpus_results_spare_no_work(db):
    run_on(FakeBackend(gpu="h200"), db)
    run, winners = run_on(FakeBackend(), db)
    assert (run.statuses.total(), len(winners)) == (20, 4)


def test_runs_side_by_side_and_a_retuned_bucket_keep_every_other_bucket(db):
    problems = [Problem(4096, 4096), Problem(1024, 4096)]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda m: run_on(FakeBackend(), db, [m], 10, problems), [1, 2, 4]))
    _, before = run_on(FakeBackend(), db, [1], 10, problems)
    _, after = run_on(FakeBackend(triton="3.7.0"), db, [2], 10, problems)
    assert len(before) == len(after) == 12
    assert [winner for winner in after if winner.m_max != 2] == [w for w in before if w.m_max != 2]


def test_a_bucket_whose_search_lacked_memory_is_skipped_and_the_next_run_tunes_it(db):
    run, winners = run_on(FakeBackend(lambda config, m, mode: 20.0 if config == BF16 else OUT_OF_MEMORY), db)
    assert run.skipped == ["4096x4096 at M=9-16: FP8 could not be timed: out of GPU memory"]
    assert winners == []
    run, winners = run_on(FakeBackend(), db)
    assert run.statuses == {"ok": 20}
    assert {winner.beats_baseline for winner in winners} == {True}


def test_configs_that_never_fit_leave_a_second_run_nothing_to_do(db):
    backend = FakeBackend(
        lambda config, *at: OUT_OF_MEMORY if config.kernel == "swapped" else plain_cost(config, *at)
    )
    assert run_on(backend, db)[0].statuses["unavailable"]
    assert run_on(backend, db)[0].tuned == 0
