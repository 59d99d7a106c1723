"""The layer in 16 bits."""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """One GEMM, whatever the strides of `x` are.

    For a frozen weight, torch takes an input that is not plainly rows, such as `hidden[:, -1:]` or
    attention's output, as a batch of products, and each of them reads the whole weight.
    """
    if (rank := x.dim()) > 2 and not x.is_nested and (rank > 3 or x.stride(0) != x.stride(1) * x.shape[1]):
        x = x.reshape(-1).view(x.shape)
    return functional.linear(x, weight, bias)
