"""Whether a kernel's output is right."""

from __future__ import annotations

import math

import torch

from autotune_kernels import reference
from autotune_kernels.problem import Problem, Scaling

_CHUNK_ELEMENTS = 1 << 26


class Expected:
    """The FP32 result for `x[M, K]`, from the same quantized values that the kernel sees.

    Quantization's own error, near 4%, is therefore no part of the tolerance. What remains is the output's
    rounding (0.2%) and fast accumulation, which grows with the square root of K.
    """

    def __init__(
        self, x: torch.Tensor, weight: reference.Weight, problem: Problem, scaling: Scaling | None
    ) -> None:
        self._y = reference.linear(x, weight, None, problem.k, scaling)
        self._tolerance = 0.005 if problem.precise else 0.01 * max(1.0, math.sqrt(problem.k / 8192))
        # A short row can be near zero by chance, so it is held to the size of a typical one at least.
        norms = self._y.norm(dim=1)
        typical = x.norm(dim=1, dtype=torch.float32) * reference.dequantize_weight(weight, problem.k).norm()
        self._row_norms = torch.maximum(norms, typical / math.sqrt(problem.k))

    def fault_in(self, y: torch.Tensor) -> str | None:
        """What is wrong with `y`, or None. NaN never passes."""
        rows = max(1, _CHUNK_ELEMENTS // y.shape[1])
        chunks = zip(y.split(rows), self._y.split(rows), strict=True)
        errors = torch.cat([(want - got).norm(dim=1) for got, want in chunks])
        relative = errors.norm() / self._row_norms.norm(), (errors / self._row_norms).max()
        overall, worst_row = torch.stack(relative).tolist()
        if overall <= self._tolerance and worst_row <= 2 * self._tolerance:
            return None
        return f"off by {overall:.2%} overall and {worst_row:.2%} in the worst row"
