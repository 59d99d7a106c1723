"""Finds the layers with which a model computes its logits. Both engines build their models alike."""

from __future__ import annotations

from collections.abc import Iterable

from torch import nn


def find_heads(
    model: nn.Module, head_class: type[nn.Module], embedding_class: type[nn.Module]
) -> list[nn.Module]:
    """A tied head may be the embedding itself: under the name `lm_head` too, or as in Gemma 2 under none."""
    embeddings = [
        (path.rpartition(".")[2], layer)
        for path, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, embedding_class)
    ]
    heads = [layer for name, layer in embeddings if name == "lm_head" or isinstance(layer, head_class)]
    heads = heads or [layer for name, layer in embeddings if name == "embed_tokens"]
    return list({id(getattr(layer, "weight", layer)): layer for layer in heads}.values())


def overrides(module: nn.Module, base: type, methods: Iterable[str]) -> bool:
    return any(getattr(type(module), name) is not getattr(base, name) for name in methods)
