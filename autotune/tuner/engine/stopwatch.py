"""Runs in the worker process that opens the GPU: checks and times an engine's kernel.

Only the product is timed. The engine quantizes its input in the same way whatever the table says.
"""

from __future__ import annotations

from functools import cache

import torch

from autotune.engines.tables.families import ENGINE_FAMILIES
from autotune.engines.tables.installed import installed
from autotune.engines.tables.kernel import EngineKernel, Operand, input_operand, meta_operands, weight_operand
from autotune.tuner.worker.benchmark import BenchmarkWorker, random_rows
from autotune.tuner.worker.process import describe
from autotune.tuner.worker.timing import Call, Timer
from autotune_kernels.config import Config
from autotune_kernels.device import Device
from autotune_kernels.operations.dense_check import Expected
from autotune_kernels.problem import Problem
from autotune_kernels.reference import quantize_input, quantize_weight

# A layer's buckets are searched side by side, so their inputs take turns.
_INPUTS_KEPT = 5


@cache
def _launching(family: str, device: Device) -> EngineKernel:
    return EngineKernel(installed(ENGINE_FAMILIES[family]), device)


class _EngineLayer:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self.timer = Timer(problem.n, problem.k)
        self._weight = quantize_weight(random_rows(problem.n, problem.k, 0.02), problem.recipe)
        self._copies = [weight_operand(self._weight, problem.k) for _ in range(self.timer.copies)]
        self._inputs: dict[int, tuple[Operand, Expected]] = {}

    def call(self, config: Config, m: int, device: Device) -> Call:
        x, kernel = self._input(m)[0], _launching(config.kernel, device)
        row = ENGINE_FAMILIES[config.kernel].row(config.params) or None
        return lambda i: kernel(row, x, self._copies[i])

    def fault_in(self, y: torch.Tensor, config: Config) -> str | None:
        return self._input(len(y))[1].fault_in(y)

    def end_race(self) -> None:
        """Its inputs are kept for the other buckets."""

    def _input(self, m: int) -> tuple[Operand, Expected]:
        problem = self._problem
        if m not in self._inputs:
            if len(self._inputs) == _INPUTS_KEPT:
                del self._inputs[next(iter(self._inputs))]
            x = random_rows(m, problem.k, 1.0)
            operand = input_operand(quantize_input(x, problem.scaling), problem.k)
            self._inputs[m] = operand, Expected(x, self._weight, problem, problem.scaling)
        return self._inputs[m]


class EngineStopwatch(BenchmarkWorker):
    make_layer = _EngineLayer

    def rehearse(self, name: str, device: Device) -> None:
        """Raises if the engine's launcher needs something that we do not give it. No row is compiled."""
        family = ENGINE_FAMILIES[name]
        problem = Problem(256, 1024, family.format.recipe)
        kernel = EngineKernel(installed(family), device, lambda *arguments, **keywords: None)
        for config in family.guesses(problem, 16, device):
            kernel(family.row(config.params), *meta_operands(problem, 16))
        if problem.blockwise:
            kernel(None, *meta_operands(problem, 16))
            return
        try:
            _EngineLayer(problem).call(family.default, 16, device)(0)
        except Exception as error:  # it is the engine's own compiled code
            raise RuntimeError(f"CUTLASS, the baseline, failed: {describe(error)}") from None
