"""The linear layer that runs the tuned choice for each M."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Literal, Self

import torch
from torch import Tensor, fx, is_autocast_enabled, is_grad_enabled, nn
from torch.compiler import is_compiling
from torch.nn import functional

from autotune._choice import Choice
from autotune._errors import InputError
from autotune._resolve.dispatch_table import make_problem
from autotune.layers.fp8_tensor import Fp8Tensor
from autotune.layers.quantized_input import QuantizedInput
from autotune.layers.weight_copies import Policy, WeightCopies
from autotune.runtime import legacy_ops  # noqa: F401 (importing it registers its ops)
from autotune.runtime import linear as runtime
from autotune.runtime.handle import DTYPES
from autotune.runtime.invariance import linear_by_rows
from autotune.runtime.linear import gradients, needs_gradient
from autotune.runtime.runner import Runner
from autotune_kernels.internals import is_current
from autotune_kernels.reference import Quantized


class Linear(WeightCopies):
    """An inference-only `nn.Linear` that runs the tuned choice for each M. Build it with `from_linear`.

    It keeps only the copies of the weight that its choices use: `weight`, in 16 bits, is None if none does.
    """

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        *,
        recipe: str = "rowwise",
        fallback: bool = True,
        precise: bool = False,
        mode: Literal["graph", "eager"] | None = None,
        invariant: bool = False,
        input_scale: float | Tensor | None = None,
    ) -> Self:
        """A layer with `linear`'s weight and bias, and the choices now known for its device.

        With `fallback=False` it runs FP8 even where BF16 is faster, and keeps no 16-bit weight. It uses the
        graph-mode choice during a CUDA graph capture and the eager one otherwise, unless `mode` fixes it.
        An `invariant` layer runs one untuned kernel everywhere, so that a row's bits depend on no other row.
        An `input_scale` makes tensorwise static: activations are divided by it, and saturate at 448.
        """
        if not isinstance(linear, nn.Linear):
            raise InputError(f"from_linear takes a torch.nn.Linear, not {type(linear).__name__}")
        weight = linear._high_precision_weight() if isinstance(linear, Linear) else linear.weight
        n, k = weight.shape
        problem = make_problem(n, k, recipe, precise, input_scale is not None)
        policy = Policy(mode, bool(invariant), fallback)
        return cls._build(problem, policy, weight, linear.bias, input_scale)

    def forward(  # type: ignore[override]
        self, x: Any = None, choice: Choice | None = None, input: Tensor | None = None
    ) -> Tensor:
        """`y[..., N]` from `x[..., K]`, a tensor or a producer's result, which `nn.Linear` calls `input`.

        A `choice` from `autotune.lookup` overrides the layer's own.
        """
        if is_compiling():
            return self._forward_traced(input if x is None else x, choice)
        if (watch := self._watch) is not None and watch.differs(self._parameters["weight"]):
            self._follow_weight()
        if type(x) is not Tensor:
            if isinstance(x, QuantizedInput):
                return self._forward_quantized(x, choice)
            if x is None and input is not None:
                return Linear.forward(self, input, choice)
            if not is_dense(x):
                return self._forward_unusual(x)
        k, dtype, device, device_type = self._expected
        if is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) is not dtype:
            return self._forward_autocast(x, choice)
        try:
            shape = x.shape
            if x.dtype is not dtype or x.device != device or not shape or shape[-1] != k:
                x = self._validate_input(x)
            m = x.numel() // k
            if type(m) is not int:  # under `torch.jit.trace`
                return self._forward_unusual(x)
            if m == 0:
                return torch.mul(x[..., :1], x.new_empty(self.out_features))  # so a gradient reaches `x`
            if choice is None:
                runner, unready = self._dispatch.best.select(m, False)
                if unready is not None:
                    self._run_fp8(unready, x)
            else:
                runner = self._dispatch.given(choice)
            if runner is None:
                parameters: dict[str, Any] = self._parameters
                weight = parameters["weight"]
                if weight is None or (type(weight) is Fp8Tensor and not needs_gradient(weight)):
                    weight = self._high_precision_weight()
                transposed = None if (watch := self._watch) is None else watch.transposed
                return runtime.high_precision_linear(
                    x, weight, parameters["bias"], self._invariant, transposed
                )
            if is_grad_enabled():
                weight, bias = self._parameters["weight"], self._parameters["bias"]
                if x.requires_grad or needs_gradient(weight) or needs_gradient(bias):
                    return _StraightThrough.apply(x, weight, bias, self, runner)  # type: ignore[no-any-return, no-untyped-call]
            return self._run_fp8(runner, x)
        except RuntimeError:
            # Looking for such input beforehand would cost every call.
            if is_dense(x):
                raise
        return self._forward_unusual(x)

    def _forward_unusual(self, x: object) -> Tensor:
        """For input that has no dense memory to give a kernel: sparse, nested, under `vmap`, or traced."""
        if isinstance(x, fx.Proxy) or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            if self._dispatch.uses_fp8:
                return runtime.linear_op(x, *self._runtime_arguments())  # type: ignore[no-any-return]
        elif not isinstance(x, Tensor):
            raise InputError(f"this layer takes a tensor, not {type(x).__name__}")
        elif self._invariant:
            raise InputError("an invariant layer takes only dense tensors, outside vmap and torch.func")
        run: Any = linear_by_rows if self._invariant else functional.linear
        return run(x, self._high_precision_weight(), self.bias)  # type: ignore[no-any-return]

    @property
    def _autocast_device(self) -> str:
        return self._expected[-1]

    def _autocast_dtype(self) -> torch.dtype:
        """The type of the output: autocast's while that is on, and otherwise the layer's."""
        device = self._autocast_device
        return torch.get_autocast_dtype(device) if is_autocast_enabled(device) else self._dtype

    def _forward_autocast(self, x: Tensor, choice: Choice | None) -> Tensor:
        """Under an autocast to another type than the layer's, it runs in that type, as `nn.Linear` does."""
        dtype, x = self._autocast_dtype(), self._validate_input(x)
        if choice is not None:
            with torch.autocast(self._autocast_device, enabled=False):
                return Linear.forward(self, x.to(self._dtype), choice).to(dtype)
        bias = None if self.bias is None else self.bias.to(dtype)
        if not self._dispatch.uses_fp8 or dtype not in DTYPES:
            return runtime.high_precision_linear(
                x, self._high_precision_weight().to(dtype), bias, self._invariant
            )
        handle, *fp8, _, kept = self._runtime_arguments()
        with torch.autocast(self._autocast_device, enabled=False):
            arguments: tuple[Any, ...] = *fp8, bias, None if kept is None else kept.to(dtype)
            return runtime.linear(x, handle.replace(DTYPES[self._dtype], DTYPES[dtype], 1), *arguments)

    def _forward_quantized(self, x: QuantizedInput, choice: Choice | None) -> Tensor:
        if self._takes_quantized(x) and (m := x._padded.numel() // self._problem.padded_k):
            dispatch = self._dispatch
            runner, unready = (
                dispatch.fp8.select(m, True) if choice is None else (dispatch.given(choice), None)
            )
            operands = Quantized(x._padded, x._scales), self._fp8_weight(), self._parameters["bias"]
            if unready is not None:
                runtime.run_on(self._device, unready.quantized, *operands)
            if runner is not None:
                return runtime.run_on(self._device, runner.quantized, *operands)
        return Linear.forward(self, x.dequantize(), choice)

    def _forward_traced(self, x: Any, choice: Choice | None) -> Tensor:
        if choice is not None:
            return torch.compiler.disable(self.forward)(x, choice)  # type: ignore[no-any-return]
        if isinstance(x, QuantizedInput):
            if self._takes_quantized(x):
                return runtime.quantized_linear(x._padded, x._scales, *self._runtime_arguments())
            x = x.dequantize()
        if self._autocast_dtype() is not self._dtype:
            return self._forward_autocast(x, None)
        if x.dtype is not self._dtype or x.device != self._device or x.shape[-1] != self.in_features:
            x = self._validate_input(x)
        if self._dispatch.uses_fp8 or (weight := self._high_precision_copy()) is None:
            return runtime.linear(x, *self._runtime_arguments())
        return runtime.high_precision_linear(x, weight, self.bias, self._invariant)

    def _runtime_arguments(self) -> tuple[Any, ...]:
        """The layer as the functions of `autotune.runtime.linear` take it."""
        fp8 = self.weight_fp8, self.weight_scale, self.input_scale
        return self._dispatch.handle, *fp8, self.bias, self._high_precision_copy()

    def _bias(self) -> Tensor | None:
        """`self.bias` goes through `nn.Module.__getattr__`, which shows in the host's time."""
        return self._parameters["bias"]

    def _trains(self) -> bool:
        """Whether a parameter was unfrozen, and gradients are on."""
        return needs_gradient(self._parameters["weight"]) or needs_gradient(self._parameters["bias"])

    def _run_fp8(self, runner: Runner, x: Tensor) -> Tensor:
        if is_current(self._device):  # `run_on` does this too, but one more call shows in the host's time
            return runner(x, self._fp8_weight(), self._parameters["bias"])
        return runtime.run_on(self._device, runner, x, self._fp8_weight(), self._parameters["bias"])

    def _run_silu_mul(self, runner: Runner, gate: Tensor, up: Tensor) -> Tensor:
        bias = self._parameters["bias"]
        if is_current(self._device):
            return runner.silu_mul(gate, up, self._fp8_weight(), bias)
        return runtime.run_on(self._device, runner.silu_mul, gate, up, self._fp8_weight(), bias)

    def _warm_up(self, inputs: Collection[str] = ("plain",)) -> None:
        """Compiles the kernels for these kinds of input, which are those of the runtime's `warm_up`."""
        if self._dispatch.uses_fp8:
            runtime.compile_kernels(self._dispatch, self._fp8_weight(), self.bias, inputs)

    def _takes_quantized(self, x: QuantizedInput) -> bool:
        """Whether an FP8 kernel can take `x` as it is. If not, the caller dequantizes it."""
        problem = self._problem
        if x._scaling != problem.scaling:
            scale = ", scale=layer.input_scale" if problem.static else ""
            raise InputError(
                f"this layer takes input quantized with recipe={problem.recipe!r}{scale}, not {x!r}"
            )
        fits = (x._k, x.dtype, x.device) == self._expected[:3]
        return fits and self._has_fp8_copy()

    def _validate_input(self, x: Tensor) -> Tensor:
        """Raises for an input that does not fit, unless autocast allows a cast."""
        if x.shape[-1:] != (self.in_features,):
            raise InputError(f"this layer takes [..., {self.in_features}], not {list(x.shape)}")
        if self._place() != (self._dtype, self._device):
            self._follow_move()
        if x.device != self._device:
            raise InputError(f"this layer is on {self._device}, and its input is on {x.device}")
        if x.dtype is not self._dtype and not is_autocast_enabled(self._autocast_device):
            raise InputError(f"this layer takes {self._dtype}, not {x.dtype}")
        return x.to(self._autocast_dtype())


def is_dense(x: object) -> bool:
    if not isinstance(x, Tensor) or x.is_nested:
        return False
    try:
        x.untyped_storage().data_ptr()
    except RuntimeError:
        return False
    return True


class _StraightThrough(torch.autograd.Function):
    """Gradients as if nothing had been rounded. The weight and the bias get one only if they are unfrozen."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, layer: Linear, runner: Runner
    ) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        # Autograd forbids in-place changes to a view that a custom function returns.
        return layer._run_fp8(runner, x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight = ctx.layer._high_precision_weight()
        return *gradients(grad, ctx.saved_tensors[0], weight, ctx.needs_input_grad[2]), None, None
