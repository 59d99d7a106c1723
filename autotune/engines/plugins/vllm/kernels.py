"""Our kernels as two of vLLM's own kernel classes. They run on the tensors that vLLM loaded."""

from __future__ import annotations

from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from autotune.engines.plugins.startup import Operands, ServedLayer
from autotune.engines.plugins.vllm import compat
from autotune.engines.plugins.vllm.loading import (
    Load,
    current_load,
    note_for_compile_cache,
    report_unfollowed_load,
)
from autotune.runtime.handle import DTYPES
from autotune.runtime.linear import linear
from autotune_kernels.problem import GROUP, Problem, cdiv
from autotune_kernels.reference import FP8

_refusing = ContextVar("refusing", default=False)

# A scale's group is (rows, columns), where -1 means all of them.
_PER_TENSOR, _PER_ROW, _PER_CHANNEL = (-1, -1), (1, -1), (-1, 1)


def problem_of(config: Any) -> Problem | None:
    """The layer that one of vLLM's kernel configs describes; None if it matches no recipe."""
    weights, inputs = config.weight_quant_key, config.activation_quant_key
    if config.out_dtype not in DTYPES or config.input_dtype != config.out_dtype:
        return None
    if any(key.dtype != FP8 or not key.symmetric or key.scale2 is not None for key in (weights, inputs)):
        return None
    n, k = map(int, config.weight_shape)
    if not n * k:
        return None
    layer = partial(Problem, n, k, dtype=DTYPES[config.out_dtype])
    weight_group, input_group = tuple(weights.scale.group_shape), tuple(inputs.scale.group_shape)
    if inputs.scale.static:
        return layer("tensorwise", static=True) if weight_group == input_group == _PER_TENSOR else None
    if weight_group == (GROUP, GROUP) and input_group == (1, GROUP):
        return layer("blockwise")
    # A scale for each token is at least as accurate as one for the whole input, and needs no pass over it.
    if weight_group in (_PER_TENSOR, _PER_ROW, _PER_CHANNEL) and input_group in (_PER_TENSOR, _PER_ROW):
        return layer("rowwise")
    return None


