"""One model's start-up in an engine: which layers we take, compiling their kernels, and the line to log."""

from __future__ import annotations

import itertools
import time
import warnings
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from autotune._errors import AutotuneWarning, InputError
from autotune._resolve.dispatch_table import Entry
from autotune._resolve.sources import sources
from autotune.engines.plugins.experts import Description, ServedExperts
from autotune.engines.plugins.precompile import precompile
from autotune.models.plugin_log import EXPERTS, Tally, format_line
from autotune.runtime import experts_dispatch, gated_mlp
from autotune.runtime.dispatch import look_up, pin
from autotune.runtime.handle import Handle
from autotune.runtime.linear import warm_up
from autotune.runtime.producers import gpu_of
from autotune.tuner.worker.process import describe
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.operations.dense import MEASURED_CAPABILITIES
from autotune_kernels.problem import GROUP, Problem


class Operands(NamedTuple):
    """A layer's tensors, as `autotune.runtime.linear` takes them."""

    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None = None
    bias: Tensor | None = None
    high_precision: Tensor | None = None


class ServedLayer(NamedTuple):
    """`operands` reads the tensors anew, since an engine may move them while it loads.

    `hand_back` returns the layer to the engine's kernel. It is None for a layer that we quantized.
    """

    problem: Problem
    operands: Callable[[], Operands]
    hand_back: Callable[[], None] | None
    takes_fused_input: bool = True


def _gated_mlps(layers: Iterable[ServedLayer]) -> list[tuple[ServedLayer, ServedLayer]]:
    """The pairs whose sizes are those of a joined gate and up projection, and of its down projection."""
    pairs = itertools.permutations(layers, 2)
    return [
        (one, down)
        for one, down in pairs
        if (one.problem.n, one.problem.k) == (2 * down.problem.k, down.problem.n)
    ]


