"""The activation quantizer, and the part of it that the fused producers share."""

from typing import Any

import torch
import triton
import triton.language as tl

from autotune_kernels import reference
from autotune_kernels.families.spec import covering
from autotune_kernels.gpu.common import FP8_MAX, GROUP, start_producer
from autotune_kernels.gpu.launcher import Launcher
from autotune_kernels.launch_log import scratch
from autotune_kernels.problem import Scaling, cdiv, next_power_of_2, pad_k
from autotune_kernels.reference import Quantized

MIN_AMAX = tl.constexpr(reference.MIN_AMAX)

# The longest row that one program holds in registers. A longer one is read twice.
MAX_BLOCK = 32768
PER_THREAD = 32
FLAT_BLOCK = 2048
FLAT_PER_THREAD = 16


@triton.jit
def locate_block(PADDED_K: tl.constexpr, BLOCK: tl.constexpr, SCALING: tl.constexpr) -> tl.tuple:
    """This program's row, and the first column of its block. A scale a token needs the whole row."""
    BLOCKS: tl.constexpr = 1 if SCALING == "token" else (PADDED_K + BLOCK - 1) // BLOCK
    return (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS * BLOCK


@triton.jit
def clear_block(q_ptr: tl.tensor, PADDED_K: tl.constexpr, BLOCK: tl.constexpr, SCALING: tl.constexpr) -> None:
    """Zeroes this program's block of a row past M."""
    row, first = locate_block(PADDED_K, BLOCK, SCALING)
    for start in tl.static_range(0, PADDED_K if SCALING == "token" else 1, BLOCK):
        k = first + start + tl.arange(0, BLOCK)
        tl.store(q_ptr + row * PADDED_K + k, tl.zeros((BLOCK,), tl.float8e4nv), k < PADDED_K)


@triton.jit
def store_quantized(
    PRODUCE: tl.constexpr,
    operands: tl.tuple,
    q_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    static_scale: tl.tensor,
    M: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALING: tl.constexpr,
) -> None:
    """Quantizes this program's block of `PRODUCE(operands, row, k, K)`, which is FP32 and zero past K."""
    row, first = locate_block(PADDED_K, BLOCK, SCALING)
    k = first + tl.arange(0, BLOCK)
    q_ptr += row * PADDED_K
    values = PRODUCE(operands, row, k, K)

    # Every inverse is rounded as torch rounds it: 16-bit inputs often land on a tie between two FP8 values.
    if SCALING == "token":
        amax = tl.maximum(tl.max(tl.abs(values)), MIN_AMAX)
        for start in tl.static_range(BLOCK, PADDED_K, BLOCK):
            amax = tl.maximum(amax, tl.max(tl.abs(PRODUCE(operands, row, start + k, K))))
        inverse = tl.div_rn(FP8_MAX, amax)
        for start in tl.static_range(BLOCK, PADDED_K, BLOCK):
            rest = PRODUCE(operands, row, start + k, K) * inverse
            tl.store(q_ptr + start + k, rest.to(tl.float8e4nv), start + k < PADDED_K)
        tl.store(q_ptr + k, (values * inverse).to(tl.float8e4nv), k < PADDED_K)
        tl.store(scale_ptr + row, amax / FP8_MAX)
    elif SCALING == "group":
        groups = tl.reshape(values, (BLOCK // GROUP, GROUP))
        amax = tl.maximum(tl.max(tl.abs(groups), 1, keep_dims=True), MIN_AMAX)
        scaled = tl.reshape(groups * tl.div_rn(FP8_MAX, amax), (BLOCK,))
        tl.store(q_ptr + k, scaled.to(tl.float8e4nv), k < PADDED_K)
        group = first // GROUP + tl.arange(0, BLOCK // GROUP)[:, None]
        tl.store(scale_ptr + group.to(tl.int64) * M + row, amax / FP8_MAX, group < PADDED_K // GROUP)
    else:
        # The conversion saturates. Adding 0 * x first turns an infinity into NaN, so that it is not hidden.
        scaled = values * tl.div_rn(1.0, static_scale) + 0.0 * values
        tl.store(q_ptr + k, scaled.to(tl.float8e4nv), k < PADDED_K)
        tl.store(scale_ptr + row, static_scale, first == 0)


@triton.jit
def read_row(x_ptr: tl.tensor, row: tl.tensor, k: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.load(x_ptr + row * K + k, k < K, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["M", "counter_count"])
def quantize_rows(
    x_ptr: tl.tensor,
    q_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    static_scale_ptr: tl.tensor,
    M: tl.tensor,
    counter_ptr: tl.tensor,
    counter_count: tl.tensor,
    CANDIDATES: tl.constexpr,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A static scale is the largest of the CANDIDATES values at `static_scale_ptr`."""
    start_producer(M, PDL)
    if locate_block(PADDED_K, BLOCK, SCALING)[0] >= M:
        clear_block(q_ptr, PADDED_K, BLOCK, SCALING)
    else:
        scale = (
            None if static_scale_ptr is None else tl.max(tl.load(static_scale_ptr + tl.arange(0, CANDIDATES)))
        )
        store_quantized(read_row, x_ptr, q_ptr, scale_ptr, scale, M, K, PADDED_K, BLOCK, SCALING)

    if counter_ptr is not None:
        for first in range(tl.program_id(0) * 128, counter_count, tl.num_programs(0) * 128):
            index = first + tl.arange(0, 128)
            tl.store(counter_ptr + index, 0, index < counter_count)


class Blocks:
    """How a kernel that ends in `store_quantized` splits its rows among programs."""

    def __init__(self, k: int, scaling: Scaling, whole_rows: bool = False, inputs: int = 1) -> None:
        self._padded_k = pad_k(k)
        self._groups = (self._padded_k // GROUP.value,) if scaling == "group" else ()
        whole_rows = whole_rows or scaling == "token"
        block = min(next_power_of_2(self._padded_k), MAX_BLOCK if whole_rows else FLAT_BLOCK // inputs)
        per_thread = PER_THREAD if whole_rows else FLAT_PER_THREAD // inputs
        self.per_row = 1 if whole_rows else cdiv(self._padded_k, block)
        self.keywords: dict[str, Any] = {
            "warps": min(max(block // (32 * per_thread), 1), 32),
            "K": k,
            "PADDED_K": self._padded_k,
            "BLOCK": block,
            "SCALING": scaling,
        }

    def allocate(self, like: torch.Tensor, m: int, rows: int | None = None) -> Quantized:
        """`rows` of values; or M of them, with unwritten room behind to fill any GEMM's last tile."""
        held = rows or _whole_tiles(m, covering(m, 64, 256))
        values = scratch(like, (held, self._padded_k), reference.FP8)
        return Quantized(values if rows else values[:m], scratch(like, (*self._groups, m), torch.float32))


def _whole_tiles(m: int, tile_rows: int) -> int:
    return cdiv(m, tile_rows) * tile_rows


class Quantizer:
    """TMA is slow to load a tile that crosses its tensor's edge, so the values fill whole tiles of rows.

    `tile_rows` is None where the kernel that will read them is not known.
    """

    def __init__(
        self, k: int, scaling: Scaling, pdl: int, candidates: int = 1, tile_rows: int | None = 1
    ) -> None:
        self._tile_rows = tile_rows
        self._blocks = Blocks(k, scaling)
        self.launch = Launcher(quantize_rows, pdl=pdl, CANDIDATES=candidates, **self._blocks.keywords)

    def __call__(
        self,
        x: torch.Tensor | Quantized,
        static_scale: torch.Tensor | None,
        counters: torch.Tensor | None = None,
    ) -> Quantized:
        """Quantizes a 16-bit `x[M, K]` and zeroes `counters` in one launch. An FP8 `x` gets neither."""
        if isinstance(x, Quantized):
            return Quantized(_extended(x.values, self._tile_rows or 1), x.scale)
        m = x.shape[0]
        rows = self._tile_rows and _whole_tiles(m, self._tile_rows)
        out = self._blocks.allocate(x, m, rows)
        count = 0 if counters is None else counters.shape[0]
        self.launch((rows or m) * self._blocks.per_row, x, *out, static_scale, m, counters, count)
        return out


def _extended(values: torch.Tensor, tile_rows: int) -> torch.Tensor:
    """`values` up to whole tiles, as far as its memory goes. What the added rows hold reaches no output."""
    m, width = values.shape
    if m % tile_rows == 0:
        return values
    held = (values.untyped_storage().nbytes() - int(values.storage_offset())) // width
    return values.as_strided((min(_whole_tiles(m, tile_rows), held), width), (width, 1))
