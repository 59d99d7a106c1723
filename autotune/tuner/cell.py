"""Tunes one layer in one bucket: search, finals, verdict."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from autotune._buckets import Bucket
from autotune.tuner.bench import OUT_OF_MEMORY, Bench, Outcome, times
from autotune.tuner.budget import Clock
from autotune.tuner.finals import NoVerdict, Verdict, decide, finalists, portable
from autotune.tuner.ledger import Ledger
from autotune.tuner.search import Search
from autotune_db.records import Mode
from autotune_kernels.config import Config
from autotune_kernels.default import default_fp8
from autotune_kernels.families import FAMILIES
from autotune_kernels.problem import Problem, cdiv

# Configs asked for at once. They compile side by side, but none can learn from the others.
BATCH = 9
_HINTS = 5


class Cell(NamedTuple):
    problem: Problem
    bucket: Bucket

    def __str__(self) -> str:
        return f"{self.problem.n}x{self.problem.k} at M={self.bucket}"


@dataclass(frozen=True)
class CellTuner:
    bench: Bench
    ledger: Ledger
    clock: Clock
    on_outcome: Callable[[Outcome], None]

    def tune(self, cell: Cell, trials: int, *, is_half: bool = False) -> bool:
        """Measures until `trials` distinct configs are known or time is up, then stores each mode's verdict.

        False if that had all been done before. Raises NoVerdict if there is nothing to compare.
        """
        bench, ledger, (problem, bucket) = self.bench, self.ledger, cell
        space = bench.space(problem, bucket.m)
        known = ledger.outcomes(problem, bucket.m, "search")
        in_space = set(space)
        known = {config: outcome for config, outcome in known.items() if config in in_space}
        if len(known) >= min(trials, len(space)) and self._is_decided(cell, known):
            # A longer search may have been killed between the halves.
            return ledger.is_halved(*cell) and self._tune_halves(cell, trials)

        outcomes = self._search(cell, trials, space, known, is_half)
        searched = times(outcomes)
        verdicts = {mode: self._decide(cell, mode, searched) for mode in bench.modes}
        if not searched and OUT_OF_MEMORY in outcomes.values():
            raise NoVerdict(f"no FP8 config could be timed: {OUT_OF_MEMORY.detail}")
        ledger.add_winners(problem, bucket, verdicts)
        # Tiles that fill the GPU at the top of a bucket may leave half of it idle at the bottom. Lookup
        # prefers the halves, so once stored they are kept up to date.
        if bucket.halves and (verdicts["graph"].lead_fades or ledger.is_halved(*cell)):
            self._tune_halves(cell, trials)
            if self.clock.is_up:
                return True
        ledger.add_finals(problem, verdicts)
        return True

    def _search(
        self, cell: Cell, trials: int, space: list[Config], known: dict[Config, Outcome], is_half: bool
    ) -> dict[Config, Outcome]:
        problem, m = cell.problem, cell.bucket.m
        search = Search(space, problem, seed=m)
        for config, outcome in known.items():
            if outcome.status != "unavailable":  # memory, say, may have come free since
                search.tell(config, outcome)
        self._seed(search, cell)

        def enough() -> bool:
            # A half's verdict hides the whole's, so it gets its whole batch.
            return self.clock.is_up and not is_half and self._can_decide(cell, space, search.outcomes)

        while batch := search.ask(min(BATCH, max(trials - len(search.outcomes), 0))):
            for config, outcome in self.bench.measure(problem, m, batch, enough):
                self.ledger.add_outcomes(problem, m, "graph", "search", {config: outcome})
                search.tell(config, outcome)
                self.on_outcome(outcome)
            if self.clock.is_up:
                break
        return search.outcomes

    def _can_decide(self, cell: Cell, space: list[Config], outcomes: dict[Config, Outcome]) -> bool:
        """A verdict must not fall behind the default, and needs a portable config for its runner-up."""
        default = default_fp8(cell.problem, cell.bucket.m, self.bench.device)
        return bool(portable(times(outcomes))) and (default in outcomes or default not in space)

    def _seed(self, search: Search, cell: Cell) -> None:
        problem, m, device = cell.problem, cell.bucket.m, self.bench.device
        search.seed(filter(None, [self.ledger.incumbent(*cell, "graph"), default_fp8(problem, m, device)]))
        search.seed_every_kind(
            Config(name, guess)
            for name, family in FAMILIES.items()
            for guess in family.seeds(problem, m, device)
        )
        search.seed(self.ledger.hints(problem, m, _HINTS))

    def _decide(self, cell: Cell, mode: Mode, searched: Mapping[Config, float]) -> Verdict:
        field = finalists(searched, cell.problem, mode)
        return decide(self.bench, *cell, mode, field, self.ledger.incumbent(*cell, mode))

    def _tune_halves(self, cell: Cell, trials: int) -> bool:
        """The upper half has the whole's search. The lower one is well seeded, and so gets a shorter one."""
        worked = False
        for half, share in zip(cell.bucket.halves, (trials, cdiv(2 * trials, 3)), strict=False):
            if not self.clock.is_up:
                worked |= self.tune(Cell(cell.problem, half), share, is_half=True)
        return worked

    def _is_decided(self, cell: Cell, known: dict[Config, Outcome]) -> bool:
        if self.ledger.anew and cell not in self.ledger.decided:
            return False
        winners = [self.ledger.winner(*cell, mode) for mode in self.bench.modes]
        if not all(winner and self.ledger.is_fresh(winner) for winner in winners):
            return False
        # A longer search may have been killed before its finals.
        leader = next(iter(times(known)), None)
        return leader is None or leader in self.ledger.outcomes(cell.problem, cell.bucket.m, "final")
