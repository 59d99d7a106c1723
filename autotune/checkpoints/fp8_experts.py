"""Turns the experts that a checkpoint holds in FP8 into `Experts`, for `load` and the quantizer alike."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from autotune.checkpoints.checkpoint import Checkpoint, with_copy
from autotune.checkpoints.manifest import SavedExperts
from autotune.conversion.experts import ExpertsConversion
from autotune.conversion.plan import choose_weights
from autotune.conversion.sites import plain_name
from autotune.layers.fp8_tensor import Fp8Tensor


class Fp8Experts:
    """Plans them without changing the model. What the options leave open is as it was when they were saved.

    `source` gives a module's two stacks, as the checkpoint has them, and `device` where it will run.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        experts: ExpertsConversion,
        source: Callable[[str], dict[str, Tensor]],
        device: Callable[[str], torch.device],
        budget: float | None,
    ) -> None:
        self._checkpoint, self._experts, self._source = checkpoint, experts, source
        for path in experts.sites:
            in_fp8 = [stack for stack in source(path).values() if isinstance(stack, Fp8Tensor)]
            if not in_fp8:
                experts.leave(path, experts.left.get(path, "the checkpoint has them in 16 bits"))
                continue
            recipe = in_fp8[0].encoding.recipe
            if path not in experts.left:
                experts.plan(path, recipe, in_fp8[0].dtype, device(path))
            if [stack.encoding.recipe for stack in in_fp8] != [recipe, recipe]:
                experts.leave(path, experts.left.get(path, "their projections are not all quantized alike"))
            if not all(stack.is_whole() for stack in in_fp8):
                experts.leave(path, experts.left.get(path, "their scales are for inputs, not for outputs"))
            if path in experts.left and not checkpoint.saved_stacks(plain_name(path)):
                experts.left[path] = f"dequantized: {experts.left[path]}"

        saved_as = {path: saved for path in experts.plans if (saved := self._saved(path))}
        experts.weights = {}
        if budget is None and checkpoint.manifest:
            budget = checkpoint.manifest.experts_memory_budget
            experts.weights = {path: "bf16" for path, saved in saved_as.items() if saved.only_16_bits}
        unrounded = {path for path, saved in saved_as.items() if saved.high_precision}
        undecided = {path: plan for path, plan in experts.plans.items() if path not in experts.weights}
        experts.weights |= choose_weights(undecided, budget, undecided.keys() - unrounded, unrounded)

    def _saved(self, path: str) -> SavedExperts | None:
        return self._checkpoint.saved_experts.get(plain_name(path))

    def install(self, model: nn.Module) -> None:
        def source(path: str) -> dict[str, Tensor]:
            pair, saved = self._source(path), self._checkpoint.saved_stacks(plain_name(path))
            if self._experts.weights[path] == "fp8" or not saved:
                return pair
            return {name: with_copy(pair[name], kept) for name, kept in zip(pair, saved, strict=True)}

        # Experts that are left alone get their own weights back, if those were saved.
        for path in self._experts.left:
            module, saved = model.get_submodule(path), self._checkpoint.saved_stacks(plain_name(path))
            for name, kept in zip(self._experts.sites[path].names, saved, strict=False):
                if not (old := getattr(module, name)).is_meta:
                    setattr(module, name, nn.Parameter(kept.to(old, copy=True), old.requires_grad))
        self._experts.replace(model, source)
