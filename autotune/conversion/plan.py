"""What a layer would run at each M, and so which copies of its weight it needs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from autotune._choice import Choice
from autotune._resolve.buckets import Bucket
from autotune.runtime.dispatch import look_up, modes_of, pin, spans
from autotune.runtime.handle import Handle
from autotune_kernels.device import Device
from autotune_kernels.problem import Problem

# Up to about this M a layer's time is that of reading its weight. Above, it grows with M.
_RIDGE_M = 256
# How much slower than BF16 an untimed FP8 choice is assumed to be: about one launch.
_UNTIMED_LOSS_US = 3.0


class RangeChoices(NamedTuple):
    """One range of M in one mode: the best choice, and the best without a 16-bit weight."""

    mode: str
    bucket: Bucket
    best: Choice
    fp8: Choice

    @property
    def loss_us(self) -> float:
        """What a call loses if the layer has no 16-bit weight."""
        if self.best.precision == "fp8":
            return 0.0
        if self.fp8.time_us is None or self.best.time_us is None:
            return _UNTIMED_LOSS_US
        return max(self.fp8.time_us - self.best.time_us, 0.0)


@dataclass(frozen=True)
class Plan:
    """A layer that is yet to be built. `problem` has its own dtype and bias."""

    problem: Problem
    device: torch.device
    mode: str | None
    invariant: bool

    @cached_property
    def _handle(self) -> Handle:
        # In strict mode, `pin` refuses an untuned shape, before any layer has been replaced.
        return pin(Handle(self.problem, self.mode, self.invariant), self.device, fallback=True)

    @property
    def gpu(self) -> Device | None:
        return self._handle.gpu

    @cached_property
    def ranges(self) -> list[RangeChoices]:
        handle, ranges = self._handle, []
        for mode in modes_of(handle):
            best, fp8 = (look_up(handle, handle.gpu, mode, fallback) for fallback in (True, False))
            for m_min, m_max in spans([*best.edges, *fp8.edges]):
                ranges.append(
                    RangeChoices(mode, Bucket(m_min, m_max), best.at(m_min).choice, fp8.at(m_min).choice)
                )
        return ranges

    @property
    def has_fp8(self) -> bool:
        """Whether FP8 can run here at all."""
        return all(span.fp8.precision == "fp8" for span in self.ranges)

    @property
    def wins_in_fp8(self) -> bool:
        return any(span.best.precision == "fp8" for span in self.ranges)

    @property
    def high_precision_bytes(self) -> int:
        return 2 * self.problem.n * self.problem.k

    @property
    def fp8_bytes(self) -> int:
        return self.problem.fp8_bytes

    @cached_property
    def gain(self) -> float:
        """The time that keeping the 16-bit weight too would save, for each of its bytes.

        A microsecond matters less in a longer call, so ranges above `_RIDGE_M` count for less.
        """
        return (
            sum(span.loss_us / max(span.bucket.m / _RIDGE_M, 1) for span in self.ranges)
            / self.high_precision_bytes
        )


def second_copies(plans: dict[str, Plan], memory_budget: float) -> set[str]:
    """Which of these FP8 layers also keep a 16-bit weight: those that gain most, while the budget lasts."""
    if math.isinf(memory_budget):
        return {name for name, plan in plans.items() if plan.gain}
    allowed = round(memory_budget * sum(plan.high_precision_bytes for plan in plans.values()))
    spare = allowed - sum(plan.fp8_bytes for plan in plans.values())
    chosen = set()
    for name, plan in sorted(plans.items(), key=lambda item: -item[1].gain):
        if plan.gain and plan.high_precision_bytes <= spare:
            chosen.add(name)
            spare -= plan.high_precision_bytes
    return chosen
