"""A GPU of this machine: configs compile on all cores while one subprocess measures."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from datetime import UTC, datetime

from autotune._errors import AutotuneError
from autotune._resolve.gpus import cuda_is_initialized
from autotune.tuner.backends.base import (
    POLL_S,
    BackendLost,
    NoGpu,
    Outcome,
    ShouldStop,
    is_lost_compile,
    never,
)
from autotune.tuner.backends.compile_pool import CompilePool
from autotune.tuner.task import BATCH
from autotune.tuner.worker.process import Worker, WorkerLost
from autotune_db.records import Mode, Provenance, date_text
from autotune_kernels.config import Config
from autotune_kernels.device import Device
from autotune_kernels.legality import search_space
from autotune_kernels.operations import operation_of
from autotune_kernels.operations.spec import AnyProblem

_SEARCH_ROUNDS = 3
_COMPARISON_ROUNDS = 7
_SETUP_TIMEOUT_S = 300  # it may import a serving engine


class LocalBackend:
    modes: tuple[Mode, ...] = ("graph", "eager")
    concurrency = 6
    compiler = "autotune.tuner.worker.compiler:Compiler"

    def __init__(
        self,
        worker: str = "autotune.tuner.worker.benchmark:BenchmarkWorker",
        timeout_s: float = 60,
        *,
        gpu: str | None = None,
        sharers: int = 1,
    ) -> None:
        """`gpu` is an entry for CUDA_VISIBLE_DEVICES. `sharers` is how many backends this machine runs."""
        if sys.platform != "linux":
            raise NoGpu
        self._timeout_s = timeout_s
        self._worker = Worker(worker, self.concurrency, env={"CUDA_VISIBLE_DEVICES": gpu} if gpu else None)
        self.name = f"GPU {gpu}" if gpu else "the GPU"
        self._compiler = CompilePool(None, compiler=self.compiler, sharers=sharers)
        self._listing = threading.Lock()
        self._warm_operations: set[str] = set()
        try:
            self._worker.import_ahead()
            self._compiler.import_ahead(BATCH)
            device, *versions = self._worker.call("describe", timeout_s=timeout_s)
            if device is None:
                raise NoGpu
            if not device.has_fp8:
                raise AutotuneError(f"{device.why_no_fp8}, so there is nothing to tune")
        except BaseException:
            self.close()
            raise
        self.device: Device = device
        self.provenance = Provenance(
            versions[0], versions[1], versions[2], date_text(datetime.now(UTC)), replayed=False
        )
        self._compiler.compile_for(device)

    def prepare(self, problem: AnyProblem) -> None:
        try:
            failure = self._worker.call("check_setup", problem, self.device, timeout_s=_SETUP_TIMEOUT_S)
        except WorkerLost as lost:
            failure = f"cannot set up the {problem.operation} operation: {lost}"
        if failure:
            raise AutotuneError(failure)

    def kernel_hash(self, problem: AnyProblem, kernel: str) -> str:
        return operation_of(problem).kernel_hash(kernel) or ""

    def space(self, problem: AnyProblem, m: int) -> list[Config]:
        with self._listing:  # side by side they would share the GIL, and all wait for the last
            return search_space(problem, m, self.device)

    def compile_ahead(self, problem: AnyProblem, m: int, configs: Sequence[Config]) -> None:
        for config in configs:
            self._compiler.submit(problem, m, config)

    def measure(
        self, problem: AnyProblem, m: int, configs: Sequence[Config], should_stop: ShouldStop = never
    ) -> Iterator[tuple[Config, Outcome]]:
        operation = operation_of(problem)
        # The baseline's job comes first: it may compile kernels that all configs need.
        shared, mode = self._compiler.submit(problem, m, operation.baseline), operation.search_mode
        jobs = {config: self._compiler.submit(problem, m, config) for config in configs}
        if not should_stop():
            self._warm_up(problem, m)
        while jobs and not should_stop():
            done = wait(jobs.values() if shared.done() else [shared], POLL_S, FIRST_COMPLETED).done
            if ready := [config for config, job in jobs.items() if job in done]:
                yield ready[0], jobs.pop(ready[0]).result() or self._alone(problem, m, mode, ready[0])

    def compare(
        self, problem: AnyProblem, m: int, mode: Mode, configs: Sequence[Config]
    ) -> dict[Config, Outcome]:
        jobs = {config: self._compiler.submit(problem, m, config) for config in configs}
        failed = {config: failure for config, job in jobs.items() if (failure := job.result())}
        if (baseline := operation_of(problem).baseline) in failed and is_lost_compile(failed[baseline]):
            del failed[baseline]  # its job may have been for other kernels, and the worker can compile too
        for _ in range(2):
            working = [config for config in configs if config not in failed]
            try:
                return failed | self._time(problem, m, mode, working, _COMPARISON_ROUNDS)
            except WorkerLost as lost:
                failure_of_all = Outcome(lost.status, detail=str(lost))
            # One of them took the process down. Running each alone tells which.
            alone = {config: self._alone(problem, m, mode, config) for config in working}
            failed |= {config: outcome for config, outcome in alone.items() if outcome.status != "ok"}
        return dict.fromkeys(configs, failure_of_all) | failed

    def _warm_up(self, problem: AnyProblem, m: int) -> None:
        """An operation's first call loads libraries for seconds, so it is made while configs compile."""
        if problem.operation not in self._warm_operations:
            self._warm_operations.add(problem.operation)
            operation = operation_of(problem)
            self._alone(problem, m, operation.search_mode, operation.baseline)

    def _alone(self, problem: AnyProblem, m: int, mode: Mode, config: Config) -> Outcome:
        try:
            return self._time(problem, m, mode, [config], _SEARCH_ROUNDS)[config]
        except WorkerLost as lost:
            self._require_gpu()
            return Outcome(lost.status, detail=str(lost))

    def _require_gpu(self) -> None:
        """On a dead card every config fails, and a failure that is stored is never tried again."""
        try:
            device = self._worker.call("describe", timeout_s=self._timeout_s)[0]
        except WorkerLost as lost:
            raise BackendLost(f"{self.name} no longer answers: {lost}") from None
        if device != self.device:
            raise BackendLost(f"CUDA no longer finds {self.name}")

    def _time(
        self, problem: AnyProblem, m: int, mode: Mode, configs: Sequence[Config], rounds: int
    ) -> dict[Config, Outcome]:
        # A huge problem is given time for its calls at 20 TFLOP/s, so that slow is not taken for hung.
        products = operation_of(problem).cost(problem).products_per_token
        work_s = 4 * rounds * len(configs) * 2 * m * products / 20e12
        outcomes: dict[Config, Outcome] = self._worker.call(
            "time", problem, m, mode, configs, rounds, timeout_s=self._timeout_s + work_s
        )
        return outcomes

    def other_processes(self) -> int:
        try:
            own, running = self._worker.call("processes", timeout_s=self._timeout_s)
        except WorkerLost:
            return 0
        if own in running:
            return len(set(running) - {own, os.getpid()})
        # Inside a container the driver gives the host's process ids, so ours can only be counted.
        return max(len(running) - 1 - cuda_is_initialized(), 0)

    def close(self) -> None:
        self._compiler.stop()  # a process that holds torch is slow to go, so they all go together
        self._worker.close()
        self._compiler.close()
