"""The family's spec. Lookup imports it, so it must not import torch or Triton."""

from typing import ClassVar

from autotune.extend import DenseFamily, Device, Params, Problem


class Example(DenseFamily):
    name = "example"
    plan = "own_kernel.kernel:Plan"
    parameters: ClassVar = {"block_m": (16, 64, 128), "block_n": (32, 64, 128), "stages": (3, 4)}

    def why_illegal(self, p: Params, problem: Problem, device: Device) -> str | None:
        if problem.blockwise:
            return "it takes one scale for each row, and no block scales"
        if problem.precise:
            return "it has only fast accumulation"
        return None

    def guess(self, problem: Problem, m: int, device: Device) -> Params:
        return Params(block_m=16 if m <= 16 else 64, block_n=64, stages=4)

    def smem_bytes(self, p: Params, problem: Problem, device: Device) -> int:
        return p["stages"] * (p["block_m"] + p["block_n"]) * 128 + 1024
