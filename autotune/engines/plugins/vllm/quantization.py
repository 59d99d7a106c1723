"""`--quantization autotune`: quantizes a 16-bit checkpoint as it loads, and keeps 16 bits where FP8 loses."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autotune._errors import InputError
from autotune.conversion.plan import MAX_LOSS, Plan, choose_weights
from autotune.engines.plugins.startup import Operands, ServedLayer
from autotune.engines.plugins.vllm import compat
from autotune.engines.plugins.vllm.loading import (
    Load,
    current_load,
    note_for_compile_cache,
    report_unfollowed_load,
)
from autotune.models.roles import role_by_name
from autotune.runtime.handle import DTYPES
from autotune.runtime.linear import linear
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.problem import Problem
from autotune_kernels.reference import quantize_weight

NAME = "autotune"
_BUDGET_KEY = "autotune_memory_budget"
_ALWAYS_LOSES = "16 bits are faster at every M"
_LOSES = "FP8 alone would be slower than 16 bits at some M, and the budget has no room for both"


def memory_budget(vllm_config: Any) -> float | None:
    """The most that the quantized layers may take, as a share of their 16-bit size, if the user has said."""
    given = vllm_config.additional_config
    if not isinstance(given, dict) or _BUDGET_KEY not in given:
        return None
    budget = given[_BUDGET_KEY]
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not budget >= 0.5:
        raise InputError(f"{_BUDGET_KEY} must be a number, and at least 0.5 as FP8 alone is, not {budget!r}")
    return float(budget)


class AutotuneConfig(compat.QuantizationConfig):  # type: ignore[misc]
    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(DTYPES)

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # on a GPU without FP8, every layer stays in 16 bits

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> AutotuneConfig:
        raise InputError(
            "--quantization autotune is for a 16-bit checkpoint; for this one, AUTOTUNE_PLUGIN=1 is enough"
        )

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        """None leaves a layer as it is, as it does embeddings, the head and attention."""
        if isinstance(layer, compat.RoutedExperts):
            return None if (load := current_load()) is None else _experts_method(layer, load)
        if not isinstance(layer, compat.LinearBase):
            return None
        if (load := current_load()) is None:
            report_unfollowed_load()
            return compat.UnquantizedLinearMethod()
        return AutotuneLinearMethod(prefix, load)


def _experts_method(layer: nn.Module, load: Load) -> Any:
    """vLLM's own method that quantizes each channel, for experts that our kernels will then run."""
    describe = partial(compat.describe_experts, layer, "rowwise")
    problem, reason = load.judge_experts(partial(compat.why_experts_unservable, layer), describe)
    if problem is not None and reason is None:
        reason = _why_16_bits(problem, load)
    method = None if reason else compat.per_channel_method(layer)
    if method is None:
        load.decline_experts(problem, reason or "vLLM's settings rule out experts with per-channel scales")
    return method


def _why_16_bits(problem: ExpertsProblem, load: Load) -> str | None:
    """Experts are most of a model, so they never keep both copies."""
    best, fp8 = (load.experts_entries(problem, fallback=fallback) for fallback in (True, False))
    guesses = (one.choice.reason for one in best if one.choice.source == "default" and not one.configs)
    if not any(entry.configs for entry in best):
        return next(guesses, _ALWAYS_LOSES)
    if memory_budget(load.vllm_config) is not None:
        return None
    times = [(entry.choice.time_us, entry.choice.bf16_us) for entry in fp8]
    if any(ours and bf16 and ours > (1 + MAX_LOSS) * bf16 for ours, bf16 in times):
        return "FP8 would be slower than 16 bits at some M"
    return next(guesses, None)


class AutotuneLinearMethod(compat.LinearMethodBase):  # type: ignore[misc]
    def __init__(self, prefix: str, load: Load) -> None:
        self._prefix = prefix
        self._keeps_16_bits = False
        # Each weight is quantized as soon as it is read, so the 16-bit model is never whole on the GPU.
        # Random weights are not read, but made in place.
        self.uses_meta_device = load.vllm_config.load_config.load_format != "dummy"

    def create_weights(
        self,
        layer: nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        load = current_load()
        assert load is not None
        n, k = sum(output_partition_sizes), input_size_per_partition
        if not self._take(load, n, k, params_dtype):
            layer.quant_method = method = compat.UnquantizedLinearMethod()
            sizes = input_size_per_partition, output_partition_sizes, input_size, output_size
            method.create_weights(layer, *sizes, params_dtype, **attributes)
            return
        layer.input_size_per_partition = k  # type: ignore[assignment]
        data = torch.empty(n, k, dtype=params_dtype, device="meta" if self.uses_meta_device else None)
        loader = attributes.get("weight_loader")
        weight = compat.ModelWeightParameter(data=data, input_dim=1, output_dim=0, weight_loader=loader)
        layer.register_parameter("weight", weight)
        if self.uses_meta_device:
            compat.initialize_online_processing(layer)

    def _take(self, load: Load, n: int, k: int, dtype: torch.dtype) -> bool:
        """Whether the layer is to be quantized. If not, the load is told why."""
        memory_budget(load.vllm_config)  # a wrong one is refused before any weight is read
        if dtype not in DTYPES or not n * k or role_by_name(self._prefix):
            load.decline(None, "routers, heads and FP32 layers are not quantized")
            return False
        problem = Problem(n, k, dtype=DTYPES[dtype])
        plan = Plan(problem, load.device, load.mode, invariant=False)
        reason = load.why_decline(problem, own_weight=True)
        if reason is None and not plan.wins_in_fp8:
            reason = _ALWAYS_LOSES
        note_for_compile_cache(self._prefix, problem, reason is None)
        if reason:
            load.decline(problem, reason)
            return False
        self._problem, self._handle, self._dtype = problem, load.handle(problem), dtype
        self._name = f"{len(load.plans)}:{self._prefix}"  # some models give their layers no prefix
        load.plans[self._name] = next((known for known in load.plans.values() if known == plan), plan)
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        """vLLM calls this as each weight arrives, once more when all have, and again after a reload."""
        matrix = layer.weight.data
        if matrix.dtype not in DTYPES:
            return
        if (load := current_load()) is not None:
            if load.weights is None:
                load.weights = choose_weights(load.plans, memory_budget(load.vllm_config))
                note_for_compile_cache(sorted(load.weights.items()))
            if (is_read := compat.reads_weight_itself(layer)) or load.weights[self._name] == "bf16":
                layer.quant_method = compat.UnquantizedLinearMethod()
                load.decline(None if is_read else self._problem, compat.READS_WEIGHT if is_read else _LOSES)
                return
            self._keeps_16_bits = load.weights[self._name] == "both"

            def operands() -> Operands:
                return self._operands(layer, compat.applied_bias(layer))

            load.serve(self, ServedLayer(self._problem, operands, hand_back=None))
        values, scale, _ = quantize_weight(matrix, self._problem.recipe)
        if self._keeps_16_bits:
            compat.replace_parameter(layer, "weight_16_bits", matrix.clone())
        compat.replace_parameter(layer, "weight_scale", scale)
        compat.replace_parameter(layer, "weight", values)

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dtype is not self._dtype:
            x = x.to(self._dtype)
        return linear(x, self._handle, *self._operands(layer, bias))

    def _operands(self, layer: Any, bias: Tensor | None) -> Operands:
        high_precision = layer.weight_16_bits if self._keeps_16_bits else None
        return Operands(layer.weight, layer.weight_scale, None, bias, high_precision)
