"""The state of a `Linear`: its copies of the weight, kept in step through moves, loads and edits."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from autotune._errors import AutotuneError, AutotuneWarning, InputError
from autotune._resolve.dispatch_table import make_problem
from autotune.layers.dispatch import Dispatch
from autotune.layers.quantized_input import static_scale
from autotune.layers.weight_watch import WeightWatch, watchable
from autotune_kernels.problem import Problem
from autotune_kernels.reference import FP8, Weight, dequantize_weight, quantize_weight

DTYPES: dict[torch.dtype, Literal["bfloat16", "float16"]] = {
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
}

WATCHED: WeakValueDictionary[int, WeightCopies] = WeakValueDictionary()
"""The layers with both copies, by the `id` of their FP8 values: a compiled graph hands on only tensors."""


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
    _watch: WeightWatch | None = None  # on `weight`, while there are both copies

    @classmethod
    def _from_copies(
        cls,
        problem: Problem,
        mode: str | None,
        invariant: bool,
        fp8: Weight,
        wide: Tensor | None,
        bias: Tensor | None,
    ) -> Self:
        """A layer that holds these very tensors. With no 16-bit `wide` weight, it runs FP8 at every M."""
        where = fp8.values.device
        plain = make_problem(problem.n, problem.k, problem.recipe, problem.precise, problem.static)
        layer = cls._without_weight(plain, mode, wide is not None, invariant, bias, fp8.input_scale, where)
        layer._bind(getattr(torch, problem.dtype), where, layer._fallback)
        layer._parameters["weight"] = None if wide is None else _frozen(wide)
        layer.weight_fp8, layer.weight_scale = fp8.values, fp8.scale
        layer._settle()
        return layer

    @classmethod
    def _without_weight(
        cls,
        problem: Problem,
        mode: str | None,
        fallback: bool,
        invariant: bool,
        bias: Tensor | None,
        input_scale: float | Tensor | None,
        where: torch.device,
    ) -> Self:
        layer = cls()
        layer.out_features, layer.in_features = problem.n, problem.k
        layer._problem, layer._mode, layer._fallback, layer._invariant = problem, mode, fallback, invariant
        layer.register_buffer("weight_fp8", None)
        layer.register_buffer("weight_scale", None)
        if input_scale is not None:
            input_scale = static_scale(input_scale, torch.device("cpu")).to(where)
        layer.register_buffer("input_scale", input_scale)
        layer.register_parameter("bias", None if bias is None else _frozen(bias.clone()))
        return layer

    def _wide_weight(self) -> Tensor:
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
            values, scale, _ = quantize_weight(self._wide_weight(), self._problem.recipe)
            self.weight_fp8, self.weight_scale = values, scale
            self._settle()
        return Weight(values, scale, self._buffers["input_scale"])

    def _follow_weight(self) -> None:
        """Renews the FP8 copy if the 16-bit one was written to: in place, for the sake of captured graphs."""
        weight = self._parameters["weight"]
        if self._watch is None or not self._watch.differs(weight):
            return
        wanted = self._dtype, self._where, (self.out_features, self.in_features)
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
        self._settle()

    def _is_capturing(self) -> bool:
        return self._where.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _settle(self) -> None:
        """Ends every change to the copies, which agree from here on."""
        weight, values = self._parameters["weight"], self._buffers["weight_fp8"]
        self._watch = None
        if weight is not None and values is not None:
            self._parameters["weight"] = weight = watchable(weight)
            self._watch = WeightWatch(weight)
            WATCHED[id(values)] = self
        # A dependent launch reads the weight before the kernels ahead of it have finished.
        if self._where.type == "cuda":
            torch.cuda.current_stream(self._where).synchronize()

    def _adopt(self, weight: Tensor) -> None:
        """Takes a new 16-bit weight, and keeps the copies of it that the choices use."""
        if not isinstance(weight, Tensor):
            raise InputError(f"the weight must be a tensor, not {type(weight).__name__}")
        if weight.shape != (self.out_features, self.in_features):
            raise InputError(
                f"the weight must be {self.out_features}x{self.in_features}, not {list(weight.shape)}"
            )
        self._bind(weight.dtype, weight.device, self._fallback)
        # The kernels would read a bias of another type, or on another device, as if it were right.
        if self.bias is not None and (self.bias.dtype, self.bias.device) != (self._dtype, self._where):
            self._parameters["bias"] = _frozen(self.bias.to(self._where, self._dtype))
        if self.input_scale is not None:
            self._buffers["input_scale"] = self.input_scale.to(self._where)
        self._parameters["weight"] = _frozen(weight)
        self.weight_fp8 = self.weight_scale = None
        self._keep_used_copies()

    def _keep_used_copies(self) -> None:
        if self._dispatch.uses_fp8:
            self._fp8_weight()
        if not self._dispatch.uses_bf16:
            self._parameters["weight"] = None
        self._settle()

    def _bind(self, dtype: torch.dtype, where: torch.device, fallback: bool) -> None:
        if dtype not in DTYPES:
            raise InputError(f"autotune.Linear works in bfloat16 or float16, not {dtype}")
        problem = replace(self._problem, dtype=DTYPES[dtype], bias=self.bias is not None)
        self._dispatch = Dispatch(problem, where, self._mode, fallback, self._invariant)
        if self._invariant and self._dispatch.uses_bf16 and where.type == "cuda":
            message = "no FP8 kernel runs here, so an invariant layer runs a row at a time, which is slow"
            warnings.warn(message, AutotuneWarning, stacklevel=1)
        self._dtype, self._where = dtype, where

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._adopt(value)
        elif name == "bias":
            if value is not None and value.shape != (self.out_features,):
                raise InputError(f"the bias must be [{self.out_features}], not {list(value.shape)}")
            bias = None if value is None else _frozen(value.to(self._where, self._dtype, copy=True))
            self._parameters["bias"] = bias
            self._bind(self._dtype, self._where, self._fallback and self.weight is not None)
        elif name == "input_scale":
            # Kernels are handed its bare address, so nothing later would notice another type or device.
            if (value is None) != (self.input_scale is None):
                raise InputError(
                    "a layer is static or not from when it is built: see from_linear's input_scale"
                )
            self._buffers[name] = None if value is None else static_scale(value, self._where)
        else:
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._follow_weight()
        target = fn(torch.empty(0, dtype=self._dtype, device=self._where))
        if (target.dtype, target.device) != (self._dtype, self._where):
            self._bind(target.dtype, target.device, self._fallback and self.weight is not None)
        # As integers, the FP8 values and their scales move with the layer but escape `.half()` and the like.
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
        # `pickle` cannot read an FP8 tensor back, so the values travel as bytes.
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_watch", None)
        if self.weight_fp8 is not None:
            state["_buffers"] = self._buffers | {"weight_fp8": self.weight_fp8.view(torch.uint8)}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._view_buffers(FP8, torch.float32)
        self._settle()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._follow_weight()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._follow_weight()  # the state may hold nothing for this layer
        # A 16-bit weight, as `nn.Linear` saves it, gives both copies. They are written in place, for the
        # sake of graphs that were captured before.
        weight = state_dict.get(prefix + "weight")
        if weight is not None and weight.shape == (self.out_features, self.in_features):
            saved = state_dict.pop(prefix + "weight_fp8", None), state_dict.pop(prefix + "weight_scale", None)
            if self.weight_fp8 is not None:
                values, scale, _ = self._fp8_copy_of(weight.detach().to(self._where), *saved)
                state_dict[prefix + "weight_fp8"], state_dict[prefix + "weight_scale"] = values, scale
            if self.weight is None:
                del state_dict[prefix + "weight"]
        elif weight is None and self.weight is not None and prefix + "weight_fp8" in state_dict:
            raise AutotuneError(
                f"{prefix}weight is missing: an FP8-only state needs a layer with fallback=False"
            )
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._settle()

    def _fp8_copy_of(self, weight: Tensor, values: Tensor | None, scale: Tensor | None) -> Weight:
        """The saved copy if `weight` was dequantized from it, so that a checkpoint's own scales survive."""
        own = self._fp8_weight()
        if values is not None and scale is not None:
            saved = Weight(values.to(self._where), scale.to(self._where))
            fits = (values.shape, scale.shape) == (own.values.shape, own.scale.shape)
            if fits and torch.equal(dequantize_weight(saved, self.in_features).to(weight.dtype), weight):
                return saved
        return quantize_weight(weight, self._problem.recipe)

    def extra_repr(self) -> str:
        copies = ["fp8"] * (self.weight_fp8 is not None) + [DTYPES[self._dtype]] * (self.weight is not None)
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, recipe={self._problem.recipe}, weights={'+'.join(copies)}"
        ) + ", invariant=True" * self._invariant


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)
