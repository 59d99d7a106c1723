"""The classic tiled GEMM: persistent with TMA, or one program per tile on plain pointers."""

from __future__ import annotations

from typing import ClassVar

from autotune_kernels.config import Params
from autotune_kernels.device import Device
from autotune_kernels.families.spec import DenseFamily, covering
from autotune_kernels.problem import GROUP, Problem, cdiv


def tile_suits(p: Params, problem: Problem, m: int, device: Device) -> bool:
    """Whether the tile is neither much larger than the problem, nor so small that it needs many waves."""
    tiles_m = cdiv(m, p["block_m"])
    tiles = tiles_m * cdiv(problem.n, p["block_n"])
    large = p["block_m"] * p["block_n"] >= 128 * 128
    return (
        p["block_m"] <= covering(m, 64, 256)
        and p["block_n"] <= covering(problem.n, 64, 256)
        and p["block_k"] <= covering(problem.k, 128, 256)
        and (large or tiles_m <= 2 or tiles <= 6 * device.sm_count)
        # group_m only matters with more than one wave, and more rows of tiles than its smallest value.
        and (p["group_m"] == 8 or (tiles_m > 8 and tiles > device.sm_count))
    )


def _guess_tile(problem: Problem, m: int, device: Device) -> tuple[int, int]:
    """The largest `(block_m, block_n)` that keeps most of the GPU busy."""
    for block_m, block_n in ((128, 128), (64, 128), (64, 64)):
        tiles = cdiv(m, block_m) * cdiv(problem.n, block_n)
        if block_m <= covering(m, 64, 128) and tiles >= 0.7 * device.sm_count:
            return block_m, block_n
    return 64, 32


class Tiled(DenseFamily):
    name = "tiled"
    parameters: ClassVar = {
        "block_m": (64, 128, 256),
        "block_n": (32, 64, 128, 256),
        "block_k": (64, 128),
        "stages": (3, 4, 5, 6),
        "warps": (4, 8),
        "group_m": (8, 16, 32),
        "tma": (0, 1),
        "pdl": (0, 1),
    }

    def why_illegal(self, p: Params, problem: Problem, device: Device) -> str | None:
        if p["tma"] and not device.has_tma:
            return "this GPU has no TMA"
        if p["block_m"] < 16 * p["warps"]:
            return "the tensor cores give each warp 16 rows, and the tile has too few"
        if problem.blockwise and p["block_n"] > GROUP:
            return "a tile must lie within one of the weight's scale blocks, which are 128 wide"
        sums = p["block_m"] * p["block_n"] // (32 * p["warps"])
        # Precise accumulation also holds the partial product that is about to be added.
        if sums * (2 if problem.precise else 1) > 128:
            return "the accumulator does not fit in registers"
        return None

    def suits(self, p: Params, problem: Problem, m: int, device: Device) -> bool:
        # Short K steps only serve to fit large tiles in a small shared memory.
        return (
            m >= 32
            and (p["block_k"] == 128 or device.smem_bytes < 128 << 10)
            and tile_suits(p, problem, m, device)
        )

    def guess(self, problem: Problem, m: int, device: Device) -> Params:
        block_m, block_n = _guess_tile(problem, m, device)
        roomy = device.smem_bytes >= 200 << 10
        return Params(
            block_m=block_m,
            block_n=block_n,
            block_k=128 if roomy else 64,
            stages=5 if roomy and not device.has_tensor_memory else 3,
            warps=block_m // 16,
            group_m=8,
            tma=int(device.has_tma),
            pdl=int(device.has_dependent_launch),
        )

    def smem_bytes(self, p: Params, problem: Problem, device: Device) -> int:
        operands = p["stages"] * (p["block_m"] + p["block_n"]) * p["block_k"]
        if problem.blockwise:
            operands += 4 * p["stages"] * p["block_m"]  # the activations' scales
        output = 2 * p["block_m"] * p["block_n"]
        if p["tma"] and device.has_tensor_memory:
            output *= 3  # the FP32 accumulator also passes through shared memory, to change its layout
        # A persistent program loads its next tile while it stores this one.
        return (operands + output if p["tma"] else max(operands, output)) + 2048
