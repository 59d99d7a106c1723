"""Has SGLang compute logits with the FP8 head, and keeps that in step with the 16-bit weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from autotune.engines.plugins import head
from autotune.engines.plugins.find_head import find_heads, overrides
from autotune.engines.plugins.sglang import compat
from autotune.engines.plugins.startup import Startup


def hook() -> None:
    compat.wrap(compat.COMPUTE_HEAD, _compute)
    compat.wrap(compat.LATE_LOAD, _load_late)


def take_heads(model: nn.Module, startup: Startup) -> None:
    if not compat.computes_logits():
        return
    processors = [module for module in model.modules() if isinstance(module, compat.LogitsProcessor)]
    layers = find_heads(model, compat.ParallelLMHead, compat.VocabParallelEmbedding) if processors else []
    if not layers:
        head.decline(startup, head.NOT_FOUND)
    for layer in layers:
        if compat.is_fp8_linear(layer):
            continue  # it was offered to us, and counted, as any other FP8 layer is
        if reason := _why_unservable(layer, processors):
            head.decline(startup, reason)
        else:
            head.offer(layer, startup)


def _why_unservable(layer: nn.Module, processors: list[nn.Module]) -> str | None:
    if not compat.is_unquantized(layer):
        return head.QUANTIZED
    if any(overrides(processor, compat.LogitsProcessor, compat.LOGITS_METHODS) for processor in processors):
        return head.OWN_LOGITS
    if any(map(compat.sets_head_type, processors)):
        return head.OTHER_TYPE
    if compat.may_adapt_head():
        return "LoRA is on, and --lora-target-modules does not leave out lm_head"
    return None


def _compute(
    stock: Callable[..., Any], processor: Any, hidden_states: Tensor, lm_head: Any, *args: Any, **kwargs: Any
) -> Any:
    """SGLang adds no bias to the product with a 16-bit head, and may return other memory than `out`."""
    if not compat.is_adapted(lm_head) and not compat.sets_head_type(processor):
        logits = head.logits(lm_head, hidden_states)
        if logits is not None:
            return logits
    return stock(processor, hidden_states, lm_head, *args, **kwargs)


def _load_late(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = load(*args, **kwargs)
    head.refresh()
    return result
