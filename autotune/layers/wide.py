"""The layer in 16 bits."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """One GEMM, whatever the strides of `x` are.

    For a frozen weight, torch takes an input that is not plainly rows, such as `hidden[:, -1:]` or
    attention's output, as a batch of products, and each of them reads the whole weight.
    """
    if x.dim() <= 2:
        return functional.linear(x, weight, bias)
    return functional.linear(x.flatten(0, -2), weight, bias).view(*x.shape[:-1], weight.shape[0])
