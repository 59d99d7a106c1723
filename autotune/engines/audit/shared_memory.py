"""The least shared memory that the engines' kernels take for a row."""

from __future__ import annotations

from typing import NamedTuple

from autotune_kernels.device import Device

_WARP_THREADS = 32
_LEAST_COPY_BYTES = 4  # of one thread's asynchronous copy
_ALIGNED_BYTES = 16  # Triton assumes nothing of a stride that is not a multiple of this


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    swapped: bool = False


def least_smem_bytes(tile: Tile, k: int, device: Device) -> int:
    """For a layer of `k` inputs. A lower bound, so that a row which runs is never called too large.

    It counts the buffers of the FP8 operands. Scales, barriers and the output's change of layout are left
    out: they depend on Triton's release.
    """
    operands = (tile.m * tile.k, tile.n * tile.k)
    # Unless they are loaded ahead, the operands of a swapped or thin tile can go straight to registers.
    unstaged = 0 if tile.swapped or min(tile.m, tile.n) < 16 else max(operands)
    if tile.stages < 2 or k % _ALIGNED_BYTES:
        return unstaged
    staged = sum(size for size in operands if size >= _LEAST_COPY_BYTES * _WARP_THREADS * tile.warps)
    buffers = tile.stages if _multiplies_in_shared_memory(tile, device) else tile.stages - 1
    return max(unstaged, buffers * staged)


def _multiplies_in_shared_memory(tile: Tile, device: Device) -> bool:
    """If not, one stage is held in registers."""
    rows, columns = (tile.n, tile.m) if tile.swapped else (tile.m, tile.n)
    if rows < 64 or columns < 16:
        return False
    return (device.has_wgmma and tile.warps >= 4) or (device.has_tensor_memory and tile.warps in (4, 8))
