"""Writes a converted model as a compressed-tensors checkpoint, and what that format lacks in a subfolder."""

from __future__ import annotations

import json
import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn

from autotune._errors import AutotuneError, InputError
from autotune.checkpoints.checkpoint import as_folder
from autotune.checkpoints.experts_layout import ExpertsLayout, experts_layout
from autotune.checkpoints.manifest import (
    EXPERTS_COPIES,
    EXTRAS,
    NESTED,
    Manifest,
    SavedExperts,
    SavedLayer,
    write_manifest,
)
from autotune.checkpoints.tensor_files import write_object, write_tensors
from autotune.conversion import sites
from autotune.conversion.compressed_tensors import held_copies, layer_tensors, quantization_config, scale_name
from autotune.conversion.experts import ExpertsPlan
from autotune.conversion.plan import Plan
from autotune.conversion.stored_experts import expert_tensors, held_stacks, unstacked
from autotune.layers import stacks
from autotune.layers.callers import is_from_library
from autotune.layers.experts import Experts
from autotune.layers.linear import Linear
from autotune.runtime.handle import DTYPES


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes a converted model to a new or empty folder, whole or not at all. `load` reads it."""
    sites.check_model(model)
    model = sites.uncompiled(model)
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, Linear)}
    experts = {path: layer for path, layer in model.named_modules() if isinstance(layer, Experts)}
    if not layers and not experts:
        raise InputError(f"{type(model).__name__} holds no autotune.Linear: convert it before saving it")
    dtypes = {path: layer._dtype for path, layer in layers.items()}
    for path, dtype in (dtypes | {path: layer._stacks()[1].dtype for path, layer in experts.items()}).items():
        if dtype not in DTYPES:
            raise InputError(f"cannot save {path}: it is {dtype}, not bfloat16 or float16")
    others = _other_tensors(model)
    layout = experts_layout(model, experts, others)
    target = Path(os.path.realpath(as_folder(folder)))  # so that a symbolic link is followed, not replaced
    # Not `tempfile`: its folders are private to their owner, and servers often run as another user.
    staging = target.parent / f".autotune-{os.urandom(8).hex()}.tmp"
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{target} is not an empty folder, and save overwrites nothing")
        if own_layout := _needs_own_layout(model) or not layout.is_published:
            model.save_pretrained(os.fspath(staging))  # type: ignore[operator]
        _write(staging / NESTED if own_layout else staging, model, layers, experts, others, layout)
        for path in (*staging.rglob("*"), staging):
            _flush(path)
        staging.replace(target)
    except (OSError, SafetensorError) as error:
        raise AutotuneError(
            f"cannot save to {target}: {getattr(error, 'strerror', None) or error}"
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _other_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Everything outside our layers. Tied tensors are listed once, under their first name."""
    modules = model.named_modules(remove_duplicate=False)
    ours = {path for path, layer in modules if isinstance(layer, Linear | Experts)}
    found: dict[object, tuple[str, Tensor]] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise InputError(f"cannot save {key}: it is not a tensor with values")
        if key.rpartition(".")[0] not in ours:
            found.setdefault((sites.memory_of(tensor), tensor.shape), (sites.plain_name(key), tensor))
    return dict(found.values())


def _needs_own_layout(model: nn.Module) -> bool:
    """Whether the model's library would not read a folder of its tensors, as transformers does."""
    library = sys.modules.get("transformers.modeling_utils")
    if library is not None and isinstance(model, library.PreTrainedModel):
        from autotune.conversion.split_experts import stacked_experts

        return bool(getattr(model, "_hf_peft_config_loaded", False) or stacked_experts(model))
    # Any other class may mean something else by that name, such as a call of `save`.
    return is_from_library(type(model)) and hasattr(model, "save_pretrained")


