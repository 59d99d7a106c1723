"""One problem's choice at every M: its stored winners, and defaults where it has none."""

from __future__ import annotations

from bisect import bisect_left
from typing import Any, NamedTuple

from autotune._choice import Choice
from autotune._errors import InputError
from autotune._resolve.arguments import EXPERT_SIZES, whole_numbers
from autotune._resolve.buckets import EDGES
from autotune._resolve.memo import until_reload
from autotune._resolve.precedence import (
    as_it_runs,
    illegal_picks,
    launch_outlasts,
    runner_up_wins,
    spans,
    why_steps_aside,
)
from autotune._resolve.records import bucket_of, config_of, is_stale, key_of, size_label, source_of
from autotune._resolve.sources import sources
from autotune_db.records import Winner
from autotune_kernels.config import Config
from autotune_kernels.device import Device
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.legality import why_illegal
from autotune_kernels.operations import operation_of
from autotune_kernels.operations.spec import AnyProblem
from autotune_kernels.problem import Problem
from autotune_kernels.registry import is_ours, was_reported

MODES = ("graph", "eager")

# Roughly what an H100 gets through in BF16 in a microsecond.
_WEIGHTS_PER_US = 1.5e6
_PRODUCTS_PER_US = 3.7e8

_MAX_SIZE = 2**128  # so that a product of sizes still fits a float


class Entry(NamedTuple):
    """One range of M: its choice, and the configs to try in order (none for the baseline).

    In a table with `fallback`, it lists only configs that are expected to beat the baseline.
    """

    choice: Choice
    configs: tuple[Config, ...] = ()
    allowed: bool = True
    """False for an untuned range in strict mode."""


class DispatchTable(NamedTuple):
    """`entries[i]` serves M up to `edges[i]`, and the last entry serves every M above."""

    edges: tuple[int, ...]
    entries: tuple[Entry, ...]

    def at(self, m: int) -> Entry:
        return self.entries[bisect_left(self.edges, m)]


def make_problem(n: int, k: int, recipe: str, precise: bool, static: bool = False) -> Problem:
    """A dense layer, from a user's arguments."""
    try:
        return Problem(n, k, recipe, bool(precise), bool(static))
    except ValueError as error:
        raise InputError(str(error)) from None


def make_experts_problem(
    experts: int, top_k: int, hidden: int, width: int, recipe: str, ep: int = 1, dtype: Any = "bfloat16"
) -> ExpertsProblem:
    """A layer of routed experts, from a user's arguments."""
    experts, top_k, hidden, width, ep = whole_numbers(EXPERT_SIZES, experts, top_k, hidden, width, ep)
    try:
        return ExpertsProblem(experts, top_k, hidden, width, recipe, ep, dtype)
    except ValueError as error:
        raise InputError(str(error)) from None


@until_reload
def dispatch_table(problem: AnyProblem, device: Device | None, mode: str, fallback: bool) -> DispatchTable:
    """Without `fallback`, it has the best config even where the baseline is faster."""
    if mode not in MODES:
        raise InputError(f"mode must be 'graph' or 'eager', not {mode!r}")
    if (timed_in := operation_of(problem).timed_in(mode)) != mode:
        return dispatch_table(problem, device, timed_in, fallback)
    for name, size in key_of(problem).fields.items():
        if type(size) is int and size > _MAX_SIZE:
            raise InputError(f"{name} is too large")
    if sources().disabled:
        return DispatchTable((), (Entry(_untuned(problem, None, "AUTOTUNE_DISABLE is set")),))
    stored = [] if device is None else sources().winners(problem, device, mode)
    usable = {id(w): entry for w in stored if (entry := _stored_entry(w, problem, device, fallback))}
    found = spans((winner for winner in stored if id(winner) in usable), cuts=EDGES)
    entries = (
        usable[id(winner)] if winner else _guessed_entry(problem, m_max or m_min, device, mode, fallback)
        for (m_min, m_max), winner in found
    )
    return DispatchTable(tuple(span.bucket.m for span in found[:-1]), tuple(entries))


def eager_without_margin(problem: Problem, device: Device | None) -> DispatchTable:
    """Eager mode's table, with FP8 wherever it wins in a graph and was timed no slower than BF16 eagerly."""
    best, fp8 = (dispatch_table(problem, device, "eager", fallback) for fallback in (True, False))
    if launch_outlasts(0.0):
        return best
    graphed = dispatch_table(problem, device, "graph", True)
    edges = tuple(sorted({*best.edges, *fp8.edges, *graphed.edges}))

    def entry_at(m: int) -> Entry:
        choice, configs, _ = fp8.at(m)
        is_no_slower = choice.time_us and choice.bf16_us and choice.time_us <= choice.bf16_us
        if is_no_slower and graphed.at(m).configs and not best.at(m).configs:
            return Entry(choice, configs[:1])
        return best.at(m)

    return DispatchTable(edges, tuple(entry_at(m) for m in (1, *(edge + 1 for edge in edges))))