class Startup:
    """`mode` is "graph" if the engine captures CUDA graphs, and `fuses` says whether it will fuse producers.

    `joins_mlps` says whether it will run each gated MLP as one op. `obstacle` is the reason, if there is
    one, why every layer must keep the engine's kernel. `largest_m` is the most tokens in a batch, if known.
    """

    def __init__(
        self,
        device: torch.device,
        mode: str,
        *,
        fuses: bool,
        joins_mlps: bool = False,
        obstacle: str | None = None,
        largest_m: int | None = None,
    ) -> None:
        self.device, self.mode = device, mode
        self._gpu = gpu_of(device)
        self._fuses, self._joins_mlps, self._obstacle = fuses, joins_mlps, obstacle
        self._largest_m = largest_m
        self._served: dict[Hashable, ServedLayer] = {}
        self._experts: list[ServedExperts] = []
        self._tallies: Counter[Tally] = Counter()

    def handle(self, problem: Problem) -> str:
        return str(Handle(problem, self.mode))

    def why_decline(self, problem: Problem | ExpertsProblem, *, own_weight: bool = False) -> str | None:
        """`own_weight` says that we quantize the weight, and so may pad it."""
        gpu = self._gpu
        if self._obstacle:
            return self._obstacle
        if gpu is None or not gpu.has_fp8:
            return "this device has no FP8 support"
        if isinstance(problem, Problem) and problem.k % GROUP and not own_weight:
            return f"K is not a multiple of {GROUP}"
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", AutotuneWarning)  # the fault goes into our one line
            if sources().disabled:
                return "AUTOTUNE_DISABLE is set"
            source = self._source(problem)
        if sources().faults:
            return sources().faults[0]
        if isinstance(problem, ExpertsProblem):
            entries = experts_dispatch.look_up(problem, gpu, fallback=False).entries
            if not all(entry.allowed for entry in entries):
                return "untuned at some M, and AUTOTUNE_STRICT is set"
        if source == "default" and gpu.capability not in MEASURED_CAPABILITIES:
            return f"untuned, and no default has been measured on {gpu.name}"
        return None

    def decline(self, problem: Problem | None, reason: str) -> None:
        """`problem` is None for a layer that no tuning would let us take."""
        self._tallies[Tally(problem, "declined", reason)] += 1

    def serve(self, key: Hashable, layer: ServedLayer) -> None:
        """A later call with the same key replaces this one."""
        self._served[key] = layer

    def judge_experts(
        self, why_unservable: Callable[[], str | None], describe: Callable[[], Description]
    ) -> tuple[ExpertsProblem | None, str | None]:
        """The problem, if tuning could let us take the layer, and any reason to decline it."""
        try:
            if reason := why_unservable() or (description := describe()).why_unservable():
                return None, reason
        except AttributeError as error:  # a model's own class, or a release between those that are tested
            return None, f"they lack a part that the plug-in reads: {error}"
        return description.problem(), self.why_decline(description.problem())

    def decline_experts(self, problem: ExpertsProblem | None, reason: str) -> None:
        self._tallies[Tally(problem, "declined", reason, EXPERTS)] += 1

    def serve_experts(self, layer: ServedExperts) -> None:
        self._experts.append(layer)

    def experts_entries(self, problem: ExpertsProblem, *, fallback: bool) -> tuple[Entry, ...]:
        """What lookup says of each range of M that the engine can run."""
        table = experts_dispatch.look_up(problem, self._gpu, fallback)
        return table.entries[: bisect_left(table.edges, self._largest_m) + 1 if self._largest_m else None]

    @property
    def is_empty(self) -> bool:
        return not (self._served or self._experts or self._tallies)

    def finish(self) -> str:
        """Compiles every kernel that the served layers can run, and returns the line to log."""
        started = time.monotonic()
        alike: dict[tuple[Problem, bool], list[ServedLayer]] = defaultdict(list)
        for layer in self._served.values():
            operands = layer.operands()
            problem = replace(layer.problem, bias=operands.bias is not None)
            alike[problem, operands.high_precision is not None].append(layer)
        self._served.clear()
        handles = [pin(Handle(problem, self.mode), self.device, fallback) for problem, fallback in alike]
        experts = [
            (problem, entry.configs[0])
            for problem in dict.fromkeys(layer.kernel.problem for layer in self._experts)
            for entry in experts_dispatch.look_up(problem, self._gpu, fallback=False).entries
            if entry.configs
        ]
        precompile(handles, quantized=self._fuses, joins_mlps=self._joins_mlps, others=experts, gpu=self._gpu)
        ready = [layers[0] for (_, fallback), layers in alike.items() if self._warm_up(layers, fallback)]
        for first, last in _gated_mlps(ready) if self._joins_mlps else ():
            gate_up, down = (
                gated_mlp.Layer(self.handle(one.problem), *one.operands()) for one in (first, last)
            )
            gated_mlp.warm_up(gate_up, down)
        self._warm_up_experts()
        return format_line(self._tallies, time.monotonic() - started)

    def _warm_up_experts(self) -> None:
        """Each layer's tensors are checked. Only the first of each problem compiles, or fails to."""
        failures: dict[ExpertsProblem, str] = {}
        for kernel, operands, hand_back in self._experts:
            reason = failures.get(problem := kernel.problem)
            try:
                if reason is None:
                    kernel.warm_up(*operands())
            except torch.OutOfMemoryError:
                raise
            except InputError:
                reason = "their weights or scales are laid out in an unknown way"
            except Exception as error:  # Triton's compiler raises errors of many kinds
                reason = failures[problem] = f"our kernel did not run: {describe(error)}"
            if reason:
                hand_back()
                self.decline_experts(problem, reason)
            else:
                self._tallies[Tally(problem, self._source(problem), kind=EXPERTS)] += 1
        self._experts.clear()

    def _warm_up(self, layers: list[ServedLayer], fallback: bool) -> bool:
        """False if they had to be handed back."""
        problem = layers[0].problem
        try:
            fused = self._fuses and any(layer.takes_fused_input for layer in layers)
            inputs = ("plain", *self._fused_inputs(fallback)) if fused else ("plain",)
            warm_up(self.handle(problem), *layers[0].operands(), inputs=inputs)
        except Exception as error:  # Triton's compiler raises errors of many kinds
            for layer in layers:
                if layer.hand_back is None or isinstance(error, torch.OutOfMemoryError):
                    raise
                layer.hand_back()
                self.decline(problem, f"our kernel did not run: {describe(error)}")
            return False
        self._tallies[Tally(problem, self._source(problem))] += len(layers)
        return True

    def _fused_inputs(self, fallback: bool) -> tuple[str, ...]:
        """The engine's first forward pass compiles the producers, unless it is at an M where BF16 serves."""
        if fallback:
            return ("silu_mul",)
        # A single row has a SiLU kernel of its own, and an engine starts up with one only to capture a graph.
        return ("quantized", "silu_mul") if self._joins_mlps and self.mode == "eager" else ("quantized",)

    def _source(self, problem: Problem | ExpertsProblem) -> str:
        """The least tuned source of a config at any M. Replayed winners count as shipped ones."""
        if isinstance(problem, ExpertsProblem):
            entries = self.experts_entries(problem, fallback=False)
        else:
            entries = look_up(Handle(problem), self._gpu, self.mode, fallback=False).entries
        found = {entry.choice.source for entry in entries}
        if "default" in found:
            return "default"
        return "tuned" if found == {"tuned"} else "shipped"
