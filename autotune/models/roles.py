"""Which linear layers are a head or a router. Rounding there changes the token or the expert picked."""

from __future__ import annotations

import re
from typing import Literal

from torch import nn

_HEADS = {"lm_head", "embed_out", "pooler"}
_TOP_LEVEL_HEADS = {"head", "cls", "classifier", "pre_classifier", "score", "qa_outputs"}
_ROUTERS = {"router", "shared_expert_gate"}
# What `torch.compile`, DistributedDataParallel and peft put before a model's own names.
_WRAPPERS = re.compile(r"(_orig_mod\.|module\.|base_model\.(model\.)?)*")


def role(model: nn.Module, path: str) -> Literal["head", "router"] | None:
    """What the layer at this path of `model.named_modules()` is for; None for an ordinary one."""
    words = path.split(".")
    if _ROUTERS.intersection(words):
        return "router"
    # A gated MLP can have a `gate` too, but no experts beside it.
    if "gate" in words and hasattr(model.get_submodule(".".join(words[: words.index("gate")])), "experts"):
        return "router"
    return "head" if _is_named_as_head(path) or _scores_tokens(model, path) else None


def role_by_name(path: str) -> Literal["head", "router"] | None:
    """For a layer whose model is not built yet. Any `gate` is taken for a router."""
    words = path.split(".")
    if _ROUTERS.intersection(words) or "gate" in words:
        return "router"
    return "head" if _is_named_as_head(path) else None


def _is_named_as_head(path: str) -> bool:
    words = _WRAPPERS.sub("", path, count=1).split(".")
    return words[0] in _TOP_LEVEL_HEADS or not _HEADS.isdisjoint(words)


def _scores_tokens(model: nn.Module, path: str) -> bool:
    layer = model.get_submodule(path)
    if declared := getattr(model, "get_output_embeddings", None):
        return declared() is layer
    # Meta's reference models call the head `output`, as others call any last layer.
    return path == "output" and any(
        isinstance(child, nn.Embedding) and child.num_embeddings == layer.out_features
        for child in model.children()
    )
