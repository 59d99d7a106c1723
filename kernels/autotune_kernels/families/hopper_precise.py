"""The Hopper kernel for precise accumulation and block scales."""

from __future__ import annotations

from typing import ClassVar

from autotune_kernels.config import Params
from autotune_kernels.device import Device
from autotune_kernels.families import pipeline
from autotune_kernels.problem import GROUP, Problem


def _slabs(p: Params) -> int:
    return p["block_m"] * p["fold"] // (64 * p["teams"])


def sums_per_thread(p: Params) -> int:
    """Registers for the running sums, and for the products that are in flight."""
    return p["block_n"] * p["fold"] // 2 * (_slabs(p) + p["block_k"] // GROUP)


class HopperPrecise(pipeline.PipelineFamily):
    name = "hopper_precise"
    parameters: ClassVar = pipeline.PARAMETERS | {"block_n": (8, 16, 32, 48, 64, 96, 128, 192)}

    def why_illegal(self, p: Params, problem: Problem, device: Device) -> str | None:
        if not problem.precise:
            return "it has only precise accumulation"
        products = _slabs(p) * p["block_k"] // GROUP * (1 + pipeline.has_side_panel(p))
        if _slabs(p) not in (1, 2) or products > 2:
            return "a team takes one or two slabs of 64 rows, and two products a stage at most"
        if pipeline.main_columns(p) * p["fold"] > 128:
            return "the accumulator does not fit in registers"
        if problem.blockwise and problem.padded_k % (GROUP * p["fold"]):
            return "a fold must not cut through a block"
        return super().why_illegal(p, problem, device)

    def seeds(self, problem: Problem, m: int, device: Device) -> list[Params]:
        return [
            self.deepest(p | {"teams": 1 + (p["block_m"] > 64)}, problem, m, device)
            for p in pipeline.seeds(problem, m, device, largest=(256, 128))
        ]

    def smem_bytes(self, p: Params, problem: Problem, device: Device) -> int:
        rows = p["block_m"] * p["fold"] + 64 * (1 + pipeline.has_side_panel(p))
        scales = 4 * p["stages"] * p["block_k"] // GROUP * rows * problem.blockwise
        return pipeline.smem_bytes(p, store_rows=min(p["block_m"], 64)) + scales
