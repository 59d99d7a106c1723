"""What a layer would run at each M, and so which copies of its weight it needs."""

from __future__ import annotations

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from autotune._choice import Choice
from autotune._resolve.buckets import Bucket
from autotune._resolve.dispatch_table import MODES
from autotune.layers.dispatch import Dispatch, route_of
from autotune_kernels.problem import Problem

# Up to about this M a layer's time is that of reading its weight. Above, it grows with M.
_RIDGE_M = 256
# What FP8 is taken to lose where nothing was timed: about one launch.
_UNTIMED_LOSS_US = 3.0


class Cell(NamedTuple):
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
    """`problem` has the layer's own type and bias."""

    problem: Problem
    where: torch.device
    mode: str | None
    invariant: bool

    @cached_property
    def cells(self) -> list[Cell]:
        # In strict mode this refuses an untuned shape, before any layer has been replaced.
        device = Dispatch(
            self.problem, self.where, self.mode, fallback=True, invariant=self.invariant
        )._device
        cells = []
        for mode in MODES if self.mode is None else (self.mode,):
            routes = [
                route_of(self.problem, device, mode, fallback, self.invariant) for fallback in (True, False)
            ]
            edges = sorted({edge for found in routes for edge in found.edges})
            for below, top in zip([0, *edges], [*edges, None], strict=True):
                best, fp8 = (entries[bisect_left(ends, below + 1)].choice for ends, entries in routes)
                cells.append(Cell(mode, Bucket(below + 1, top), best, fp8))
        return cells

    @property
    def has_fp8(self) -> bool:
        """Whether FP8 can run here at all."""
        return all(cell.fp8.precision == "fp8" for cell in self.cells)

    @property
    def wins_in_fp8(self) -> bool:
        return any(cell.best.precision == "fp8" for cell in self.cells)

    @property
    def wide_bytes(self) -> int:
        return 2 * self.problem.n * self.problem.k

    @property
    def fp8_bytes(self) -> int:
        return self.problem.fp8_bytes

    @cached_property
    def gain(self) -> float:
        """The time that a second copy saves for each byte. Each range counts by its share of a step."""
        return sum(cell.loss_us / max(cell.bucket.m / _RIDGE_M, 1) for cell in self.cells) / self.wide_bytes


def second_copies(plans: dict[str, Plan], memory_budget: float) -> set[str]:
    """Which of these FP8 layers also keep a 16-bit weight: those that gain most, while the budget lasts."""
    if math.isinf(memory_budget):
        return {name for name, plan in plans.items() if plan.gain}
    allowed = round(memory_budget * sum(plan.wide_bytes for plan in plans.values()))
    spare = allowed - sum(plan.fp8_bytes for plan in plans.values())
    chosen = set()
    for name, plan in sorted(plans.items(), key=lambda item: -item[1].gain):
        if plan.gain and plan.wide_bytes <= spare:
            chosen.add(name)
            spare -= plan.wide_bytes
    return chosen
