"""Has vLLM compute logits with the FP8 head, and keeps that in step with the 16-bit weight."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import Tensor, nn

from autotune.engines.plugins import head
from autotune.engines.plugins.find_head import find_heads, overrides
from autotune.engines.plugins.vllm import compat
from autotune.engines.plugins.vllm.loading import Load, note_for_compile_cache


def take_heads(model: Any, load: Load) -> None:
    if not compat.computes_logits():
        return
    processors = [module for module in model.modules() if isinstance(module, compat.LogitsProcessor)]
    layers = find_heads(model, compat.ParallelLMHead, compat.VocabParallelEmbedding) if processors else []
    if not layers:
        head.decline(load, head.NOT_FOUND)
    taken = False
    for layer in layers:
        if compat.has_fp8_kernel(layer):
            continue  # it was offered to us, and counted, as any other FP8 layer is
        if reason := _why_unservable(layer, processors) or _hook():
            head.decline(load, reason)
        else:
            taken |= head.offer(layer, load)
    note_for_compile_cache("head", taken)
    if taken:
        # Trainers that share a process with vLLM call this themselves, often once for each tensor.
        model.load_weights = _changing_weights(model.load_weights)


def _why_unservable(layer: Any, processors: list[nn.Module]) -> str | None:
    if not compat.is_unquantized(layer):
        return head.QUANTIZED
    if any(overrides(processor, compat.LogitsProcessor, compat.LOGITS_METHODS) for processor in processors):
        return head.OWN_LOGITS
    if not all(compat.computes_in(processor, layer.weight.dtype) for processor in processors):
        return head.OTHER_TYPE
    return None


@cache
def _hook() -> str | None:
    """Returns why it could not. It waits for a head, so that no other server runs or imports any of this."""
    try:
        worker = compat.worker_class()
        changes = {name: getattr(worker, name) for name in compat.WEIGHT_CHANGES}
        stock = getattr(compat.LogitsProcessor, compat.APPLY_HEAD)
    except (ImportError, AttributeError) as error:
        return f"this build of vLLM lacks a part that the plug-in needs: {error}"

    @wraps(stock)
    def apply_head(self: Any, lm_head: Any, hidden_states: Tensor, embedding_bias: Tensor | None) -> Any:
        logits = (
            head.logits(lm_head, hidden_states) if compat.computes_in(self, hidden_states.dtype) else None
        )
        if logits is None:
            return stock(self, lm_head, hidden_states, embedding_bias)
        # Only the call shows whether there is a bias, which is too late to compile a kernel that adds it.
        return logits if embedding_bias is None else logits.add_(embedding_bias)

    setattr(compat.LogitsProcessor, compat.APPLY_HEAD, apply_head)
    for name, method in changes.items():
        setattr(worker, name, _changing_weights(method, completes=compat.WEIGHT_CHANGES[name]))
    return None


def _changing_weights(method: Callable[..., Any], *, completes: bool = False) -> Callable[..., Any]:
    @wraps(method)
    def change(*args: Any, **kwargs: Any) -> Any:
        try:
            result = method(*args, **kwargs)
        finally:  # a change that fails may have written some of the weights
            head.mark_stale()
        if completes:
            head.refresh()
        return result

    return change
