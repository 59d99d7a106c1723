"""A layer's choices at every M, bound to the kernels of one GPU."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from dataclasses import replace
from functools import cache, cached_property

import torch

from autotune._choice import Choice
from autotune._errors import AutotuneError, InputError
from autotune._resolve.dispatch_table import MODES, DispatchTable, dispatch_table
from autotune.layers.invariance import invariant_route
from autotune.layers.runner import Runner, runner_for
from autotune_kernels.config import Config, Params
from autotune_kernels.device import Device, device_of
from autotune_kernels.legality import why_illegal
from autotune_kernels.problem import Problem

NAMED: dict[str, Dispatch] = {}
_names: dict[object, str] = {}
_numbers = itertools.count()


@cache
def gpu_behind(where: torch.device) -> Device | None:
    return device_of(torch.cuda.get_device_properties(where)) if where.type == "cuda" else None


def route_of(
    problem: Problem, device: Device | None, mode: str, fallback: bool, invariant: bool
) -> DispatchTable:
    if mode not in MODES:
        raise InputError(f"mode must be 'graph', 'eager' or None, not {mode!r}")
    # Winners are timed in BF16 with no bias, and serve FP16 and biased layers as well.
    tuned_as = replace(problem, dtype="bfloat16", bias=False)
    return (
        invariant_route(tuned_as, device) if invariant else dispatch_table(tuned_as, device, mode, fallback)
    )


class Dispatch:
    """Where it gives None for a runner, the layer runs in 16 bits."""

    def __init__(
        self, problem: Problem, where: torch.device, mode: str | None, fallback: bool, invariant: bool
    ) -> None:
        self._problem, self._device, self._index = problem, gpu_behind(where), where.index
        self._where, self._mode, self.invariant = where, mode, invariant
        self._routes: list[tuple[tuple[int, ...], list[Runner | None]]] = []
        for one_mode in MODES if mode is None else (mode,):
            edges, entries = route_of(problem, self._device, one_mode, fallback, invariant)
            if self._device and not all(entry.allowed for entry in entries):
                raise AutotuneError(
                    f"AUTOTUNE_STRICT is set, and {problem.n}x{problem.k} is not tuned at every M "
                    f"for {one_mode} mode"
                )
            self._routes.append((edges, [self._runner(entry.configs) for entry in entries]))
        runners = [runner for _, runners in self._routes for runner in runners]
        self.uses_fp8 = any(runners)
        self.uses_bf16 = not all(runners)
        self._enrol()

    def _enrol(self) -> None:
        """A compiled graph can hold a name, but no object. Equal layers share one, and so share graphs."""
        identity = self._problem, self._where, *((edges, *runners) for edges, runners in self._routes)
        self.name = _names.setdefault(identity, f"{self._problem.n}x{self._problem.k}-{next(_numbers)}")
        NAMED.setdefault(self.name, self)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._enrol()

    @cached_property
    def fp8_only(self) -> Dispatch:
        return Dispatch(self._problem, self._where, self._mode, fallback=False, invariant=self.invariant)

    def _runner(self, configs: tuple[Config, ...]) -> Runner | None:
        return runner_for(configs, self._problem, self._device, self._index) if configs else None

    def at(self, m: int) -> tuple[Runner | None, Runner | None]:
        """The runner for a graph capture, and the one for an eager call."""
        graph_edges, graph_runners = self._routes[0]
        eager_edges, eager_runners = self._routes[-1]
        return graph_runners[bisect_left(graph_edges, m)], eager_runners[bisect_left(eager_edges, m)]

    def now(self, m: int, quantized: bool) -> tuple[Runner | None, Runner | None]:
        """The runner for this call; and any to run first, so that a later capture finds it compiled."""
        graphed, eager = self.at(m)
        if graphed is eager or torch.cuda.is_current_stream_capturing():
            return graphed, None
        return eager, None if graphed is None or graphed.is_ready(quantized) else graphed

    def given(self, choice: Choice) -> Runner | None:
        if self.invariant:
            raise InputError("an invariant layer runs one kernel at every M, and takes no choice")
        if choice.precision == "bf16":
            return None
        if self._device is None:
            raise InputError("an FP8 choice needs the layer to be on a CUDA device")
        config = Config(choice.kernel, Params(choice.config))
        if reason := why_illegal(config, self._problem, self._device):
            raise InputError(f"this layer cannot run {config}: {reason}")
        return self._runner((config,))
