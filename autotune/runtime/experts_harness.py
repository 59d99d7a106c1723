"""Runs a layer of experts for the tuner, by the same code that serves it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autotune.runtime.batches import Batches
from autotune.runtime.experts_runner import Signature, experts_runner_for
from autotune_kernels.config import BF16, Config
from autotune_kernels.device import Device
from autotune_kernels.experts_plans import Routing, compile_experts_plan
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.experts_reference import ExpertWeights, dequantize_experts
from autotune_kernels.families.experts import ExpertsGemv
from autotune_kernels.internals import build_launcher
from autotune_kernels.operations.dense_check import random_rows
from autotune_kernels.operations.experts import default_experts
from autotune_kernels.operations.experts_check import ExpectedExperts, random_routing, random_weights

# Successive calls take these skews in turn, each with a routing of its own.
_SKEWS = (1.0, 0.0) * 4
# Beyond this size, the routings alone keep a call from finding its experts in L2.
_MOST_COPIED_BYTES = 512 << 20

RunExperts = Callable[[Tensor, Routing, ExpertWeights], Tensor]


class _Batch(NamedTuple):
    x: Tensor
    routings: list[Routing]
    expected: dict[tuple[int, bool], ExpectedExperts]


class ExpertsData:
    """Copies of one random layer's weights, and an input and routings for each M that is being timed."""

    def __init__(self, problem: ExpertsProblem, copies: int, device: str = "cuda") -> None:
        self._problem, self._device = problem, device
        is_large = problem.experts * problem.weights_per_expert > _MOST_COPIED_BYTES
        self.copies = _copied(random_weights(problem, device), 1 if is_large else copies)
        self._batches, self._turn = Batches[_Batch](), 0

    def in_16_bits(self) -> list[ExpertWeights]:
        """BF16 gets the values that FP8 holds, so that one reference serves both."""
        return _copied(dequantize_experts(self.copies[0], torch.bfloat16), len(self.copies))

    def call(self, run: RunExperts, m: int, copies: Sequence[ExpertWeights]) -> Callable[[int], Tensor]:
        """Every function that this returns for one M goes through the same routings, in the same order."""
        x, routings, _ = self._batches.at(m, lambda: self._new_batch(m))
        turns = itertools.cycle(range(len(_SKEWS)))

        def call(i: int) -> Tensor:
            self._turn = next(turns)
            return run(x, routings[self._turn], copies[i % len(copies)])

        return call

    def expected(self, round_to_fp8: bool) -> ExpectedExperts:
        """For the M and the routing of the latest call."""
        (x, routings, known), key = self._batches.latest, (self._turn, round_to_fp8)
        if key not in known:
            known[key] = ExpectedExperts(x, routings[self._turn], self.copies[0], round_to_fp8)
        return known[key]

    def release(self) -> None:
        """Frees what the latest M holds."""
        self._batches.release_latest()

    def _new_batch(self, m: int) -> _Batch:
        # A search that is taken up again must get the same routings, or its times could not be compared.
        torch.manual_seed(m)
        routings = [random_routing(self._problem, m, skew, self._device) for skew in _SKEWS]
        return _Batch(random_rows(m, self._problem.hidden, 1.0, self._device), routings, {})


def _copied(weights: ExpertWeights, count: int) -> list[ExpertWeights]:
    def copy() -> ExpertWeights:
        scales = (None if scale is None else scale.clone() for scale in weights[2:])
        return ExpertWeights(weights.gate_up.clone(), weights.down.clone(), *scales)

    return [weights, *(copy() for _ in range(count - 1))]


class ExpertsHarness:
    """Its baseline is the portable default on 16-bit weights, which the layer runs where BF16 wins."""

    where = "cuda"

    def __init__(self, problem: ExpertsProblem, device: Device, copies: int) -> None:
        self._problem, self._device, self._data = problem, device, ExpertsData(problem, copies, self.where)

    @staticmethod
    def compile(problem: ExpertsProblem, m: int, config: Config, device: Device) -> None:
        plan = compile_experts_plan(_runs(config, problem, m, device), problem, device, config != BF16)
        for launch in plan.launches:
            build_launcher(launch.compiled)

    @staticmethod
    def check_setup(problem: ExpertsProblem, device: Device) -> None:
        """The families do not depend on each other, so each one's failures are its own."""

    def call(self, config: Config, m: int) -> Callable[[int], Tensor]:
        problem, device, fp8 = self._problem, self._device, config != BF16
        copies = self._data.copies if fp8 else self._data.in_16_bits()
        configs, signature = (_runs(config, problem, m, device),), Signature(torch.int32, torch.float32, None)
        runner = experts_runner_for(configs, problem, device, fp8, signature, copies[0].down.device.index)
        return self._data.call(runner, m, copies)

    def fault_in(self, y: Tensor, config: Config) -> str | None:
        return self._data.expected(config.kernel not in (BF16.kernel, ExpertsGemv.name)).fault_in(y)

    def release(self) -> None:
        self._data.release()


def _runs(config: Config, problem: ExpertsProblem, m: int, device: Device) -> Config:
    return default_experts(problem, m, device, portable=True) or config if config == BF16 else config
