"""Fuses a gated MLP's SiLU: into its first GEMM where that has won, and otherwise into the next quantizer."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional

from autotune import ops
from autotune.conversion.gated_pattern import Parts, gated_parts
from autotune.conversion.placement import is_offloaded
from autotune.conversion.sites import is_hooked
from autotune.layers.drop_in import DropInLinear
from autotune.layers.linear import Linear, is_dense
from autotune.runtime import gated_mlp
from autotune.runtime.linear import needs_gradient, silu_mul_linear
from autotune_kernels.internals import children_of, has_global_hooks
from autotune_kernels.reference import Weight


def fuse_mlps(model: nn.Module, warm_up: bool) -> list[str]:
    """Fuses each gated MLP whose down projection runs FP8 at some M, and returns their paths."""
    fused = []
    for path, module in model.named_modules():
        forward = vars(module).get("forward")
        if forward is None and any(map(_may_fuse, module.children())):
            parts = gated_parts(module)
            forward = parts and GatedForward(module, parts)
        # An offloaded layer has no weight to launch a kernel on, except inside its own `forward`.
        if isinstance(forward, GatedForward) and _may_fuse(forward.down) and not is_offloaded(forward.down):
            if warm_up:
                forward.warm_up()
            module.forward = forward
            fused.append(path)
    return fused


class GatedForward:
    """Takes the place of one MLP's `forward`, so that the module keeps its class, children and keys.

    It holds the MLP's dict of children, and the MLP only weakly, since a reference cycle would keep a deleted
    model on the GPU until the garbage collector ran.
    """

    _mlp: Callable[[], Any] | None = None  # an earlier release's pickle has none, and watches no activation

    def __init__(self, mlp: nn.Module, parts: Parts) -> None:
        self._mlp, self._parts = weakref.ref(mlp), parts
        self._children: dict[str, Any] = children_of(mlp)
        self._others = {name: child for name, child in self._children.items() if name not in parts}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mlp": self._mlp and self._mlp()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        mlp = state.get("_mlp")
        vars(self).update(state, _mlp=None if mlp is None else weakref.ref(mlp))

    def _activation_changed(self) -> bool:
        """Whether it was replaced or hooked. The fused kernels would not call it."""
        for name, other in self._others.items():
            if is_hooked(other) or self._children.get(name) is not other:
                return True
        return len(self._children) != len(self._others) + (2 if self._parts.up is None else 3)

    @property
    def down(self) -> Any:
        return self._children[self._parts.down]

    def warm_up(self) -> None:
        self.down._warm_up(["silu_mul"])
        if layers := self._fusable_layers():
            _dispatch_of(*layers).warm_up(*_operands(*layers), quantized=False)

    def _fusable_layers(self) -> tuple[Linear, Linear | None, Linear] | None:
        """The gate, up and down, if a fused kernel may stand in for their `forward`."""
        children, parts = self._children, self._parts
        gate, down = children[parts.gate], children[parts.down]
        if not (_may_fuse(down) and down._dispatch.ends_fused_mlp):
            return None
        up = None if parts.up is None else children[parts.up]
        for layer in (gate, down) if up is None else (gate, up, down):
            if not _may_fuse(layer) or is_hooked(layer) or not layer._has_fp8_copy():
                return None
        return None if has_global_hooks() else (gate, up, down)

    def __call__(self, *args: Tensor, **keywords: Tensor) -> Any:
        if self._mlp is not None and self._activation_changed():
            return type(mlp := self._mlp()).forward(mlp, *args, **keywords)
        (x,) = (*args, *keywords.values())
        if (layers := self._fusable_layers()) and (y := _run_as_one(x, *layers)) is not None:
            return y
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


def _dispatch_of(gate: Linear, up: Linear | None, down: Linear) -> gated_mlp.GatedDispatch:
    return gated_mlp.dispatch_for(gate._dispatch, None if up is None else up._dispatch, down._dispatch)


def _operands(
    gate: Linear, up: Linear | None, down: Linear
) -> tuple[Weight, Weight | None, Weight, Tensor | None]:
    return gate._fp8_weight(), None if up is None else up._fp8_weight(), down._fp8_weight(), down._bias()


def _run_as_one(x: Tensor, gate: Linear, up: Linear | None, down: Linear) -> Tensor | None:
    """None if the layers must run separately: for unusual input, or at an M where no fused kernel has won."""
    if not isinstance(x, Tensor) or x.requires_grad or x.is_nested or x.layout is not torch.strided:
        return None
    k, dtype, device, device_type = gate._expected
    if x.dtype is not dtype or x.device != device or not (shape := x.shape) or shape[-1] != k:
        return None
    if torch.is_autocast_enabled(device_type) and gate._autocast_dtype() is not dtype:
        return None
    if torch.compiler.is_compiling():
        first, last = (gated_mlp.Layer(*layer._runtime_arguments()) for layer in (gate, down))
        second = None if up is None else gated_mlp.Layer(*up._runtime_arguments())
        if any(needs_gradient(value) for value in (*first, *(second or ()), *last)):
            return None
        return gated_mlp.gated_mlp(x, first, second, last)
    layers = (gate, down) if up is None else (gate, up, down)
    if torch.is_grad_enabled() and any(layer._trains() for layer in layers):
        return None
    if not is_dense(x) or type(m := x.numel() // k) is not int or not m:
        return None
    for layer in layers:
        layer._follow_weight()
    return _dispatch_of(gate, up, down).run(x, m, *_operands(gate, up, down))


def _may_fuse_call(down: Linear, gate: Tensor, up: Tensor) -> bool:
    # A hook or a wrapper that was added to the layer after `convert` expects to be given a tensor.
    if (
        is_hooked(down)
        or gate.requires_grad
        or up.requires_grad
        or (torch.is_grad_enabled() and down._trains())
    ):
        return False
    shape = gate.shape
    alike = gate.dtype is up.dtype is down._dtype and gate.device == up.device == down._device
    return alike and shape == up.shape and shape[-1:] == (down.in_features,)


def _run_fused(down: Linear, gate: Tensor, up: Tensor) -> Tensor | None:
    """None for unusual input, and if the layer runs no FP8 kernel at this M."""
    if (
        not (is_dense(gate) and is_dense(up))
        or type(m := gate.numel() // down.in_features) is not int
        or not m
    ):
        return None
    down._follow_weight()
    runner, unready = down._dispatch.select_after_silu(m)
    if unready is not None:
        down._run_silu_mul(unready, gate, up)
    if runner is None:
        return None
    if has_global_hooks():  # a hook on every module, such as that of `autotune.record`, must see the call
        x = ops.silu_mul_quantize(gate, up, recipe=down._problem.recipe, scale=down.input_scale)
        return down(x)  # type: ignore[no-any-return]
    return down._run_silu_mul(runner, gate, up)
