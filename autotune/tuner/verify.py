"""Checks and times stored winners again, and mends those that no longer hold."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from autotune._resolve.dispatch_table import make_problem
from autotune._resolve.records import bucket_of, config_of
from autotune.tuner.backends.base import BenchmarkBackend, times
from autotune.tuner.run import Run
from autotune.tuner.scheduling import by_layer
from autotune.tuner.selection import MARGIN
from autotune.tuner.task import TuningTask
from autotune_db.records import Winner
from autotune_db.store import Store
from autotune_kernels.config import BF16
from autotune_kernels.legality import why_illegal

Result = Literal["holds", "improved", "regressed", "unchecked"]


@dataclass(frozen=True)
class Finding:
    """The times are today's, at the top of the bucket; None for what did not run."""

    winner: Winner
    result: Result
    reason: str = ""
    fp8_us: float | None = None
    bf16_us: float | None = None


def recheck(backend: BenchmarkBackend, winners: Sequence[Winner], tolerance: float) -> list[Finding]:
    """`tolerance` is the share by which a time may move."""

    def confirmed(winner: Winner) -> Finding:
        # Among hundreds of races, one will be an outlier. A real change shows twice.
        first = _race(backend, winner, tolerance)
        return first if first.result == "holds" else _race(backend, winner, tolerance)

    with ThreadPoolExecutor(backend.concurrency) as concurrency:
        try:
            return list(concurrency.map(confirmed, winners))
        except BaseException:
            backend.close()
            raise


def retune(store: Store, backend: BenchmarkBackend, winners: Iterable[Winner], show_progress: bool) -> Run:
    """Searches their buckets from the start: whatever changed has made the stored measurements wrong too."""
    run = Run(store, [backend], by_layer(dict.fromkeys(map(task_of, winners)), None), anew=True)
    run.tune(show_progress)
    return run


def task_of(winner: Winner) -> TuningTask:
    layer = winner.layer
    return TuningTask(
        make_problem(layer.n, layer.k, layer.recipe, layer.precise, layer.static), bucket_of(winner)
    )


def _race(backend: BenchmarkBackend, winner: Winner, tolerance: float) -> Finding:
    problem, bucket = task_of(winner)
    stored = [config_of(pick) for pick in (winner.fp8, winner.runner_up) if pick]
    for config in stored:
        if reason := why_illegal(config, problem, backend.device):
            return Finding(winner, "regressed", f"{config.kernel} cannot run: {reason}")
    ends = {}
    for m in (bucket.m, *bucket.other_ends):
        outcomes = backend.compare(problem, m, winner.mode, [BF16, *stored])
        if outcomes is None:
            continue
        if outcomes[BF16].status != "ok":
            return Finding(winner, "unchecked", f"BF16 could not be timed at M={m}: {outcomes[BF16].detail}")
        for config in stored:
            if (outcome := outcomes[config]).status != "ok":
                return Finding(
                    winner, "regressed", f"{config.kernel} at M={m}, {outcome.status}: {outcome.detail}"
                )
        ends[m] = times(outcomes)
    bf16_us = ends[bucket.m][BF16]
    if winner.fp8 is None:
        return Finding(winner, "holds", bf16_us=bf16_us)

    fp8_us = ends[bucket.m][stored[0]]
    gain, worst_m = min((end[BF16] / end[stored[0]], m) for m, end in ends.items())
    # A hot card slows both, and a better cuBLAS only BF16. Neither is a change in our kernel.
    slowdowns = fp8_us / winner.fp8.time_us, (fp8_us / bf16_us) / (winner.fp8.time_us / winner.bf16_us)
    result: Result = "holds"
    reason = ""
    if winner.precision == "bf16":
        if gain > MARGIN * (1 + tolerance):
            result, reason = "improved", "FP8 now beats BF16"
    elif gain * MARGIN < 1:
        result, reason = "regressed", f"{gain:.2f}x BF16 at M={worst_m}"
    elif min(slowdowns) > 1 + tolerance:
        result, reason = "regressed", f"{slowdowns[0] - 1:.0%} slower"
    elif max(slowdowns) < 1 / (1 + tolerance):
        result, reason = "improved", f"{1 / slowdowns[0] - 1:.0%} faster"
    return Finding(winner, result, reason, fp8_us, bf16_us)
