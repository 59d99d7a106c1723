"""A run whose cells are rows of an engine's tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from autotune._resolve.records import config_of
from autotune.engines.formats import row_at
from autotune.engines.tables.installed import Installed
from autotune.engines.winners import engine_layer
from autotune.tuner.backends.base import BenchmarkBackend, Outcome, times
from autotune.tuner.budget import Clock
from autotune.tuner.engine.finals import decide_row, race_points
from autotune.tuner.engine.starts import starts
from autotune.tuner.history import TuningHistory
from autotune.tuner.run import Run
from autotune.tuner.scheduling import Job
from autotune.tuner.search import Search
from autotune.tuner.selection import TuningResult
from autotune.tuner.task import TaskTuner, TuningTask
from autotune_db.records import Layer, Measurement, Mode, Pick, Winner
from autotune_db.store import Store
from autotune_kernels.config import Config
from autotune_kernels.problem import Problem

_LEADERS = 5
_HINTS = 3
_IMPORTED = 6


class _EngineLedger(TuningHistory):
    def __init__(self, store: Store, backend: BenchmarkBackend, source: Installed) -> None:
        super().__init__(store, backend)
        self._family = source.family

    def _layer(self, problem: Problem) -> Layer:
        return engine_layer(self._family, problem.n, problem.k)

    def _is_current(self, record: Pick | Measurement) -> bool:
        return record.kernel_hash == self._backend.kernel_hash(record.kernel)

    def _legal(self, winner: Winner, problem: Problem) -> Config | None:
        if winner.fp8 is None or winner.fp8.kernel != self._family.name:
            return None
        config = config_of(winner.fp8)
        return None if self._family.why_illegal(config.params, problem, self._backend.device) else config


@dataclass(frozen=True)
class _RowTuner(TaskTuner):
    source: Installed
    store: Store

    def _can_decide(self, task: TuningTask, space: list[Config], outcomes: dict[Config, Outcome]) -> bool:
        """What the engine runs today is in the finals whatever was searched."""
        return bool(times(outcomes))

    def _seed(self, search: Search, task: TuningTask) -> None:
        family, problem, m = self.source.family, task.problem, task.bucket.m
        seeds = [
            *filter(None, [self.history.incumbent(*task, "graph")]),
            *(self._present(problem, point) for point in race_points(task)),
            *starts(self.store, family, problem.n, problem.k, m)[:_IMPORTED],
            *self.history.hints(problem, m, _HINTS),
            *family.guesses(problem, m, self.backend.device),
        ]
        search.seed(family.snapped(seed.params) for seed in seeds if seed != family.default)

    def _decide(self, task: TuningTask, mode: Mode, searched: Mapping[Config, float]) -> TuningResult:
        present, incumbent = partial(self._present, task.problem), self.history.incumbent(*task, mode)
        leaders = list(searched)[:_LEADERS]
        return decide_row(self.backend, task, leaders, self.source.family.default, present, incumbent)

    def _present(self, problem: Problem, m: int) -> Config:
        """What the installed engine runs at this M: a sound row of its table, or else its default."""
        family, device = self.source.family, self.backend.device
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
        backends: Sequence[BenchmarkBackend],
        jobs: Sequence[Job],
        clock: Clock | None = None,
    ) -> None:
        self._source = source
        super().__init__(store, backends, jobs, clock)

    def _history(self, store: Store, backend: BenchmarkBackend, anew: bool) -> TuningHistory:
        return _EngineLedger(store, backend, self._source)

    def _tuner(self, backend: BenchmarkBackend, history: TuningHistory) -> TaskTuner:
        return _RowTuner(backend, history, self._clock, self._count, self._source, self._store)
