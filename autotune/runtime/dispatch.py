"""From a handle to the kernels that serve each M on one device."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Protocol, TypeVar

import torch

from autotune._choice import Choice
from autotune._errors import AutotuneError, InputError
from autotune._resolve.dispatch_table import (
    MODES,
    DispatchTable,
    complain_of_config,
    dispatch_table,
    eager_without_margin,
    stored_configs,
)
from autotune._resolve.records import key_of, size_label
from autotune._resolve.sources import sources
from autotune.runtime.handle import Handle, Range, Table, parse_handle
from autotune.runtime.invariance import invariant_table
from autotune.runtime.producers import gpu_of
from autotune.runtime.runner import FAILED, Runner, runner_for
from autotune_kernels.config import Config, Params
from autotune_kernels.device import Device
from autotune_kernels.families.gated import GATED
from autotune_kernels.internals import is_capturing
from autotune_kernels.legality import why_illegal
from autotune_kernels.operations.dense import default_fp8
from autotune_kernels.operations.gated_mlp import GatedMlp
from autotune_kernels.operations.quantized_input import QuantizedInput
from autotune_kernels.operations.spec import AnyProblem
from autotune_kernels.problem import Problem

Configs = tuple[Config, ...]


def modes_of(handle: Handle) -> tuple[str, ...]:
    return MODES if handle.mode is None else (handle.mode,)


def look_up(
    handle: Handle, gpu: Device | None, mode: str, fallback: bool, margin: bool = True
) -> DispatchTable:
    """What lookup now says of the handle's layer, whatever choices the handle pins.

    Without `margin`, an eager call gets FP8 even where it lacks the margin for other CPUs.
    """
    problem = _as_tuned(handle.problem)
    if handle.invariant:
        return invariant_table(problem, gpu)
    if mode == "eager" and fallback and not margin:
        return eager_without_margin(problem, gpu)
    return dispatch_table(problem, gpu, mode, fallback)


def _as_tuned(problem: Problem) -> Problem:
    """Winners are timed in BF16 with no bias, and serve FP16 and biased layers as well."""
    return replace(problem, dtype="bfloat16", bias=False)


def pin(handle: Handle, device: torch.device, fallback: bool, margin: bool = True) -> Handle:
    """The handle with the choices that lookup now gives on this device. Strict mode refuses untuned ones."""
    gpu, tables = gpu_of(device), []
    for mode in modes_of(handle):
        edges, entries = look_up(handle, gpu, mode, fallback, margin)
        if gpu is not None and not all(entry.allowed for entry in entries):
            raise AutotuneError(
                f"AUTOTUNE_STRICT is set, and {handle.problem.n}x{handle.problem.k} is not tuned at every M "
                f"for {mode} mode"
            )
        tables.append(make_table(handle, gpu, mode, edges, [entry.configs for entry in entries]))
    pinned = replace(handle, gpu=gpu, tables=tuple(tables), quantized=(), fused=())
    return pinned if handle.invariant else _with_fusions(pinned)


def _with_fusions(pinned: Handle) -> Handle:
    edges, stored = stored_configs(GatedMlp.ending_in(pinned.problem), pinned.gpu, fallback=True)
    fused = _table_of(
        edges, [configs[:1] if configs and configs[0].kernel in GATED else () for configs in stored]
    )
    if pinned.mode == "eager":
        return replace(pinned, fused=fused)
    quantized = _table_of(*stored_configs(QuantizedInput.of(pinned.problem), pinned.gpu, fallback=False))
    return replace(pinned, quantized=quantized, fused=fused)


def _table_of(edges: Sequence[int], configs: Sequence[Configs]) -> Table:
    return _joined(map(Range, [*edges, None], configs)) if any(configs) else ()


def _joined(ranges: Iterable[Range]) -> Table:
    """Neighbours with the same choice become one range, which keeps the handle short."""
    return tuple([*alike][-1] for _, alike in groupby(ranges, lambda span: (span.configs, span.behind)))


def make_table(
    handle: Handle, gpu: Device | None, mode: str, edges: Sequence[int], best: Sequence[Configs]
) -> Table:
    """`best[i]` beats BF16 for M up to `edges[i]`, and may be empty. The other FP8 configs are looked up."""
    try:
        fp8 = look_up(handle, gpu, mode, fallback=False)
    except AutotuneError:  # strict mode's objection to a config that lost to BF16 must not stop the layer
        fp8 = None
    ranges = []
    for m_min, m_max in spans([*edges, *(fp8.edges if fp8 else ())]):
        ahead = tuple(dict.fromkeys(best[bisect_left(edges, m_min)]))
        others: Configs = ()
        if fp8 is not None and (entry := fp8.at(m_min)).allowed:
            others = entry.configs
        elif fp8 is None and ahead and gpu is not None:
            # A winner that does not compile needs a config to fall to, if only for that one call.
            last_resort = default_fp8(_as_tuned(handle.problem), m_max or m_min, gpu, portable=True)
            others = (last_resort,) if last_resort else ()
        configs = tuple(dict.fromkeys((*ahead, *others)))
        ranges.append(Range(m_max, configs, len(configs) - len(ahead)))
    return _joined(ranges)


def spans(edges: Iterable[int]) -> list[tuple[int, int | None]]:
    """The least and largest M of each range that these upper edges cut out."""
    tops = sorted(set(edges))
    return list(zip([1, *(top + 1 for top in tops)], [*tops, None], strict=True))


def _still_legal(handle: Handle, gpu: Device | None) -> Handle | None:
    """The handle without the configs that cannot run here; None if its choices must be looked up instead."""
    if not handle.tables or handle.gpu != gpu:
        return None
    problem = _as_tuned(handle.problem)
    illegal = _illegal((*handle.tables, handle.quantized), problem, gpu)
    illegal |= _illegal([handle.fused], GatedMlp.ending_in(problem), gpu)
    if any(span.configs and illegal.issuperset(span.configs) for table in handle.tables for span in table):
        return None

    def legal(span: Range) -> Range:
        configs = tuple(config for config in span.configs if config not in illegal)
        return Range(span.m_max, configs, sum(config not in span.ahead for config in configs))

    quantized, fused, *tables = (
        tuple(map(legal, t)) for t in (handle.quantized, handle.fused, *handle.tables)
    )
    return replace(handle, tables=tuple(tables), quantized=quantized, fused=fused)


def _illegal(tables: Iterable[Table], problem: AnyProblem, gpu: Device | None) -> set[Config]:
    """Each gets a warning."""
    illegal = set()
    for config in dict.fromkeys(c for table in tables for span in table for c in span.configs):
        assert gpu is not None
        if reason := why_illegal(config, problem, gpu):
            complain_of_config(config.kernel, problem, size_label(key_of(problem)), reason)
            illegal.add(config)
    return illegal


class RunnerTable:
    """The runners for a CUDA graph capture and for an eager call, at each M. None means 16 bits."""

    def __init__(
        self, tables: Sequence[Table], runner: Callable[[Range], Runner | None], index: int | None
    ) -> None:
        """`index` is that of the CUDA device."""
        self._runner, self._index = runner, index
        ranges = spans(span.m_max for table in tables for span in table if span.m_max)
        self.edges = [m_max for _, m_max in ranges if m_max]
        self._spans = [(range_at(tables[0], m), range_at(tables[-1], m)) for m, _ in ranges]
        self._choose()

    def _choose(self) -> None:
        """Done again whenever a kernel fails to compile, since BF16 may then be the faster choice."""
        self._failures = len(FAILED)
        self.pairs = [(self._runner(graphed), self._runner(eager)) for graphed, eager in self._spans]

    def at(self, m: int) -> tuple[Runner | None, Runner | None]:
        if len(FAILED) != self._failures:
            self._choose()
        return self.pairs[bisect_left(self.edges, m)]

    def select(self, m: int, quantized: bool) -> tuple[Runner | None, Runner | None]:
        """`for_this_call` at this M."""
        if len(FAILED) != self._failures:  # `at` does this too, but one more call shows in the host's time
            self._choose()
        graphed, eager = self.pairs[bisect_left(self.edges, m)]
        return (graphed, None) if graphed is eager else for_this_call(graphed, eager, quantized, self._index)


class _Launches(Protocol):
    def is_ready(self, quantized: bool) -> bool: ...


R = TypeVar("R", bound=_Launches)


def for_this_call(
    graphed: R | None, eager: R | None, quantized: bool, index: int | None
) -> tuple[R | None, R | None]:
    """The runner for this call, and one to run first if a later capture would have to compile it."""
    if graphed is eager or is_capturing(index):
        return graphed, None
    return eager, None if graphed is None or graphed.is_ready(quantized) else graphed


def for_quantized_input(pinned: Handle) -> tuple[Table, ...]:
    """Its tables, with graph mode's led by the winners for input that a producer has quantized."""
    if not pinned.quantized:
        return pinned.tables
    both, ranges = (pinned.quantized, pinned.tables[0]), []
    for m_min, m_max in spans(span.m_max for table in both for span in table if span.m_max):
        configs = (config for table in both for config in range_at(table, m_min).configs)
        ranges.append(Range(m_max, tuple(dict.fromkeys(configs))))
    return (tuple(ranges),) if pinned.mode == "graph" else (tuple(ranges), pinned.tables[-1])


