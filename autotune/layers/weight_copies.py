"""The state of a `Linear`: its copies of the weight, kept in step through moves, loads and edits."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from autotune._errors import AutotuneError, AutotuneWarning, InputError
from autotune._resolve.dispatch_table import make_problem
from autotune.layers.dispatch import upgrade
from autotune.runtime.dispatch import Dispatch, pin
from autotune.runtime.handle import DTYPES, Handle, Range, parse_handle, with_dtype
from autotune.runtime.linear import call_before_use
from autotune.runtime.producers import static_scale
from autotune_kernels.internals import write_count
from autotune_kernels.problem import Problem
from autotune_kernels.reference import FP8, Weight, dequantize_weight, quantize_weight

_BF16_AT_EVERY_M = ((Range(None, (), prefers_bf16=True),),)


class Policy(NamedTuple):
    """Which choices a layer may take. Without `fallback` it runs FP8 wherever it can."""

    mode: str | None
    invariant: bool
    fallback: bool
    only_16_bits: bool = False


class WeightCopies(nn.Module):
    """Holds the copies that the bound choices use. `Linear` adds the forward pass."""

    weight: nn.Parameter | None
    bias: nn.Parameter | None
    weight_fp8: Tensor | None
    weight_scale: Tensor | None
    input_scale: Tensor | None
    out_features: int
    in_features: int
    _problem: Problem
    _mode: str | None
    _fallback: bool
    _invariant: bool
    _only_16_bits: bool = False
    _dispatch: Dispatch
    _dtype: torch.dtype
    _device: torch.device
    _watch: _WriteWatch | None = None  # on `weight`, while the layer has both copies

    @classmethod
    def _build(
        cls,
        problem: Problem,
        policy: Policy,
        high_precision: Tensor | None,
        fp8: Weight | None,
        bias: Tensor | None,
        input_scale: float | Tensor | None = None,
    ) -> Self:
        """A layer from either copy of its weight, or both. It holds the very tensors, and copies the bias."""
        device = high_precision.device if fp8 is None else fp8.values.device  # type: ignore[union-attr]
        layer = cls()
        layer.out_features, layer.in_features = problem.n, problem.k
        layer._problem = make_problem(problem.n, problem.k, problem.recipe, problem.precise, problem.static)
        layer._mode, layer._invariant, layer._fallback, layer._only_16_bits = policy
        layer.register_buffer("weight_fp8", None)
        layer.register_buffer("weight_scale", None)
        if (input_scale := input_scale if fp8 is None else fp8.input_scale) is not None:
            input_scale = static_scale(input_scale, torch.device("cpu")).to(device)
        layer.register_buffer("input_scale", input_scale)
        layer.register_parameter("bias", None if bias is None else _frozen(bias.clone()))
        if fp8 is None:
            layer._set_weight(high_precision)
            return layer
        layer._bind(getattr(torch, problem.dtype), device, policy.fallback)
        layer._store_weight(high_precision)
        layer.weight_fp8, layer.weight_scale = fp8.values, fp8.scale
        layer._finish_update()
        return layer

    def _high_precision_weight(self) -> Tensor:
        weight = self._parameters["weight"]
        return (
            dequantize_weight(self._fp8_weight(), self.in_features).to(self._dtype)
            if weight is None
            else weight
        )

    def _fp8_weight(self) -> Weight:
        values, scale = self._buffers["weight_fp8"], self._buffers["weight_scale"]
        if values is None or scale is None:
            if self._is_capturing():
                raise AutotuneError(
                    "this layer has no FP8 weight yet: run the FP8 choice once before capturing"
                )
            values, scale, _ = quantize_weight(self._high_precision_weight(), self._problem.recipe)
            self.weight_fp8, self.weight_scale = values, scale
            self._finish_update()
        return Weight(values, scale, self._buffers["input_scale"])

    def _follow_weight(self) -> None:
        """Requantizes if the 16-bit weight was written to. It does so in place, so captured graphs see it."""
        weight = self._parameters["weight"]
        if self._watch is None or not self._watch.differs(weight):
            return
        wanted = self._dtype, self._device, (self.out_features, self.in_features)
        if weight is None or (weight.dtype, weight.device, weight.shape) != wanted:
            raise AutotuneError(
                "this layer's weight has changed its type, device or shape behind its back: "
                "assign the new one to layer.weight, or move the layer with .to()"
            )
        if self._is_capturing():
            raise AutotuneError("this layer's weight was written to: call the layer once before capturing")
        values, scale, _ = self._fp8_weight()
        with torch.inference_mode(values.is_inference()), torch.no_grad():
            fresh = quantize_weight(weight, self._problem.recipe)
            values.copy_(fresh.values)
            scale.copy_(fresh.scale)
        self._finish_update()

    def _is_capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _finish_update(self) -> None:
        """Called after every change that leaves the two copies in agreement, to watch for the next write."""
        weight, values = self._parameters["weight"], self._buffers["weight_fp8"]
        self._watch = None
        if weight is not None and values is not None:
            self._parameters["weight"] = weight = _watchable(weight)
            self._watch = _WriteWatch(weight)
            call_before_use(values, self._follow_weight)
        # A dependent launch may read the weight before earlier kernels, which write it, have finished.
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _set_weight(self, weight: object) -> None:
        """Takes a new 16-bit weight, and keeps the copies of it that the choices use."""
        if not isinstance(weight, Tensor):
            raise InputError(f"the weight must be a tensor, not {type(weight).__name__}")
        if weight.shape != (self.out_features, self.in_features):
            raise InputError(
                f"the weight must be {self.out_features}x{self.in_features}, not {list(weight.shape)}"
            )
        self._bind(weight.dtype, weight.device, self._fallback)
        # The kernels would read a bias of another type, or on another device, as if it were right.
        if self.bias is not None and (self.bias.dtype, self.bias.device) != (self._dtype, self._device):
            self._parameters["bias"] = _frozen(self.bias.to(self._device, self._dtype))
        if self.input_scale is not None:
            self._buffers["input_scale"] = self.input_scale.to(self._device)
        self._store_weight(weight)
        self.weight_fp8 = self.weight_scale = None
        self._keep_used_copies()

    def _store_weight(self, weight: Tensor | None) -> None:
        """Sets the 16-bit copy alone, whereas assigning to `weight` also renews the FP8 one."""
        self._parameters["weight"] = None if weight is None else _frozen(weight)

    def _keep_used_copies(self) -> None:
        if self._dispatch.uses_fp8:
            self._fp8_weight()
        if not self._dispatch.uses_bf16:
            self._store_weight(None)
        self._finish_update()

    def _bind(self, dtype: torch.dtype, device: torch.device, fallback: bool) -> None:
        """Looks up the layer's choices for this dtype and device."""
        handle = Handle(with_dtype(self._problem, dtype), self._mode, self._invariant)
        if self._only_16_bits:
            handle = replace(pin(handle, device, fallback), tables=_BF16_AT_EVERY_M)
        self._dispatch = Dispatch(handle, device, self.bias is not None, fallback)
        if self._invariant and self._dispatch.uses_bf16 and device.type == "cuda":
            message = "no FP8 kernel runs here, so an invariant layer runs a row at a time, which is slow"
            warnings.warn(message, AutotuneWarning, stacklevel=1)
        self._dtype, self._device = dtype, device

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._set_weight(value)
        elif name == "bias":
            if value is not None and value.shape != (self.out_features,):
                raise InputError(f"the bias must be [{self.out_features}], not {list(value.shape)}")
            bias = None if value is None else _frozen(value.to(self._device, self._dtype, copy=True))
            self._parameters["bias"] = bias
            self._bind(self._dtype, self._device, self._fallback and self.weight is not None)
            if self._dispatch.uses_fp8:
                self._fp8_weight()  # the choices may be new, and a traced call cannot make this copy
        elif name == "input_scale":
            # Kernels get only its address, so a wrong dtype or device has to be corrected here.
            if (value is None) != (self.input_scale is None):
                raise InputError(
                    "a layer is static or not from when it is built: see from_linear's input_scale"
                )
            self._buffers[name] = None if value is None else static_scale(value, self._device)
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._follow_weight()
        target = fn(torch.empty(0, dtype=self._dtype, device=self._device))
        if (target.dtype, target.device) != (self._dtype, self._device):
            self._bind(target.dtype, target.device, self._fallback and self.weight is not None)
        # Viewed as integers, the FP8 values and scales are moved but not cast by `.half()` and the like.
        self._view_buffers(torch.uint8, torch.int32)
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._view_buffers(FP8, torch.float32)
        self._keep_used_copies()
        return self

    def _view_buffers(self, values_dtype: torch.dtype, scale_dtype: torch.dtype) -> None:
        if self.weight_fp8 is not None and self.weight_scale is not None:
            self.weight_fp8 = self.weight_fp8.view(values_dtype)
            self.weight_scale = self.weight_scale.view(scale_dtype)
        if self.input_scale is not None:
            self._buffers["input_scale"] = self.input_scale.view(scale_dtype)

    def __getstate__(self) -> dict[str, Any]:
        self._follow_weight()
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_watch", None)
        state["_handle"] = state.pop("_dispatch").handle
        # `pickle` cannot read an FP8 tensor back, so the values are stored as bytes.
        if self.weight_fp8 is not None:
            state["_buffers"] = self._buffers | {"weight_fp8": self.weight_fp8.view(torch.uint8)}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_handle" not in state:
            upgrade(state)
        handle = state.pop("_handle")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._view_buffers(FP8, torch.float32)
        # `torch.load` may have mapped the tensors to another device, or run on another kind of GPU.
        self._device = next(t.device for t in (self.weight, self.weight_fp8) if t is not None)
        fallback = self._fallback and self.weight is not None
        if self._only_16_bits:
            self._bind(self._dtype, self._device, fallback)
        else:
            self._dispatch = Dispatch(parse_handle(handle), self._device, self.bias is not None, fallback)
        if self._dispatch.uses_fp8:
            self._fp8_weight()
        self._finish_update()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._follow_weight()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._follow_weight()  # the state may hold nothing for this layer
        # A 16-bit weight, as `nn.Linear` saves it, gives both copies. They are written in place, so that
        # graphs which were captured before see them.
        weight = state_dict.get(prefix + "weight")
        if weight is not None and weight.shape == (self.out_features, self.in_features):
            saved = state_dict.pop(prefix + "weight_fp8", None), state_dict.pop(prefix + "weight_scale", None)
            if self.weight_fp8 is not None:
                values, scale, _ = self._fp8_copy_of(weight.detach().to(self._device), *saved)
                state_dict[prefix + "weight_fp8"], state_dict[prefix + "weight_scale"] = values, scale
            if self.weight is None:
                del state_dict[prefix + "weight"]
        elif weight is None and self.weight is not None and prefix + "weight_fp8" in state_dict:
            raise AutotuneError(
                f"{prefix}weight is missing: an FP8-only state needs a layer with fallback=False"
            )
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._finish_update()

    def _fp8_copy_of(self, weight: Tensor, values: Tensor | None, scale: Tensor | None) -> Weight:
        """Quantizes `weight`, unless it is the given FP8 copy dequantized: a checkpoint keeps its scales."""
        own = self._fp8_weight()
        if values is not None and scale is not None:
            saved = Weight(values.to(self._device), scale.to(self._device))
            fits = (values.shape, scale.shape) == (own.values.shape, own.scale.shape)
            if fits and torch.equal(dequantize_weight(saved, self.in_features).to(weight.dtype), weight):
                return saved
        return quantize_weight(weight, self._problem.recipe)

    def extra_repr(self) -> str:
        held = {"fp8": self.weight_fp8, DTYPES[self._dtype]: self.weight}
        copies = "+".join(name for name, weight in held.items() if weight is not None)
        invariant = ", invariant=True" if self._invariant else ""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, recipe={self._problem.recipe}, weights={copies}{invariant}"
        )


class _WriteWatch:
    """Notices a write to a weight without reading its values.

    Torch's version counter shows a write in place, and the address shows `weight.data = other`.
    """

    __slots__ = ("_address", "_memory", "_weight", "_writes")

    def __init__(self, weight: Tensor) -> None:
        self._weight, self._writes, self._address = weight, write_count(weight), weight.data_ptr()
        self._memory = weight.untyped_storage()  # kept, so that a later weight cannot get the same address

    def differs(self, weight: Tensor | None) -> bool:
        return (
            weight is not self._weight
            or write_count(weight) != self._writes
            or weight.data_ptr() != self._address
        )


def _watchable(weight: nn.Parameter) -> nn.Parameter:
    """A tensor made in inference mode counts no writes, so this gives an ordinary one on its memory."""
    with suppress(RuntimeError):  # it has no counter
        if write_count(weight) >= 0 and not weight.is_inference():
            return weight
    with torch.inference_mode(False):
        alias = torch.empty(0, dtype=weight.dtype, device=weight.device)
        alias.set_(weight.untyped_storage(), weight.storage_offset(), weight.shape, weight.stride())
        return nn.Parameter(alias, requires_grad=False)


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)
