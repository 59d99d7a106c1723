"""The check of a gated MLP's hidden activations and output against the reference."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from autotune_kernels import reference
from autotune_kernels.operations.dense_check import tf32_products
from autotune_kernels.operations.gated_mlp import GatedMlp
from autotune_kernels.reference import Quantized, Weight

_CHUNK_ELEMENTS = 1 << 25
# Rounding to FP8 moves a value by up to 1/16, and a row by 2.7%. Fast accumulation adds about 1%.
_FP8_STEP = 0.07
_ROW_TOLERANCE = 0.06


def hidden_activations(x: Tensor | Quantized, gate_up: Weight, k: int) -> Tensor:
    """FP32 `silu(gate) * up`, from a joined weight."""
    gate, up = reference.linear(x, gate_up, None, k, None).chunk(2, -1)
    return functional.silu(gate) * up


class ExpectedMlp:
    """The FP32 results for an `x[M, hidden]` whose values FP8 holds exactly.

    The smallest error in a hidden value can change how it is rounded to FP8. So the reference does not round
    them, and the output gets a tolerance that allows for it. That is too wide to show one bad tile, which is
    why a kernel's hidden values are also checked one by one.
    """

    @tf32_products()
    def __init__(self, x: Tensor, gate_up: Weight, down: Weight, problem: GatedMlp) -> None:
        self._rows, self._width = max(1, _CHUNK_ELEMENTS // (2 * problem.width)), problem.width
        self._hidden, outputs = [], []
        for rows in x.split(self._rows):
            hidden = hidden_activations(rows, gate_up, problem.hidden)
            outputs.append(reference.linear(hidden, down, None, problem.width, None))
            self._hidden.append(hidden.bfloat16())
        self._y = torch.cat(outputs)

    def fault_in(self, y: Tensor) -> str | None:
        """What is wrong with `y`, or None. NaN never passes."""
        norms = self._y.norm(dim=1)
        error = float(((self._y - y).norm(dim=1) / norms.clamp_min(norms.mean())).max())
        return None if error <= _ROW_TOLERANCE else f"off by {error:.2%} in the worst row"

    def fault_in_hidden(self, hidden: Tensor | Quantized) -> str | None:
        if isinstance(hidden, Quantized):
            hidden = reference.dequantize_input(hidden, self._width)
        wrong = hidden.new_zeros((), dtype=torch.int64)
        for got, want in zip(hidden.split(self._rows), self._hidden, strict=True):
            typical = want.norm(dim=1, keepdim=True, dtype=torch.float32) / self._width**0.5
            wrong += (~((got - want).abs() <= _FP8_STEP * want.abs() + typical / 4)).sum()
        return f"{int(wrong)} hidden values are wrong" if wrong else None
