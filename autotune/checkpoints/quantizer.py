"""`from_pretrained(..., quantization_config=autotune.QuantizationConfig())`, as a transformers quantizer."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.hub import cached_file
from transformers.utils.quantization_config import QuantizationConfigMixin

from autotune._errors import InputError
from autotune._resolve.dispatch_table import make_problem
from autotune.checkpoints import transformers_loader
from autotune.checkpoints.checkpoint import Checkpoint, fp8_keys
from autotune.checkpoints.fp8_experts import Fp8Experts
from autotune.checkpoints.fp8_layers import Fp8Layers
from autotune.checkpoints.matching import IN_16_BITS
from autotune.checkpoints.tensor_files import TensorFiles
from autotune.conversion import placement, sites
from autotune.conversion.experts import ExpertsConversion
from autotune.conversion.experts_sites import stacks_of
from autotune.conversion.options import Options, Selection
from autotune.conversion.plan import Plan, Weights, choose_weights, with_margins
from autotune.conversion.replacing import replace_layers
from autotune.conversion.save_pretrained import METHOD, SavingQuantizer
from autotune.conversion.sources import Source, source_of
from autotune.conversion.split_experts import split_experts
from autotune.conversion.summary import ExpertsSummary, Summary, model_bytes, summarize
from autotune.conversion.usage import Usage
from autotune.layers.fp8_tensor import Fp8Tensor, quantized
from autotune.models.configs import MODELOPT_FILE
from autotune.runtime.handle import DTYPES
from autotune.runtime.invariance import check_invariant


@register_quantization_config(METHOD)
class QuantizationConfig(QuantizationConfigMixin):
    """Has `from_pretrained` load a 16-bit or an FP8 checkpoint into tuned drop-in layers.

    The arguments are those of `convert`. An FP8 checkpoint has its own recipe, and says itself which layers
    are FP8.
    """

    def __init__(
        self,
        *,
        recipe: str = "rowwise",
        precise: bool | None = None,
        mode: Literal["graph", "eager"] | None = None,
        invariant: bool | None = None,
        filter: Callable[[str, nn.Linear], bool] | None = None,
        include: Collection[Literal["head", "router"]] = (),
        memory_budget: float | None = None,
        m: Iterable[int] | None = None,
        traffic: str | os.PathLike[str] | None = None,
        warm_up: bool = True,
        quant_method: str = METHOD,
    ) -> None:
        if quant_method != METHOD:  # transformers passes it when it builds a config from a dict
            raise InputError(f"quant_method must be {METHOD!r}, not {quant_method!r}")
        self.quant_method = quant_method  # type: ignore[assignment]
        self.recipe, self.precise, self.mode, self.invariant = recipe, precise, mode, invariant
        self.filter, self.include, self.memory_budget, self.warm_up = filter, include, memory_budget, warm_up
        self.m = Usage(m, traffic).named or None
        self.traffic = None if traffic is None else os.fspath(traffic)
        self._checked()
        transformers_loader.install(QuantizationConfig)

    def _checked(self) -> tuple[Options, Selection]:
        any_problem = make_problem(1, 1, self.recipe, False)
        if self.invariant:
            check_invariant(any_problem)
        usage = Usage(self.m, self.traffic)
        options = Options(
            self.precise, self.mode, self.invariant, self.memory_budget, self.warm_up, True, usage
        )
        return options, Selection(self.filter, self.include, None, None)

    def to_dict(self) -> dict[str, Any]:
        """Without the filter, which JSON cannot hold."""
        values = {name: value for name, value in vars(self).items() if name != "filter"}
        return values | {"include": [self.include] if isinstance(self.include, str) else list(self.include)}


@register_quantizer(METHOD)
class Quantizer(SavingQuantizer):
    """Layers load as `nn.Linear`, with an `Fp8Tensor` for a weight, and are replaced at the end."""

    summary: Summary

    def __init__(self, quantization_config: QuantizationConfig, **keywords: Any) -> None:
        # To transformers no checkpoint is quantized, since it is shown FP8 weights as 16-bit ones.
        super().__init__(quantization_config, **keywords | {"pre_quantized": False})
        self.stored_quantization: object = None  # the checkpoint's own config
        self._load: _Load | None = None

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype in DTYPES else torch.bfloat16

    def update_device_map(self, device_map: Any) -> Any:
        return (
            {"": torch.cuda.current_device()}
            if device_map is None and torch.cuda.is_available()
            else device_map
        )

    def _process_model_before_weight_loading(self, model: Any, **keywords: Any) -> None:
        assert isinstance(self.quantization_config, QuantizationConfig)
        checkpoint = _fp8_checkpoint(model, keywords.get("checkpoint_files"), self.stored_quantization)
        if checkpoint is not None and checkpoint.has_separate_experts:
            split_experts(model)
        self._load = _Load(model, self.quantization_config, checkpoint)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """Transformers sizes a device map by this."""
        size = self._load and self._load.element_size(param_name)
        return size or param.element_size()

    def prepare(self, model: Any, tensors: dict[str, Any], load_config: Any, on_disk: Any) -> dict[str, Any]:
        """See `transformers_loader`. Adapters come this way too, when the model is complete."""
        return tensors if self._load is None else self._load.prepare(model, tensors, load_config, on_disk)

    def param_needs_quantization(self, model: Any, param_name: str, **keywords: Any) -> bool:
        return self._load is not None and self._load.quantizes(param_name)

    def get_quantize_ops(self) -> ConversionOps:
        assert self._load is not None
        return _Quantize(self._load)

    def _process_model_after_weight_loading(self, model: Any, **keywords: Any) -> Any:
        load, self._load = self._load, None
        assert load is not None
        self.summary = load.finish(model)
        return model


class _Load:
    """What is known during one call of `from_pretrained`."""

    def __init__(self, model: Any, config: QuantizationConfig, checkpoint: Checkpoint | None) -> None:
        self._recipe, self._checkpoint = config.recipe, checkpoint
        self._options, selection = config._checked()
        self._to_disk: set[str] = set()
        self._shapes = {key: blank.shape for key, blank in model.named_parameters(remove_duplicate=False)}
        ties = {**model.all_tied_weights_keys, **{b: a for a, b in model.all_tied_weights_keys.items()}}
        self._left: dict[str, str] = {}
        self._blanks: dict[str, Source] = {}
        for paths in sites.linear_sites(model):
            path, layer = paths[0], model.get_submodule(paths[0])
            tie = ties.get(f"{path}.weight")
            reason = sites.why_fixed(model, paths) or (tie and f"its weight is tied to {tie}")
            if not reason and sites.dtype_of(layer) not in DTYPES:
                reason = f"its weight is {sites.dtype_of(layer)}, not bfloat16 or float16"
            if reason := selection.why_not(model, paths, layer, by_role=checkpoint is None) or reason:
                self._left[path] = reason
            else:
                self._blanks[path] = source_of(model, path)
        self._experts = ExpertsConversion(model, self._options)
        if checkpoint is not None and self._experts.sites:
            checkpoint.check_experts_stack(self._shapes)
        self._experts.select(model, selection, ties)
        self._stack_of = {key: path for path, site in self._experts.candidates.items() for key in site.keys}
        # The device map is made from the layers' sizes, so those are first judged for the current GPU.
        device = _device("cuda" if torch.cuda.is_available() else "cpu")
        self._plan(model, dict.fromkeys((*self._blanks, *self._experts.candidates), device))

    def _plan(self, model: Any, devices: dict[str, torch.device]) -> None:
        options, experts, self._plans = self._options, self._experts, {}
        for path, site in experts.candidates.items():
            recipe = self._recipe if self._checkpoint is None else "rowwise"  # until its own is known
            experts.plan(path, recipe, model.get_parameter(site.keys[0]).dtype, devices[path])
        for path, device in devices.items():
            if path not in self._blanks:
                continue
            problem = self._blanks[path].problem(self._recipe, bool(options.precise))
            mixes = options.usage.mixes(problem)
            self._plans[path] = Plan(problem, device, options.mode, bool(options.invariant), mixes)
        self._weights: dict[str, Weights] = {}
        if self._checkpoint is None:
            self._weights = choose_weights(self._plans, options.memory_budget)
            experts.choose_weights()

    def _planned(self, key: str) -> tuple[Plan | None, Weights]:
        """The plan of the layer whose weight this is, and what it keeps of a 16-bit checkpoint's."""
        if path := self._stack_of.get(key):
            return self._experts.plans.get(path), self._experts.weights.get(path, "bf16")
        path = key.removesuffix(".weight")
        return self._plans.get(path), self._weights.get(path, "bf16")

    def element_size(self, key: str) -> float | None:
        plan, weights = self._planned(key)
        if plan is None:
            return None
        if self._checkpoint is None:
            return {"fp8": 1, "bf16": 2, "both": 3}[weights]
        return self._options.bytes_per_weight if plan.has_fp8 and self._may_be_fp8(key) else None

    def _may_be_fp8(self, key: str) -> bool:
        """A layer that transformers renames is taken to be, and experts are if any are."""
        assert self._checkpoint is not None
        if key in self._stack_of:
            return any(".experts." in path for path in self._checkpoint.layers)
        return (
            key.removesuffix(".weight") in self._checkpoint.layers
            or key not in self._checkpoint.files.entries
        )

    def prepare(self, model: Any, tensors: dict[str, Any], load_config: Any, on_disk: Any) -> dict[str, Any]:
        if load_config.device_mesh is not None:
            raise InputError("autotune.QuantizationConfig cannot shard a layer: use a device_map instead")
        device_map = load_config.device_map or {"": "cpu"}
        places = {path: _place_of(f"{path}.weight", device_map) for path in self._blanks}
        self._left |= {path: sites.ON_DISK for path, place in places.items() if place == "disk"}
        for path, site in self._experts.candidates.items():
            places[path] = _place_of(site.keys[0], device_map)
            if any(_place_of(key, device_map) == "disk" for key in site.keys):
                self._experts.leave(path, sites.ON_DISK)
        # Accelerate runs the layers that it offloads to the host on the first GPU.
        first = next((place for place in device_map.values() if place not in ("cpu", "disk")), "cpu")
        self._plan(
            model,
            {
                p: _device(first if place == "cpu" else place)
                for p, place in places.items()
                if place != "disk"
            },
        )
        # Older transformers, such as 5.5, leaves a tied weight out of its index of what is on disk.
        for tied, key in model.all_tied_weights_keys.items():
            if on_disk and key in on_disk:
                on_disk.setdefault(tied, on_disk[key])
        if (checkpoint := self._checkpoint) is None:
            return tensors
        # Accelerate would read these from the checkpoint's files, without their scales.
        for key, entry in list((on_disk or {}).items()):
            if entry["weight_name"].removesuffix(".weight") in checkpoint.layers:
                del on_disk[key]
        known = model.state_dict()
        matrices = (
            key for key, blank in known.items() if blank.dim() in (2, 3) and blank.dtype is load_config.dtype
        )
        self._to_disk = {key for key in matrices if _place_of(key, device_map) == "disk"}
        keys = checkpoint.keys(known)
        for key in keys:
            holder, _, name = key.rpartition(".")
            if holder in checkpoint.layers and name not in ("weight", "bias") and key not in known:
                raise checkpoint.fault(f"the model's layers have no place for its {key}")
        read = partial(checkpoint.read, dtype=load_config.dtype)
        fp8 = set(fp8_keys(checkpoint.files))
        return {key: _Unread(partial(read, key)) if key in fp8 else tensors[key] for key in keys}

    def quantizes(self, key: str) -> bool:
        """Whether transformers must pass this tensor through `quantize`."""
        return key in self._to_disk or self._planned(key)[1] != "bf16"

    def quantize(self, key: str, weight: Tensor) -> Tensor:
        if key in self._to_disk:
            return weight.dequantize() if isinstance(weight, Fp8Tensor) else weight
        if not self.quantizes(key):
            return weight
        plan, weights = self._planned(key)
        assert plan is not None
        if weight.shape != self._shapes[key]:
            raise InputError(f"{key} is {list(weight.shape)}, and the model's is {list(self._shapes[key])}")
        return quantized(weight, plan.problem.recipe, keep=weights == "both")

    def finish(self, model: Any) -> Summary:
        source, bytes_before = partial(source_of, model), model_bytes(model, in_16_bits=True)
        for path in list(self._plans):
            if (dtype := sites.dtype_of(model.get_submodule(path))) not in DTYPES:
                self._left[path] = f"transformers keeps it in {dtype}"
            elif self._checkpoint is not None and not isinstance(source(path).weight, Fp8Tensor):
                self._left[path] = IN_16_BITS
        plans = {path: plan for path, plan in self._plans.items() if path not in self._left}
        experts = self._finish_experts(model)
        _dequantize_others(model, {*(f"{path}.weight" for path in plans), *self._planned_stacks()})
        if self._checkpoint is not None:
            devices = {path: placement.running_device(model.get_submodule(path)) for path in plans}
            layers = Fp8Layers(self._checkpoint, devices, source, self._options)
            return layers.install(model, self._left, experts, bytes_before, copy=False)
        plans = with_margins(plans, self._weights, self._options.memory_budget)
        fused = replace_layers(model, plans, self._weights, source, self._options)
        return summarize(model, plans, self._left, fused, bytes_before, self._options.memory_budget, experts)

    def _planned_stacks(self) -> list[str]:
        return [key for key, path in self._stack_of.items() if path in self._experts.plans]

    def _finish_experts(self, model: Any) -> tuple[ExpertsSummary, ...]:
        experts = self._experts
        for key in self._planned_stacks():
            if (dtype := model.get_parameter(key).dtype) not in DTYPES:
                experts.leave(self._stack_of[key], f"transformers keeps them in {dtype}")
        if self._checkpoint is None:
            experts.replace(model)
        else:
            Fp8Experts(
                self._checkpoint,
                experts,
                lambda path: stacks_of(model, experts.sites[path]),
                lambda path: placement.running_device(model.get_submodule(path)),
                self._options.memory_budget,
            ).install(model)
        return experts.summaries(model)


