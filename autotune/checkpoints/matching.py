"""Pairs a model's tensors with a checkpoint's, and refuses a pair that does not fit."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from autotune._errors import AutotuneWarning
from autotune.checkpoints.checkpoint import QUANTIZATION_NAMES, Checkpoint
from autotune.conversion import sites
from autotune.layers.linear import Linear
from autotune.runtime.handle import DTYPES


@dataclass(frozen=True)
class Match:
    """`swaps` are the layers that become `Linear`, by the checkpoint's name for each.

    `left` says why each other linear layer does not. `tensors` are the model's remaining ones, by key.
    """

    swaps: dict[str, sites.Paths]
    left: dict[str, str]
    tensors: dict[str, Tensor]


def match(model: nn.Module, checkpoint: Checkpoint) -> Match:
    swaps, left = {}, {}
    wanted: dict[str, tuple[int, ...]] = {}
    for paths in sites.linear_sites(model):
        layer = model.get_submodule(paths[0])
        name = next((path for path in paths if path in checkpoint.layers), None)
        reason = sites.why_fixed(model, paths) or _why_not_16_bits(layer)
        if name is not None and reason is None:
            swaps[name] = paths
            wanted[f"{name}.weight"] = n, _ = sites.shape_of(layer)
            if layer.bias is not None:
                wanted[f"{name}.bias"] = (n,)
        elif isinstance(layer, Linear):
            cause = reason or "the checkpoint has no FP8 weight for it"
            raise checkpoint.fault(f"{paths[0]} is already converted, and {cause}; load into a fresh model")
        else:
            left[paths[0]] = "the checkpoint has it in 16 bits" if name is None else f"dequantized: {reason}"

    tensors, known = _other_tensors(model, checkpoint, {path for paths in swaps.values() for path in paths})
    wanted |= {key: tuple(tensor.shape) for key, tensor in tensors.items()}
    _check_keys(model, checkpoint, wanted, known | wanted.keys())
    if not swaps:
        name = next(iter(checkpoint.layers))
        cause = left.get(name, "not a linear layer").removeprefix("dequantized: ")
        raise checkpoint.fault(f"no layer of this model can run in FP8, starting with {name}: {cause}")
    return Match(swaps, left, tensors)


def _why_not_16_bits(layer: nn.Module) -> str | None:
    if isinstance(layer, nn.Linear) and layer.weight.dtype not in DTYPES:
        return f"the model has it in {layer.weight.dtype}, not bfloat16 or float16"
    return None


def _other_tensors(
    model: nn.Module, checkpoint: Checkpoint, swapped: Collection[str]
) -> tuple[dict[str, Tensor], set[str]]:
    """The tensors outside the swapped layers, by key, and every key of the model's state.

    Tied tensors are listed once, under a key that the checkpoint has if there is one.
    """
    state = model.state_dict(keep_vars=True)
    tied = defaultdict(list)
    for key, tensor in state.items():
        if not isinstance(tensor, Tensor):
            raise checkpoint.fault(f"the model's {key} is not a tensor, so safetensors cannot hold it")
        if key.rpartition(".")[0] not in swapped:
            tied[sites.memory_of(tensor), tensor.shape].append(key)
    tensors = {}
    for keys in tied.values():
        first, *others = [key for key in keys if key in checkpoint.files.entries] or keys[:1]
        for other in others:
            if not torch.equal(checkpoint.files.read(first).float(), checkpoint.files.read(other).float()):
                raise checkpoint.fault(f"{first} and {other} differ, but the model ties them")
        tensors[first] = state[first]
    return tensors, set(state)


def _check_keys(
    model: nn.Module, checkpoint: Checkpoint, wanted: dict[str, tuple[int, ...]], known: set[str]
) -> None:
    entries = checkpoint.files.entries
    extra = [key for key in entries if key not in known and key.rpartition(".")[2] not in QUANTIZATION_NAMES]
    # Older checkpoints hold buffers, such as rotary frequencies, that the model computes for itself.
    computed = {name.rpartition(".")[2] for name, _ in model.named_buffers() if name not in known}
    extra = [key for key in extra if key.rpartition(".")[2] not in computed]
    if missing := [key for key in wanted if key not in entries]:
        instead = f"; it has {_some(extra)}, which the model lacks" if extra else ""
        raise checkpoint.fault(f"it lacks the model's {_some(missing)}{instead}")
    for key, shape in wanted.items():
        if entries[key].shape != shape:
            raise checkpoint.fault(f"{key} is {list(entries[key].shape)}, and the model's is {list(shape)}")
        scaled = any(key + end in entries and key + end not in known for end in ("_scale", "_scale_inv"))
        if scaled and key.removesuffix(".weight") not in checkpoint.layers:
            raise checkpoint.fault(f"{key} has a scale, but is {entries[key].dtype} and not E4M3")
    # A bias or a smoothing scale that was ignored would silently change a layer's output.
    holders = {key.rpartition(".")[0] for key in wanted}
    if unusable := [key for key in extra if key.rpartition(".")[0] in holders - {""}]:
        raise checkpoint.fault(f"the model's layers have no place for its {_some(unusable)}")
    if extra:
        message = f"the model has no place for {_some(extra)} of {checkpoint.folder}; going on without"
        warnings.warn(message, AutotuneWarning, stacklevel=5)


def _some(keys: Sequence[str]) -> str:
    first = ", ".join(keys[:3])
    return f"{first} and {len(keys) - 3} more" if len(keys) > 3 else first
