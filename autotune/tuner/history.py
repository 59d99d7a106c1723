"""A run's dealings with the database: what is already known, and what is to be kept."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from autotune._resolve.buckets import Bucket
from autotune._resolve.records import as_gpu, as_layer, bucket_of, config_of
from autotune.tuner.backends.base import BenchmarkBackend, Outcome
from autotune.tuner.selection import TuningResult
from autotune_db.records import (
    Layer,
    Measurement,
    Mode,
    Pick,
    Provenance,
    Stage,
    Winner,
    date_text,
    triton_minor,
)
from autotune_db.store import Store
from autotune_kernels.config import Config
from autotune_kernels.legality import why_illegal
from autotune_kernels.problem import Problem
from autotune_kernels.registry import FAMILIES


class TuningHistory:
    """Sees only its own kind of result: a replay spares a real run no work, and seeds none.

    With `anew`, the measurements of earlier runs are passed over. Their winners still seed the search.
    """

    def __init__(self, store: Store, backend: BenchmarkBackend, *, anew: bool = False) -> None:
        self._store, self._backend = store, backend
        self.anew = anew
        self.decided: set[tuple[Problem, Bucket]] = set()  # by this run
        self._own: dict[tuple[Problem, int, Stage], dict[Config, Outcome]] = {}
        self._gpu = as_gpu(backend.device)
        self._lock = threading.Lock()
        self._run: int | None = None
        known = [w for w in store.winners() if w.provenance.replayed == backend.provenance.replayed]
        self._winners = {(w.layer, bucket_of(w), w.mode): w for w in known if w.gpu == self._gpu}
        self._elsewhere = [w for w in known if w.gpu != self._gpu]

    def shared_with(self, backend: BenchmarkBackend) -> TuningHistory:
        """For another GPU of the same kind. The two see each other's winners, and each signs its own."""
        shared = copy.copy(self)
        shared._backend, shared._run = backend, None
        return shared

    def winner(self, problem: Problem, bucket: Bucket, mode: Mode) -> Winner | None:
        return self._winners.get((self._layer(problem), bucket, mode))

    def incumbent(self, problem: Problem, bucket: Bucket, mode: Mode) -> Config | None:
        """The stored FP8 choice, stale or not, if it is still legal."""
        winner = self.winner(problem, bucket, mode)
        return None if winner is None else self._legal(winner, problem)

    def is_halved(self, problem: Problem, bucket: Bucket) -> bool:
        return any(self.winner(problem, half, "graph") for half in bucket.halves)

    def is_fresh(self, winner: Winner) -> bool:
        same_triton = triton_minor(winner.provenance.triton) == triton_minor(self._backend.provenance.triton)
        return same_triton and (winner.fp8 is None or self._is_current(winner.fp8))

    def outcomes(self, problem: Problem, m: int, stage: Stage) -> dict[Config, Outcome]:
        """Earlier measurements that still hold."""
        if self.anew:
            return dict(self._own.get((problem, m, stage), {}))
        provenance = self._backend.provenance
        found = self._store.measurements(
            self._gpu,
            self._layer(problem),
            m,
            triton=provenance.triton,
            replayed=provenance.replayed,
            stage=stage,
        )
        return {config_of(r): Outcome(r.status, r.time_us, r.detail) for r in found if self._is_current(r)}

    def hints(self, problem: Problem, m: int, count: int) -> list[Config]:
        """The winners of the most similar cells: other buckets, other shapes and other GPUs."""
        layer = self._layer(problem)
        with self._lock:
            winners = [*self._winners.values(), *self._elsewhere]
        alike = [w for w in winners if w.mode == "graph" and w.layer.precise == layer.precise]
        alike.sort(key=lambda w: _distance(w, layer, m) + (w.gpu != self._gpu))
        hints: dict[Config, None] = {}
        for winner in alike:
            if len(hints) == count:
                break
            if config := self._legal(winner, problem):
                hints[config] = None
        return list(hints)

    def add_outcomes(
        self, problem: Problem, m: int, mode: Mode, stage: Stage, outcomes: Mapping[Config, Outcome]
    ) -> None:
        layer, hash_of = self._layer(problem), self._backend.kernel_hash
        measurements = [
            Measurement(layer, m, mode, stage, c.kernel, c.params, hash_of(c.kernel), *outcome)
            for c, outcome in outcomes.items()
        ]
        self._store.add_measurements(self._run_id(), measurements)
        if self.anew:
            self._own.setdefault((problem, m, stage), {}).update(outcomes)

    def add_winners(self, problem: Problem, bucket: Bucket, results: Mapping[Mode, TuningResult]) -> None:
        winners = [self._as_winner(problem, bucket, mode, result) for mode, result in results.items()]
        self._store.add_winners(self._run_id(), winners)
        with self._lock:
            self._winners.update({(w.layer, bucket, w.mode): w for w in winners})
            self.decided.add((problem, bucket))

    def add_finals(self, problem: Problem, results: Mapping[Mode, TuningResult]) -> None:
        """These mark a cell as done, so they are the last of it to be stored."""
        for mode, result in results.items():
            for m, outcomes in result.races:
                self.add_outcomes(problem, m, mode, "final", outcomes)

    def winners_of(self, tasks: Iterable[tuple[Problem, Bucket]]) -> tuple[Winner, ...]:
        """Those of the cells, and of their halves."""
        parts = dict.fromkeys((problem, part) for problem, bucket in tasks for part in bucket.parts())
        found = (self.winner(*task, mode) for task in parts for mode in self._backend.modes)
        return tuple(filter(None, found))

    def _as_winner(self, problem: Problem, bucket: Bucket, mode: Mode, result: TuningResult) -> Winner:
        def pick(config: Config | None) -> Pick | None:
            if config is None:
                return None
            kernel_hash = self._backend.kernel_hash(config.kernel)
            return Pick(config.kernel, config.params, kernel_hash, result.times_us[config])

        return Winner(
            self._gpu,
            self._layer(problem),
            *bucket,
            mode,
            "fp8" if result.fp8_wins else "bf16",
            result.times_us[result.baseline],
            pick(result.best),
            pick(result.runner_up),
            self._dated(self.winner(problem, bucket, mode)),
        )

    def _dated(self, replaced: Winner | None) -> Provenance:
        """Of two winners, a merge keeps the later. So each is dated after the one that it replaces."""
        provenance = self._backend.provenance
        if provenance.replayed:
            return provenance
        moment = datetime.now(UTC)
        if replaced:
            with suppress(OverflowError):
                moment = max(moment, datetime.fromisoformat(replaced.provenance.date) + timedelta(seconds=1))
        return replace(provenance, date=date_text(moment))

    def _run_id(self) -> int:
        # Made on the first write, so that a run with nothing to do leaves the database as it was.
        with self._lock:
            if self._run is None:
                self._run = self._store.start_run(self._gpu, self._backend.provenance)
            return self._run

    def _layer(self, problem: Problem) -> Layer:
        return as_layer(problem)

    def _is_current(self, record: Pick | Measurement) -> bool:
        return record.kernel in FAMILIES and record.kernel_hash == self._backend.kernel_hash(record.kernel)

    def _legal(self, winner: Winner, problem: Problem) -> Config | None:
        config = None if winner.fp8 is None else config_of(winner.fp8)
        return None if config is None or why_illegal(config, problem, self._backend.device) else config


def _distance(winner: Winner, layer: Layer, m: int) -> float:
    """In doublings. M and N set the number of tiles, which matters more than their depth K."""
    ratios = bucket_of(winner).m / m, winner.layer.n / layer.n, (winner.layer.k / layer.k) ** 0.25
    return sum(abs(math.log2(ratio)) for ratio in ratios)
