"""The launcher and the quantizer as `autotune.extend` gives them out. Their signatures must never change."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from autotune_kernels.gpu import launcher, quantize
from autotune_kernels.internals import constexpr_positions, default_arguments, is_descriptor
from autotune_kernels.problem import Problem
from autotune_kernels.reference import Quantized, Weight


class Launcher:
    """A Triton kernel bound to its launch options, and to the constants that end its parameter list.

    Call it with the number of programs, then the other arguments, of which the first is a tensor. If that
    tensor is on the meta device, the kernel is compiled and not run.
    """

    def __init__(
        self, kernel: Any, *, warps: int = 4, stages: int = 3, pdl: int = 0, **constants: Any
    ) -> None:
        self._kernel = kernel
        self._keywords: dict[str, Any] = {"warps": warps, "stages": stages, "pdl": pdl, **constants}
        self._constexprs = constexpr_positions(kernel)
        self._launchers: dict[Hashable, launcher.Launcher] = {}

    @property
    def compiled(self) -> Any:
        """The kernel compiled last."""
        return next(reversed(self._launchers.values())).compiled

    def __call__(self, programs: int, *args: Any) -> None:
        # Our own launcher reuses its first binary, which is wrong for a kernel that lets Triton specialize M.
        key = tuple(arg if place in self._constexprs else _traits(arg) for place, arg in enumerate(args))
        if key not in self._launchers:
            # A compiled kernel takes every argument, even those that have a default.
            left_out = self._kernel.arg_names[len(args) :]
            defaults = {
                name: value for name, value in default_arguments(self._kernel).items() if name in left_out
            }
            self._launchers[key] = launcher.Launcher(self._kernel, **(defaults | self._keywords))
        self._launchers[key](programs, *args)


def _traits(arg: Any) -> Hashable:
    """All that Triton may compile in of an argument."""
    if isinstance(arg, Tensor):
        return arg.dtype, arg.data_ptr() % 16 == 0
    if type(arg) is int:
        return arg == 1, arg % 16 == 0, -(2**31) <= arg < 2**31
    if isinstance(arg, tuple):
        return tuple(map(_traits, arg))
    if is_descriptor(arg):
        return arg.base.dtype, tuple(arg.block_shape), getattr(arg, "layout", None)
    return type(arg).__name__


class Quantizer:
    """Quantizes activations as the problem's recipe says, in one launch. FP8 ones pass through.

    For a kernel that loads with TMA, `tile_rows` pads the values to whole tiles, which load faster.
    """

    def __init__(self, problem: Problem, *, pdl: int = 0, tile_rows: int = 1) -> None:
        self._quantize = quantize.Quantizer(problem.k, problem.scaling, pdl, tile_rows=tile_rows)

    def __call__(self, x: Tensor | Quantized, weight: Weight) -> Quantized:
        return self._quantize(x, weight.input_scale)
