"""Runs in the one worker process that opens the GPU: checks configs and times them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Protocol

import torch
import triton
from torch.nn import functional

from autotune._resolve.gpus import driver_version, processes_on
from autotune.runtime.runner import runner_for
from autotune.tuner.backends.base import OUT_OF_MEMORY, Outcome
from autotune.tuner.worker.process import describe
from autotune.tuner.worker.timing import Call, Timer, release_memory
from autotune_db.records import Mode
from autotune_kernels.config import BF16, Config
from autotune_kernels.device import Device, device_of
from autotune_kernels.operations.dense_check import Expected
from autotune_kernels.problem import GROUP, Problem, Scaling
from autotune_kernels.reference import FP8_MAX, Weight, dequantize_weight, quantize_weight
from autotune_kernels.registry import FAMILIES

# Beyond this, torch's cache is emptied before a timing. A timing at the largest M adds about as much again.
_CACHED_BYTES = 3 << 30


def random_rows(rows: int, k: int, size: float) -> torch.Tensor:
    """Normal values, in rows and groups of unlike sizes so that a scale applied to the wrong one shows."""
    values = torch.randn(rows, k, device="cuda", dtype=torch.bfloat16)
    values *= size * 2 ** values.new_empty(rows, 1).uniform_(-1, 1)
    return values.mul_(2 ** values.new_empty(k).uniform_(-1, 1)[torch.arange(k, device="cuda") // GROUP])


def static_scale(problem: Problem) -> torch.Tensor | None:
    """One at which a few of `random_rows`' largest values saturate."""
    return torch.full((1,), 12 / FP8_MAX, device="cuda") if problem.static else None


class _Timed(Protocol):
    timer: Timer

    def call(self, config: Config, m: int, device: Device) -> Call: ...

    def fault_in(self, y: torch.Tensor, config: Config) -> str | None: ...

    def end_race(self) -> None:
        """Lets go of what only a race needs."""


class _Layer:
    """Copies of one random FP8 weight, and the input at the M last asked for."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.timer = Timer(problem.n, problem.k)
        weight = quantize_weight(random_rows(problem.n, problem.k, 0.02), problem.recipe)
        self.fp8 = [
            Weight(weight.values.clone(), weight.scale.clone(), static_scale(problem))
            for _ in range(self.timer.copies)
        ]
        self._x: torch.Tensor | None = None
        self._expected: dict[tuple[Scaling | None, bool], Expected] = {}

    def call(self, config: Config, m: int, device: Device) -> Call:
        if self._x is None or len(self._x) != m:
            self._expected.clear()
            self._x = random_rows(m, self.problem.k, 1.0)
        x = self._x
        if config == BF16:
            # BF16 gets the values that FP8 holds, so that one reference serves both.
            wide = dequantize_weight(self.fp8[0], self.problem.k).bfloat16().contiguous()
            copies = [wide, *(wide.clone() for _ in self.fp8[1:])]
            return lambda i: functional.linear(x, copies[i])
        runner = runner_for((config,), self.problem, device, x.device.index)
        return lambda i: runner(x, self.fp8[i], None)

    def fault_in(self, y: torch.Tensor, config: Config) -> str | None:
        weight, scaling = self.fp8[0], None
        if config == BF16:
            weight = weight._replace(input_scale=None)
        else:
            scaling = FAMILIES[config.kernel].input_scaling(config.params, self.problem)
        key = scaling, weight.input_scale is None
        if key not in self._expected:
            assert self._x is not None
            if y.numel() > 1 << 24:
                self._expected.clear()
            self._expected[key] = Expected(self._x, weight, self.problem, scaling)
        return self._expected[key].fault_in(y)

    def end_race(self) -> None:
        self._x = None
        self._expected.clear()


class BenchmarkWorker:
    make_layer: Callable[[Problem], _Timed] = _Layer

    def __init__(self, layers_at_once: int) -> None:
        self._layer = lru_cache(layers_at_once)(self.make_layer)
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

    def time(
        self, problem: Problem, m: int, mode: Mode, configs: Sequence[Config], rounds: int
    ) -> dict[Config, Outcome]:
        if torch.cuda.memory_reserved() > max(_CACHED_BYTES, torch.cuda.memory_allocated() + (1 << 30)):
            release_memory()
        for _ in range(2):
            try:
                return self._time(self._layer(problem), m, mode, configs, rounds)
            except torch.OutOfMemoryError:
                self._layer.cache_clear()
            release_memory()
        return dict.fromkeys(configs, OUT_OF_MEMORY)

    def _time(
        self, layer: _Timed, m: int, mode: Mode, configs: Sequence[Config], rounds: int
    ) -> dict[Config, Outcome]:
        assert self._device is not None
        outcomes, calls, graphs = {}, {}, {}
        # These hold the weights that the graphs read.
        entries = {config: layer.call(config, m, self._device) for config in configs}
        for config, call in entries.items():
            try:
                graph, y = layer.timer.capture(call, m) if mode == "graph" else (None, call(0))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                torch.cuda.synchronize()  # raises again if the GPU faulted, which ends this process
                outcomes[config] = Outcome("unavailable", detail=describe(error))
                continue
            if fault := layer.fault_in(y, config):
                outcomes[config] = Outcome("wrong", detail=fault)
            elif graph is None:
                calls[config] = call
            else:
                graphs[config] = graph
            del y
        timed = layer.timer.graph_us(graphs, m, rounds) | layer.timer.eager_us(calls, m, rounds)
        if len(configs) > 1:
            layer.end_race()
        return outcomes | {config: Outcome("ok", round(time_us, 3)) for config, time_us in timed.items()}
