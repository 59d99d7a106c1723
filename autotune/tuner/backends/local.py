"""The real bench: configs compile on all cores while one subprocess measures."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from datetime import UTC, datetime

from autotune._errors import AutotuneError
from autotune._resolve.gpus import cuda_is_initialized
from autotune.tuner.backends.base import POLL_S, BackendLost, Enough, Outcome, never
from autotune.tuner.backends.compile_pool import CompilePool
from autotune.tuner.worker.process import Worker, WorkerLost
from autotune_db.records import Mode, Provenance, date_text
from autotune_kernels.config import Config
from autotune_kernels.device import Device
from autotune_kernels.fingerprint import kernel_hash
from autotune_kernels.legality import search_space
from autotune_kernels.problem import Problem

_SEARCH_ROUNDS = 3
_FINAL_ROUNDS = 7
NO_GPU = "no CUDA GPU found; add --replay h100 to run on recorded H100 times instead"


def now() -> str:
    return date_text(datetime.now(UTC))


class LocalBackend:
    modes: tuple[Mode, ...] = ("graph", "eager")
    concurrency = 6
    compiler = "autotune.tuner.worker.compiler:Compiler"

    def __init__(
        self,
        stopwatch: str = "autotune.tuner.worker.benchmark:BenchmarkWorker",
        timeout_s: float = 60,
        *,
        gpu: str | None = None,
        sharers: int = 1,
    ) -> None:
        """`gpu` is an entry for CUDA_VISIBLE_DEVICES. `sharers` is how many benches this machine runs."""
        if sys.platform != "linux":
            raise AutotuneError(NO_GPU)
        self._timeout_s = timeout_s
        self._stopwatch = Worker(
            stopwatch, self.concurrency, env={"CUDA_VISIBLE_DEVICES": gpu} if gpu else None
        )
        self.name = f"GPU {gpu}" if gpu else "the GPU"
        try:
            device, *versions = self._stopwatch.call("describe", timeout_s=timeout_s)
            if device is None:
                raise AutotuneError(NO_GPU)
            if not device.has_fp8:
                raise AutotuneError(f"{device.name} has no FP8 support, so there is nothing to tune")
        except BaseException:
            self._stopwatch.close()
            raise
        self.device: Device = device
        self.provenance = Provenance(versions[0], versions[1], versions[2], now(), replayed=False)
        self._compiler = CompilePool(device, compiler=self.compiler, sharers=sharers)

    def kernel_hash(self, kernel: str) -> str:
        return kernel_hash(kernel)

    def space(self, problem: Problem, m: int) -> list[Config]:
        return search_space(problem, m, self.device)

    def compile_ahead(self, problem: Problem, configs: Sequence[Config]) -> None:
        for config in configs:
            self._compiler.submit(problem, config)

    def measure(
        self, problem: Problem, m: int, configs: Sequence[Config], enough: Enough = never
    ) -> Iterator[tuple[Config, Outcome]]:
        jobs = {config: self._compiled(problem, m, config) for config in configs}
        while jobs and not enough():
            done = wait(jobs.values(), POLL_S, FIRST_COMPLETED).done
            if ready := [config for config, job in jobs.items() if job in done]:
                yield ready[0], jobs.pop(ready[0]).result() or self._alone(problem, m, "graph", ready[0])

    def compare(
        self, problem: Problem, m: int, mode: Mode, configs: Sequence[Config]
    ) -> dict[Config, Outcome]:
        jobs = {config: self._compiled(problem, m, config) for config in configs}
        failed = {config: failure for config, job in jobs.items() if (failure := job.result())}
        for _ in range(2):
            field = [config for config in configs if config not in failed]
            try:
                return failed | self._time(problem, m, mode, field, _FINAL_ROUNDS)
            except WorkerLost as lost:
                blame = Outcome(lost.status, detail=str(lost))
            # One of them took the process down. Running each alone tells which.
            alone = {config: self._alone(problem, m, mode, config) for config in field}
            failed |= {config: outcome for config, outcome in alone.items() if outcome.status != "ok"}
        return dict.fromkeys(configs, blame) | failed

    def _compiled(self, problem: Problem, m: int, config: Config) -> Future[Outcome | None]:
        return self._compiler.submit(problem, config)

    def _alone(self, problem: Problem, m: int, mode: Mode, config: Config) -> Outcome:
        try:
            return self._time(problem, m, mode, [config], _SEARCH_ROUNDS)[config]
        except WorkerLost as lost:
            self._require_gpu()
            return Outcome(lost.status, detail=str(lost))

    def _require_gpu(self) -> None:
        """On a dead card every config fails, and a failure that is stored is never tried again."""
        try:
            device = self._stopwatch.call("describe", timeout_s=self._timeout_s)[0]
        except WorkerLost as lost:
            raise BackendLost(f"{self.name} no longer answers: {lost}") from None
        if device != self.device:
            raise BackendLost(f"CUDA no longer finds {self.name}")

    def _time(
        self, problem: Problem, m: int, mode: Mode, configs: Sequence[Config], rounds: int
    ) -> dict[Config, Outcome]:
        # A huge layer is given time for its calls at 20 TFLOP/s, so that slow is not taken for hung.
        work_s = 4 * rounds * len(configs) * 2 * m * problem.n * problem.k / 20e12
        outcomes: dict[Config, Outcome] = self._stopwatch.call(
            "time", problem, m, mode, configs, rounds, timeout_s=self._timeout_s + work_s
        )
        return outcomes

    def other_processes(self) -> int:
        try:
            own, running = self._stopwatch.call("processes", timeout_s=self._timeout_s)
        except WorkerLost:
            return 0
        if own in running:
            return len(set(running) - {own, os.getpid()})
        # Inside a container the driver gives the host's process ids, so ours can only be counted.
        return max(len(running) - 1 - cuda_is_initialized(), 0)

    def close(self) -> None:
        self._compiler.stop()  # a process that holds torch is slow to go, so they all go together
        self._stopwatch.close()
        self._compiler.close()
