"""An FP8 copy of a model's head, beside the 16-bit weight that stays the engine's.

The engine's weight is never changed, so a tied embedding, a draft or an adapter reads what it always did.
"""

from __future__ import annotations

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from autotune.conversion.plan import Plan
from autotune.engines.plugins.startup import Operands, ServedLayer, Startup
from autotune.runtime.handle import DTYPES
from autotune.runtime.linear import linear
from autotune_kernels.problem import Problem
from autotune_kernels.reference import FP8, quantize_weight

NOT_FOUND = "the model has no layer that the plug-in knows as one"
OWN_LOGITS = "the model computes logits in its own way"
QUANTIZED = "the checkpoint has quantized it already"
OTHER_TYPE = "FP32 or another type than the model's is asked for"

# Both the layer and its weight carry the copy. A draft may share the weight alone, and so finds it too.
_ATTRIBUTE = "autotune_head"
# Weights are updated when the KV cache has taken the free memory, so only this many are quantized at once.
_CHUNK_ELEMENTS = 1 << 24

_heads: WeakSet[Head] = WeakSet()


class Head:
    """Its tensors are neither parameters nor buffers, which the engines would save, send and reload."""

    def __init__(self, layer: Any, problem: Problem, handle: str) -> None:
        self._layer, self._handle, device = layer, handle, layer.weight.device
        self._layout = layer.weight.shape, layer.weight.dtype, device
        self._values = torch.empty(problem.n, problem.padded_k, dtype=FP8, device=device)
        self._scales = torch.empty(problem.n, dtype=torch.float32, device=device)
        self.stale = True
        setattr(layer, _ATTRIBUTE, self)
        _heads.add(self)
        self.refresh()

    @torch.inference_mode()
    def refresh(self) -> None:
        """It writes in place, since CUDA graphs hold the addresses."""
        self.stale, weight = True, self._layer.weight
        if (weight.shape, weight.dtype, weight.device) != self._layout:
            return  # a reload that is under way has put a placeholder there
        self._synchronize()  # the weight may have come on another stream
        step = max(_CHUNK_ELEMENTS // weight.shape[1], 1)
        for start in range(0, len(weight), step):
            rows = slice(start, start + step)
            self._values[rows], self._scales[rows], _ = quantize_weight(weight.data[rows], "rowwise")
        self._synchronize()  # our kernels may start to read a weight before earlier work has finished
        setattr(weight, _ATTRIBUTE, self)
        self.stale = False

    def operands(self) -> Operands:
        return Operands(self._values, self._scales, high_precision=self._layer.weight)

    def hand_back(self) -> None:
        _heads.discard(self)
        delattr(self._layer, _ATTRIBUTE)
        delattr(self._layer.weight, _ATTRIBUTE)

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor | None:
        """None if the copy is not one of this weight as it is now."""
        if weight is not self._layer.weight or (weight.shape, weight.dtype, weight.device) != self._layout:
            return None
        if self.stale and not torch.compiler.is_compiling() and not self._is_capturing():
            self.refresh()
        if self.stale:
            return None
        return linear(x.to(weight.dtype), self._handle, self._values, self._scales, high_precision=weight)

    def _is_capturing(self) -> bool:
        return self._values.is_cuda and torch.cuda.is_current_stream_capturing()

    def _synchronize(self) -> None:
        if self._values.is_cuda:
            torch.cuda.synchronize(self._values.device)


def offer(layer: Any, startup: Startup) -> bool:
    """Takes an unquantized head, or tells the start-up why not. Returns whether it was taken."""
    weight = layer.weight
    if weight.dtype not in DTYPES:
        decline(startup, OTHER_TYPE)
        return False
    n, k = weight.shape
    problem = Problem(n, k, "rowwise", dtype=DTYPES[weight.dtype])
    reason = startup.why_decline(problem, own_weight=True)
    if reason is None and weight.device != startup.device:
        reason = "the weight is not on the GPU"
    if reason is None and not Plan(problem, startup.device, startup.mode, invariant=False).wins_in_fp8:
        reason = "16 bits are faster at every M"
    if reason:
        decline(startup, reason, problem)
        return False
    head = Head(layer, problem, startup.handle(problem))
    startup.serve(head, ServedLayer(problem, head.operands, head.hand_back, takes_fused_input=False))
    return True


def decline(startup: Startup, reason: str, problem: Problem | None = None) -> None:
    startup.decline(problem, f"for the head, {reason}")


def logits(layer: Any, x: Tensor) -> Tensor | None:
    """This rank's logits, with no bias; None if the engine is to compute them."""
    weight = getattr(layer, "weight", None)
    head: Head | None = getattr(weight, _ATTRIBUTE, None)
    return None if weight is None or head is None else head(x, weight)


def mark_stale() -> None:
    """Has each copy made again before its next call. A CUDA graph makes no call, and needs `refresh`."""
    for head in _heads:
        head.stale = True


def refresh() -> None:
    """Of every model in the process, since an update to a draft can write to a head that it shares."""
    for head in _heads:
        head.refresh()
