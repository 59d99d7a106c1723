"""A run whose cells are rows of an engine's tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from autotune._records import config_of
from autotune.engines.installed import Installed
from autotune.engines.nearest import row_at
from autotune.engines.winners import engine_layer
from autotune.tuner.bench import Bench, Outcome, times
from autotune.tuner.budget import Clock
from autotune.tuner.cell import Cell, CellTuner
from autotune.tuner.engine.finals import decide_row, race_points
from autotune.tuner.engine.starts import starts
from autotune.tuner.finals import Verdict
from autotune.tuner.ledger import Ledger
from autotune.tuner.plan import Job
from autotune.tuner.run import Run
from autotune.tuner.search import Search
from autotune_db.records import Layer, Measurement, Mode, Pick, Winner
from autotune_db.store import Store
from autotune_kernels.config import Config
from autotune_kernels.problem import Problem

_LEADERS = 5
_HINTS = 3
_IMPORTED = 6


class _EngineLedger(Ledger):
    def __init__(self, store: Store, bench: Bench, source: Installed) -> None:
        super().__init__(store, bench)
        self._family = source.family

    def _layer(self, problem: Problem) -> Layer:
        return engine_layer(self._family, problem.n, problem.k)

    def _is_current(self, record: Pick | Measurement) -> bool:
        return record.kernel_hash == self._bench.kernel_hash(record.kernel)

    def _legal(self, winner: Winner, problem: Problem) -> Config | None:
        if winner.fp8 is None or winner.fp8.kernel != self._family.name:
            return None
        config = config_of(winner.fp8)
        return None if self._family.why_illegal(config.params, problem, self._bench.device) else config


@dataclass(frozen=True)
class _RowTuner(CellTuner):
    source: Installed
    store: Store

    def _can_decide(self, cell: Cell, space: list[Config], outcomes: dict[Config, Outcome]) -> bool:
        """What the engine runs today is in the finals whatever was searched."""
        return bool(times(outcomes))

    def _seed(self, search: Search, cell: Cell) -> None:
        family, problem, m = self.source.family, cell.problem, cell.bucket.m
        seeds = [
            *filter(None, [self.ledger.incumbent(*cell, "graph")]),
            *(self._present(problem, point) for point in race_points(cell)),
            *starts(self.store, family, problem.n, problem.k, m)[:_IMPORTED],
            *self.ledger.hints(problem, m, _HINTS),
            *family.guesses(problem, m, self.bench.device),
        ]
        search.seed(family.snapped(seed.params) for seed in seeds if seed != family.default)

    def _decide(self, cell: Cell, mode: Mode, searched: Mapping[Config, float]) -> Verdict:
        present, incumbent = partial(self._present, cell.problem), self.ledger.incumbent(*cell, mode)
        leaders = list(searched)[:_LEADERS]
        return decide_row(self.bench, cell, leaders, self.source.family.default, present, incumbent)

    def _present(self, problem: Problem, m: int) -> Config:
        """What the installed engine runs at this M: a sound row of its table, or else its default."""
        family, device = self.source.family, self.bench.device
        rows = self.source.table(problem.n, problem.k, device.name)
        config = family.config(row_at(rows, m))
        return family.default if not config or family.why_illegal(config.params, problem, device) else config


class EngineRun(Run):
    # Often there is one layer to tune, and one bucket's batch would leave most cores with nothing to compile.
    buckets_overlap = True

    def __init__(
        self,
        source: Installed,
        store: Store,
        benches: Sequence[Bench],
        jobs: Sequence[Job],
        clock: Clock | None = None,
    ) -> None:
        self._source = source
        super().__init__(store, benches, jobs, clock)

    def _ledger(self, store: Store, bench: Bench, anew: bool) -> Ledger:
        return _EngineLedger(store, bench, self._source)

    def _tuner(self, bench: Bench, ledger: Ledger) -> CellTuner:
        return _RowTuner(bench, ledger, self._clock, self._count, self._source, self._store)
