"""Runs a gated MLP for the tuner, by the same code that serves it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional

from autotune.runtime import producers
from autotune.runtime.batches import Batches
from autotune.runtime.dense_harness import DenseHarness, QuantizedInputHarness, in_16_bits, random_weights
from autotune.runtime.gated_runner import GatedRunner, gated_runner_for
from autotune.runtime.runner import Runner, runner_for
from autotune_kernels.config import BF16, Config
from autotune_kernels.device import Device
from autotune_kernels.families.gated import GATED
from autotune_kernels.internals import build_launcher
from autotune_kernels.operations.dense import default_fp8
from autotune_kernels.operations.dense_check import random_rows, static_scale
from autotune_kernels.operations.gated_check import ExpectedMlp
from autotune_kernels.operations.gated_mlp import GatedMlp
from autotune_kernels.plans import compile_gated_plan, meta
from autotune_kernels.reference import Quantized, dequantize_input


class GatedHarness:
    """Holds copies of one random MLP's weights, and an input for each M that is being timed."""

    def __init__(self, problem: GatedMlp, device: Device, copies: int) -> None:
        self._problem, self._device = problem, device
        self._gate_ups = random_weights(problem.gate_up, copies, static_scale(problem.gate_up))
        # The hidden values grow with the input's size. At this scale none saturates.
        hidden_scale = torch.full((1,), problem.hidden / 4096, device="cuda") if problem.static else None
        self._downs = random_weights(problem.down, copies, hidden_scale)
        self._batches = Batches[tuple[Tensor, ExpectedMlp]]()

    @staticmethod
    def compile(problem: GatedMlp, m: int, config: Config, device: Device) -> None:
        if config == BF16:
            with suppress(Exception):  # BF16 needs none of them, and whatever is missed compiles when it runs
                _compile_shared_kernels(problem, m, device)
        elif config.kernel in GATED:
            build_launcher(compile_gated_plan(config, problem.gate_up, device).launch.compiled)
        else:
            QuantizedInputHarness.compile(problem.gate_up, m, config, device)

    @staticmethod
    def check_setup(problem: GatedMlp, device: Device) -> None:
        """The families do not depend on each other, so each one's failures are its own."""

    def call(self, config: Config, m: int) -> Callable[[int], Tensor]:
        problem, gate_ups, downs = self._problem, self._gate_ups, self._downs
        x, _ = self._batches.at(m, lambda: self._new_batch(m))
        if config == BF16:
            joined, last = in_16_bits(gate_ups, problem.hidden), in_16_bits(downs, problem.width)

            def baseline(i: int) -> Tensor:
                gate, up = functional.linear(x, joined[i]).chunk(2, -1)
                return functional.linear(functional.silu(gate) * up, last[i])

            return baseline
        if config.kernel in GATED:
            fused = self._fused(config, x)
            return lambda i: fused(self._quantize(x, i), gate_ups[i], None, downs[i], None)
        first, down = runner_for((config,), problem.gate_up, self._device, x.device.index), self._down(x)

        def separate(i: int) -> Tensor:
            gate, up = first.quantized(self._quantize(x, i), gate_ups[i], None).chunk(2, -1)
            return down.silu_mul(gate, up, downs[i], None)

        return separate

    def fault_in(self, y: Tensor, config: Config) -> str | None:
        (x, expected), gate_up = self._batches.latest, self._gate_ups[0]
        fault = expected.fault_in(y)
        if fault or config.kernel not in GATED:
            return fault
        return expected.fault_in_hidden(self._fused(config, x).hidden(self._quantize(x, 0), gate_up, None))

    def release(self) -> None:
        self._batches.release_latest()

    def _new_batch(self, m: int) -> tuple[Tensor, ExpectedMlp]:
        # Values that FP8 holds, so that one reference serves BF16 too.
        rounded = self._quantize(random_rows(m, self._problem.hidden, 1.0), 0)
        x = dequantize_input(rounded, self._problem.hidden).bfloat16().contiguous()
        return x, ExpectedMlp(x, self._gate_ups[0], self._downs[0], self._problem)

    def _quantize(self, x: Tensor, copy: int) -> Quantized:
        weight = self._gate_ups[copy]
        return producers.quantize_rows(x, self._problem.gate_up.scaling, weight.input_scale, weight.values)

    def _down(self, x: Tensor) -> Runner:
        down = self._problem.down
        defaults = (default_fp8(down, len(x), self._device, portable=portable) for portable in (False, True))
        return runner_for(tuple(filter(None, defaults)), down, self._device, x.device.index)

    def _fused(self, config: Config, x: Tensor) -> GatedRunner:
        return gated_runner_for(config, self._problem.gate_up, self._device, self._down(x))


def _compile_shared_kernels(problem: GatedMlp, m: int, device: Device) -> None:
    """Those that run after any config's own: what quantizes the hidden values, and the down projection."""
    from autotune_kernels.gpu.producers import SiluMul
    from autotune_kernels.gpu.quantize import Quantizer

    down, width = problem.down, problem.width
    hidden, scale = meta(torch.bfloat16, 1, width), meta(torch.float32, 1) if problem.static else None
    shared = width, down.scaling, producers.producer_pdl(device)
    stride = 2 * width if m > 1 else width  # of the gate's half of the joined output, as torch gives it
    silu_mul, quantize = SiluMul(*shared, stride, stride), Quantizer(*shared, tile_rows=None)
    silu_mul(hidden, hidden, scale)
    quantize(hidden, scale)
    for producer in (silu_mul, quantize):
        build_launcher(producer.launch.compiled)
    if config := default_fp8(down, m, device):
        for harness in (DenseHarness, QuantizedInputHarness):
            harness.compile(down, m, config, device)