def stored_configs(
    problem: AnyProblem, device: Device | None, *, fallback: bool
) -> tuple[tuple[int, ...], list[tuple[Config, ...]]]:
    """Graph mode's edges and configs, with none where neither the problem nor its closest one is tuned."""
    closest = operation_of(problem).closest(problem)
    tables = [dispatch_table(one, device, "graph", fallback) for one in (problem, closest) if one is not None]
    edges = tuple(sorted({edge for table in tables for edge in table.edges}))

    def configs_at(m: int) -> tuple[Config, ...]:
        own, *others = (table.at(m) for table in tables)
        if own.choice.source != "default" or device is None:
            return own.configs
        return tuple(filter(None, (_borrowed(entry, problem, device) for entry in others)))

    return edges, [configs_at(m) for m in (1, *(edge + 1 for edge in edges))]


def _stored_entry(winner: Winner, problem: AnyProblem, device: Device | None, fallback: bool) -> Entry | None:
    """None if it needs a config and has none that can run."""
    operation, origin = operation_of(problem), (source_of(winner), is_stale(winner))
    legal: Winner | None = winner
    if winner.beats_baseline or not fallback:
        for pick, reason in illegal_picks(winner):
            complain_of_config(pick.kernel, problem, size_label(winner.key), reason)
        legal = as_it_runs(winner)
    if legal is not None and fallback and not legal.beats_baseline:
        baseline, time_us = operation.baseline, winner.baseline_us
        reason = why_steps_aside(winner)
        return Entry(Choice("bf16", baseline.kernel, baseline.params, *origin, time_us, time_us, reason))
    if legal is None or legal.best is None or device is None:
        return None
    best, *runner_up = map(config_of, filter(None, (legal.best, legal.runner_up)))
    choice = Choice("fp8", best.kernel, best.params, *origin, legal.best.time_us, winner.baseline_us)
    if fallback:
        return Entry(choice, (best, *runner_up) if runner_up_wins(legal) else (best,))
    last_resort = operation.default(problem, bucket_of(winner).m, device, portable=True)
    return Entry(choice, tuple(filter(None, (best, *runner_up, last_resort))))


def complain_of_config(kernel: str, problem: AnyProblem, layer: str, reason: str) -> None:
    """Says that a stored config cannot run. Another package's family gets one warning for all layers."""
    if was_reported(kernel) and not sources().strict:
        return
    place = f" for {layer}" if kernel in operation_of(problem).families and is_ours(kernel) else ""
    sources().complain(f"a stored config{place} cannot run: {reason}")


def _guessed_entry(problem: AnyProblem, m: int, device: Device | None, mode: str, fallback: bool) -> Entry:
    """The default, with the config that won for the closest problem in front of its own."""
    entry, closest = default_entry(problem, m, device, fallback), operation_of(problem).closest(problem)
    if device is None or not entry.configs or not entry.allowed:
        return entry
    if fallback and (caution := _why_guess_loses(problem, m, device, mode)):
        return Entry(_untuned(problem, None, f"untuned, and {caution}"))
    if closest is None:
        return entry
    if (config := _borrowed(dispatch_table(closest, device, mode, False).at(m), problem, device)) is None:
        return entry
    choice = _untuned(problem, config, "untuned, so it borrows the config of a problem like it")
    return Entry(choice, (config, *entry.configs))


def _borrowed(won: Entry, problem: AnyProblem, device: Device) -> Config | None:
    """The config that won for another problem, if this one can run it."""
    # Another package's kernel has been checked only on the problems that it was tuned for.
    if won.choice.source == "default" or not won.configs or not is_ours(won.configs[0].kernel):
        return None
    return None if why_illegal(won.configs[0], problem, device) else won.configs[0]


def _why_guess_loses(problem: AnyProblem, m: int, device: Device, mode: str) -> str | None:
    if closest := operation_of(problem).closest(problem):
        known = dispatch_table(closest, device, mode, True).at(m)
        if known.choice.source != "default":
            return None if known.configs else "BF16 serves a problem like it"
    if mode == "eager" and isinstance(problem, Problem):
        weights = problem.n * problem.k
        if launch_outlasts(max(weights / _WEIGHTS_PER_US, m * weights / _PRODUCTS_PER_US)):
            return "too small to win without a cheap launch, which this release of Triton does not allow"
    return None


def default_entry(problem: AnyProblem, m: int, device: Device | None, fallback: bool) -> Entry:
    operation = operation_of(problem)
    configs: tuple[Config, ...] = ()
    if device is None:
        reason = "no known GPU"
    elif not device.has_fp8:
        reason = device.why_no_fp8
    elif fallback and (caution := operation.why_baseline(problem, m, device)):
        reason = f"untuned, and {caution}"
    else:
        reason = "untuned"
        kinds = (False,) if fallback else (False, True)
        configs = tuple(filter(None, (operation.default(problem, m, device, portable=p) for p in kinds)))
    choice = _untuned(problem, configs[0] if configs else None, reason)
    return Entry(choice, configs, allowed=not sources().strict)


def _untuned(problem: AnyProblem, config: Config | None, reason: str) -> Choice:
    runs = config or operation_of(problem).baseline
    return Choice("fp8" if config else "bf16", runs.kernel, runs.params, "default", reason=reason)
