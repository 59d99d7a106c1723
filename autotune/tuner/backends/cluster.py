"""Backends on the GPUs of a Ray cluster. They only measure: the search and the database stay here."""

from __future__ import annotations

import logging
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from autotune._errors import AutotuneError, InputError
from autotune.tuner.backends.base import POLL_S, BackendLost, BenchmarkBackend, Outcome, ShouldStop, never
from autotune.tuner.backends.local import LocalBackend
from autotune.tuner.backends.replay import ReplayBackend
from autotune.tuner.task import BATCH
from autotune.tuner.worker.process import describe
from autotune_db.records import Mode
from autotune_kernels.config import Config
from autotune_kernels.operations import operation_of
from autotune_kernels.operations.spec import AnyProblem

_CONNECT_TIMEOUT_S = 10
_PLACE_TIMEOUT_S = 60
_REPLAYS_A_NODE = 4


@contextmanager
def cluster(address: str, replay: str | None) -> Iterator[dict[str, Callable[[], BenchmarkBackend]]]:
    """What opens a backend on each of the cluster's GPUs, by name. A replay takes a few cores instead."""
    with connected(address), ExitStack() as stack:
        openers: dict[str, Callable[[], BenchmarkBackend]] = {}
        for node in (node for node in ray.nodes() if node["Alive"]):
            if replay is None:
                count, needs = int(node["Resources"].get("GPU", 0)), {"num_gpus": 1, "num_cpus": 0}
                make: Callable[[], BenchmarkBackend] = partial(LocalBackend, sharers=count)
            else:
                count, needs = min(int(node["Resources"].get("CPU", 0)), _REPLAYS_A_NODE), {"num_cpus": 1}
                make = partial(ReplayBackend.shipped, replay)
            place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            for _ in range(count):
                name = f"worker {len(openers)} on {node['NodeManagerHostname']}"
                backend = stack.enter_context(
                    closing(RemoteBackend(name, scheduling_strategy=place, **needs))
                )
                openers[name] = partial(backend.open, make)
        if not openers:
            raise AutotuneError(f"the Ray cluster at {address} has no {'CPU' if replay else 'GPU'}")
        yield openers


@contextmanager
def connected(address: str) -> Iterator[None]:
    if ray.is_initialized():  # the caller's connection, which is the caller's to close
        yield
        return
    if address != "auto":
        _knock(address)
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        raise AutotuneError(f"cannot join the Ray cluster at {address}: {describe(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    """Ray would retry a mistyped address for many minutes, or take it as an order to start a cluster."""
    host = port = None
    with suppress(ValueError):
        parts = urlsplit(address if address.startswith("ray://") else f"//{address}")
        host, port = parts.hostname, parts.port
    if not (host and port):
        raise InputError(f"a Ray address is auto, HOST:PORT or ray://HOST:PORT, not {address!r}")
    try:
        socket.create_connection((host, port), _CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise AutotuneError(f"no Ray cluster answers at {address}: {error}") from None


class _Host:
    """The actor. Ray has made its one GPU the only visible one."""

    def is_placed(self) -> None:
        """Returns as soon as Ray has found a place for this actor."""

    def open(self, make: Callable[[], BenchmarkBackend]) -> tuple[Any, ...]:
        self._backend = backend = make()
        return backend.device, backend.provenance, backend.modes, backend.concurrency

    def source_hashes(self, problem: AnyProblem) -> dict[str, str | None]:
        operation = operation_of(problem)
        return {kernel: operation.kernel_hash(kernel) for kernel in operation.families}

    def measure(self, problem: AnyProblem, m: int, config: Config) -> tuple[Config, Outcome]:
        return next(self._backend.measure(problem, m, [config]))

    def call(self, method: str, *args: object) -> Any:
        return getattr(self._backend, method)(*args)


class RemoteBackend:
    """`options` tell Ray where to put it. Any failure of that worker is a BenchLost."""

    def __init__(self, name: str, **options: Any) -> None:
        self.name = name
        self._hashes: dict[tuple[str, str], str] = {}
        # A thread for every config in flight, so that they compile side by side.
        self._actor = (
            ray.remote(_Host).options(max_concurrency=LocalBackend.concurrency * BATCH, **options).remote()
        )

    def open(self, make: Callable[[], BenchmarkBackend]) -> BenchmarkBackend:
        """Has the worker call `make`, and from then on stands for the result."""
        try:
            self._get(self._actor.is_placed.remote(), _PLACE_TIMEOUT_S)
            described = self._get(self._actor.open.remote(make))
        except BackendLost:
            self.close()
            raise
        self.device, self.provenance, self.modes, self.concurrency = described
        return self

    def prepare(self, problem: AnyProblem) -> None:
        if self._get(self._actor.source_hashes.remote(problem)) != _Host().source_hashes(problem):
            raise BackendLost(
                "its fp8-autotune has other kernels than this one; install the same release and families"
            )
        self._call("prepare", problem)

    def kernel_hash(self, problem: AnyProblem, kernel: str) -> str:
        if (key := (problem.operation, kernel)) not in self._hashes:
            self._hashes[key] = self._call("kernel_hash", problem, kernel)
        return self._hashes[key]

    def space(self, problem: AnyProblem, m: int) -> list[Config]:
        return list(self._call("space", problem, m))

    def measure(
        self, problem: AnyProblem, m: int, configs: Sequence[Config], should_stop: ShouldStop = never
    ) -> Iterator[tuple[Config, Outcome]]:
        pending = [self._actor.measure.remote(problem, m, config) for config in configs]
        while pending and not should_stop():
            ready, pending = ray.wait(pending, timeout=POLL_S)
            yield from map(self._get, ready)

    def compare(
        self, problem: AnyProblem, m: int, mode: Mode, configs: Sequence[Config]
    ) -> dict[Config, Outcome] | None:
        outcomes: dict[Config, Outcome] | None = self._call("compare", problem, m, mode, configs)
        return outcomes

    def other_processes(self) -> int:
        try:
            return int(self._call("other_processes"))
        except BackendLost:
            return 0

    def close(self) -> None:
        # Its subprocesses die with it. Ray would start a cluster for a call made too late.
        if ray.is_initialized():
            ray.kill(self._actor)

    def _call(self, method: str, *args: object) -> Any:
        return self._get(self._actor.call.remote(method, *args))

    @staticmethod
    def _get(answer: Any, timeout_s: float | None = None) -> Any:
        try:
            return ray.get(answer, timeout=timeout_s)
        except GetTimeoutError:
            raise BackendLost(f"Ray did not free it in {timeout_s:g} s") from None
        except RayTaskError as error:
            cause = error.cause
            raise BackendLost(str(cause) if isinstance(cause, AutotuneError) else describe(cause)) from None
        except RayError as error:
            # A node without the package fails here, and only the end of Ray's long message says so.
            last_line = str(error).strip().splitlines()[-1]
            raise BackendLost(f"its process died or never started: {last_line[:300]}") from None
