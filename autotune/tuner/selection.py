"""Times a search's leaders again, side by side, and has the operation pick the winner.

The least of many noisy times is too low, so the search's own times are never stored with a winner.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from autotune._resolve.buckets import Bucket
from autotune.tuner.backends.base import BenchmarkBackend, Outcome, modes_of, times
from autotune_db.records import Mode
from autotune_kernels.config import Config
from autotune_kernels.operations import operation_of
from autotune_kernels.operations.selection import Comparison, Selection
from autotune_kernels.operations.spec import AnyProblem


class NoResult(Exception):
    """The bucket cannot be given a winner. The message says why."""


class TuningResult(NamedTuple):
    selection: Selection
    outcomes: Mapping[int, Mapping[Config, Outcome]]
    """Those of the baseline and the finalists at each M, the top of the bucket first."""

    def time_us(self, config: Config) -> float:
        return times(next(iter(self.outcomes.values())))[config]


def comparison_points(problem: AnyProblem, bucket: Bucket) -> list[int]:
    """The values of M at which a winner must hold, the top of the bucket first."""
    return [bucket.m, *operation_of(problem).inner_points(bucket.m_min, bucket.m), *bucket.other_ends]


def rebenchmark(
    backend: BenchmarkBackend,
    problem: AnyProblem,
    bucket: Bucket,
    searched: Mapping[Config, float],
    incumbents: Mapping[Mode, Config | None],
    shipped: Sequence[Config] = (),
) -> dict[Mode, TuningResult]:
    """A result for each mode of `incumbents`. `searched` has the search's times, fastest first.

    `shipped` configs have won a full comparison before, so given those, only the first finalist is timed.
    """
    operation, ms = operation_of(problem), comparison_points(problem, bucket)
    # The best portable config is always timed, so that there is a runner-up.
    portable = next(filter(operation.is_portable, searched), None)
    results: dict[Mode, TuningResult] = {}
    for mode, incumbent in incumbents.items():
        finalists = operation.finalists(problem, ms, backend.device, mode, searched)
        if shipped and incumbent is not None:
            # The search has ranked them in its own mode, but says little of another.
            unranked = [c for c in shipped if c in searched and mode != operation.search_mode]
            finalists = [*finalists[:1], *unranked]
        # The graph's winner has held at every M of the bucket, and the search's best may not.
        won = [result.selection.best for result in results.values()]
        configs = [*finalists, *filter(None, [portable, incumbent, *won])]
        outcomes, survivors = _compare_at(backend, problem, ms, mode, configs)
        comparison = comparison_of(outcomes, operation.baseline, survivors, incumbent)
        if mode == "eager":
            graphed = results["graph"].outcomes if "graph" in results else {}
            comparison = with_gpu_times(backend, problem, comparison, graphed)
        results[mode] = TuningResult(operation.select(problem, backend.device, comparison), outcomes)
    return results


def with_gpu_times(
    backend: BenchmarkBackend,
    problem: AnyProblem,
    eager: Comparison,
    graphed: Mapping[int, Mapping[Config, Outcome]],
) -> Comparison:
    """Adds the times in a CUDA graph: those of `graphed`, and new ones where they could change the choice."""
    if "graph" not in modes_of(backend, problem):
        return eager
    gpu_us = {m: times(graphed.get(m, {})) for m in eager.times_us}
    for m, known in gpu_us.items():
        so_far = eager._replace(gpu_us={m: known})
        if doubtful := [c for c in eager.survivors if c not in known and not so_far.holds_on_faster_host(c)]:
            known |= times(backend.compare(problem, m, "graph", [eager.baseline, *doubtful]) or {})
    timed, top = eager._replace(gpu_us=gpu_us), next(iter(gpu_us))
    # With no winner, the finalists are ranked for layers that have only FP8, and so by their kernels too.
    unknown = [config for config in eager.survivors if config not in gpu_us[top]]
    if unknown and len(eager.survivors) > 1 and not any(map(timed.beats_baseline, eager.survivors)):
        gpu_us[top] |= times(backend.compare(problem, top, "graph", [eager.baseline, *unknown]) or {})
    return timed


def comparison_of(
    outcomes: Mapping[int, Mapping[Config, Outcome]],
    baseline: Config,
    survivors: Sequence[Config],
    incumbent: Config | None = None,
) -> Comparison:
    times_us = {m: times(found) for m, found in outcomes.items()}
    host_us = {
        (m, config): outcome.host_us
        for m, found in outcomes.items()
        for config, outcome in found.items()
        if outcome.host_us is not None
    }
    return Comparison(times_us, baseline, survivors, incumbent, host_us)


def _compare_at(
    backend: BenchmarkBackend, problem: AnyProblem, ms: Iterable[int], mode: Mode, configs: Iterable[Config]
) -> tuple[dict[int, dict[Config, Outcome]], list[Config]]:
    """The outcomes at each M, and the configs that were right at all of them. One that fails is dropped."""
    operation = operation_of(problem)
    baseline, outcomes = operation.baseline, {}
    survivors = [config for config in dict.fromkeys(configs) if config != baseline]
    for m in ms:
        found = backend.compare(problem, m, mode, [baseline, *survivors])
        if found is None:
            continue
        if found[baseline].status != "ok":
            raise NoResult(
                f"{operation.baseline_title} could not be timed at M={m}: {found[baseline].detail}"
            )
        outcomes[m] = found
        survivors = [config for config in survivors if found[config].status == "ok"]
    return outcomes, survivors
