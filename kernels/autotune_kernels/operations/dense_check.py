"""Random data for a dense layer, and the check of a kernel's output against the reference."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from autotune_kernels import reference
from autotune_kernels.problem import GROUP, Problem, Scaling

_CHUNK_ELEMENTS = 1 << 25


def random_rows(rows: int, k: int, size: float, device: torch.device | str = "cuda") -> torch.Tensor:
    """Normal values, in rows and groups of unlike sizes so that a scale applied to the wrong one shows."""
    values = torch.randn(rows, k, device=device, dtype=torch.bfloat16)
    values *= size * 2 ** values.new_empty(rows, 1).uniform_(-1, 1)
    return values.mul_(2 ** values.new_empty(k).uniform_(-1, 1)[torch.arange(k, device=device) // GROUP])


def static_scale(problem: Problem) -> torch.Tensor | None:
    """A scale at which a few of the largest values of `random_rows` saturate."""
    return torch.full((1,), 12 / reference.FP8_MAX, device="cuda") if problem.static else None


@contextmanager
def tf32_products() -> Iterator[None]:
    """A GPU then multiplies FP32 matrices several times as fast, for an error of under 0.1%."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


class Expected:
    """The FP32 result for `x[M, K]`, from the same quantized values that the kernel sees.

    Quantization's own error, near 4%, is therefore no part of the tolerance. What remains is the output's
    rounding (0.2%) and fast accumulation, which grows with the square root of K.
    """

    @tf32_products()
    def __init__(
        self, x: torch.Tensor, weight: reference.Weight, problem: Problem, scaling: Scaling | None
    ) -> None:
        self._tolerance = 0.005 if problem.precise else 0.01 * max(1.0, math.sqrt(problem.k / 8192))
        self._rows = max(1, _CHUNK_ELEMENTS // max(problem.n, problem.k))
        if scaling == "tensor":  # the one scale that depends on other rows, so it is settled first
            whole = reference.quantize_input(x[x.norm(math.inf, dim=1).argmax()][None], scaling).scale
            weight, scaling = weight._replace(input_scale=whole), "static"
        # A short row can be near zero by chance, so it is held to the size of a typical one at least.
        size = reference.dequantize_weight(weight, problem.k).norm() / math.sqrt(problem.k)
        self._shares, norms = [], []
        for rows in x.split(self._rows):
            y = reference.linear(rows, weight, None, problem.k, scaling)
            norms.append(torch.maximum(y.norm(dim=1), rows.norm(dim=1, dtype=torch.float32) * size))
            # As shares of its norm, a row fits FP16: half the memory, for an error of 0.02%.
            self._shares.append(y.div_(norms[-1][:, None]).half())
        self._row_norms = torch.cat(norms)

    def fault_in(self, y: torch.Tensor) -> str | None:
        """What is wrong with `y`, or None. NaN never passes."""
        chunks = zip(y.split(self._rows), self._shares, self._row_norms.split(self._rows), strict=True)
        errors = torch.cat([(want * norms[:, None]).sub_(got).norm(dim=1) for got, want, norms in chunks])
        relative = errors.norm() / self._row_norms.norm(), (errors / self._row_norms).max()
        overall, worst_row = torch.stack(relative).tolist()
        if overall <= self._tolerance and worst_row <= 2 * self._tolerance:
            return None
        return f"off by {overall:.2%} overall and {worst_row:.2%} in the worst row"
