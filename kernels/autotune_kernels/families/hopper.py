"""A warp-specialized Gluon kernel for Hopper: a producer warp loads by TMA, and consumers run wgmma."""

from __future__ import annotations

from typing import ClassVar

from autotune_kernels.config import Params
from autotune_kernels.device import Device
from autotune_kernels.families import pipeline
from autotune_kernels.problem import Problem


def sums_per_thread(p: Params) -> int:
    """The registers that a consumer's thread needs for the accumulator."""
    return p["block_m"] * p["block_n"] * p["fold"] ** 2 // (32 * p["warps"])


class Hopper(pipeline.PipelineFamily):
    name = "hopper"
    parameters: ClassVar = pipeline.PARAMETERS | {"warps": (4, 8)}

    def why_illegal(self, p: Params, problem: Problem, device: Device) -> str | None:
        if problem.precise:
            return "it has only fast accumulation"
        if p["block_m"] * p["fold"] < 16 * p["warps"]:
            return "wgmma gives each warp 16 rows, and the tile has too few"
        if p["teams"] * p["warps"] > 8:
            return "more than 8 consumer warps would leave each thread too few registers"
        if sums_per_thread(p) > 128:
            return "the accumulator does not fit in registers"
        return super().why_illegal(p, problem, device)

    def suits(self, p: Params, problem: Problem, m: int, device: Device) -> bool:
        # Two consumers take alternate tiles, so the second is idle unless some program has two tiles.
        busy = p["teams"] == 1 or pipeline.tiles(p, problem, m) > device.sm_count
        return busy and super().suits(p, problem, m, device)

    def seeds(self, problem: Problem, m: int, device: Device) -> list[Params]:
        return [
            self.with_stages(p | {"teams": 1, "warps": 8 if p["block_n"] > 128 else 4}, problem, m, device)
            for p in pipeline.seeds(problem, m, device, largest=(128, 256))
        ]

    def smem_bytes(self, p: Params, problem: Problem, device: Device) -> int:
        return pipeline.smem_bytes(p, store_rows=p["block_m"])
