"""Writes a converted model as a compressed-tensors checkpoint, and what that format lacks in a subfolder."""

from __future__ import annotations

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn

from autotune._errors import AutotuneError, InputError
from autotune.checkpoints.checkpoint import as_folder
from autotune.checkpoints.manifest import EXTRAS, Manifest, SavedLayer, write_manifest
from autotune.checkpoints.tensor_files import write_object, write_tensors
from autotune.conversion import sites
from autotune.conversion.plan import Plan
from autotune.layers.linear import Linear
from autotune_kernels.problem import GROUP
from autotune_kernels.reference import quantize_weight


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes a converted model to a new or empty folder, whole or not at all. `load` reads it."""
    sites.check_model(model)
    layers = {path: layer for path, layer in model.named_modules() if isinstance(layer, Linear)}
    if not layers:
        raise InputError(f"{type(model).__name__} holds no autotune.Linear: convert it before saving it")
    others = _other_tensors(model)
    target = Path(os.path.realpath(as_folder(folder)))  # so that a symbolic link is followed, not replaced
    # Not `tempfile`: its folders are private to their owner, and servers often run as another user.
    staging = target.parent / f".autotune-{os.urandom(8).hex()}.tmp"
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{target} is not an empty folder, and save overwrites nothing")
        (staging / EXTRAS).mkdir(parents=True)
        _write(staging, model, layers, others)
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
    """Everything outside the `Linear` layers. Tied tensors are listed once, under their first name."""
    ours = {path for path, layer in model.named_modules(remove_duplicate=False) if isinstance(layer, Linear)}
    found: dict[object, tuple[str, Tensor]] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            raise InputError(f"cannot save {key}: it is not a tensor with values")
        if key.rpartition(".")[0] not in ours:
            found.setdefault((sites.memory_of(tensor), tensor.shape), (key, tensor))
    return dict(found.values())


def _write(folder: Path, model: nn.Module, layers: dict[str, Linear], others: dict[str, Tensor]) -> None:
    write_tensors(folder, _tensors(layers, others))
    extras = {f"{path}.weight": layer.weight for path, layer in layers.items() if layer.weight is not None}
    if extras:
        write_tensors(folder / EXTRAS, extras.items())
    write_manifest(folder, _manifest(layers))
    write_object(folder / "config.json", _config(model) | {"quantization_config": _quantization(model)})
    if (generation := getattr(model, "generation_config", None)) is not None:
        write_object(folder / "generation_config.json", json.loads(generation.to_json_string()))


def _tensors(layers: dict[str, Linear], others: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    yield from others.items()
    for path, layer in layers.items():
        recipe = layer._problem.recipe
        # A layer that runs BF16 here is written in FP8 too: engines join q, k and v, and need them alike.
        if layer.weight_fp8 is None:
            values, scale, _ = quantize_weight(layer._high_precision_weight(), recipe)
        else:
            values, scale, _ = layer._fp8_weight()
        if recipe != "blockwise":
            scale = scale[:1] if recipe == "tensorwise" and scale.eq(scale[0]).all() else scale[:, None]
        yield f"{path}.weight", values[:, : layer.in_features]
        yield f"{path}.weight_scale", scale
        for name in ("input_scale", "bias"):
            if (tensor := getattr(layer, name)) is not None:
                yield f"{path}.{name}", tensor


def _manifest(layers: dict[str, Linear]) -> Manifest:
    saved, used_bytes, bf16_bytes = {}, 0, 0
    for path, layer in layers.items():
        problem, high_precision = layer._problem, layer.weight is not None
        saved[path] = SavedLayer(
            problem.recipe,
            problem.static,
            problem.precise,
            layer._mode,
            high_precision,
            layer._invariant,
            layer._only_16_bits,
        )
        if layer._dispatch.uses_fp8:
            plan = Plan(problem, layer._device, layer._mode, layer._invariant)
            used_bytes += plan.fp8_bytes + (plan.high_precision_bytes if high_precision else 0)
            bf16_bytes += plan.high_precision_bytes
    return Manifest(saved, used_bytes / bf16_bytes if bf16_bytes else None)


def _config(model: nn.Module) -> dict[str, Any]:
    """The model's own config, if it is from transformers or diffusers."""
    config = getattr(model, "config", None)
    if isinstance(config, Mapping) and hasattr(model, "to_json_string"):
        return dict(json.loads(model.to_json_string()))  # type: ignore[operator]
    if config is None or not hasattr(config, "to_json_string"):
        return {}
    own = {"architectures": [type(model).__name__], "dtype": str(model.dtype).removeprefix("torch.")}
    return dict(json.loads(config.to_json_string())) | own


def _quantization(model: nn.Module) -> dict[str, Any]:
    groups, ignored = defaultdict(list), []
    for path, layer in model.named_modules():
        if isinstance(layer, Linear):
            groups[layer._problem.recipe, layer._problem.static].append(path)
        elif isinstance(layer, nn.Linear):
            ignored.append(path)
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{number}": {"targets": paths if len(groups) > 1 else ["Linear"], **_group(*scheme)}
            for number, (scheme, paths) in enumerate(groups.items())
        },
        "ignore": ignored,
    }


def _group(recipe: str, static: bool) -> dict[str, Any]:
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    weights: dict[str, object] = {"strategy": "channel" if recipe == "rowwise" else "tensor"}
    inputs: dict[str, object] = {"strategy": "tensor" if static else "token"}
    if recipe == "blockwise":
        weights = {"strategy": "block", "block_structure": [GROUP, GROUP]}
        inputs = {"strategy": "group", "group_size": GROUP}
    return {
        "weights": {**fp8, **weights, "dynamic": False},
        "input_activations": {**fp8, **inputs, "dynamic": not static},
    }


def _flush(path: Path) -> None:
    """Syncs to disk. Otherwise a power cut after the rename could leave a folder of empty files."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
