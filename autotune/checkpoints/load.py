"""What `autotune.load` does: it checks everything first, and then fills the model a tensor at a time."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn

from autotune._errors import InputError
from autotune._resolve.dispatch_table import make_problem
from autotune._resolve.sources import sources
from autotune.checkpoints.checkpoint import Checkpoint
from autotune.checkpoints.matching import match
from autotune.checkpoints.meta_buffers import computed_buffers
from autotune.conversion import sites
from autotune.conversion.gated_mlp import fuse_mlps
from autotune.conversion.options import Options
from autotune.conversion.plan import Plan, Weights, choose_weights
from autotune.conversion.summary import Summary, model_bytes, summarize
from autotune.layers.linear import Linear
from autotune.runtime.handle import DTYPES
from autotune.runtime.invariance import check_invariant


@torch.no_grad()
def load(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    precise: bool | None = None,
    mode: Literal["graph", "eager"] | None = None,
    invariant: bool | None = None,
    memory_budget: float | None = None,
    warm_up: bool = True,
) -> Summary:
    """Fills the model from an FP8 safetensors checkpoint, in place, and returns a summary to print.

    FP8 layers become `Linear`, with the checkpoint's own values and scales. `device` is where the model goes;
    a model built on the meta device needs one. The other arguments are those of `convert`. Left out, they
    are as they were when `save` wrote the folder, or else as `convert` has them.
    """
    options = Options(precise, mode, invariant, memory_budget, warm_up)
    checkpoint = Checkpoint(folder)
    sites.check_model(model)
    device = _target(model, device)
    found = match(model, checkpoint)
    buffers = computed_buffers(model, set(map(id, found.tensors.values())))
    plans = {name: _plan(model, name, checkpoint, device, options) for name in found.swaps}

    weights: dict[str, Weights] = {}
    budget = options.memory_budget
    if budget is None and checkpoint.manifest:
        budget = checkpoint.manifest.memory_budget
        weights = {name: "bf16" for name, layer in checkpoint.saved.items() if layer.only_16_bits}
    # A layer that was saved with its 16-bit weight, and has no use for FP8 here, needs no second copy.
    unrounded = {name for name, layer in checkpoint.saved.items() if layer.high_precision}
    undecided = {name: plan for name, plan in plans.items() if name not in weights}
    weights |= choose_weights(undecided, budget, plans.keys() - unrounded, unrounded)

    bytes_before = model_bytes(model)
    for buffer, value in buffers:
        _fill(buffer, value, device)
    for key, tensor in found.tensors.items():
        name = key.removesuffix(".weight")
        if name in checkpoint.layers:
            fp8 = checkpoint.fp8_weight(name, device or tensor.device)
            _fill(tensor, checkpoint.high_precision_weight(name, fp8, tensor.dtype), device)
        else:
            _fill(tensor, checkpoint.files.read(key), device)
    for name, plan in plans.items():
        # A model on the CPU may be moved to a GPU later, so it keeps the checkpoint's own FP8 values.
        in_transit = plan.gpu is None and not sources().disabled
        layer = _layer(checkpoint, name, plan, weights[name], in_transit)
        if options.warm_up:
            layer._warm_up()
        sites.swap(model, found.swaps[name], layer)
    if device is not None:
        model.to(device)
    fused = fuse_mlps(model, options.warm_up)
    by_path = {found.swaps[name][0]: plan for name, plan in plans.items()}
    return summarize(model, by_path, found.left, fused, bytes_before, budget)


def _target(model: nn.Module, device: str | torch.device | None) -> torch.device | None:
    if device is None:
        if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
            raise InputError("the model is on the meta device: say where it goes, as in device='cuda'")
        return None
    try:
        target = torch.empty(0, device=device).device  # this turns 'cuda' into 'cuda:0'
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"cannot use the device {device!r}: {error}") from None
    if target.type == "meta":
        raise InputError("the meta device holds no values, so nothing can be loaded onto it")
    return target


def _plan(
    model: nn.Module, name: str, checkpoint: Checkpoint, device: torch.device | None, options: Options
) -> Plan:
    old, stored, saved = model.get_submodule(name), checkpoint.layers[name], checkpoint.saved.get(name)
    if isinstance(old, Linear):
        dtype, old_device = old._dtype, old._device
    else:
        dtype, old_device = old.get_parameter("weight").dtype, old.get_parameter("weight").device
    precise = bool(saved and saved.precise) if options.precise is None else options.precise
    problem = make_problem(stored.n, stored.k, stored.recipe, precise, stored.input_scale is not None)
    problem = replace(problem, dtype=DTYPES[dtype], bias=old.bias is not None)
    invariant = bool(saved and saved.invariant) if options.invariant is None else bool(options.invariant)
    if invariant:
        check_invariant(problem)
    return Plan(problem, device or old_device, options.mode or (saved.mode if saved else None), invariant)


def _layer(checkpoint: Checkpoint, name: str, plan: Plan, weights: Weights, in_transit: bool) -> Linear:
    dtype = getattr(torch, plan.problem.dtype)
    fp8 = checkpoint.fp8_weight(name, plan.device)
    high_precision = checkpoint.high_precision_weight(name, fp8, dtype) if weights != "fp8" else None
    bias = checkpoint.files.read(f"{name}.bias").to(plan.device, dtype) if plan.problem.bias else None
    layer = plan.build(weights, high_precision, fp8, bias)
    if weights == "bf16" and not in_transit:
        layer.weight_fp8 = layer.weight_scale = None
        layer._finish_update()
    return layer


def _fill(tensor: Tensor, value: Tensor, device: torch.device | None) -> None:
    """The tensor stays the same object, so whatever is tied to it follows."""
    if device is None or tensor.device == device:
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(value)
        return
    moved = value.to(device, tensor.dtype, copy=True)
    if not tensor.is_meta:
        tensor.data = moved
        return
    if isinstance(tensor, nn.Parameter):
        moved = nn.Parameter(moved, tensor.requires_grad)
    vars(moved).update(vars(tensor))
    torch.utils.swap_tensors(tensor, moved)
