"""Runs a gated MLP's SiLU, multiplication and quantizer as one kernel, wherever FP8 follows them."""

from __future__ import annotations

from functools import cache
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from autotune import ops
from autotune.conversion.gated_pattern import Parts, gated_parts
from autotune.conversion.sites import is_hooked
from autotune.conversion.warm_up import first_ms, zeros
from autotune.layers.linear import Linear
from autotune.layers.quantized_input import QuantizedInput
from autotune.layers.runner import Runner
from autotune_kernels.internals import is_current
from autotune_kernels.launch_log import Taped
from autotune_kernels.problem import Problem
from autotune_kernels.reference import Weight


def fuse_mlps(model: nn.Module, warm_up: bool) -> list[str]:
    """Fuses each gated MLP whose down projection runs FP8 at some M, and returns their paths."""
    fused = []
    for path, module in model.named_modules():
        forward = vars(module).get("forward")
        if forward is None and any(map(_may_fuse, module.children())):
            parts = gated_parts(module)
            forward = parts and GatedForward(module._modules, parts)
        if isinstance(forward, GatedForward) and _may_fuse(forward.down):
            if warm_up:
                forward.warm_up()
            module.forward = forward
            fused.append(path)
    return fused


class GatedForward:
    """Takes the place of one MLP's `forward`, so that the module keeps its class, children and keys.

    It holds the MLP's table of children and not the MLP: a cycle would keep a deleted model on the GPU.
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
        runner = None if torch.compiler.is_compiling() else _fused_runner(down, gate, up)
        if runner is None:
            return down(functional.silu(gate) * up)
        # A hook on every module, such as that of `autotune.record`, must see the call.
        if _global_forward_hooks or _global_forward_pre_hooks or not is_current(down._where):
            return down(_quantize(gate, up, down._problem, down.input_scale))
        down._follow_weight()
        layout = gate.shape, gate.stride(), up.stride(), gate.data_ptr() % 16, up.data_ptr() % 16
        return _taped(runner)(layout, gate, up, down._parameters["bias"], *down._fp8_weight())

    def warm_up(self) -> None:
        down: Linear = self.down
        k = down.in_features
        # The row stride is compiled in, and a lone row of a joined projection has another than several have.
        for rows in ((2,), (1,), (1, 1)):
            halves = zeros(down, *rows, 2 * k).chunk(2, -1)
            gate, up = (half.clone() if self._parts.up else half for half in halves)
            x = _quantize(gate, up, down._problem, down.input_scale)
        for m in first_ms(down):
            if any(down._dispatch.at(m)):
                for runner in down._dispatch.fp8_only.at(m):
                    if runner is not None and not runner.is_ready(quantized=True):
                        down._run_fp8(runner, x)


def _may_fuse(layer: nn.Module) -> TypeGuard[Linear]:
    # The fused kernel rounds differently, and does not run under `torch.compile` or with gradients.
    return type(layer) is Linear and not layer._invariant and layer._dispatch.uses_fp8


def _fused_runner(down: nn.Module, gate: Tensor, up: Tensor) -> Runner | None:
    """What follows the fused kernel in this call; None if the MLP must take its plain steps."""
    # A wrapper or a hook that was added later expects a tensor.
    if not _may_fuse(down) or is_hooked(down) or gate.requires_grad or up.requires_grad:
        return None
    shape, size = gate.shape, gate.numel()
    alike = gate.dtype is up.dtype is down._dtype and gate.device == up.device == down._where
    if not (alike and size and shape == up.shape and shape[-1:] == (down.in_features,)):
        return None
    runner, unprepared = down._dispatch.now(size // down.in_features, quantized=True)
    if unprepared is not None:
        down._run_fp8(unprepared, _quantize(gate, up, down._problem, down.input_scale))
    return runner


def _quantize(gate: Tensor, up: Tensor, problem: Problem, input_scale: Tensor | None) -> QuantizedInput:
    return ops.silu_mul_quantize(gate, up, recipe=problem.recipe, scale=input_scale)


@cache
def _taped(runner: Runner) -> Taped:
    """The fused kernel and the down projection, as one call."""

    def run(gate: Tensor, up: Tensor, bias: Tensor | None, *parts: Any) -> Tensor:
        weight = Weight(*parts)
        x = _quantize(gate, up, runner.problem, weight.input_scale)
        return runner.on_rows(x._rows, weight, bias, x.shape)

    return Taped(run)
