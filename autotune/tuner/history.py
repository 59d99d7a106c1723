"""A run's view of the database: what is already known, and what is to be kept."""

from __future__ import annotations

import copy
import math
import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache

from autotune._errors import AutotuneWarning
from autotune._resolve.buckets import Bucket, standard_bucket
from autotune._resolve.records import as_gpu, bucket_of, config_of, key_of, problem_of
from autotune._resolve.shipped import shipped_gpus, shipped_winners
from autotune.tuner.backends.base import BenchmarkBackend, Outcome, is_lost_compile, modes_of
from autotune.tuner.selection import TuningResult
from autotune_db.merging import USUAL_TRIALS, latest_credible_date
from autotune_db.records import (
    Key,
    Measurement,
    Mode,
    Pick,
    Provenance,
    Stage,
    StorageError,
    Winner,
    date_text,
    triton_minor,
)
from autotune_db.store import Store
from autotune_kernels.config import Config
from autotune_kernels.legality import why_illegal
from autotune_kernels.operations import operation_of
from autotune_kernels.operations.spec import AnyProblem, Hints

_SIMILAR_WINNERS = 5
_LOST_COMPILES = 3  # after so many, it is the config that takes the compiler down


class TuningHistory:
    """Replayed and measured results are kept apart: a replay saves a real run no work, and seeds none.

    With `anew`, the measurements of earlier runs are ignored. Their winners still seed the search, as the
    shipped ones seed every search but a replay's.
    """

    def __init__(self, store: Store, backend: BenchmarkBackend, *, anew: bool = False) -> None:
        self._store, self._backend = store, backend
        self.anew = anew
        self.finished: set[tuple[AnyProblem, Bucket]] = set()  # by this run
        self._own: dict[tuple[AnyProblem, int, Stage], dict[Config, Outcome]] = {}
        self._gpu = as_gpu(backend.device)
        self._lock = threading.Lock()
        self._run: int | None = None
        known = [w for w in store.winners() if w.provenance.replayed == backend.provenance.replayed]
        self._winners = {(w.key, bucket_of(w), w.mode): w for w in known if w.gpu == self._gpu}
        shipped = [] if backend.provenance.replayed else _all_shipped()
        self._shipped = {(w.key, bucket_of(w), w.mode): w for w in shipped if w.gpu == self._gpu}
        self._elsewhere = [w for w in (*known, *shipped) if w.gpu != self._gpu]

    def shared_with(self, backend: BenchmarkBackend) -> TuningHistory:
        """For another GPU of the same kind. The two share their winners, and each has a run of its own."""
        shared = copy.copy(self)
        shared._backend, shared._run = backend, None
        return shared

    def winner(self, problem: AnyProblem, bucket: Bucket, mode: Mode) -> Winner | None:
        return self._winners.get((key_of(problem), bucket, mode))

    def incumbent(self, problem: AnyProblem, bucket: Bucket, mode: Mode) -> Config | None:
        """The stored best config or else the shipped one, stale or not, if it is still legal."""
        winner = self.winner(problem, bucket, mode) or self.shipped(problem, bucket, mode)
        return None if winner is None else self._legal(winner, problem)

    def shipped(self, problem: AnyProblem, bucket: Bucket, mode: Mode) -> Winner | None:
        """The shipped winner of this very task and GPU, if its config is still legal."""
        winner = self._shipped.get((key_of(problem), bucket, mode))
        return winner if winner and self._legal(winner, problem) else None

    def shipped_configs(self, problem: AnyProblem, bucket: Bucket) -> list[Config]:
        """The configs of its shipped winners and of their runners-up, as far as they are legal."""
        winners = filter(None, (self.shipped(problem, bucket, m) for m in modes_of(self._backend, problem)))
        configs = (config_of(pick) for winner in winners for pick in (winner.best, winner.runner_up) if pick)
        return [config for config in configs if not why_illegal(config, problem, self._backend.device)]

    def is_split(self, problem: AnyProblem, bucket: Bucket) -> bool:
        mode = operation_of(problem).search_mode
        return any(self.winner(problem, half, mode) for half in bucket.halves)

    def is_fresh(self, problem: AnyProblem, bucket: Bucket, mode: Mode) -> bool:
        """Whether it has a winner that was timed with this Triton and these kernels."""
        winner = self.winner(problem, bucket, mode)
        return winner is not None and self._is_fresh(winner, problem)

    def outcomes(self, problem: AnyProblem, m: int, stage: Stage) -> dict[Config, Outcome]:
        """Earlier measurements that still hold."""
        if self.anew:
            return dict(self._own.get((problem, m, stage), {}))
        return self._stored(problem, m, stage)[0]

    def _stored(
        self, problem: AnyProblem, m: int, stage: Stage
    ) -> tuple[dict[Config, Outcome], list[Config]]:
        """The outcomes that hold, and the configs to try again because their compile was lost."""
        origin = self._backend.provenance
        found = self._store.measurements(
            self._gpu, key_of(problem), m, triton=origin.triton, replayed=origin.replayed, stage=stage
        )
        current = [
            (config_of(record), Outcome(record.status, record.time_us, record.detail))
            for record in found
            if self._is_current(record, problem)
        ]
        latest = dict(current)
        losses = Counter(config for config, outcome in current if is_lost_compile(outcome))
        again = [c for c, count in losses.items() if count < _LOST_COMPILES and is_lost_compile(latest[c])]
        return {config: outcome for config, outcome in latest.items() if config not in again}, again

    def hints(self, problem: AnyProblem, bucket: Bucket) -> Hints:
        key = Key(problem.operation, operation_of(problem).seed_key(problem))
        imported = map(config_of, self._store.seeds(key, standard_bucket(bucket.m).m))
        similar: dict[Config, None] = {}
        for winner in self._most_similar(problem, bucket.m):
            if config := self._legal(winner, problem):
                similar[config] = None
            if len(similar) == _SIMILAR_WINNERS:
                break
        incumbent = self.incumbent(problem, bucket, operation_of(problem).search_mode)
        again = [] if self.anew else self._stored(problem, bucket.m, "search")[1]
        return Hints(incumbent, [*again, *imported], list(similar))

    def add_outcomes(
        self, problem: AnyProblem, m: int, mode: Mode, stage: Stage, outcomes: Mapping[Config, Outcome]
    ) -> None:
        if not outcomes:
            return
        key, hash_of = key_of(problem), self._backend.kernel_hash
        measurements = [
            Measurement(
                key, m, mode, stage, c.kernel, c.params, hash_of(problem, c.kernel), status, time_us, detail
            )
            for c, (status, time_us, detail, _) in outcomes.items()
        ]
        self._store.add_measurements(self._run_id(), measurements)
        if self.anew:
            self._own.setdefault((problem, m, stage), {}).update(outcomes)

    def add_winners(self, problem: AnyProblem, bucket: Bucket, results: Mapping[Mode, TuningResult]) -> None:
        winners = [self._as_winner(problem, bucket, mode, result) for mode, result in results.items()]
        self._store.add_winners(self._run_id(), winners)
        with self._lock:
            self._winners.update({(w.key, bucket, w.mode): w for w in winners})
            self.finished.add((problem, bucket))

    def add_comparisons(self, problem: AnyProblem, results: Mapping[Mode, TuningResult]) -> None:
        """A later run takes these as the sign that a task is done, so they are stored last."""
        for mode, result in results.items():
            for m, outcomes in result.outcomes.items():
                self.add_outcomes(problem, m, mode, "final", outcomes)

    def winners_of(self, tasks: Iterable[tuple[AnyProblem, Bucket]]) -> tuple[Winner, ...]:
        """The winners of these buckets, and of their halves."""
        parts = dict.fromkeys((problem, part) for problem, bucket in tasks for part in bucket.parts())
        found = (self.winner(*part, mode) for part in parts for mode in modes_of(self._backend, part[0]))
        return tuple(filter(None, found))

    def _most_similar(self, problem: AnyProblem, m: int) -> Iterator[Winner]:
        """Its winners in the search's mode, nearest first. Another GPU counts as one doubling of a size."""

        @cache
        def distance_to(key: Key) -> float:
            try:
                return operation_of(problem).distance(problem, problem_of(key))
            except ValueError:
                return math.inf

        def distance(winner: Winner) -> float:
            return (
                distance_to(winner.key) + abs(math.log2(bucket_of(winner).m / m)) + (winner.gpu != self._gpu)
            )

        with self._lock:
            winners = [*self._winners.values(), *self._shipped.values(), *self._elsewhere]
        mode = operation_of(problem).search_mode
        alike = (w for w in winners if w.mode == mode and w.key.operation == problem.operation)
        return (winner for winner in sorted(alike, key=distance) if distance_to(winner.key) < math.inf)

    def _as_winner(self, problem: AnyProblem, bucket: Bucket, mode: Mode, result: TuningResult) -> Winner:
        def pick(config: Config | None) -> Pick | None:
            if config is None:
                return None
            kernel_hash = self._backend.kernel_hash(problem, config.kernel)
            return Pick(config.kernel, config.params, kernel_hash, result.time_us(config))

        return Winner(
            self._gpu,
            key_of(problem),
            *bucket,
            mode,
            result.selection.beats_baseline,
            result.time_us(operation_of(problem).baseline),
            pick(result.selection.best),
            pick(result.selection.runner_up),
            self._dated(self.winner(problem, bucket, mode)),
            trials=self._trials(problem, bucket, mode),
            retuned=self.anew,
        )

    def _trials(self, problem: AnyProblem, bucket: Bucket, mode: Mode) -> int:
        """How many configs a new winner rests on. A search of the whole space is never a short one."""
        trials = len(self.outcomes(problem, bucket.m, "search"))
        if trials < USUAL_TRIALS and trials >= len(self._backend.space(problem, bucket.m)):
            trials = USUAL_TRIALS
        # These were timed again beside the new configs, so their searches count too.
        replaced = None if self.anew else self.winner(problem, bucket, mode)
        earlier = filter(None, (replaced, self.shipped(problem, bucket, mode)))
        return max([trials, *(w.trials or USUAL_TRIALS for w in earlier if self._is_fresh(w, problem))])

    def _dated(self, replaced: Winner | None) -> Provenance:
        """Of two winners, a merge keeps the later. So each is dated after the one that it replaces."""
        provenance = self._backend.provenance
        if provenance.replayed:
            return provenance
        moment = datetime.now(UTC)
        if replaced and replaced.provenance.date <= latest_credible_date():
            with suppress(OverflowError):
                moment = max(moment, datetime.fromisoformat(replaced.provenance.date) + timedelta(seconds=1))
        return replace(provenance, date=date_text(moment))

    def _run_id(self) -> int:
        # Made on the first write, so that a run with nothing to do leaves the database as it was.
        with self._lock:
            if self._run is None:
                self._run = self._store.start_run(self._gpu, self._backend.provenance)
            return self._run

    def _is_fresh(self, winner: Winner, problem: AnyProblem) -> bool:
        if triton_minor(winner.provenance.triton) != triton_minor(self._backend.provenance.triton):
            return False
        return winner.best is None or self._is_current(winner.best, problem)

    def _is_current(self, record: Pick | Measurement, problem: AnyProblem) -> bool:
        is_known = record.kernel in operation_of(problem).families
        return is_known and record.kernel_hash == self._backend.kernel_hash(problem, record.kernel)

    def _legal(self, winner: Winner, problem: AnyProblem) -> Config | None:
        config = None if winner.best is None else config_of(winner.best)
        return None if config is None or why_illegal(config, problem, self._backend.device) else config


def _all_shipped() -> list[Winner]:
    def go_on_without(error: StorageError) -> None:
        warnings.warn(f"{error}; going on without it", AutotuneWarning, stacklevel=1)

    return [winner for gpu in shipped_gpus().values() for winner in shipped_winners(gpu, go_on_without)]
