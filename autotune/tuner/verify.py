"""Checks and times stored winners again, and mends those that no longer hold."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from autotune._resolve.precedence import illegal_picks, runner_up_wins
from autotune._resolve.records import bucket_of, config_of, is_timed_as_today, problem_of
from autotune.tuner.backends.base import BenchmarkBackend
from autotune.tuner.run import Run
from autotune.tuner.scheduling import by_problem
from autotune.tuner.selection import comparison_of, with_gpu_times
from autotune.tuner.task import TuningTask
from autotune_db.records import Winner
from autotune_db.store import Store
from autotune_kernels.operations import operation_of
from autotune_kernels.operations.selection import MARGIN, Comparison

Result = Literal["holds", "improved", "regressed", "unchecked"]


@dataclass(frozen=True)
class Finding:
    """The times are today's, at the top of the bucket; None for what did not run."""

    winner: Winner
    result: Result
    reason: str = ""
    best_us: float | None = None
    baseline_us: float | None = None


def recheck(backend: BenchmarkBackend, winners: Sequence[Winner], tolerance: float) -> list[Finding]:
    """`tolerance` is the share by which a time may move."""

    def confirmed(winner: Winner) -> Finding:
        # Among hundreds of comparisons, one will be an outlier. A real change shows twice.
        first = _check(backend, winner, tolerance)
        return first if first.result == "holds" else _check(backend, winner, tolerance)

    with ThreadPoolExecutor(backend.concurrency) as threads:
        try:
            return list(threads.map(confirmed, winners))
        except BaseException:
            backend.close()
            raise


def retune(store: Store, backend: BenchmarkBackend, winners: Iterable[Winner], show_progress: bool) -> Run:
    """Searches their buckets from the start: whatever changed has made the stored measurements wrong too."""
    run = Run(store, [backend], by_problem(dict.fromkeys(map(task_of, winners)), None), anew=True)
    run.tune(show_progress)
    return run


def task_of(winner: Winner) -> TuningTask:
    return TuningTask(problem_of(winner.key), bucket_of(winner))


def _check(backend: BenchmarkBackend, winner: Winner, tolerance: float) -> Finding:
    for pick, why in illegal_picks(winner):
        return Finding(winner, "regressed", f"{pick.kernel} cannot run: {why}")
    problem, bucket = task_of(winner)
    operation = operation_of(problem)
    baseline, title = operation.baseline, operation.baseline_title
    stored = [config_of(pick) for pick in (winner.best, winner.runner_up) if pick]
    timed = {}
    for m in (bucket.m, *bucket.other_ends):
        outcomes = backend.compare(problem, m, winner.mode, [baseline, *stored])
        if outcomes is None:
            continue
        if outcomes[baseline].status != "ok":
            return Finding(
                winner, "unchecked", f"{title} could not be timed at M={m}: {outcomes[baseline].detail}"
            )
        for config in stored:
            if (outcome := outcomes[config]).status != "ok":
                return Finding(
                    winner, "regressed", f"{config.kernel} at M={m}, {outcome.status}: {outcome.detail}"
                )
        timed[m] = outcomes
    comparison = comparison_of(timed, baseline, stored)
    ends = comparison.times_us
    baseline_us = ends[bucket.m][baseline]
    if winner.best is None:
        return Finding(winner, "holds", baseline_us=baseline_us)

    best_us = ends[bucket.m][stored[0]]
    worst = [min((end[baseline] / end[config], m) for m, end in ends.items()) for config in stored]
    (gain, worst_m), (runner_up_gain, runner_up_m) = worst[0], worst[-1]
    # A hot card slows both, and a better cuBLAS only the baseline. Neither is a change in our kernel.
    slowdowns = (
        best_us / winner.best.time_us,
        (best_us / baseline_us) / (winner.best.time_us / winner.baseline_us),
    )

    def for_any_host() -> Comparison:
        return with_gpu_times(backend, problem, comparison, {}) if winner.mode == "eager" else comparison

    result: Result = "holds"
    reason = ""
    if not winner.beats_baseline:
        if gain > MARGIN * (1 + tolerance) and for_any_host().beats_baseline(stored[0]):
            result, reason = "improved", f"{operation.config_title} now beats {title}"
    elif gain * MARGIN < 1:
        result, reason = "regressed", f"{gain:.2f}x {title} at M={worst_m}"
    elif runner_up_wins(winner) and runner_up_gain * MARGIN < 1:
        result, reason = "regressed", f"its runner-up is {runner_up_gain:.2f}x {title} at M={runner_up_m}"
    elif not is_timed_as_today(winner):
        # Its stored times are of another kind, and it was picked with no margin for other CPUs.
        serving = stored if runner_up_wins(winner) else stored[:1]
        if not all(map(for_any_host().holds_on_other_hosts, serving)):
            result, reason = "regressed", f"it could lose to {title} on another CPU"
    elif min(slowdowns) > 1 + tolerance:
        result, reason = "regressed", f"{slowdowns[0] - 1:.0%} slower"
    elif max(slowdowns) < 1 / (1 + tolerance):
        result, reason = "improved", f"{1 / slowdowns[0] - 1:.0%} faster"
    return Finding(winner, result, reason, best_us, baseline_us)
