"""`weight @ x.T`, so that the weight fills the tensor cores' 64 rows when M is small; with split-K."""

from __future__ import annotations

from typing import ClassVar

from autotune_kernels.config import Params
from autotune_kernels.device import Device
from autotune_kernels.families.spec import DenseFamily, covering
from autotune_kernels.problem import GROUP, Problem, Scaling, cdiv


class Swapped(DenseFamily):
    name = "swapped"
    parameters: ClassVar = {
        "block_m": (4, 8, 16, 32, 64, 128),
        "block_n": (8, 16, 32, 64, 128),
        "block_k": (128, 256),
        "fold": (1, 2, 4, 8),
        "split_k": (1, 2, 4, 8),
        "stages": (3, 4, 6),
        "warps": (4, 8),
        "widen": (0, 1),
        "pdl": (0, 1),
        "prefetch": (0, 1),
    }

    def why_illegal(self, p: Params, problem: Problem, device: Device) -> str | None:
        rows, columns = p["block_n"] * p["fold"], p["block_m"] * p["fold"]
        if p["widen"] and p["split_k"] > 1:
            return "split-K needs the quantizer to zero its counters, and widen=1 runs no quantizer"
        if not (16 if p["widen"] else 64) <= rows <= 128:
            return "the weight's tile (block_n * fold) must have 64 to 128 rows, or 16 to 128 with widen=1"
        if not 16 <= columns <= 128:
            return "the activations' tile (block_m * fold) must have 16 to 128 rows"
        if problem.blockwise and p["block_k"] != GROUP:
            return "block_k must be 128, because the block scales change every 128 values of K"
        if p["prefetch"] and not p["pdl"]:
            return "only a dependent launch leaves time to prefetch"
        if p["warps"] == 8 and rows < 128:
            return "each warp takes 16 rows of the weight's tile, so 8 warps need 128"
        return None

    def suits(self, p: Params, problem: Problem, m: int, device: Device) -> bool:
        programs = cdiv(m, p["block_m"]) * cdiv(problem.n, p["block_n"])
        k_parts = p["fold"] * p["split_k"]
        return (
            m <= 256
            and p["block_m"] <= covering(m, 16 // p["fold"], 128) * (2 if m < 4 else 1)
            and (m <= p["block_m"] or programs <= 2 * device.sm_count)
            and (k_parts == 1 or k_parts * p["block_k"] <= problem.padded_k)
            and (p["split_k"] == 1 or programs * p["split_k"] <= 3 * device.sm_count)
            and (not p["widen"] or m <= 32 or problem.n * problem.k <= 8 << 20)
        )

    def guess(self, problem: Problem, m: int, device: Device) -> Params:
        # Folding halves block_n, which gives a narrow layer enough programs to fill the SMs.
        fold = 2 if m <= 32 and problem.n < 64 * device.sm_count and problem.padded_k >= 1024 else 1
        long_steps = not problem.blockwise and problem.padded_k >= 1024 and device.smem_bytes >= 200 << 10
        return Params(
            block_m=covering(m, 16 // fold, 64),
            block_n=64 // fold,
            block_k=256 if long_steps else 128,
            fold=fold,
            split_k=1,
            stages=4,
            warps=4,
            widen=0,
            pdl=int(device.has_dependent_launch),
            prefetch=int(device.has_dependent_launch),
        )

    def smem_bytes(self, p: Params, problem: Problem, device: Device) -> int:
        rows, columns = p["block_n"] * p["fold"], p["block_m"] * p["fold"]
        stage = (rows + columns * (2 if p["widen"] else 1)) * p["block_k"]
        widened = 2 * rows * p["block_k"] if p["widen"] else 0
        scales = 8 * p["stages"] * columns if problem.blockwise else 0
        return max(p["stages"] * stage + widened + scales, 4 * rows * columns) + 1024

    def input_scaling(self, p: Params, problem: Problem) -> Scaling | None:
        return None if p["widen"] else problem.scaling
