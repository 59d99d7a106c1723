"""A Gluon kernel for small layers, in which the warps of a program split K. CUTLASS calls that sliced-K."""

from __future__ import annotations

from typing import ClassVar

from autotune_kernels.config import Params
from autotune_kernels.device import Device
from autotune_kernels.families.spec import DenseFamily, covering
from autotune_kernels.problem import Problem, Scaling, cdiv

# The columns that a warp takes in one step. Four threads share a row of an `mma.sync` operand, and each loads
# 16 bytes of weights. It divides GROUP, so a slice has one block scale.
SLICE = 64


def _most_warps(problem: Problem) -> int:
    """Any more would have no slice of K."""
    return covering(cdiv(problem.k, SLICE), 2, 8)


class Sliced(DenseFamily):
    name = "sliced"
    portable = False
    parameters: ClassVar = {
        "block_m": (8, 16, 32),
        "block_n": (16, 32),
        "warps": (2, 4, 8),
        "pdl": (0, 1, 2),
    }

    def why_illegal(self, p: Params, problem: Problem, device: Device) -> str | None:
        return None

    def suits(self, p: Params, problem: Problem, m: int, device: Device) -> bool:
        # It saves the quantizer's launch, but each program reads its tokens' whole rows from L2. That costs
        # a larger layer more than the launch does.
        return (
            m <= 256
            and problem.n * problem.k <= 8 << 20
            and covering(cdiv(m, 8), 8, 32) <= p["block_m"] <= covering(m, 8, 32)
            and covering(cdiv(problem.k, 8 * SLICE), 2, 8) <= p["warps"] <= _most_warps(problem)
            # Blockwise holds a second set of sums, so its largest tile spills registers.
            and not (problem.blockwise and p["block_m"] == p["block_n"] == 32)
        )

    def guess(self, problem: Problem, m: int, device: Device) -> Params:
        # Small tiles until every SM has a program, and then larger ones, which read less from L2.
        tokens_per_sm = cdiv(m * cdiv(problem.n, 16), device.sm_count)
        block_m = covering(max(min(tokens_per_sm, m), cdiv(m, 8)), 8, 32)
        return Params(
            block_m=block_m,
            block_n=32 if m > 16 and tokens_per_sm > 32 and not problem.blockwise else 16,
            warps=_most_warps(problem),
            pdl=int(device.has_dependent_launch),
        )

    def smem_bytes(self, p: Params, problem: Problem, device: Device) -> int:
        return 4 * p["warps"] * p["block_n"] * p["block_m"]

    def input_scaling(self, p: Params, problem: Problem) -> Scaling | None:
        return None
