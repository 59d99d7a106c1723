"""The state of a `Linear`: its copies of the weight, kept in step through moves, loads and edits."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from autotune._errors import AutotuneError, AutotuneWarning, InputError
from autotune._resolve.dispatch_table import make_problem
from autotune.layers.callers import is_called_from, is_saving_checkpoint, weight_reader
from autotune.layers.dispatch import upgrade
from autotune.layers.fp8_tensor import Encoding, Fp8Tensor, whole
from autotune.layers.rounding import dequantize, finish_writes, requantize, write_in_place
from autotune.layers.write_watch import AbsenceWatch, WatchedParameter, WriteWatch, watchable
from autotune.runtime.dispatch import Dispatch, pin
from autotune.runtime.handle import DTYPES, Handle, Range, parse_handle, with_dtype
from autotune.runtime.linear import call_before_use
from autotune.runtime.producers import static_scale
from autotune_kernels.problem import Problem
from autotune_kernels.reference import FP8, Weight, quantize_weight

_FP8_STATE = ("weight_fp8", "weight_scale", "input_scale")
_NO_WEIGHT = (
    "this layer holds only FP8, so it has no weight to swap or parametrize: convert with drop_in=True"
)
_BF16_AT_EVERY_M = ((Range(None, ()),),)


class Policy(NamedTuple):
    """Which choices a layer may take. Without `fallback` it runs FP8 wherever it can."""

    mode: str | None
    invariant: bool
    fallback: bool
    only_16_bits: bool = False
    margin: bool = True
    """Whether an eager call gets BF16 where FP8 lacks only the margin for other CPUs."""


class Watch(Protocol):
    transposed: Tensor | None
    """A view of the weight, if it keeps one. It is right until `differs` says otherwise."""

    def differs(self, weight: Tensor | None) -> bool: ...


class WeightCopies(nn.Linear):
    """Holds the copies that the bound choices use. `Linear` adds the forward pass."""

    bias: nn.Parameter | None  # type: ignore[assignment]
    weight_fp8: Tensor | None
    weight_scale: Tensor | None
    input_scale: Tensor | None
    _problem: Problem
    _mode: str | None
    _fallback: bool
    _invariant: bool
    _only_16_bits: bool = False
    _margin: bool = True
    _rounded: bool = False  # whether the 16-bit copy was made from the FP8 one
    _dispatch: Dispatch
    _dtype: torch.dtype
    _device: torch.device
    _expected: tuple[int, torch.dtype, torch.device, str]
    """K, the dtype, the device and autocast's name for it. One attribute costs a call less than four."""
    _watch: Watch | None = None  # on `weight`, while the layer has an FP8 copy
    _is_hf_initialized = True  # or transformers would give it random values inside a model that it builds

    def __init__(self) -> None:
        nn.Module.__init__(self)
        self._parameters.update(weight=None, bias=None)
        self._buffers.update(dict.fromkeys(_FP8_STATE))

    @classmethod
    def _build(
        cls,
        problem: Problem,
        policy: Policy,
        weight: Tensor,
        bias: Tensor | None,
        input_scale: float | Tensor | None = None,
    ) -> Self:
        """A layer that shares `weight` and copies `bias`. Of an `Fp8Tensor` it keeps the FP8 values."""
        layer = cls()
        layer.out_features, layer.in_features = problem.n, problem.k
        layer._problem = make_problem(problem.n, problem.k, problem.recipe, problem.precise, problem.static)
        layer._mode, layer._invariant, layer._fallback, layer._only_16_bits, layer._margin = policy
        if input_scale is not None:
            input_scale = static_scale(input_scale, torch.device("cpu")).to(weight.device)
        layer.register_buffer("input_scale", input_scale)
        layer.register_parameter("bias", None if bias is None else frozen(bias.clone()))
        layer._set_weight(weight)
        return layer

    @property
    def weight(self) -> Any:
        """The 16-bit copy, or None. A library such as peft needs a tensor, and gets one on the FP8 copy."""
        weight = self._parameters["weight"]
        if weight is not None or torch.compiler.is_compiling() or not (reader := weight_reader()):
            return weight
        if reader == "torch":
            raise AutotuneError(_NO_WEIGHT)
        encoding = Encoding(self.in_features, self._problem.recipe)
        stand_in: Any = frozen(Fp8Tensor.of(self._fp8_weight(), None, encoding, self._dtype))
        stand_in.on_assignment = self._set_weight
        return stand_in

    @weight.setter
    def weight(self, weight: Tensor) -> None:
        self._set_weight(weight)

    def reset_parameters(self) -> None:
        fresh = nn.Linear(
            self.in_features, self.out_features, self.bias is not None, self._device, self._dtype
        )
        self.weight, self.bias = fresh.weight, fresh.bias

    def _high_precision_copy(self) -> Tensor | None:
        return self._parameters["weight"]

    def _has_fp8_copy(self) -> bool:
        return self._buffers["weight_fp8"] is not None

    def _fp8_copy(self) -> Weight | None:
        return self._fp8_weight() if self._has_fp8_copy() else None

    def _hold(self, high_precision: Tensor | None, fp8: Weight | None) -> None:
        """Takes these two copies, which agree, in place of its own."""
        if high_precision is not self._parameters["weight"]:
            self._parameters["weight"] = None if high_precision is None else frozen(high_precision)
        self.weight_fp8, self.weight_scale = (None, None) if fp8 is None else fp8[:2]
        self._finish_update()

    def _high_precision_weight(self) -> Tensor:
        weight = self._high_precision_copy()
        return dequantize(self._fp8_weight(), self.in_features, self._dtype) if weight is None else weight

    def _fp8_weight(self) -> Weight:
        buffers = self._buffers
        values, scale = buffers["weight_fp8"], buffers["weight_scale"]
        if values is None or scale is None:
            return self._make_fp8_copy()
        # This is `Weight(...)` without the call of a Python function, which shows in the host's time.
        return tuple.__new__(Weight, (values, scale, buffers["input_scale"]))

    def _make_fp8_copy(self) -> Weight:
        if self._is_capturing():
            raise AutotuneError("this layer has no FP8 weight yet: run the FP8 choice once before capturing")
        weight = self._high_precision_weight()
        self._hold(weight, quantize_weight(weight.detach(), self._problem.recipe))
        return self._fp8_weight()

    def _follow_weight(self) -> None:
        """Requantizes if the 16-bit weight was written to. It does so in place, so captured graphs see it."""
        weight = self._parameters["weight"]
        if self._watch is None or not self._watch.differs(weight):
            return
        if isinstance(self._watch, AbsenceWatch):
            raise AutotuneError(_NO_WEIGHT)
        old = self._fp8_weight()
        wanted = self._dtype, old.values.device, (self.out_features, self.in_features)
        if weight is None or (weight.dtype, weight.device, weight.shape) != wanted:
            raise AutotuneError(
                "this layer's weight has changed its type, device or shape behind its back: "
                "assign the new one to layer.weight, or move the layer with .to()"
            )
        if self._is_capturing():
            raise AutotuneError("this layer's weight was written to: call the layer once before capturing")
        recipe, plain = self._problem.recipe, weight.detach()
        write_in_place(
            old, requantize(old, plain, recipe) if self._rounded else quantize_weight(plain, recipe)
        )
        self._finish_update()

    def _place(self) -> tuple[torch.dtype, torch.device]:
        """The type and the device that the layer's tensors now have."""
        held = self.weight_fp8 if (weight := self._high_precision_copy()) is None else weight
        assert held is not None
        return self._dtype, held.device

    def _follow_move(self) -> None:
        """Rebinds the choices to the copies that the layer has, if other code has moved or replaced them.

        Accelerate and diffusers do so without calling `.to()`.
        """
        changed = self._watch is not None and self._watch.differs(self._parameters["weight"])
        if changed or self._place() != (self._dtype, self._device):
            has_fp8 = self.weight_fp8 is not None
            fallback = self._high_precision_copy() is not None and (self._fallback or not has_fp8)
            self._bind(*self._place(), fallback, has_fp8)
            self._finish_update()

    def _is_capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def _finish_update(self) -> None:
        """Called after every change that leaves the two copies in agreement, to watch for the next write."""
        weight, values = self._parameters["weight"], self._buffers["weight_fp8"]
        self._watch = AbsenceWatch() if weight is None else None
        if weight is not None and values is not None:
            self._parameters["weight"] = weight = watchable(weight)
            self._watch = WriteWatch(weight)
            call_before_use(values, self._follow_weight)
        finish_writes(self._device)

    def _set_weight(self, weight: object) -> None:
        """Takes a new weight, and keeps the copies of it that the choices use."""
        if not isinstance(weight, Tensor):
            raise InputError(f"the weight must be a tensor, not {type(weight).__name__}")
        if weight.shape != (self.out_features, self.in_features):
            raise InputError(
                f"the weight must be {self.out_features}x{self.in_features}, not {list(weight.shape)}"
            )
        self._bind(weight.dtype, weight.device, self._fallback)
        # The kernels would read a bias of another type, or on another device, as if it were right.
        if self.bias is not None and (self.bias.dtype, self.bias.device) != (self._dtype, self._device):
            self._parameters["bias"] = frozen(self.bias.to(self._device, self._dtype))
        if self.input_scale is not None:
            self._buffers["input_scale"] = self.input_scale.to(self._device)
        self._rounded = False
        if not isinstance(weight := whole(weight), Fp8Tensor):
            self._hold(weight, None)
        elif weight.encoding.recipe != self._problem.recipe:
            self._hold(weight.dequantize(), None)
        else:
            kept = weight.dequantize() if self._dispatch.uses_bf16 else None
            self._rounded = (
                kept is None
                or weight.high_precision is None
                or torch.equal(kept, dequantize(weight.fp8, self.in_features, weight.dtype))
            )
            self._hold(kept, weight.fp8)
        self._keep_used_copies()

    def _keep_used_copies(self) -> None:
        fp8 = self._fp8_weight() if self._dispatch.uses_fp8 else self._fp8_copy()
        kept = self._high_precision_copy() if self._dispatch.uses_bf16 else None
        if kept is None and self._fallback:  # a winner that does not compile can no longer fall to BF16
            self._dispatch = self._dispatch_of(parse_handle(self._dispatch.handle), self._device, False)
        self._hold(kept, fp8)

    def _dispatch_of(self, handle: Handle, device: torch.device, fallback: bool) -> Dispatch:
        return Dispatch(
            handle, device, self.bias is not None, fallback, keeps_weight=True, margin=self._margin
        )

    def _bind(self, dtype: torch.dtype, device: torch.device, fallback: bool, fp8: bool = True) -> None:
        """Looks up the layer's choices for this dtype and device. Without `fp8`, they are all 16-bit."""
        handle = Handle(with_dtype(self._problem, dtype), self._mode, self._invariant)
        if self._only_16_bits or not fp8:
            handle = replace(pin(handle, device, fallback), tables=_BF16_AT_EVERY_M, quantized=(), fused=())
        self._take(self._dispatch_of(handle, device, fallback), dtype)
        if self._invariant and self._dispatch.uses_bf16 and device.type == "cuda":
            message = "no FP8 kernel runs here, so an invariant layer runs a row at a time, which is slow"
            warnings.warn(message, AutotuneWarning, stacklevel=1)

    def _take(self, dispatch: Dispatch, dtype: torch.dtype) -> None:
        device = dispatch.device
        self._dispatch, self._dtype, self._device = dispatch, dtype, device
        self._expected = self.in_features, dtype, device, "cuda" if device.type == "cuda" else "cpu"

    def _may_fall_back(self) -> bool:
        return self._fallback and self._high_precision_copy() is not None

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            self._set_weight(value)
        elif name == "bias":
            if value is not None and value.shape != (self.out_features,):
                raise InputError(f"the bias must be [{self.out_features}], not {list(value.shape)}")
            bias = None if value is None else frozen(value.to(self._device, self._dtype, copy=True))
            self._parameters["bias"] = bias
            self._bind(self._dtype, self._device, self._may_fall_back())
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
            if name == "_hf_hook":
                self._follow_accelerate()

    def __delattr__(self, name: str) -> None:
        """A parametrization deletes the weight to compute one at each call, which no FP8 copy can follow."""
        if name == "weight":
            message = "a converted layer whose weight is deleted or parametrized becomes a plain nn.Linear"
            warnings.warn(message, AutotuneWarning, stacklevel=1)
            for state in _FP8_STATE:
                self._buffers.pop(state, None)
            self.__class__ = nn.Linear  # type: ignore[assignment]
        nn.Module.__delattr__(self, name)

    def _follow_accelerate(self) -> None:
        """Accelerate has placed the layer. It offloads only parameters, so an FP8 buffer would stay."""
        weight = self._parameters["weight"]
        if weight is not None and weight.is_meta:
            if self._buffers["weight_fp8"] is not None:
                self._hold(weight, None)
                self._bind(self._dtype, self._device, fallback=True, fp8=False)
        else:
            self._follow_weight()
            if self._place()[1].type != "meta":
                self._follow_move()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._follow_weight()
        self._follow_move()
        target = fn(torch.empty(0, dtype=self._dtype, device=self._device))
        if target.dtype not in (*DTYPES, self._dtype):
            raise InputError(
                f"autotune.Linear works in bfloat16 or float16, not {target.dtype}: "
                "for a layer that can be cast to any type, convert with drop_in=True"
            )
        if (target.dtype, target.device) != (self._dtype, self._device):
            self._bind(target.dtype, target.device, self._may_fall_back())
        # Viewed as integers, the FP8 values and scales are moved but not cast by `.half()` and the like.
        self._view_buffers(torch.uint8, torch.int32)
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._view_buffers(FP8, torch.float32)
        self._keep_used_copies()
        return self

    def _view_buffers(self, values_dtype: torch.dtype, scale_dtype: torch.dtype) -> None:
        for name, buffer in self._buffers.items():
            if buffer is not None and name in _FP8_STATE:
                self._buffers[name] = buffer.view(values_dtype if name == "weight_fp8" else scale_dtype)

    def __getstate__(self) -> dict[str, Any]:
        self._follow_weight()
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_watch", None)
        state["_handle"] = state.pop("_dispatch").handle
        # `pickle` cannot read an FP8 tensor back, so the values are stored as bytes.
        if (values := self._buffers["weight_fp8"]) is not None:
            state["_buffers"] = self._buffers | {"weight_fp8": values.view(torch.uint8)}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_handle" not in state:
            upgrade(state)
        handle = state.pop("_handle")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._view_buffers(FP8, torch.float32)
        # `torch.load` may have mapped the tensors to another device, or run on another kind of GPU.
        dtype, device = self._place()
        if is_called_from("peft.utils.other"):  # its copy of one of `modules_to_save`, which it will train
            self._only_16_bits = True
            self._hold(self._high_precision_weight(), None)
        if self._only_16_bits or dtype not in DTYPES:
            self._bind(dtype, device, self._may_fall_back())
        else:
            self._take(self._dispatch_of(parse_handle(handle), device, self._may_fall_back()), dtype)
        if self._dispatch.uses_fp8:
            self._fp8_weight()
        self._finish_update()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._follow_weight()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and isinstance(weight := self._parameters["weight"], WatchedParameter):
            destination[prefix + "weight"] = weight.data
        if self.weight_fp8 is not None and is_saving_checkpoint():
            # A loader that knows nothing of FP8 would leave this layer with random values.
            for name in _FP8_STATE:
                destination.pop(prefix + name, None)
            destination[prefix + "weight"] = self._high_precision_weight().data.cpu()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._follow_weight()  # the state may hold nothing for this layer
        # A 16-bit weight, as `nn.Linear` saves it, gives both copies. They are written in place, so that
        # graphs which were captured before see them.
        weight = state_dict.get(prefix + "weight")
        if isinstance(weight, Fp8Tensor):  # a drop-in layer's state
            state_dict |= {
                prefix + "weight_fp8": weight.fp8_values,
                prefix + "weight_scale": weight.fp8_scale,
            }
            state_dict[prefix + "weight"] = weight = weight.dequantize()
        if weight is not None and weight.shape == (self.out_features, self.in_features):
            saved = state_dict.pop(prefix + "weight_fp8", None), state_dict.pop(prefix + "weight_scale", None)
            if self.weight_fp8 is not None:
                values, scale, _ = self._fp8_copy_of(weight.detach().to(self._device), *saved)
                state_dict[prefix + "weight_fp8"], state_dict[prefix + "weight_scale"] = values, scale
            if self._parameters["weight"] is None:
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
            if fits and torch.equal(dequantize(saved, self.in_features, weight.dtype), weight):
                return saved
        return quantize_weight(weight, self._problem.recipe)

    def extra_repr(self) -> str:
        held = {"fp8": self.weight_fp8, str(self._dtype).removeprefix("torch."): self._high_precision_copy()}
        copies = "+".join(name for name, weight in held.items() if weight is not None)
        invariant = ", invariant=True" if self._invariant else ""
        return f"{super().extra_repr()}, recipe={self._problem.recipe}, weights={copies}{invariant}"


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(
        tensor.data if isinstance(tensor, WatchedParameter) else tensor.detach(), requires_grad=False
    )