class _Quantize(ConversionOps):
    """Transformers calls this with each weight as soon as it is on its device."""

    def __init__(self, load: _Load) -> None:
        self._load = load

    def convert(self, input_dict: dict[str, Any], *args: Any, **keywords: Any) -> dict[str, Any]:
        found = {key: value[0] if isinstance(value, list) else value for key, value in input_dict.items()}
        return {key: self._load.quantize(key, weight) for key, weight in found.items()}


class _Unread:
    """Stands for a slice of a safetensors file, which transformers reads by indexing it."""

    def __init__(self, read: Callable[[], Tensor]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Tensor:
        return self._read().clone()[index]


def _fp8_checkpoint(model: Any, files: list[str] | None, quantization: object) -> Checkpoint | None:
    """None for a checkpoint in 16 bits or more."""
    paths = [Path(file) for file in files or () if file.endswith(".safetensors")]
    if not paths:
        if quantization is not None:
            raise InputError("autotune.QuantizationConfig reads a quantized checkpoint only from safetensors")
        return None
    folder = paths[0].parent
    if quantization is None:
        if not fp8_keys(TensorFiles(folder, paths)):
            return None
        if folder.parent.name == "snapshots":  # in the Hub's cache, which holds only the files asked for
            name = model.config.name_or_path
            cached_file(
                name, MODELOPT_FILE, revision=folder.name, _raise_exceptions_for_missing_entries=False
            )
    return Checkpoint(folder, paths, quantization)


def _place_of(key: str, device_map: dict[str, Any]) -> Any:
    while key and key not in device_map:
        key = key.rpartition(".")[0]
    return device_map.get(key, "cpu")


def _device(place: Any) -> torch.device:
    return torch.empty(0, device=place).device


def _dequantize_others(model: nn.Module, converted: Collection[str]) -> None:
    """An FP8 weight outside our layers would be dequantized at every use."""
    for key, parameter in model.named_parameters():
        if isinstance(parameter, Fp8Tensor) and key not in converted:
            plain = nn.Parameter(parameter.detach().dequantize(), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, plain)
