"""Values for the buffers that a model built on the meta device lacks and no checkpoint holds."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from autotune._errors import InputError
from autotune_kernels.internals import with_tensors


def computed_buffers(
    model: nn.Module, stored: Collection[int], known: Mapping[str, Tensor]
) -> list[tuple[Tensor, Tensor]]:
    """Each meta buffer whose id is not in `stored`, with its value. The model is not changed.

    Those that are not `known` by name are left to the `_init_weights` of a transformers model around them.
    """
    found = {
        id(buffer): (buffer, known[name])
        for name, buffer in model.named_buffers()
        if buffer.is_meta and name in known and known[name].shape == buffer.shape
    }
    for path, module in model.named_modules():
        lacking = {
            name: buffer
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.is_meta and id(buffer) not in stored and id(buffer) not in found
        }
        if not lacking:
            continue
        stand_in = with_tensors(module, lambda p: nn.Parameter(p.to("meta"), requires_grad=False), _blank)
        words = path.split(".")
        holders = (model.get_submodule(".".join(words[:depth])) for depth in range(len(words), -1, -1))
        initialize = next(filter(None, (getattr(holder, "_init_weights", None) for holder in holders)), None)
        # `_init_weights` may reinitialize a module's children too, which must not touch real weights.
        if initialize is not None and all(p.is_meta for c in module.children() for p in c.parameters()):
            initialize(stand_in)
        for name, buffer in lacking.items():
            value = stand_in.get_buffer(name)
            if value.is_meta or (value.isnan() | (value == _blank(value))).any():
                raise InputError(
                    f"the buffer {f'{path}.{name}'.lstrip('.')} is on the meta device and in no checkpoint: "
                    "give it its value before loading"
                )
            found[id(buffer)] = buffer, value
    return list(found.values())


def _blank(like: Tensor) -> Tensor:
    """Filled with a value that shows whether anything was written."""
    if like.is_floating_point() or like.is_complex():
        return torch.full_like(like, math.nan, device="cpu")
    mark = False if like.dtype is torch.bool else torch.iinfo(like.dtype).max
    return torch.full_like(like, mark, device="cpu")
