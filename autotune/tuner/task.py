"""Tunes one layer in one bucket: search, finals, verdict."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from autotune._resolve.buckets import Bucket
from autotune.tuner.backends.base import OUT_OF_MEMORY, BenchmarkBackend, Outcome, times
from autotune.tuner.budget import Clock
from autotune.tuner.history import TuningHistory
from autotune.tuner.search import Search
from autotune.tuner.selection import NoResult, TuningResult, decide, finalists, portable
from autotune_db.records import Mode
from autotune_kernels.config import Config
from autotune_kernels.operations.dense import default_fp8
from autotune_kernels.problem import Problem, cdiv
from autotune_kernels.registry import FAMILIES

# Configs asked for at once. They compile side by side, but none can learn from the others.
BATCH = 9
_HINTS = 5


class TuningTask(NamedTuple):
    problem: Problem
    bucket: Bucket

    def __str__(self) -> str:
        return f"{self.problem.n}x{self.problem.k} at M={self.bucket}"


@dataclass(frozen=True)
class TaskTuner:
    backend: BenchmarkBackend
    history: TuningHistory
    clock: Clock
    on_outcome: Callable[[Outcome], None]

    def tune(self, task: TuningTask, trials: int, *, is_half: bool = False) -> bool:
        """Measures until `trials` distinct configs are known or time is up, then stores each mode's verdict.

        False if that had all been done before. Raises NoVerdict if there is nothing to compare.
        """
        backend, history, (problem, bucket) = self.backend, self.history, task
        space = backend.space(problem, bucket.m)
        known = history.outcomes(problem, bucket.m, "search")
        in_space = set(space)
        known = {config: outcome for config, outcome in known.items() if config in in_space}
        if len(known) >= min(trials, len(space)) and self._is_decided(task, known):
            # A longer search may have been killed between the halves.
            return history.is_halved(*task) and self._tune_halves(task, trials)

        outcomes = self._search(task, trials, space, known, is_half)
        searched = times(outcomes)
        results = {mode: self._decide(task, mode, searched) for mode in backend.modes}
        if not searched and OUT_OF_MEMORY in outcomes.values():
            raise NoResult(f"no FP8 config could be timed: {OUT_OF_MEMORY.detail}")
        history.add_winners(problem, bucket, results)
        # Tiles that fill the GPU at the top of a bucket may leave half of it idle at the bottom. Lookup
        # prefers the halves, so once stored they are kept up to date.
        if bucket.halves and (results["graph"].lead_fades or history.is_halved(*task)):
            self._tune_halves(task, trials)
            if self.clock.is_up:
                return True
        history.add_finals(problem, results)
        return True

    def _search(
        self, task: TuningTask, trials: int, space: list[Config], known: dict[Config, Outcome], is_half: bool
    ) -> dict[Config, Outcome]:
        problem, m = task.problem, task.bucket.m
        search = Search(space, problem, seed=m)
        for config, outcome in known.items():
            if outcome.status != "unavailable":  # memory, say, may have come free since
                search.tell(config, outcome)
        self._seed(search, task)

        def enough() -> bool:
            # A half's verdict hides the whole's, so it gets its whole batch.
            return self.clock.is_up and not is_half and self._can_decide(task, space, search.outcomes)

        while batch := search.ask(min(BATCH, max(trials - len(search.outcomes), 0))):
            for config, outcome in self.backend.measure(problem, m, batch, enough):
                self.history.add_outcomes(problem, m, "graph", "search", {config: outcome})
                search.tell(config, outcome)
                self.on_outcome(outcome)
            if self.clock.is_up:
                break
        return search.outcomes

    def _can_decide(self, task: TuningTask, space: list[Config], outcomes: dict[Config, Outcome]) -> bool:
        """A verdict must not fall behind the default, and needs a portable config for its runner-up."""
        default = default_fp8(task.problem, task.bucket.m, self.backend.device)
        return bool(portable(times(outcomes))) and (default in outcomes or default not in space)

    def _seed(self, search: Search, task: TuningTask) -> None:
        problem, m, device = task.problem, task.bucket.m, self.backend.device
        search.seed(filter(None, [self.history.incumbent(*task, "graph"), default_fp8(problem, m, device)]))
        search.seed_every_kind(
            Config(name, guess)
            for name, family in FAMILIES.items()
            for guess in family.seeds(problem, m, device)
        )
        search.seed(self.history.hints(problem, m, _HINTS))

    def _decide(self, task: TuningTask, mode: Mode, searched: Mapping[Config, float]) -> TuningResult:
        field = finalists(searched, task.problem, mode)
        return decide(self.backend, *task, mode, field, self.history.incumbent(*task, mode))

    def _tune_halves(self, task: TuningTask, trials: int) -> bool:
        """The upper half has the whole's search. The lower one is well seeded, and so gets a shorter one."""
        worked = False
        for half, share in zip(task.bucket.halves, (trials, cdiv(2 * trials, 3)), strict=False):
            if not self.clock.is_up:
                worked |= self.tune(TuningTask(task.problem, half), share, is_half=True)
        return worked

    def _is_decided(self, task: TuningTask, known: dict[Config, Outcome]) -> bool:
        if self.history.anew and task not in self.history.decided:
            return False
        winners = [self.history.winner(*task, mode) for mode in self.backend.modes]
        if not all(winner and self.history.is_fresh(winner) for winner in winners):
            return False
        # A longer search may have been killed before its finals.
        leader = next(iter(times(known)), None)
        return leader is None or leader in self.history.outcomes(task.problem, task.bucket.m, "final")
