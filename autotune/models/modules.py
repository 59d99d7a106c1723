"""The linear layers of a built `nn.Module`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from autotune._errors import InputError
from autotune.models.architecture import Architecture, Layer, left_out_notes, named_shapes
from autotune.models.experts import share_of
from autotune.models.experts_modules import experts_layers
from autotune.models.fusing import gated_downs
from autotune.models.roles import role
from autotune.models.shape import Workload, merge
from autotune.models.sharding import is_packed_qkv

# Linear attention comes first: its key heads are the fewest, and decide how it can be split.
_HEAD_COUNTS = ("num_k_heads", "num_heads", "num_attention_heads", "n_heads")
_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size")
_NOT_JOINED = ("MiniCPM3Attention",)  # by vLLM and SGLang alike
_OTHER_ACTIVATION = re.compile("gelu|relu", re.IGNORECASE)


def module_workload(model: nn.Module) -> Workload:
    """The model's `nn.Linear` layers and routed experts as it holds them, without its head and routers."""
    # `nn.MultiheadAttention` reads the weight of that subclass and never calls it.
    layers = [
        Layer(path or "linear", module.out_features, module.in_features)
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear) and not isinstance(module, NonDynamicallyQuantizableLinear)
    ]
    found = Architecture(tuple(layers)) if isinstance(model, nn.Linear) else _ordinary(model, layers)
    share = share_of(found.experts)
    if not found.layers and not share.shapes:
        raise InputError(f"{type(model).__name__} holds no nn.Linear layer apart from a head or routers")
    mlps = merge([named_shapes(gated_downs(found.layers))])
    shapes, notes = merge([named_shapes(found.layers)]), found.notes + share.notes
    return Workload(shapes, notes=notes, mlps=mlps, experts=share.shapes, expert_weights=share.weights)


def served_architecture(model: nn.Module) -> Architecture:
    """The layers that an engine runs as dense GEMMs, with the head counts that sharding needs."""
    layers = [layer for layer in _dense_layers(model) if "experts" not in layer.path.split(".")]
    found = _ordinary(model, layers)
    return replace(found, layers=tuple(_with_heads(model, layer) for layer in found.layers))


def _dense_layers(model: nn.Module) -> Iterator[Layer]:
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear):
            yield Layer(path, module.out_features, module.in_features)
        elif type(module).__name__ == "Conv1D":  # GPT-2's linear layer, whose weight is [K, N]
            k, n = module.get_parameter("weight").shape
            yield Layer(path, n, k)


def _ordinary(model: nn.Module, layers: list[Layer]) -> Architecture:
    roles = {layer: role(model, layer.path) for layer in layers}
    kept = tuple(_with_activation(model, layer) for layer in layers if roles[layer] is None)
    experts = list(experts_layers(model))
    notes = left_out_notes(
        head=[(layer.n, layer.k) for layer in layers if roles[layer] == "head"],
        routers=bool(experts) or "router" in roles.values(),  # many a router is a bare parameter
    )
    # Experts that are listed as linear layers are tuned as those.
    stacks = (
        found for found in experts if not any(layer.path.startswith(f"{found.path}.") for layer in kept)
    )
    return Architecture(kept, notes=notes, experts=tuple(stacks))


def _with_activation(model: nn.Module, layer: Layer) -> Layer:
    kinds = (type(child).__name__ for child in model.get_submodule(layer.parent).children())
    return replace(layer, other_activation=any(map(_OTHER_ACTIVATION.search, kinds)))


def _with_heads(model: nn.Module, layer: Layer) -> Layer:
    """KV heads are counted from the weights, because configs name them in many ways, and some wrongly."""
    parent = model.get_submodule(layer.parent)
    heads = _first(parent, _HEAD_COUNTS) or _first(getattr(parent, "config", None), _HEAD_COUNTS)
    head_dim = _first(parent, _HEAD_SIZES)
    keys = getattr(parent, "k_proj", None) or getattr(parent, "key", None)
    kv_heads = None
    if head_dim and isinstance(keys, nn.Linear) and keys.out_features % head_dim == 0:
        kv_heads = keys.out_features // head_dim
    elif head_dim and heads and is_packed_qkv(layer.path):
        pairs, rest = divmod(layer.n - heads * head_dim, 2 * head_dim)
        kv_heads = pairs if pairs > 0 and not rest else None
    gives_values = layer.leaf == "k_proj" and getattr(parent, "v_proj", parent) is None
    apart = type(parent).__name__ in _NOT_JOINED
    return replace(layer, heads=heads, kv_heads=kv_heads, gives_values=gives_values, apart=apart)


def _first(holder: object, names: tuple[str, ...]) -> int | None:
    for name in names:
        with suppress(RuntimeError):  # a config refuses to give one value where its layers differ
            if isinstance(value := getattr(holder, name, None), int):
                return value
    return None
