"""Which layers serving engines join into one GEMM, because they read the same input."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from autotune.models.architecture import Layer

# Sibling layers, and the name of the one that replaces them.
_KEYS_AND_VALUES = {("k_proj", "v_proj"): "kv_proj", ("key", "value"): "kv_proj", ("to_k", "to_v"): "to_kv"}
_SAME_INPUT = {
    ("q_proj", "k_proj", "v_proj"): "qkv_proj",
    ("query", "key", "value"): "qkv_proj",
    ("q_a_proj", "kv_a_proj_with_mqa"): "fused_qkv_a_proj",
    ("in_proj_qkv", "in_proj_z"): "in_proj_qkvz",
    ("in_proj_b", "in_proj_a"): "in_proj_ba",
    ("gate_proj", "up_proj"): "gate_up_proj",
    ("w1", "w3"): "w13",
    ("to_q", "to_k", "to_v"): "to_qkv",
    ("add_q_proj", "add_k_proj", "add_v_proj"): "to_added_qkv",
}
# Here the queries come from another sequence than the keys and values.
_CROSS_ATTENTION = re.compile(r"cross_?att|encoder_attn|attn2")


def joined_with(path: str) -> set[str]:
    """The paths of the layers that an engine may run as one with this one, which is among them."""
    leaf = path.rpartition(".")[2]
    siblings = [other for leaves in _SAME_INPUT if leaf in leaves for other in leaves]
    return {path, *(path.removesuffix(leaf) + other for other in siblings)}


def fuse(layers: Sequence[Layer]) -> list[Layer]:
    """The layers in order, each group in its first member's place."""
    remaining = {layer.path: layer for layer in layers}
    for layer in layers:
        groups = _KEYS_AND_VALUES if _CROSS_ATTENTION.search(layer.parent) else _SAME_INPUT
        prefix = layer.path.removesuffix(layer.leaf)
        for leaves, name in groups.items():
            if leaves[0] != layer.leaf:
                continue
            parts = [remaining[prefix + leaf] for leaf in leaves if prefix + leaf in remaining]
            if len(parts) == len(leaves) and all(part.k == layer.k for part in parts):
                remaining[layer.path] = replace(layer, path=prefix + name, n=sum(part.n for part in parts))
                for part in parts[1:]:
                    del remaining[part.path]
    return list(remaining.values())
