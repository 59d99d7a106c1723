"""Compiles configs on every core but one, each config once."""

from __future__ import annotations

import math
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from queue import LifoQueue

from autotune.tuner.backends.base import BackendLost, Outcome
from autotune.tuner.worker.process import Worker, WorkerLost
from autotune_kernels.config import BF16, Config
from autotune_kernels.device import Device
from autotune_kernels.problem import Problem

_MAX_WORKERS = 32  # each holds torch and LLVM, and one GPU cannot time configs faster than these make them


def compile_key(problem: Problem, config: Config) -> object:
    """Kernels see N only through its alignment, so layers that differ in no other way share them."""
    return config, problem.k, math.gcd(problem.n, 16), problem.scaling, problem.precise


class CompilePool:
    def __init__(
        self,
        device: Device,
        compiler: str = "autotune.tuner.worker.compiler:Compiler",
        timeout_s: float = 120,
        *,
        sharers: int = 1,
    ) -> None:
        """`sharers` is how many pools divide this machine's cores among them."""
        count = min(max(len(os.sched_getaffinity(0)) // sharers - 1, 1), _MAX_WORKERS)
        self._timeout_s = timeout_s
        self._workers = [Worker(compiler, device) for _ in range(count)]
        # Last in, first out: a worker that has already started is used before another is.
        self._idle: LifoQueue[Worker] = LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(count)
        self._jobs: dict[object, Future[Outcome | None]] = {}
        self._lock = threading.Lock()

    def submit(self, problem: Problem, config: Config) -> Future[Outcome | None]:
        """The result is None if the config compiled, and the failure if not."""
        if config == BF16:
            ready: Future[Outcome | None] = Future()
            ready.set_result(None)
            return ready
        return self.once(compile_key(problem, config), "compile", problem, config)

    def once(self, key: object, method: str, *args: object) -> Future[Outcome | None]:
        """Calls a method of the compiler, unless that has been done under this key."""
        with self._lock:
            if key not in self._jobs:
                self._jobs[key] = self._threads.submit(self._compile, method, *args)
            return self._jobs[key]

    def _compile(self, method: str, *args: object) -> Outcome | None:
        worker = self._idle.get()
        try:
            failure: Outcome | None = worker.call(method, *args, timeout_s=self._timeout_s)
        except WorkerLost as lost:
            failure = Outcome("compile_error", detail=str(lost))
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
