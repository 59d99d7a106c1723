"""A run's dealings with the database: what is already known, and what is to be kept."""

from __future__ import annotations

import copy
import math
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from autotune._buckets import Bucket
from autotune._records import as_gpu, as_layer, bucket_of, config_of
from autotune.tuner.bench import Bench, Outcome
from autotune.tuner.finals import Verdict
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
from autotune_kernels.families import FAMILIES
from autotune_kernels.legality import why_illegal
from autotune_kernels.problem import Problem


class Ledger:
    """Sees only its own kind of result: a replay spares a real run no work, and seeds none.

    With `anew`, the measurements of earlier runs are passed over. Their winners still seed the search.
    """

    def __init__(self, store: Store, bench: Bench, *, anew: bool = False) -> None:
        self._store, self._bench = store, bench
        self.anew = anew
        self.decided: set[tuple[Problem, Bucket]] = set()  # by this run
        self._own: dict[tuple[Problem, int, Stage], dict[Config, Outcome]] = {}
        self._gpu = as_gpu(bench.device)
        self._lock = threading.Lock()
        self._run: int | None = None
        known = [w for w in store.winners() if w.provenance.replayed == bench.provenance.replayed]
        self._winners = {(w.layer, bucket_of(w), w.mode): w for w in known if w.gpu == self._gpu}
        self._elsewhere = [w for w in known if w.gpu != self._gpu]

    def shared_with(self, bench: Bench) -> Ledger:
        """For another GPU of the same kind. The two see each other's winners, and each signs its own."""
        shared = copy.copy(self)
        shared._bench, shared._run = bench, None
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
        same_triton = triton_minor(winner.provenance.triton) == triton_minor(self._bench.provenance.triton)
        return same_triton and (winner.fp8 is None or self._is_current(winner.fp8))

    def outcomes(self, problem: Problem, m: int, stage: Stage) -> dict[Config, Outcome]:
        """Earlier measurements that still hold."""
        if self.anew:
            return dict(self._own.get((problem, m, stage), {}))
        provenance = self._bench.provenance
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
        layer, hash_of = self._layer(problem), self._bench.kernel_hash
        measurements = [
            Measurement(layer, m, mode, stage, c.kernel, c.params, hash_of(c.kernel), *outcome)
            for c, outcome in outcomes.items()
        ]
        self._store.add_measurements(self._run_id(), measurements)
        if self.anew:
            self._own.setdefault((problem, m, stage), {}).update(outcomes)

    def add_winners(self, problem: Problem, bucket: Bucket, verdicts: Mapping[Mode, Verdict]) -> None:
        winners = [self._as_winner(problem, bucket, mode, verdict) for mode, verdict in verdicts.items()]
        self._store.add_winners(self._run_id(), winners)
        with self._lock:
            self._winners.update({(w.layer, bucket, w.mode): w for w in winners})
            self.decided.add((problem, bucket))

    def add_finals(self, problem: Problem, verdicts: Mapping[Mode, Verdict]) -> None:
        """These mark a cell as done, so they are the last of it to be stored."""
        for mode, verdict in verdicts.items():
            for m, outcomes in verdict.races:
                self.add_outcomes(problem, m, mode, "final", outcomes)

    def winners_of(self, cells: Iterable[tuple[Problem, Bucket]]) -> tuple[Winner, ...]:
        """Those of the cells, and of their halves."""
        parts = dict.fromkeys((problem, part) for problem, bucket in cells for part in bucket.parts())
        found = (self.winner(*cell, mode) for cell in parts for mode in self._bench.modes)
        return tuple(filter(None, found))

    def _as_winner(self, problem: Problem, bucket: Bucket, mode: Mode, verdict: Verdict) -> Winner:
        def pick(config: Config | None) -> Pick | None:
            if config is None:
                return None
            kernel_hash = self._bench.kernel_hash(config.kernel)
            return Pick(config.kernel, config.params, kernel_hash, verdict.times_us[config])

        return Winner(
            self._gpu,
            self._layer(problem),
            *bucket,
            mode,
            "fp8" if verdict.fp8_wins else "bf16",
            verdict.times_us[verdict.baseline],
            pick(verdict.best),
            pick(verdict.runner_up),
            self._dated(self.winner(problem, bucket, mode)),
        )

    def _dated(self, replaced: Winner | None) -> Provenance:
        """Of two winners, a merge keeps the later. So each is dated after the one that it replaces."""
        provenance = self._bench.provenance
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
                self._run = self._store.start_run(self._gpu, self._bench.provenance)
            return self._run

    def _layer(self, problem: Problem) -> Layer:
        return as_layer(problem)

    def _is_current(self, record: Pick | Measurement) -> bool:
        return record.kernel in FAMILIES and record.kernel_hash == self._bench.kernel_hash(record.kernel)

    def _legal(self, winner: Winner, problem: Problem) -> Config | None:
        config = None if winner.fp8 is None else config_of(winner.fp8)
        return None if config is None or why_illegal(config, problem, self._bench.device) else config


def _distance(winner: Winner, layer: Layer, m: int) -> float:
    """In doublings. M and N set the number of tiles, which matters more than their depth K."""
    ratios = bucket_of(winner).m / m, winner.layer.n / layer.n, (winner.layer.k / layer.k) ** 0.25
    return sum(abs(math.log2(ratio)) for ratio in ratios)
