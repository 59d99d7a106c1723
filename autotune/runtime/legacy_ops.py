"""The ops that a program exported by release 0.1.0 names, in terms of today's."""

from __future__ import annotations

import warnings
from functools import cache

import torch
from torch import Tensor

from autotune._errors import AutotuneWarning
from autotune.runtime.handle import lookup_handle
from autotune.runtime.invariance import linear_by_rows
from autotune.runtime.linear import linear_op


def _linear(
    x: Tensor,
    high_precision: Tensor | None,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    name: str,
) -> Tensor:
    """`name` is `NxK-number`, and the tensors show the recipe. Dynamic tensorwise runs as rowwise.

    Nothing shows whether the layer was precise or invariant, so it is run as both where it may have been.
    An invariant layer has no 16-bit weight.
    """
    _warn_once()
    n, k = map(int, name.partition("-")[0].split("x"))
    static = input_scale is not None
    recipe = "blockwise" if weight_scale.dim() == 2 else "tensorwise" if static else "rowwise"
    handle = lookup_handle(
        n, k, recipe=recipe, precise=True, static=static, dtype=x.dtype, invariant=high_precision is None
    )
    y: Tensor = linear_op(x, handle, weight, weight_scale, input_scale, bias, high_precision)
    return y


@cache
def _warn_once() -> None:
    warnings.warn(
        "this program was exported by fp8-autotune 0.1.0, which did not save its layers' choices, so it runs "
        "cautious ones that may be slower: export it again",
        AutotuneWarning,
        stacklevel=1,
    )


torch.library.define(
    "autotune::_linear",
    "(Tensor x, Tensor? wide, Tensor values, Tensor scale, Tensor? input_scale, Tensor? bias, str dispatch)"
    " -> Tensor",
)
torch.library.define("autotune::_linear_by_rows", "(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
torch.library.impl("autotune::_linear", "CompositeImplicitAutograd", _linear)
torch.library.impl("autotune::_linear_by_rows", "CompositeImplicitAutograd", linear_by_rows)
