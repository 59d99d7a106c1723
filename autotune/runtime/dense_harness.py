"""Runs a dense layer for the tuner, by the same code that serves it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch.nn import functional

from autotune.runtime.batches import Batches
from autotune.runtime.producers import quantize_rows
from autotune.runtime.runner import Runner, runner_for
from autotune_kernels.config import BF16, Config
from autotune_kernels.device import Device
from autotune_kernels.internals import build_launcher
from autotune_kernels.operations.dense_check import Expected, random_rows, static_scale
from autotune_kernels.operations.quantized_input import dense_layer
from autotune_kernels.plans import compile_plan
from autotune_kernels.problem import Problem, Scaling
from autotune_kernels.reference import Weight, dequantize_weight, quantize_weight
from autotune_kernels.registry import FAMILIES


def random_weights(problem: Problem, copies: int, input_scale: torch.Tensor | None) -> list[Weight]:
    weight = quantize_weight(random_rows(problem.n, problem.k, 0.02), problem.recipe)
    return [Weight(weight.values.clone(), weight.scale.clone(), input_scale) for _ in range(copies)]


def in_16_bits(copies: Sequence[Weight], k: int) -> list[torch.Tensor]:
    """BF16 gets the values that FP8 holds, so that one reference serves both."""
    weight = dequantize_weight(copies[0], k).bfloat16().contiguous()
    return [weight, *(weight.clone() for _ in copies[1:])]


class DenseHarness:
    """Holds copies of one random FP8 weight, and an input for each M that is being timed."""

    def __init__(self, problem: Problem, device: Device, copies: int) -> None:
        self._problem, self._device = problem, device
        self._weights = random_weights(problem, copies, static_scale(problem))
        self._batches = Batches[tuple[torch.Tensor, dict[tuple[Scaling | None, bool], Expected]]]()

    @staticmethod
    def compile(problem: Problem, m: int, config: Config, device: Device) -> None:
        build_launcher(compile_plan(config, problem, device).launch.compiled)

    @staticmethod
    def check_setup(problem: Problem, device: Device) -> None:
        """The families do not depend on each other, so each one's failures are its own."""

    def call(self, config: Config, m: int) -> Callable[[int], torch.Tensor]:
        x, _ = self._batches.at(m, lambda: (random_rows(m, self._problem.k, 1.0), {}))
        if config == BF16:
            copies = in_16_bits(self._weights, self._problem.k)
            return lambda i: functional.linear(x, copies[i])
        runner = runner_for((config,), self._problem, self._device, x.device.index)
        return lambda i: self._run(runner, x, self._weights[i])

    def _run(self, runner: Runner, x: torch.Tensor, weight: Weight) -> torch.Tensor:
        return runner(x, weight, None)

    def _scaling(self, config: Config) -> Scaling | None:
        return FAMILIES[config.kernel].input_scaling(config.params, self._problem)

    def fault_in(self, y: torch.Tensor, config: Config) -> str | None:
        weight, scaling = self._weights[0], None
        if config == BF16:
            weight = weight._replace(input_scale=None)
        else:
            scaling = self._scaling(config)
        (x, expected), key = self._batches.latest, (scaling, weight.input_scale is None)
        if key not in expected:
            if y.numel() > 1 << 24:
                expected.clear()
            expected[key] = Expected(x, weight, self._problem, scaling)
        return expected[key].fault_in(y)

    def release(self) -> None:
        self._batches.release_latest()


class QuantizedInputHarness(DenseHarness):
    """The same layer behind the plain quantizer, which starts and ends as the fused producers do."""

    def __init__(self, problem: Problem, device: Device, copies: int) -> None:
        super().__init__(dense_layer(problem), device, copies)

    @staticmethod
    def compile(problem: Problem, m: int, config: Config, device: Device) -> None:
        layer = dense_layer(problem)
        # Any other kernel runs one binary for both kinds of input.
        reads_16_bits = FAMILIES[config.kernel].input_scaling(config.params, layer) is None
        build_launcher(compile_plan(config, layer, device, quantized=reads_16_bits).launch.compiled)

    def _run(self, runner: Runner, x: torch.Tensor, weight: Weight) -> torch.Tensor:
        return runner.quantized(
            quantize_rows(x, self._problem.scaling, weight.input_scale, weight.values), weight, None
        )

    def _scaling(self, config: Config) -> Scaling | None:
        return self._problem.scaling