def range_at(table: Table, m: int) -> Range:
    return next(span for span in table if span.m_max is None or m <= span.m_max)


class Dispatch:
    """A layer's choices, bound to the kernels of one device.

    It takes the choices that the handle pins, if they are for this kind of GPU and can run. Otherwise it
    looks them up. `fallback` says whether the caller has a 16-bit weight to run where BF16 is faster. Unless
    it `keeps_weight`, it is free to drop that weight if `uses_bf16` is false.
    """

    def __init__(
        self,
        handle: Handle,
        device: torch.device,
        bias: bool,
        fallback: bool,
        *,
        keeps_weight: bool = False,
        margin: bool = True,
    ) -> None:
        pinned = _still_legal(handle, gpu_of(device))
        self.looked_up_in = sources() if pinned is None else None
        pinned = pinned or pin(handle, device, fallback, margin)
        self.handle = str(pinned)
        """The text of a pinned handle that gives these same choices."""
        self.problem, self.invariant = replace(handle.problem, bias=bias), handle.invariant
        self.dtype: torch.dtype = getattr(torch, handle.problem.dtype)
        self.device, self.gpu = device, pinned.gpu
        self.fp8 = RunnerTable(
            for_quantized_input(pinned), lambda span: self._runner(span.configs), device.index
        )
        """For input that is already quantized: FP8 even where it lost to BF16 with the quantizer's time."""
        self.fused = pinned.fused
        self.ends_fused_mlp = bool(self.fused)
        self._fallback = fallback
        self.best = RunnerTable(pinned.tables, self._best_runner, device.index)
        self.uses_fp8 = any(map(any, self.best.pairs))
        self.uses_bf16 = not all(map(all, self.best.pairs))
        self._fallback = fallback and (keeps_weight or self.uses_bf16)

    def select_after_silu(self, m: int) -> tuple[Runner | None, Runner | None]:
        """For `silu(gate) * up`, which is quantized only at an M where the layer would run FP8 anyway."""
        (wins, wins_eagerly), (graphed, eager) = self.best.at(m), self.fp8.at(m)
        return for_this_call(wins and graphed, wins_eagerly and eager, True, self.device.index)

    def _best_runner(self, span: Range) -> Runner | None:
        if self._fallback and all((config, self.problem, self.gpu) in FAILED for config in span.ahead):
            return None
        return self._runner(span.configs)

    def _runner(self, configs: Configs) -> Runner | None:
        if not configs or self.gpu is None:
            return None
        return runner_for(configs, self.problem, self.gpu, self.device.index)

    def given(self, choice: Choice) -> Runner | None:
        """The runner for a choice that overrides the layer's own."""
        if self.invariant:
            raise InputError("an invariant layer runs one kernel at every M, and takes no choice")
        if choice.precision == "bf16":
            return None
        if self.gpu is None:
            raise InputError("an FP8 choice needs the layer to be on a CUDA device")
        config = Config(choice.kernel, Params(choice.config))
        if reason := why_illegal(config, self.problem, self.gpu):
            raise InputError(f"this layer cannot run {config}: {reason}")
        return self._runner((config,))


_dispatches: dict[tuple[str, torch.device, bool, bool], Dispatch] = {}


def dispatch_for(handle: str, device: torch.device, bias: bool, fallback: bool) -> Dispatch:
    """A memoized `Dispatch`. Choices that were looked up are looked up again after `autotune.reload()`."""
    key = handle, device, bias, fallback
    found = _dispatches.get(key)
    if found is None or (found.looked_up_in is not None and found.looked_up_in is not sources()):
        found = _dispatches[key] = Dispatch(parse_handle(handle), device, bias, fallback, keeps_weight=True)
    return found
