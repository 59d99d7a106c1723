"""Compiles configs on every core but one, each config once."""

from __future__ import annotations

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import LifoQueue

from autotune.tuner.backends.base import BackendLost, Outcome, lost_compile
from autotune.tuner.worker.process import Worker, WorkerLost
from autotune_kernels.config import Config
from autotune_kernels.device import Device
from autotune_kernels.operations import operation_of
from autotune_kernels.operations.spec import AnyProblem

_MAX_WORKERS = 32  # each holds torch and LLVM, and one GPU cannot time configs faster than these make them


class CompilePool:
    def __init__(
        self,
        device: Device | None,
        compiler: str = "autotune.tuner.worker.compiler:Compiler",
        timeout_s: float = 120,
        *,
        sharers: int = 1,
        niceness: int = 10,  # the process that takes the times comes first
    ) -> None:
        """`sharers` is how many pools divide this machine's cores. With no device, call `compile_for`."""
        count = min(max(len(os.sched_getaffinity(0)) // sharers - 1, 1), _MAX_WORKERS)
        self._timeout_s = timeout_s
        self._workers = [Worker(compiler, device, niceness=niceness) for _ in range(count)]
        # Last in, first out: a worker that has already started is used before another is.
        self._idle: LifoQueue[Worker] = LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(count)
        self._jobs: dict[object, Future[Outcome | None]] = {}
        self._lock = threading.Lock()

    def import_ahead(self, count: int) -> None:
        """Starts the workers that will be used first. Each takes seconds to import torch."""
        for worker in self._workers[-count:]:
            worker.import_ahead()

    def compile_for(self, device: Device) -> None:
        """Call it before the first `submit`."""
        for worker in self._workers:
            worker.args = (device,)

    def submit(self, problem: AnyProblem, m: int, config: Config) -> Future[Outcome | None]:
        """The result is None if the config compiled, and the failure if not."""
        if (key := operation_of(problem).compile_key(problem, m, config)) is None:
            ready: Future[Outcome | None] = Future()
            ready.set_result(None)
            return ready
        with self._lock:
            if (problem.operation, key) not in self._jobs:
                self._jobs[problem.operation, key] = self._threads.submit(self._compile, problem, m, config)
            return self._jobs[problem.operation, key]

    def _compile(self, *args: object) -> Outcome | None:
        worker = self._idle.get()
        try:
            compile_it = partial(worker.call, "compile", *args, timeout_s=self._timeout_s)
            try:
                failure: Outcome | None = compile_it()
            except WorkerLost:
                failure = compile_it()  # in a new process: the old one may have been killed while it was idle
        except WorkerLost as lost:
            return lost_compile(str(lost))
        finally:
            self._idle.put(worker)
        if failure and failure.status == "unavailable":
            # Every config would fail, and a failure that is stored is never tried again.
            raise BackendLost(
                f"cannot compile ({failure.detail}); Triton's cache (TRITON_CACHE_DIR) and the folder for "
                "temporary files must be writable and have room"
            )
        return failure

    def stop(self) -> None:
        for worker in self._workers:
            worker.stop()

    def close(self) -> None:
        self.stop()
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()  # jobs still queued fail at once, which wakes those who wait for them
