"""A `Linear` whose whole state is a `weight` and a `bias`, as that of `nn.Linear` is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from autotune.layers.callers import is_for_safetensors
from autotune.layers.fp8_tensor import Encoding, Fp8Tensor
from autotune.layers.linear import Linear
from autotune.layers.rounding import finish_writes
from autotune.layers.weight_copies import WeightCopies, frozen
from autotune.runtime.handle import DTYPES
from autotune_kernels.reference import FP8, Weight


class DropInLinear(Linear):
    """Its `weight` is an `Fp8Tensor` that holds every copy, or a plain tensor if it has no FP8 copy.

    The layer keeps no other reference to them, so other code can move, offload or replace the parameter.
    """

    @property
    def weight(self) -> Any:
        return self._parameters["weight"]

    @weight.setter
    def weight(self, weight: Tensor) -> None:
        self._set_weight(weight)

    @property
    def weight_fp8(self) -> Tensor | None:  # type: ignore[override]
        return getattr(self._parameters["weight"], "fp8_values", None)

    @property
    def weight_scale(self) -> Tensor | None:  # type: ignore[override]
        return getattr(self._parameters["weight"], "fp8_scale", None)

    def _high_precision_copy(self) -> Tensor | None:
        weight = self._parameters["weight"]
        return weight.high_precision if isinstance(weight, Fp8Tensor) else weight

    def _has_fp8_copy(self) -> bool:
        return isinstance(self._parameters["weight"], Fp8Tensor)

    def _fp8_weight(self) -> Weight:
        weight = self._parameters["weight"]
        if isinstance(weight, Fp8Tensor):
            return Weight(weight.fp8_values, weight.fp8_scale, self._buffers["input_scale"])
        return self._make_fp8_copy()

    def _hold(self, high_precision: Tensor | None, fp8: Weight | None) -> None:
        weight = high_precision
        if fp8 is not None:
            rounded = self._rounded or high_precision is None
            encoding = Encoding(self.in_features, self._problem.recipe, rounded)
            plain = None if high_precision is None else high_precision.data
            if plain is not None and high_precision is self.weight and self._dispatch.uses_bf16:
                plain = plain.clone()  # a write to the caller's tensor would not reach the FP8 copy
            weight = Fp8Tensor.of(fp8, plain, encoding, self._dtype)
        assert weight is not None
        self._parameters["weight"] = frozen(weight)
        self._finish_update()

    def _finish_update(self) -> None:
        self._watch = _FormWatch(self._parameters["weight"])
        finish_writes(self._device)

    def _follow_weight(self) -> None:
        """An `Fp8Tensor` keeps its own copies in step, so only another kind of weight needs new choices."""
        if self._watch is not None and self._watch.differs(self._parameters["weight"]):
            self._follow_move()

    def _place(self) -> tuple[torch.dtype, torch.device]:
        weight = self.weight
        return weight.dtype, weight.device

    def _bind(self, dtype: torch.dtype, device: torch.device, fallback: bool, fp8: bool = True) -> None:
        """A type that the kernels lack, such as FP32, runs as it does in `nn.Linear`."""
        super()._bind(dtype if dtype in DTYPES else torch.bfloat16, device, fallback, fp8 and dtype in DTYPES)
        self._take(self._dispatch, dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._follow_move()
        target = fn(torch.empty(0, dtype=self._dtype, device=self._device))
        fp8, kept = self._fp8_copy(), self._high_precision_copy()
        if target.dtype not in DTYPES:
            fp8, kept = None, self._high_precision_weight()
        with torch.no_grad():
            # Viewed as integers, the FP8 values and scales are moved but not cast by `.half()` and the like.
            if fp8 is not None:
                values, scale = fn(fp8.values.view(torch.uint8)), fn(fp8.scale.view(torch.int32))
                fp8 = Weight(values.view(FP8), scale.view(torch.float32))
            kept = None if kept is None else fn(kept)
            if self.bias is not None:
                self._parameters["bias"] = nn.Parameter(fn(self.bias), self.bias.requires_grad)
            if self.input_scale is not None:
                self._buffers["input_scale"] = fn(self.input_scale.view(torch.int32)).view(torch.float32)
        if (target.dtype, target.device) != (self._dtype, self._device):
            self._bind(target.dtype, target.device, self._fallback and kept is not None)
        self._hold(kept, fp8)
        self._keep_used_copies()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if isinstance(destination[prefix + "weight"], Fp8Tensor) and is_for_safetensors():
            destination[prefix + "weight"] = self._high_precision_weight().cpu()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """It also takes the state of a layer that is not a drop-in one."""
        values, scale = (state_dict.pop(prefix + name, None) for name in ("weight_fp8", "weight_scale"))
        if values is not None and scale is not None:
            encoding = Encoding(self.in_features, self._problem.recipe)
            kept = state_dict.get(prefix + "weight")
            state_dict[prefix + "weight"] = Fp8Tensor.of(Weight(values, scale), kept, encoding, self._dtype)
        super(WeightCopies, self)._load_from_state_dict(state_dict, prefix, *args)


class _FormWatch:
    """Notices that a weight has another type, device or set of copies. It keeps no tensor alive."""

    transposed: Tensor | None = None

    def __init__(self, weight: Tensor | None) -> None:
        self._form = getattr(weight, "form", None)

    def differs(self, weight: Tensor | None) -> bool:
        return bool(getattr(weight, "form", None) != self._form)
