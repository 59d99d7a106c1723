"""What a layer would run at each M, and so which copies of its weight it needs."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from autotune._choice import Choice
from autotune._resolve.buckets import RIDGE_M, Bucket
from autotune._resolve.dispatch_table import DispatchTable
from autotune._resolve.precedence import ORDINARY_LAUNCHES_US, launch_outlasts
from autotune.conversion.usage import Mix
from autotune.runtime.dispatch import look_up, modes_of, pin, spans
from autotune.runtime.handle import Handle
from autotune.runtime.runner import FAILED
from autotune_kernels.device import Device
from autotune_kernels.operations.selection import MARGIN
from autotune_kernels.problem import Problem

Weights = Literal["fp8", "bf16", "both"]

DEFAULT_MEMORY_BUDGET = 0.6
MAX_LOSS = 0.03
"""How much slower than BF16 a layer may become to save memory, unless the user sets a budget."""

# How much slower than BF16 an untimed FP8 choice is assumed to be: about one launch.
_UNTIMED_LOSS_US = 3.0


class RangeChoices(NamedTuple):
    """One range of M in one mode: the best choice, and the best without a 16-bit weight."""

    mode: str
    bucket: Bucket
    best: Choice
    fp8: Choice
    hidden_loss_us: float = 0.0
    """An estimate of what FP8 loses at an M, or on a host, that the stored times are not from."""

    @property
    def seems_to_win(self) -> bool:
        """Whether BF16 is the choice although the stored times favour FP8."""
        fp8_us, bf16_us = self.fp8.time_us or math.inf, self.best.bf16_us or 0.0
        return self.best.precision != "fp8" and fp8_us * MARGIN <= bf16_us

    @property
    def is_untimed_loss(self) -> bool:
        return self.best.precision != "fp8" and (self.fp8.time_us is None or self.best.time_us is None)

    @property
    def loss_us(self) -> float:
        """What a call loses if the layer has no 16-bit weight."""
        if self.best.precision == "fp8":
            return 0.0
        if self.fp8.time_us is None or self.best.time_us is None:
            return _UNTIMED_LOSS_US
        return max(self.fp8.time_us - self.best.time_us, self.hidden_loss_us)

    @property
    def saving_us(self) -> float:
        """What a call saves against BF16 if the layer has both weights. An untimed choice saves nothing."""
        return max((self.best.bf16_us or 0.0) - (self.best.time_us or 0.0), 0.0)


@dataclass(frozen=True)
class Plan:
    """A layer that is yet to be built. `problem` has its own dtype and bias.

    `mixes` are the calls that the layer must be fast at. With none, it must be fast at every M.
    """

    problem: Problem
    device: torch.device
    mode: str | None
    invariant: bool
    mixes: tuple[Mix, ...] = ()
    margin: bool = True

    @cached_property
    def _handle(self) -> Handle:
        # In strict mode, `pin` refuses an untuned shape, before any layer has been replaced.
        return pin(Handle(self.problem, self.mode, self.invariant), self.device, fallback=True)

    @property
    def gpu(self) -> Device | None:
        return self._handle.gpu

    @property
    def _modes(self) -> tuple[str, ...]:
        return modes_of(self._handle)

    def _look_up(self, mode: str, fallback: bool) -> DispatchTable:
        return look_up(self._handle, self.gpu, mode, fallback, self.margin)

    @cached_property
    def ranges(self) -> list[RangeChoices]:
        ranges = []
        for mode in self._modes:
            best, fp8 = (self._look_up(mode, fallback) for fallback in (True, False))
            for m_min, m_max in spans([*best.edges, *fp8.edges]):
                span = RangeChoices(mode, Bucket(m_min, m_max), best.at(m_min).choice, fp8.at(m_min).choice)
                ranges.append(self._at(span, m_min))
        return ranges

    def _at(self, span: RangeChoices, m: int) -> RangeChoices:
        """The range as it counts for calls at this M.

        A winner stores only the times at the top of its bucket, on the host that tuned it.
        """
        fp8_us, bf16_us, top = span.fp8.time_us, span.best.bf16_us, span.bucket.m
        if span.best.precision == "fp8" or fp8_us is None or bf16_us is None:
            return span
        is_eager = span.mode == "eager"
        # Below the top, BF16 gets faster with M. An FP8 tile that was chosen for the top may not.
        bf16_here_us = bf16_us * min(span.bucket.share_at(m), 1)
        if is_eager and launch_outlasts(bf16_here_us):
            lost_us = max(fp8_us, ORDINARY_LAUNCHES_US) - bf16_here_us
        elif is_eager and self.mode is None:
            lost_us = 0.0  # FP8 may lack only the margin for other CPUs, and BF16 would slow every graph
        elif span.seems_to_win and (is_eager or m != top):
            lost_us = max(fp8_us - bf16_here_us, _UNTIMED_LOSS_US)
        else:
            lost_us = max(fp8_us - bf16_here_us, 0.0)
        return span._replace(hidden_loss_us=lost_us)

    @cached_property
    def _cases(self) -> list[list[tuple[RangeChoices, float]]]:
        """Each mix in each mode, as ranges of M and how much each counts."""
        if not self.mixes:
            # A microsecond matters less in a longer call, so ranges above `RIDGE_M` count for less.
            return [[(span, 1 / max(span.bucket.m / RIDGE_M, 1))] for span in self.ranges]
        return [
            [
                (self._at(span, m), calls)
                for m, calls in mix
                for span in self.ranges
                if span.mode == mode and span.bucket.covers(m)
            ]
            for mix in self.mixes
            for mode in self._modes
        ]

    @property
    def has_fp8(self) -> bool:
        """Whether FP8 can run here at all."""
        return all(span.fp8.precision == "fp8" for span in self.ranges)

    @property
    def ever_runs_fp8(self) -> bool:
        """Whether FP8 is the choice at any M, even one that the layer is not expected to run."""
        return any(span.best.precision == "fp8" for span in self.ranges)

    @property
    def wins_in_fp8(self) -> bool:
        """Whether FP8 is the choice at some M that the layer runs."""
        return any(span.best.precision == "fp8" for case in self._cases for span, _ in case)

    @property
    def may_gain(self) -> bool:
        """Whether keeping the 16-bit weight too could save time, if only on another host."""
        return any(span.loss_us or span.seems_to_win for case in self._cases for span, _ in case)

    @cached_property
    def lacks_margin(self) -> bool:
        """Whether, at some M that it runs, eager calls get BF16 only as a margin for other CPUs."""
        if self.mode is not None:
            return False
        usual, without = (look_up(self._handle, self.gpu, "eager", True, margin) for margin in (True, False))
        differing = [m for m, _ in spans(without.edges) if usual.at(m) != without.at(m)]
        eager = (span for case in self._cases for span, _ in case if span.mode == "eager")
        return any(span.bucket.covers(m) for span in eager for m in differing)

    @property
    def winner_failed(self) -> bool:
        """Whether, at some M that the layer runs, each config that beats BF16 has failed to compile."""
        if not FAILED or self.invariant:
            return False
        winners = (
            self._look_up(span.mode, fallback=True).at(span.bucket.m_min).configs
            for case in self._cases
            for span, _ in case
        )
        return any(found and all((c, self.problem, self.gpu) in FAILED for c in found) for found in winners)

    @cached_property
    def needs_16_bits(self) -> bool:
        """Whether FP8 alone would be more than `MAX_LOSS` slower than BF16, or may be and was not timed."""
        for case in self._cases:
            if any(span.is_untimed_loss for span, _ in case):
                return True
            lost_us = sum(calls * (span.loss_us - span.saving_us) for span, calls in case)
            if lost_us > MAX_LOSS * sum(calls * (span.best.bf16_us or 0.0) for span, calls in case):
                return True
        return False

    @property
    def high_precision_bytes(self) -> int:
        return 2 * self.problem.n * self.problem.k

    @property
    def fp8_bytes(self) -> int:
        return self.problem.fp8_bytes

    @cached_property
    def gain(self) -> float:
        """The time that keeping the 16-bit weight too would save, for each of its bytes."""
        lost_us = sum(calls * span.loss_us for case in self._cases for span, calls in case)
        return lost_us / self.high_precision_bytes

    @property
    def saving(self) -> float:
        """The time that both weights would save against BF16 alone, for each byte of the 16-bit one."""
        saved_us = sum(calls * span.saving_us for case in self._cases for span, calls in case)
        return saved_us / self.high_precision_bytes


def choose_weights(
    plans: Mapping[str, Plan],
    memory_budget: float | None,
    rounded: Collection[str] = (),
    first: Collection[str] = (),
) -> dict[str, Weights]:
    """Which copies of its weight each layer keeps.

    With no budget given, a layer that needs its 16-bit weight gets both copies if the default budget has
    room, and otherwise stays in BF16. The `rounded` layers came in FP8, and keep that copy wherever it can
    run. Second copies go to the `first` layers before any other.
    """
    in_fp8 = {n: plan for n, plan in plans.items() if plan.wins_in_fp8 or (n in rounded and plan.has_fp8)}
    if memory_budget is None:
        memory_budget = DEFAULT_MEMORY_BUDGET
        needy = [name for name, plan in in_fp8.items() if plan.needs_16_bits and name not in rounded]
        in_fp8, first = {name: plan for name, plan in in_fp8.items() if name not in needy}, set(first)
        spare = sum(memory_budget * plan.high_precision_bytes - plan.fp8_bytes for plan in in_fp8.values())
        for name in sorted(needy, key=lambda name: -plans[name].saving):
            plan = plans[name]
            if (cost := plan.fp8_bytes + (1 - memory_budget) * plan.high_precision_bytes) <= spare:
                in_fp8[name], spare = plan, spare - cost
                first.add(name)
    both = _second_copies(in_fp8, memory_budget, first)
    return {name: "both" if name in both else "fp8" if name in in_fp8 else "bf16" for name in plans}


def with_margins(
    plans: Mapping[str, Plan], weights: Mapping[str, Weights], memory_budget: float | None
) -> dict[str, Plan]:
    """Once an FP8-only layer goes without the margin for other CPUs, layers with both weights do too.

    An eager step that mixes a few cuBLAS calls among ours takes the host longer than one with either alone.
    """
    is_given_up = memory_budget != math.inf and any(
        weights[name] == "fp8" and plan.lacks_margin for name, plan in plans.items()
    )
    return {
        name: replace(plan, margin=False)
        if is_given_up and weights[name] == "both" and not plan.mode
        else plan
        for name, plan in plans.items()
    }


def weights_without_winner(plan: Plan, memory_budget: float | None, rounded: bool) -> Weights:
    """For an FP8-only layer whose winner does not compile. The rest of a budget may be spent already."""
    if memory_budget is None:
        return "fp8" if rounded else "bf16"
    return "both" if plan.fp8_bytes <= (memory_budget - 1) * plan.high_precision_bytes else "fp8"


def _second_copies(plans: Mapping[str, Plan], memory_budget: float, first: Collection[str]) -> set[str]:
    """Which of these FP8 layers also keep a 16-bit weight: those that gain most, while the budget lasts."""
    if math.isinf(memory_budget):
        return {name for name, plan in plans.items() if plan.may_gain}
    allowed = round(memory_budget * sum(plan.high_precision_bytes for plan in plans.values()))
    spare = allowed - sum(plan.fp8_bytes for plan in plans.values())
    chosen = set()
    for name, plan in sorted(plans.items(), key=lambda item: (item[0] not in first, -item[1].gain)):
        if (plan.gain or (name in first and plan.may_gain)) and plan.high_precision_bytes <= spare:
            chosen.add(name)
            spare -= plan.high_precision_bytes
    return chosen
