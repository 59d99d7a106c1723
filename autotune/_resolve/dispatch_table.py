"""Lays the sources over each other, to give one layer its choice at every M."""

from __future__ import annotations

from bisect import bisect_left
from functools import cache
from typing import NamedTuple

from autotune._choice import Choice
from autotune._errors import InputError
from autotune._resolve.buckets import EDGES
from autotune._resolve.records import bucket_of, config_of, is_stale, source_of
from autotune._resolve.sources import sources
from autotune_db.records import Winner
from autotune_kernels.config import BF16, Config
from autotune_kernels.device import Device
from autotune_kernels.legality import why_illegal
from autotune_kernels.operations.dense import MEASURED_CAPABILITIES, default_fp8, fp8_should_win
from autotune_kernels.problem import Problem

MODES = ("graph", "eager")


class Entry(NamedTuple):
    """One range of M: its choice, and the FP8 configs to try in order (none for BF16)."""

    choice: Choice
    configs: tuple[Config, ...] = ()
    allowed: bool = True
    """False for an untuned range in strict mode."""


class DispatchTable(NamedTuple):
    """`legs[i]` serves M up to `edges[i]`, and the last leg serves every M above."""

    edges: tuple[int, ...]
    entries: tuple[Entry, ...]

    def at(self, m: int) -> Entry:
        return self.entries[bisect_left(self.edges, m)]


def make_problem(n: int, k: int, recipe: str, precise: bool, static: bool = False) -> Problem:
    try:
        return Problem(n, k, recipe, bool(precise), bool(static))
    except ValueError as error:
        raise InputError(str(error)) from None


@cache
def dispatch_table(problem: Problem, device: Device | None, mode: str, fallback: bool) -> DispatchTable:
    if mode not in MODES:
        raise InputError(f"mode must be 'graph' or 'eager', not {mode!r}")
    if sources().disabled:
        return DispatchTable((), (Entry(_untuned(BF16, "AUTOTUNE_DISABLE is set")),))
    stored = []
    if device is not None:
        for winner in sources().winners(problem, device, mode):
            if entry := _stored_entry(winner, problem, device, fallback):
                stored.append((bucket_of(winner), entry))
    edges = sorted(
        {*EDGES, *(end for bucket, _ in stored for end in (bucket.m_min - 1, bucket.m_max) if end)}
    )
    entries = [
        next((entry for bucket, entry in stored if bucket.covers(m)), None)
        or default_entry(problem, m, device, fallback)
        for m in (*edges, edges[-1] + 1)
    ]
    return DispatchTable(tuple(edges), tuple(entries))


def _stored_entry(winner: Winner, problem: Problem, device: Device, fallback: bool) -> Entry | None:
    source, stale = source_of(winner), is_stale(winner)
    if winner.precision == "bf16" and fallback:
        return Entry(Choice("bf16", BF16.kernel, BF16.params, source, stale, winner.bf16_us, winner.bf16_us))
    picks = []
    for pick in filter(None, (winner.fp8, winner.runner_up)):
        if reason := why_illegal(config_of(pick), problem, device):
            sources().complain(f"a stored config for {problem.n}x{problem.k} cannot run: {reason}")
        else:
            picks.append(pick)
    if not picks:
        return None
    best, *others = map(config_of, picks)
    last_resort = default_fp8(problem, bucket_of(winner).m, device, portable=True)
    choice = Choice("fp8", best.kernel, best.params, source, stale, picks[0].time_us, winner.bf16_us)
    return Entry(choice, tuple(filter(None, (best, *others, last_resort))))


def default_entry(problem: Problem, m: int, device: Device | None, fallback: bool) -> Entry:
    configs: tuple[Config, ...] = ()
    if device is None:
        reason = "no known GPU"
    elif not device.has_fp8:
        reason = f"{device.name} has no FP8 support"
    elif fallback and device.capability not in MEASURED_CAPABILITIES:
        reason = f"untuned, and FP8 has no measured default on {device.name}"
    elif fallback and not fp8_should_win(problem, m):
        reason = "untuned, and too small for FP8 to be sure to win"
    else:
        reason = "untuned"
        configs = tuple(filter(None, (default_fp8(problem, m, device, portable=p) for p in (False, True))))
    return Entry(_untuned(configs[0] if configs else BF16, reason), configs, allowed=not sources().strict)


def _untuned(config: Config, reason: str) -> Choice:
    return Choice("bf16" if config == BF16 else "fp8", config.kernel, config.params, "default", reason=reason)
