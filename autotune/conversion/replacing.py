"""Puts planned layers into a model, one at a time. `convert`, `load` and the quantizer all end here."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping

from torch import nn

from autotune._resolve.sources import sources
from autotune.conversion import placement, sites
from autotune.conversion.gated_mlp import GatedForward, fuse_mlps
from autotune.conversion.gated_pattern import gated_parts
from autotune.conversion.options import Options
from autotune.conversion.plan import Plan, Weights, weights_without_winner
from autotune.conversion.sources import Source
from autotune.layers.drop_in import DropInLinear
from autotune.layers.fp8_tensor import Fp8Tensor
from autotune.layers.linear import Linear
from autotune.layers.weight_copies import Policy


def replace_layers(
    model: nn.Module,
    plans: Mapping[str, Plan],
    weights: Mapping[str, Weights],
    source: Callable[[str], Source],
    options: Options,
) -> list[str]:
    """Returns the paths of the MLPs that it fused. The keys of `plans` are each layer's first path.

    An old layer is replaced only after the new one has run, so a failure leaves a working model.
    """
    paths = {names[0]: names for names in sites.linear_sites(model)}
    # Layers that drop their 16-bit weight go first, smallest first, to free memory for converting the rest.
    try:
        for path in sorted(
            plans, key=lambda path: (weights[path] != "fp8", plans[path].high_precision_bytes)
        ):
            # Accelerate offloads only parameters, and only a drop-in layer holds its FP8 copy in one.
            offloaded = placement.is_offloaded(model.get_submodule(path))
            kind = DropInLinear if options.drop_in or offloaded else Linear
            # The fused MLP's kernels can fail to compile too, which must show before the 16-bit weight goes.
            at_risk = options.warm_up and weights[path] == "fp8" and not (offloaded or plans[path].invariant)
            inputs = ["plain", "silu_mul"] if at_risk and _ends_gated_mlp(model, paths[path]) else ["plain"]
            layer = _warm_layer(kind, plans[path], weights[path], source(path), options, inputs)
            placement.hand_over(model.get_submodule(path), layer)
            sites.swap(model, paths[path], layer)
    finally:
        if "transformers.modeling_utils" in sys.modules:  # or else the model is not one of its
            from autotune.conversion.save_pretrained import attach_quantizer

            attach_quantizer(model)
    return fuse_mlps(model, options.warm_up)


def _ends_gated_mlp(model: nn.Module, paths: sites.Paths) -> bool:
    for holder, _, name in (path.rpartition(".") for path in paths):
        module = model.get_submodule(holder)
        is_free = isinstance(vars(module).get("forward"), GatedForward | None)
        if is_free and (parts := gated_parts(module)) and parts.down == name:
            return True
    return False


def _warm_layer(
    kind: type[Linear], plan: Plan, weights: Weights, source: Source, options: Options, inputs: list[str]
) -> Linear:
    layer = _build(kind, plan, weights, source)
    if options.warm_up:
        layer._warm_up(inputs)
    if weights == "fp8" and plan.winner_failed:
        instead = weights_without_winner(plan, options.memory_budget, isinstance(source.weight, Fp8Tensor))
        if instead != weights:
            del layer  # to free its FP8 copy first
            return _warm_layer(kind, plan, instead, source, options, inputs)
    return layer


def _build(kind: type[Linear], plan: Plan, weights: Weights, source: Source) -> Linear:
    weight, input_scale = source.weight.detach().to(plan.device), None
    if isinstance(weight, Fp8Tensor):
        input_scale = weight.encoding.input_scale
        # A model on the CPU may be moved to a GPU later, so it keeps the checkpoint's own FP8 values.
        if weights == "bf16" and (plan.gpu is not None or sources().disabled):
            weight = weight.dequantize()
    only_16_bits = weights == "bf16" and plan.ever_runs_fp8
    policy = Policy(plan.mode, plan.invariant, weights != "fp8", only_16_bits, plan.margin)
    return kind._build(plan.problem, policy, weight, source.bias, input_scale)
