"""Turns the layers that a checkpoint holds in FP8 into `Linear`, for `load` and the quantizer alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import nn

from autotune.checkpoints.checkpoint import Checkpoint
from autotune.conversion.options import Options
from autotune.conversion.plan import Plan, Weights, choose_weights, with_margins
from autotune.conversion.replacing import replace_layers
from autotune.conversion.sites import plain_name
from autotune.conversion.sources import Source
from autotune.conversion.summary import ExpertsSummary, Summary, summarize
from autotune.layers.fp8_tensor import Fp8Tensor
from autotune.runtime.invariance import check_invariant


class Fp8Layers:
    """Plans them without changing the model. What `options` leaves open is as it was when they were saved.

    `devices` has the layers' paths, and where each will run.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        devices: Mapping[str, torch.device],
        source: Callable[[str], Source],
        options: Options,
    ) -> None:
        self._checkpoint, self._source, self._options = checkpoint, source, options
        stored = {plain_name(name): name for name in checkpoint.saved}
        self._names = {path: stored[plain_name(path)] for path in devices if plain_name(path) in stored}
        saved = {path: checkpoint.saved[name] for path, name in self._names.items()}
        self._plans = {path: self._plan(path, device) for path, device in devices.items()}

        self._weights: dict[str, Weights] = {}
        self._budget = options.memory_budget
        if self._budget is None and checkpoint.manifest:
            self._budget = checkpoint.manifest.memory_budget
            self._weights = {path: "bf16" for path, layer in saved.items() if layer.only_16_bits}
        # A layer that was saved with its 16-bit weight, and has no use for FP8 here, needs no second copy.
        unrounded = {path for path, layer in saved.items() if layer.high_precision}
        undecided = {path: plan for path, plan in self._plans.items() if path not in self._weights}
        self._weights |= choose_weights(undecided, self._budget, devices.keys() - unrounded, unrounded)
        # A model that was saved with no GPU has no budget, and has chosen no margins either.
        if options.memory_budget is None and self._budget is not None:
            for path, layer in saved.items():
                if not layer.margin and self._plans[path].mode is None:
                    self._plans[path] = replace(self._plans[path], margin=False)
        else:
            self._plans = with_margins(self._plans, self._weights, self._budget)

    def _plan(self, path: str, device: torch.device) -> Plan:
        options, saved = self._options, self._checkpoint.saved.get(self._names.get(path, ""))
        precise = bool(saved and saved.precise) if options.precise is None else bool(options.precise)
        invariant = bool(saved and saved.invariant) if options.invariant is None else bool(options.invariant)
        problem = self._source(path).problem("rowwise", precise)
        if invariant:
            check_invariant(problem)
        mode = options.mode or (saved.mode if saved else None)
        return Plan(problem, device, mode, invariant, options.usage.mixes(problem))

    def install(
        self,
        model: nn.Module,
        left: Mapping[str, str],
        experts: tuple[ExpertsSummary, ...],
        bytes_before: int,
        copy: bool,
    ) -> Summary:
        """`copy` is for sources that are mapped from the checkpoint's files."""

        def source(path: str) -> Source:
            weight, bias = self._source(path)
            weight = weight.to(self._plans[path].device, copy=copy)
            assert isinstance(weight, Fp8Tensor)
            if self._weights[path] != "fp8" and path in self._names:
                weight = self._checkpoint.with_saved_copy(self._names[path], weight)
            return Source(weight, bias)

        fused = replace_layers(model, self._plans, self._weights, source, self._options)
        return summarize(model, self._plans, left, fused, bytes_before, self._budget, experts)