class _Kernel:
    """What the two classes share. It keeps no tensor, because vLLM may replace or reload any of them."""

    config: Any

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None  # `can_implement` refuses, so that the layer is counted with the reason

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        if _refusing.get():
            return False, "has handed the layer back"
        if (load := current_load()) is None:
            report_unfollowed_load()
            return False, "cannot follow this model loader"
        problem = problem_of(config)
        if problem is None:
            reason: str | None = "the quantization scheme matches no recipe"
        else:
            reason = load.why_decline(problem)
        note_for_compile_cache(problem, reason is None)
        if reason:
            load.decline(problem if problem and not problem.k % GROUP else None, reason)
        return reason is None, reason

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)  # type: ignore[call-arg]
        load, problem = current_load(), problem_of(config)
        assert load is not None and problem is not None
        self._problem, self._handle, self._dtype = problem, load.handle(problem), config.out_dtype
        self._stock: Any = None

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        """vLLM calls this again, outside any load, whenever it reloads the weights."""
        load = current_load()
        if load is not None and self._stock is None and (reason := self._why_hand_back(layer)):
            self._use_stock(load)
            load.decline(None, reason)
        if self._stock is not None:
            self._stock.process_weights_after_loading(layer)
            return
        self._prepare(layer)
        if load is not None:

            def operands() -> Operands:
                return Operands(*self._tensors(layer), compat.applied_bias(layer))

            load.serve(self, ServedLayer(self._problem, operands, partial(self._hand_back, load, layer)))

    def apply_weights(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None, **kwargs: Any) -> Tensor:
        if self._stock is not None:
            return self._stock.apply_weights(layer, x, bias, **kwargs)  # type: ignore[no-any-return]
        if x.dtype is not self._dtype:
            x = x.to(self._dtype)
        return linear(x, self._handle, *self._tensors(layer), bias)

    def _use_stock(self, load: Load) -> None:
        token = _refusing.set(True)
        try:
            self._stock = compat.stock_kernel(self.config, load.vllm_config)
        finally:
            _refusing.reset(token)

    def _hand_back(self, load: Load, layer: nn.Module) -> None:
        self._use_stock(load)
        self._stock.process_weights_after_loading(layer)
        note_for_compile_cache("handed back", getattr(layer, "prefix", ""))

    def _why_hand_back(self, layer: nn.Module) -> str | None:
        """What only the loaded layer shows."""
        if compat.reads_weight_itself(layer):
            return compat.READS_WEIGHT
        if getattr(layer, "input_scale_ub", None) is not None:
            return "the input's scale has an upper bound"
        return None if self._fits(layer) else "the weight or its scales are laid out in an unknown way"

    def _fits(self, layer: Any) -> bool:
        raise NotImplementedError

    def _prepare(self, layer: Any) -> None:
        """Changes the scales only in ways that vLLM's own kernels also accept."""
        raise NotImplementedError

    def _tensors(self, layer: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        """Views of the weight, its scales and the input's scale."""
        raise NotImplementedError


def _is_packed(weight: Tensor, problem: Problem) -> bool:
    right = weight.shape == (problem.n, problem.k) and weight.dtype == FP8
    return right and weight.is_contiguous() and not weight.data_ptr() % 16


class AutotuneFp8Kernel(_Kernel, compat.Fp8LinearKernel):  # type: ignore[misc]
    """Per-channel and per-tensor weights, which vLLM holds as a `[K, N]` view."""

    apply_scaled_mm = None  # abstract in vLLM, and only its own `apply_weights` calls it

    def _fits(self, layer: Any) -> bool:
        weight, scale, input_scale, _ = self._get_layer_params(layer)
        if not _is_packed(weight.t(), self._problem) or scale.numel() not in (1, self._problem.n):
            return False
        if not self._problem.static:
            return True
        return input_scale is not None and input_scale.numel() == 1 and bool(scale.min() == scale.max())

    def _prepare(self, layer: Any) -> None:
        _, scale, input_scale, _ = self._get_layer_params(layer)
        _, scale_name, input_scale_name, _ = self.layer_param_names
        if scale.numel() == 1:
            # A row, because MLA multiplies the `[K, N]` weight by it.
            compat.replace_parameter(
                layer, scale_name, scale.float().reshape(1, 1).repeat(1, self._problem.n)
            )
        elif scale.dtype != torch.float32 or not scale.is_contiguous():
            compat.replace_parameter(layer, scale_name, scale.float().contiguous())
        if self._problem.static and input_scale.dtype != torch.float32:
            compat.replace_parameter(layer, input_scale_name, input_scale.float())

    def _tensors(self, layer: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        weight, scale, input_scale, _ = self.layer_param_names
        static_scale = getattr(layer, input_scale).view(1) if self._problem.static else None
        return getattr(layer, weight).t(), getattr(layer, scale).view(-1), static_scale


class AutotuneFp8BlockKernel(_Kernel, compat.Fp8BlockLinearKernel):  # type: ignore[misc]
    """Weights with a scale for each 128x128 block, which vLLM holds as `[N, K]`."""

    apply_block_scaled_mm = None  # abstract in vLLM, and only its own `apply_weights` calls it
    _scale_name = "weight_scale"

    def _fits(self, layer: Any) -> bool:
        if getattr(layer, "weight_scale_inv", None) is not None:
            self._scale_name = "weight_scale_inv"  # despite the name, it multiplies too
        scale, problem = getattr(layer, self._scale_name), self._problem
        blocks = cdiv(problem.n, GROUP), problem.k // GROUP
        return _is_packed(layer.weight, problem) and scale.is_floating_point() and scale.shape == blocks

    def _prepare(self, layer: Any) -> None:
        compat.Fp8BlockLinearKernel.process_weights_after_loading(self, layer)
        scale = getattr(layer, self._scale_name)
        if scale.dtype != torch.float32 or not scale.is_contiguous():
            compat.replace_parameter(layer, self._scale_name, scale.float().contiguous())

    def _tensors(self, layer: Any) -> tuple[Tensor, Tensor, Tensor | None]:
        return layer.weight, getattr(layer, self._scale_name), None
