"""The drop-in linear layer."""

from __future__ import annotations

from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from autotune._choice import Choice
from autotune._errors import InputError
from autotune._resolve.dispatch_table import make_problem
from autotune.layers.dispatch import Dispatch
from autotune.layers.invariance import linear_by_rows
from autotune.layers.quantized_input import QuantizedInput
from autotune.layers.runner import Runner
from autotune.layers.torch_op import linear_op
from autotune.layers.weight_copies import WeightCopies
from autotune.layers.wide import wide_linear
from autotune_kernels.internals import is_current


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
        graph verdict during a CUDA graph capture and the eager one otherwise, unless `mode` fixes it.
        An `invariant` layer runs one untuned kernel everywhere, so that a row's bits depend on no other row.
        An `input_scale` makes tensorwise static: activations are divided by it, and saturate at 448.
        """
        if not isinstance(linear, nn.Linear):
            raise InputError(f"from_linear takes a torch.nn.Linear, not {type(linear).__name__}")
        n, k = linear.weight.shape
        problem = make_problem(n, k, recipe, precise, input_scale is not None)
        where = linear.weight.device
        layer = cls._without_weight(problem, mode, fallback, bool(invariant), linear.bias, input_scale, where)
        layer._adopt(linear.weight)
        return layer

    def forward(self, x: Tensor | QuantizedInput, choice: Choice | None = None) -> Tensor:
        """`y[..., N]` from `x[..., K]`. A `choice` from `autotune.lookup` overrides the layer's own."""
        if torch.compiler.is_compiling():
            return self._forward_traced(x, choice)
        if (watch := self._watch) is not None and watch.differs(self._parameters["weight"]):
            self._follow_weight()
        if isinstance(x, QuantizedInput):
            return self._forward_quantized(x, choice)
        shape, k = x.shape, self.in_features
        if x.dtype is not self._dtype or x.device != self._where or not shape or shape[-1] != k:
            x = self._admit(x)
        m = x.numel() // k
        if m == 0:
            return x.new_empty((*shape[:-1], self.out_features))
        runner = self._choose(self._dispatch, m, x, choice)
        if runner is None:
            in_16_bits = linear_by_rows if self._invariant else wide_linear
            return in_16_bits(x, self._wide_weight(), self._parameters["bias"])
        if x.requires_grad and torch.is_grad_enabled():
            return _StraightThrough.apply(x, self, runner)  # type: ignore[no-any-return, no-untyped-call]
        return self._run_fp8(runner, x)

    def _forward_traced(self, x: Tensor | QuantizedInput, choice: Choice | None) -> Tensor:
        if isinstance(x, QuantizedInput) or choice is not None:
            return torch.compiler.disable(self.forward)(x, choice)  # type: ignore[no-any-return]
        if x.dtype is not self._dtype or x.device != self._where or x.shape[-1] != self.in_features:
            x = self._admit(x)
        if not self._dispatch.uses_fp8:
            in_16_bits = linear_by_rows if self._invariant else wide_linear
            return in_16_bits(x, self._wide_weight(), self.bias)
        fp8 = self.weight_fp8, self.weight_scale, self.input_scale
        return linear_op(x, self.weight, *fp8, self.bias, self._dispatch.name)  # type: ignore[no-any-return]

    def _forward_quantized(self, x: QuantizedInput, choice: Choice | None) -> Tensor:
        if x._scaling != self._problem.scaling:
            kind = f"recipe={self._problem.recipe!r}" + ", scale=layer.input_scale" * self._problem.static
            raise InputError(f"this layer takes input quantized with {kind}, not {x!r}")
        m = len(x._rows.values)
        fits = (x.dtype, x.device, x.shape[-1]) == (self._dtype, self._where, self.in_features)
        # The quantizing is already paid for, so FP8 is taken even where it lost to BF16.
        if m and fits and self._buffers["weight_fp8"] is not None:
            runner = self._choose(self._dispatch.fp8_only, m, x, choice)
            if runner is not None:
                return self._run_fp8(runner, x)
        return self.forward(x.dequantize(), choice)

    def _choose(
        self, dispatch: Dispatch, m: int, x: Tensor | QuantizedInput, choice: Choice | None
    ) -> Runner | None:
        if choice is not None:
            return dispatch.given(choice)
        runner, unprepared = dispatch.now(m, isinstance(x, QuantizedInput))
        if unprepared is not None:
            self._run_fp8(unprepared, x)
        return runner

    def _run_fp8(self, runner: Runner, x: Tensor | QuantizedInput) -> Tensor:
        if not is_current(self._where):
            with torch.cuda.device(self._where):
                return self._run_fp8(runner, x)
        if isinstance(x, QuantizedInput):
            return runner.on_rows(x._rows, self._fp8_weight(), self._parameters["bias"], x.shape)
        return runner(x, self._fp8_weight(), self._parameters["bias"])

    def _admit(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != (self.in_features,):
            raise InputError(f"this layer takes [..., {self.in_features}], not {list(x.shape)}")
        if x.device != self._where:
            raise InputError(f"this layer is on {self._where}, and its input is on {x.device}")
        if not torch.is_autocast_enabled(x.device.type):
            raise InputError(f"this layer takes {self._dtype}, not {x.dtype}")
        return x.to(self._dtype)


class _StraightThrough(torch.autograd.Function):
    """The input's gradient, as if nothing had been rounded. The weight and the bias are frozen."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Linear, runner: Runner) -> Tensor:
        ctx.layer = layer
        return layer._run_fp8(runner, x).detach()  # a view made here could not be changed in place later

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad @ ctx.layer._wide_weight(), None, None
