"""Runs in the one worker process that opens the GPU: checks configs and times them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import triton

from autotune._errors import AutotuneError
from autotune._resolve.gpus import driver_version, processes_on
from autotune.tuner.backends.base import OUT_OF_MEMORY, Outcome
from autotune.tuner.worker.process import describe
from autotune.tuner.worker.timing import Timer, release_memory
from autotune_db.records import Mode
from autotune_kernels.config import Config
from autotune_kernels.device import Device, device_of
from autotune_kernels.operations import harness_of, operation_of
from autotune_kernels.operations.spec import AnyProblem, Harness

# Beyond this, torch's cache is emptied before a timing. A timing at the largest M adds about as much again.
_CACHED_BYTES = 3 << 30


class BenchmarkWorker:
    def __init__(self, problems_at_once: int) -> None:
        self._set_up = lru_cache(problems_at_once)(self._new_harness)
        self._device = device_of(torch.cuda.get_device_properties(0)) if torch.cuda.is_available() else None
        if self._device:
            torch.manual_seed(0)
            torch.set_float32_matmul_precision("highest")
            torch.cuda.set_stream(torch.cuda.Stream())

    def describe(self) -> tuple[Device | None, str, str, str]:
        """The GPU, if there is one, and the versions of torch, Triton and the driver."""
        return self._device, str(torch.__version__), triton.__version__, driver_version()

    def processes(self) -> tuple[int, list[int]]:
        """This process's id, and those that the driver lists for the GPU."""
        return os.getpid(), processes_on(str(torch.cuda.get_device_properties(0).uuid))

    def check_setup(self, problem: AnyProblem, device: Device) -> str | None:
        """Why no config of this problem's operation could run, if none could."""
        try:
            harness_of(problem).check_setup(problem, device)
        except AutotuneError as error:
            return str(error)
        return None

    def time(
        self, problem: AnyProblem, m: int, mode: Mode, configs: Sequence[Config], rounds: int
    ) -> dict[Config, Outcome]:
        if _caches_too_much():
            release_memory()
        for _ in range(2):
            try:
                return _check_and_time(*self._set_up(problem), m, mode, configs, rounds)
            except torch.OutOfMemoryError:
                self._set_up.cache_clear()
            release_memory()
        return dict.fromkeys(configs, OUT_OF_MEMORY)

    def _new_harness(self, problem: AnyProblem) -> tuple[Harness[Any], Timer]:
        assert self._device is not None
        operation = operation_of(problem)
        timer = Timer(operation.cost(problem), spaced=not operation.follows_producer)
        return harness_of(problem)(problem, self._device, timer.copies), timer


def _caches_too_much() -> bool:
    # `memory_reserved` and `memory_allocated` each sort all the statistics, which takes as long as a check.
    stats = torch.cuda.memory_stats_as_nested_dict()
    reserved, allocated = (stats[name]["all"]["current"] for name in ("reserved_bytes", "allocated_bytes"))
    return bool(reserved > max(_CACHED_BYTES, allocated + (1 << 30)))


def _check_and_time(
    harness: Harness[Any], timer: Timer, m: int, mode: Mode, configs: Sequence[Config], rounds: int
) -> dict[Config, Outcome]:
    outcomes, calls, graphs = {}, {}, {}
    # These keep alive the weights that the graphs read.
    functions = {config: harness.call(config, m) for config in configs}
    for config, call in functions.items():
        try:
            graph, y = timer.capture(call, m) if mode == "graph" else (None, call(0))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            torch.cuda.synchronize()  # raises again if the GPU faulted, which ends this process
            outcomes[config] = Outcome("unavailable", detail=describe(error))
            continue
        if fault := harness.fault_in(y, config):
            outcomes[config] = Outcome("wrong", detail=fault)
        elif graph is None:
            calls[config] = call
        else:
            graphs[config] = graph
        del y
    for config, time_us in timer.graph_us(graphs, m, rounds).items():
        outcomes[config] = Outcome("ok", round(time_us, 3))
    for config, eager in timer.eager_us(calls, m, rounds).items():
        outcomes[config] = Outcome("ok", round(eager.time_us, 3), host_us=eager.host_us)
    if len(configs) > 1:
        harness.release()
    return outcomes
