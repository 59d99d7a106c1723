"""Tunes one problem in one bucket: searches, times the leaders again, and stores the winners."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from autotune._resolve.buckets import Bucket
from autotune._resolve.records import key_of, size_label
from autotune.tuner.backends.base import OUT_OF_MEMORY, BenchmarkBackend, Outcome, modes_of, times
from autotune.tuner.budget import Clock
from autotune.tuner.history import TuningHistory
from autotune.tuner.search import Search
from autotune.tuner.selection import NoResult, comparison_points, rebenchmark
from autotune_db.records import Winner
from autotune_kernels.config import Config
from autotune_kernels.operations import operation_of
from autotune_kernels.operations.spec import AnyProblem, Operation, Seed

# Configs asked for at once. They compile side by side, but none can learn from the others.
BATCH = 9
# For a task that has a shipped winner, unless the user says how long to search.
SHORT_TRIALS = BATCH
# The share of the shipped winner's speed-up that a short search must find again.
_KEPT_SPEED_UP = 0.9


class TuningTask(NamedTuple):
    problem: AnyProblem
    bucket: Bucket

    @property
    def operation(self) -> Operation[Any]:
        return operation_of(self.problem)

    def __str__(self) -> str:
        return f"{size_label(key_of(self.problem))} at M={self.bucket}"


@dataclass(frozen=True)
class TaskTuner:
    backend: BenchmarkBackend
    history: TuningHistory
    clock: Clock
    on_outcome: Callable[[Outcome], None]
    is_short: bool = False
    """Whether only a search's leader may challenge the shipped configs."""

    def run(self, task: TuningTask, trials: int, may_shorten: bool = False) -> bool:
        """`tune`, but if it may, it stops after a short search that does about as well as what is shipped."""
        if not (may_shorten and self.history.shipped(*task, task.operation.search_mode)):
            return self.tune(task, trials)
        worked = replace(self, is_short=True).tune(task, min(SHORT_TRIALS, trials))
        if not self._matches_shipped(task):
            worked |= self.tune(task, trials)
        return worked

    def tune(self, task: TuningTask, trials: int, *, is_half: bool = False) -> bool:
        """Measures until `trials` distinct configs are known or time is up, then stores each mode's winner.

        False if that had all been done before. Raises NoResult if there is nothing to compare.
        """
        backend, history, (problem, bucket) = self.backend, self.history, task
        space = backend.space(problem, bucket.m)
        known = history.outcomes(problem, bucket.m, "search")
        in_space = set(space)
        known = {config: outcome for config, outcome in known.items() if config in in_space}
        if len(known) >= min(trials, len(space)) and self._is_done(task, known):
            # An earlier run may have been killed after this bucket and before one of its halves.
            return history.is_split(*task) and self._tune_halves(task, trials)

        outcomes = self._search(task, trials, space, known, is_half)
        searched = times(outcomes)
        incumbents = {mode: history.incumbent(*task, mode) for mode in modes_of(backend, problem)}
        shipped = history.shipped_configs(*task) if self.is_short else []
        results = rebenchmark(backend, *task, searched, incumbents, shipped)
        if not searched and OUT_OF_MEMORY in outcomes.values():
            raise NoResult(f"{task.operation.config_title} could not be timed: {OUT_OF_MEMORY.detail}")
        history.add_winners(problem, bucket, results)
        # Tiles that fill the GPU at the top of a bucket may leave half of it idle at the bottom. Lookup
        # prefers the halves, so once stored they are kept up to date.
        if bucket.halves and (results[task.operation.search_mode].selection.split or history.is_split(*task)):
            self._tune_halves(task, trials)
            if self.clock.is_up:
                return True
        history.add_comparisons(problem, results)
        return True

    def _search(
        self, task: TuningTask, trials: int, space: list[Config], known: dict[Config, Outcome], is_half: bool
    ) -> dict[Config, Outcome]:
        problem, m = task.problem, task.bucket.m
        search = Search(space, problem, seed=m)
        for config, outcome in known.items():
            if outcome.status != "unavailable":  # memory, say, may have come free since
                search.tell(config, outcome)
        shipped = self.history.shipped_configs(*task)
        search.seed(map(Seed, shipped))
        # What is known may have used up the trials: an upper half has its whole bucket's, for one.
        untried = set(shipped).intersection(space).difference(search.outcomes)
        trials = max(trials, len(search.outcomes) + min(len(untried), trials))
        hints = self.history.hints(*task)
        search.seed(task.operation.seeds(problem, comparison_points(*task), self.backend.device, hints))

        def should_stop() -> bool:
            # Lookup prefers a half's winner to the whole bucket's, so a half's search is never cut short.
            return self.clock.is_up and not is_half and self._can_select(task, space, search.outcomes)

        while batch := search.ask(min(BATCH, max(trials - len(search.outcomes), 0))):
            measured = {}
            try:
                for config, outcome in self.backend.measure(problem, m, batch, should_stop):
                    measured[config] = outcome
                    search.tell(config, outcome)
                    self.on_outcome(outcome)
            finally:
                # All at once, because a commit takes about as long as a measurement.
                self.history.add_outcomes(problem, m, task.operation.search_mode, "search", measured)
            if self.clock.is_up:
                break
        return search.outcomes

    def _matches_shipped(self, task: TuningTask) -> bool:
        """Whether its winner has about the shipped one's speed-up, and so has that of each of its halves."""
        for part in task.bucket.parts():
            place = task.problem, part, task.operation.search_mode
            found, shipped = self.history.winner(*place), self.history.shipped(*place)
            if found and (shipped is None or _speed_up(found) < _KEPT_SPEED_UP * _speed_up(shipped)):
                return False
        return True

    def _can_select(self, task: TuningTask, space: list[Config], outcomes: dict[Config, Outcome]) -> bool:
        """A winner must be no slower than the untuned default, and needs a portable runner-up."""
        default = task.operation.default(task.problem, task.bucket.m, self.backend.device)
        has_portable = any(map(task.operation.is_portable, times(outcomes)))
        return has_portable and (default in outcomes or default not in space)

    def _tune_halves(self, task: TuningTask, trials: int) -> bool:
        """The upper half reuses the whole bucket's search. The lower is well seeded, and gets less."""
        worked = False
        for half, share in zip(task.bucket.halves, (trials, math.ceil(2 * trials / 3)), strict=False):
            if not self.clock.is_up:
                worked |= self.tune(TuningTask(task.problem, half), share, is_half=True)
        return worked

    def _is_done(self, task: TuningTask, known: dict[Config, Outcome]) -> bool:
        if self.history.anew and task not in self.history.finished:
            return False
        if not all(self.history.is_fresh(*task, mode) for mode in modes_of(self.backend, task.problem)):
            return False
        # A longer search may have been killed before its leader was timed again.
        leader = next(iter(times(known)), None)
        return leader is None or leader in self.history.outcomes(task.problem, task.bucket.m, "final")


def _speed_up(winner: Winner) -> float:
    """The best config's speed-up over the baseline, whether it won or not."""
    return 0.0 if winner.best is None else winner.baseline_us / winner.best.time_us
