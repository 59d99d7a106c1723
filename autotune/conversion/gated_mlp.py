"""Runs a gated MLP's SiLU, multiplication and quantizer as one kernel, wherever FP8 follows them."""

from __future__ import annotations

from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional

from autotune import ops
from autotune.conversion.gated_pattern import Parts, gated_parts
from autotune.conversion.placement import is_offloaded
from autotune.conversion.sites import is_hooked
from autotune.layers.drop_in import DropInLinear
from autotune.layers.linear import Linear
from autotune.runtime.linear import silu_mul_linear
from autotune_kernels.internals import children_of, has_global_hooks


def fuse_mlps(model: nn.Module, warm_up: bool) -> list[str]:
    """Fuses each gated MLP whose down projection runs FP8 at some M, and returns their paths."""
    fused = []
    for path, module in model.named_modules():
        forward = vars(module).get("forward")
        if forward is None and any(map(_may_fuse, module.children())):
            parts = gated_parts(module)
            forward = parts and GatedForward(children_of(module), parts)
        # An offloaded layer has no weight to launch a kernel on, except inside its own `forward`.
        if isinstance(forward, GatedForward) and _may_fuse(forward.down) and not is_offloaded(forward.down):
            if warm_up:
                forward.down._warm_up(["silu_mul"])
            module.forward = forward
            fused.append(path)
    return fused


class GatedForward:
    """Takes the place of one MLP's `forward`, so that the module keeps its class, children and keys.

    It holds the MLP's dict of children and not the MLP, since a reference cycle would keep a deleted model
    on the GPU until the garbage collector ran.
    """

    def __init__(self, children: dict[str, Any], parts: Parts) -> None:
        self._children, self._parts = children, parts

    @property
    def down(self) -> Any:
        return self._children[self._parts.down]

    def __call__(self, *args: Tensor, **keywords: Tensor) -> Any:
        (x,) = (*args, *keywords.values())
        gate = self._children[self._parts.gate](x)
        gate, up = gate.chunk(2, -1) if self._parts.up is None else (gate, self._children[self._parts.up](x))
        down = self.down
        if _may_fuse(down) and _may_fuse_call(down, gate, up):
            if not torch.compiler.is_compiling():
                if (y := _run_fused(down, gate, up)) is not None:
                    return y
            elif not has_global_hooks():
                # Whether FP8 runs depends on M, which a graph must leave open, so one op holds both steps.
                return silu_mul_linear(gate, up, *down._runtime_arguments())
        return down(functional.silu(gate) * up)

    __code__ = __call__.__code__  # `torch.export` reads this from the `forward` of the module it is given


def _may_fuse(layer: Any) -> TypeGuard[Linear]:
    # The fused kernel rounds differently from the separate steps, and a call that needs a gradient or has a
    # hook takes those. So an invariant layer always takes them.
    return type(layer) in (Linear, DropInLinear) and not layer._invariant and layer._dispatch.uses_fp8


def _may_fuse_call(down: Linear, gate: Tensor, up: Tensor) -> bool:
    # A hook or a wrapper that was added to the layer after `convert` expects to be given a tensor.
    if is_hooked(down) or gate.requires_grad or up.requires_grad:
        return False
    shape = gate.shape
    alike = gate.dtype is up.dtype is down._dtype and gate.device == up.device == down._device
    return alike and shape == up.shape and shape[-1:] == (down.in_features,)


def _run_fused(down: Linear, gate: Tensor, up: Tensor) -> Tensor | None:
    """None if the layer runs no FP8 kernel at this M."""
    if not (m := gate.numel() // down.in_features):
        return None
    down._follow_weight()
    runner, unready = down._dispatch.best.select(m, True)
    if unready is not None:
        down._run_silu_mul(unready, gate, up)
    if runner is None:
        return None
    if has_global_hooks():  # a hook on every module, such as that of `autotune.record`, must see the call
        x = ops.silu_mul_quantize(gate, up, recipe=down._problem.recipe, scale=down.input_scale)
        return down(x)  # type: ignore[no-any-return]
    return down._run_silu_mul(runner, gate, up)