def _write(
    folder: Path,
    model: nn.Module,
    layers: dict[str, Linear],
    experts: dict[str, Experts],
    others: dict[str, Tensor],
    layout: ExpertsLayout,
) -> None:
    (folder / EXTRAS).mkdir(parents=True)
    named = {sites.plain_name(path): layer for path, layer in layers.items()}
    # A layer that runs BF16 here is written in FP8 too, for a GPU where it may win.
    scales = scale_name(layers, experts)
    left = {path: [others.pop(key) for key in keys] for path, keys in layout.left.items()}
    tensors = chain(
        ((layout.keys.get(key, key), tensor) for key, tensor in others.items()),
        *(unstacked(layout.paths[path], pair, layout.projections[path]) for path, pair in left.items()),
        *(layer_tensors(path, layer, scales) for path, layer in named.items()),
        *(
            expert_tensors(layout.paths[p], layer, layout.projections[p], scales)
            for p, layer in experts.items()
        ),
    )
    write_tensors(folder, tensors)
    extras = {
        f"{path}.weight": kept for path, layer in named.items() if (kept := held_copies(layer)[0]) is not None
    }
    for path, module in experts.items():
        for name, stack in zip(EXPERTS_COPIES, held_stacks(module).values(), strict=True):
            if (kept := stacks.copies(stack)[1]) is not None:
                extras[f"{sites.plain_name(path)}.{name}"] = kept
    if extras:
        write_tensors(folder / EXTRAS, extras.items())
    write_manifest(folder, _with_experts(_manifest(named), experts, layout))
    quantization = quantization_config(model, layers, experts, layout.paths)
    write_object(folder / "config.json", _config(model) | {"quantization_config": quantization})
    if (generation := getattr(model, "generation_config", None)) is not None:
        write_object(folder / "generation_config.json", json.loads(generation.to_json_string()))


def _manifest(layers: dict[str, Linear]) -> Manifest:
    saved, used_bytes, bf16_bytes = {}, 0, 0
    for path, layer in layers.items():
        problem, high_precision = layer._problem, layer._high_precision_copy() is not None
        settings = problem.recipe, problem.static, problem.precise, layer._mode
        saved[path] = SavedLayer(
            *settings, high_precision, layer._invariant, layer._only_16_bits, layer._margin
        )
        if layer._dispatch.uses_fp8:
            plan = Plan(problem, layer._device, layer._mode, layer._invariant)
            used_bytes += plan.fp8_bytes + (plan.high_precision_bytes if high_precision else 0)
            bf16_bytes += plan.high_precision_bytes
    return Manifest(saved, used_bytes / bf16_bytes if bf16_bytes else None)


def _with_experts(manifest: Manifest, experts: dict[str, Experts], layout: ExpertsLayout) -> Manifest:
    saved, used_bytes, bf16_bytes = {}, 0, 0
    for path, layer in experts.items():
        (problem, _, only_16_bits), down = layer._policy, layer._stacks()[1]
        fp8, kept = stacks.copies(down)
        stored = layout.paths[path], layout.projections[path]
        saved[sites.plain_name(path)] = SavedExperts(problem.recipe, kept is not None, only_16_bits, *stored)
        if fp8 is not None and (plan := ExpertsPlan(problem, down.device)).has_fp8:
            used_bytes += plan.fp8_bytes + (0 if kept is None else plan.high_precision_bytes)
            bf16_bytes += plan.high_precision_bytes
    for path in layout.left:
        stored = layout.paths[path], layout.projections[path]
        saved[sites.plain_name(path)] = SavedExperts(None, False, False, *stored)
    budget = used_bytes / bf16_bytes if bf16_bytes else None
    renamed = {stored: key for key, stored in layout.keys.items()}
    return replace(manifest, experts=saved, experts_memory_budget=budget, renamed=renamed)


def _config(model: nn.Module) -> dict[str, Any]:
    """The model's own config, if it is from transformers or diffusers."""
    config = getattr(model, "config", None)
    if isinstance(config, Mapping) and hasattr(model, "to_json_string"):
        return dict(json.loads(model.to_json_string()))  # type: ignore[operator]
    if config is None or not hasattr(config, "to_json_string"):
        return {}
    own = {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
    return dict(json.loads(config.to_json_string())) | own


def _flush(path: Path) -> None:
    """Syncs to disk. Otherwise a power cut after the rename could leave a folder of empty files."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
