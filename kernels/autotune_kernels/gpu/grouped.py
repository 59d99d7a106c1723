"""What the two grouped families share: the launches before and after their GEMMs, and the plan of all steps.

1. Quantize the tokens, and sort the slots by expert: see `routing.py`. For a tall tile it is two launches.
2. For each row, gather its token and compute `silu(gate) * up`, quantized again.
3. For each row, the down projection.
4. For each token, the weighted sum of its rows. It adds them in a fixed order, so results repeat exactly.

Activations get a scale for each GROUP values of a row in both recipes, since a tile that computes part of a
row cannot know the whole row's maximum. With 16-bit weights nothing is quantized.
"""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from autotune_kernels import reference
from autotune_kernels.config import Params
from autotune_kernels.experts_plans import Routing
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.experts_reference import ExpertWeights
from autotune_kernels.families.experts import TALL_TILE
from autotune_kernels.families.spec import covering
from autotune_kernels.gpu.common import (
    FP8_MAX,
    GROUP,
    await_previous_kernel,
    prefetch_to_l2,
    release_next_kernel,
)
from autotune_kernels.gpu.launcher import Launcher
from autotune_kernels.gpu.quantize import MIN_AMAX
from autotune_kernels.gpu.routing import (
    TILE_FIELDS,
    count_slots,
    list_tiles,
    sort_one_chunk,
    sort_one_expert,
    sum_counts,
)
from autotune_kernels.internals import compute_cache_keys
from autotune_kernels.launch_log import scratch
from autotune_kernels.problem import cdiv, next_power_of_2, pad_k

BAND = tl.constexpr(8)  # the `group_m` of `locate_tile`

# Every chunk's program reads the counts of all chunks, so more slots make the chunks longer instead.
MOST_CHUNKS = 128

_SORT_THREADS = 128
_SLOTS_PER_THREAD = 8
_GROUPS_PER_QUANTIZER = 32


@triton.jit
def quantize_groups(groups: tl.tensor) -> tl.tuple:
    """The FP8 values of FP32 `groups[R, GROUP]`, and each group's scale."""
    amax = tl.maximum(tl.max(tl.abs(groups), 1), MIN_AMAX)
    return (groups * tl.div_rn(FP8_MAX, amax)[:, None]).to(tl.float8e4nv), amax / FP8_MAX


@triton.jit
def prefetch_groups(
    x_ptr: tl.tensor, first: tl.tensor, M: tl.tensor, K: tl.constexpr, COUNT: tl.constexpr
) -> None:
    """Prefetches COUNT groups of 16-bit `x[M, K]`. A group is two cache lines."""
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    line = tl.arange(0, 2 * COUNT)
    group = first + line // 2
    token, k = tl.minimum(group // GROUPS, M - 1), group % GROUPS * GROUP + line % 2 * (GROUP // 2)
    prefetch_to_l2(x_ptr + token.to(tl.int64) * K + tl.minimum(k, K - 1))


@triton.jit(do_not_specialize=["map_length", "chunk_slots", "M"])
def count_chunks(
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    map_length: tl.tensor,
    count_ptr: tl.tensor,
    chunk_slots: tl.tensor,
    row_ptr: tl.tensor,
    M: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program fills one row of `counts[chunks, BINS]`."""
    await_previous_kernel(PDL)
    release_next_kernel(PDL)
    routing = (ids_ptr,) if map_ptr is None else (ids_ptr, map_ptr, map_length)
    first = tl.program_id(0) * chunk_slots
    end = tl.minimum(first + chunk_slots, M * TOP_K)
    counts = count_slots(routing, first, end, row_ptr, EXPERTS, BINS, BLOCK_SLOTS)
    tl.store(count_ptr + tl.program_id(0) * BINS + tl.arange(0, BINS), counts)


@triton.jit(do_not_specialize=["map_length", "chunk_slots", "sorters", "M"])
def quantize_and_sort(
    x_ptr: tl.tensor,
    q_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    map_length: tl.tensor,
    count_ptr: tl.tensor,
    chunk_slots: tl.tensor,
    sorters: tl.tensor,
    token_ptr: tl.tensor,
    row_ptr: tl.tensor,
    tile_ptr: tl.tensor,
    tile_count_ptr: tl.tensor,
    M: tl.tensor,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BINS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The first program lists the tiles, the next `sorters` sort, and any others quantize.

    With `count_ptr` a sorter takes a chunk of slots, and without it an expert.
    """
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    program, slots = tl.program_id(0), M * TOP_K
    if PDL and count_ptr is not None and q_ptr is not None and program > sorters:
        # The first quantizers' input arrives while the slots are counted.
        prefetch_groups(x_ptr, (program - sorters - 1) * BLOCK_GROUPS, M, K, BLOCK_GROUPS)
    await_previous_kernel(PDL)
    release_next_kernel(PDL)
    routing = (ids_ptr,) if map_ptr is None else (ids_ptr, map_ptr, map_length)
    if program <= sorters:
        if count_ptr is not None:
            rows, before = sum_counts(count_ptr, sorters, program - 1, BINS, BLOCK_SLOTS)
            if program == 0:
                list_tiles(rows, tile_ptr, tile_count_ptr, BLOCK_M)
            else:
                first, end = (program - 1) * chunk_slots, tl.minimum(program * chunk_slots, slots)
                next_row = tl.cumsum(rows, 0) - rows + before
                sort_one_chunk(routing, first, end, next_row, token_ptr, row_ptr, EXPERTS, TOP_K, BLOCK_SLOTS)
        elif program == 0:
            rows = count_slots(routing, 0, slots, row_ptr, EXPERTS, BINS, BLOCK_SLOTS)
            list_tiles(rows, tile_ptr, tile_count_ptr, BLOCK_M)
        else:
            sort_one_expert(program - 1, routing, slots, token_ptr, row_ptr, EXPERTS, TOP_K, BLOCK_SLOTS)
    elif q_ptr is not None:
        group = (program - sorters - 1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
        token, within = (group // GROUPS).to(tl.int64)[:, None], tl.arange(0, GROUP)[None, :]
        k = (group % GROUPS * GROUP)[:, None] + within
        x = tl.load(x_ptr + token * K + k, (token < M) & (k < K), 0.0)
        values, scale = quantize_groups(x.to(tl.float32))
        tl.store(q_ptr + group.to(tl.int64)[:, None] * GROUP + within, values, token < M)
        tl.store(scale_ptr + group, scale, group // GROUPS < M)


@triton.jit
def weighted_sum(
    output_ptr: tl.tensor,
    row_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    y_ptr: tl.tensor,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (N + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    n = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    await_previous_kernel(PDL)
    release_next_kernel(PDL)
    y = tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(TOP_K):
        row = tl.load(row_ptr + token * TOP_K + place)
        weight = tl.where(row >= 0, tl.load(weight_ptr + token * TOP_K + place).to(tl.float32), 0.0)
        y += weight * tl.load(output_ptr + row.to(tl.int64) * N + n, (row >= 0) & (n < N), 0.0).to(tl.float32)
    tl.store(y_ptr + token * N + n, y.to(y_ptr.dtype.element_ty), n < N)


class Rows(NamedTuple):
    """A GEMM's input or output: 16-bit values, or FP8 `values[R, pad_k(K)]` with `scale[R, groups]`."""

    values: Tensor
    scale: Tensor | None = None


class Tiles(NamedTuple):
    """The table of tiles. Only the GPU knows how much of it is filled."""

    table: Tensor
    length: Tensor


class GroupedGemm(ABC):
    """One of the two GEMMs. A `gated` one gathers its input's rows, and its epilogue is SwiGLU."""

    launch: Launcher

    def __init__(self, p: Params, problem: ExpertsProblem, gated: bool) -> None:
        self.n, self.k = (problem.width, problem.hidden) if gated else (problem.hidden, problem.width)
        self.block_n = GROUP.value if gated else p["down_block_n"]
        self.stages = p["stages" if gated else "down_stages"]
        self.keywords: dict[str, Any] = {
            "pdl": p["pdl"],
            "N": self.n,
            "K": self.k,
            "BLOCK_M": p["block_m"],
            "BLOCK_N": self.block_n,
            "BLOCKWISE": problem.blockwise,
        }

    def most_tiles(self, tiles: Tiles) -> int:
        """Those of the output, if the table is full."""
        return len(tiles.table) * cdiv(self.n, self.block_n)

    @abstractmethod
    def __call__(
        self, x: Rows, tokens: Tensor | None, weight: Tensor, scale: Tensor | None, y: Rows, tiles: Tiles
    ) -> None: ...


class Sorted(NamedTuple):
    """Each row's token, each slot's row or -1, and the tiles."""

    tokens: Tensor
    rows: Tensor
    tiles: Tiles


class QuantizeAndSort:
    """The first step. Quantizing hides the sort, except for the counting sort's short first launch."""

    def __init__(self, problem: ExpertsProblem, block_m: int, pdl: int) -> None:
        self._problem, self._block_m = problem, block_m
        self._bins = max(next_power_of_2(problem.experts), 32)
        is_tall = block_m >= TALL_TILE
        keywords: dict[str, Any] = {
            "warps": _SORT_THREADS // 32,
            "pdl": pdl,
            "EXPERTS": problem.experts,
            "TOP_K": problem.top_k,
            "BINS": self._bins,
            "BLOCK_SLOTS": _SORT_THREADS * (1 if is_tall else _SLOTS_PER_THREAD),
        }
        self.count = Launcher(count_chunks, **keywords) if is_tall else None
        self.launch = Launcher(
            quantize_and_sort,
            maxnreg=64,  # or too few of the quantizing programs would fit on an SM
            K=problem.hidden,
            BLOCK_M=block_m,
            BLOCK_GROUPS=_GROUPS_PER_QUANTIZER,
            **keywords,
        )

    def __call__(self, x: Tensor, routing: Routing, quantized: Rows | None) -> Sorted:
        """It also fills `quantized` from `x`."""
        experts, m, ids = self._problem.experts, len(x), routing.of_ids()
        slots = m * self._problem.top_k
        # Each expert's last tile may be short of all but one row.
        most_tiles = (slots + min(experts, slots) * (self._block_m - 1)) // self._block_m
        tiles = Tiles(*(scratch(x, shape, torch.int32) for shape in ((most_tiles, TILE_FIELDS.value), (1,))))
        tokens, rows = (scratch(x, (slots,), torch.int32) for _ in range(2))

        counts, chunk_slots, sorters = None, 0, experts
        if self.count is not None:
            chunk_slots = cdiv(slots, MOST_CHUNKS * _SORT_THREADS) * _SORT_THREADS
            sorters = cdiv(slots, chunk_slots)
            counts = scratch(x, (sorters, self._bins), torch.int32)
            self.count(sorters, *ids, counts, chunk_slots, rows, m)
        groups = 0 if quantized is None else m * cdiv(self._problem.hidden, GROUP.value)
        programs, outputs = 1 + sorters + cdiv(groups, _GROUPS_PER_QUANTIZER), quantized or (None, None)
        self.launch(programs, x, *outputs, *ids, counts, chunk_slots, sorters, tokens, rows, *tiles, m)
        return Sorted(tokens, rows, tiles)


class GroupedPlan:
    def __init__(self, p: Params, problem: ExpertsProblem, gate_up: GroupedGemm, down: GroupedGemm) -> None:
        self._problem, self._gate_up, self._down = problem, gate_up, down
        self._sort = QuantizeAndSort(problem, p["block_m"], p["pdl"])
        self._sum_block = covering(problem.hidden, 128, 1024)
        self._sum = Launcher(
            weighted_sum, warps=4, pdl=p["pdl"], N=problem.hidden, TOP_K=problem.top_k, BLOCK=self._sum_block
        )
        self.launches = [self._sort.launch, gate_up.launch, down.launch, self._sum]
        if self._sort.count is not None:
            self.launches.append(self._sort.count)

    def __call__(self, x: Tensor, routing: Routing, weights: ExpertWeights, y: Tensor) -> None:
        problem, m, fp8 = self._problem, len(x), weights.down_scale is not None
        slots = m * problem.top_k
        source = _allocate(x, m, problem.hidden, fp8) if fp8 else Rows(x)
        tokens, rows, tiles = self._sort(x, routing, source if fp8 else None)
        hidden = _allocate(x, slots, problem.width, fp8)
        self._gate_up(source, tokens, weights.gate_up, weights.gate_up_scale, hidden, tiles)
        outputs = scratch(x, (slots, problem.hidden), x.dtype)
        self._down(hidden, None, weights.down, weights.down_scale, Rows(outputs), tiles)
        self._sum(m * cdiv(problem.hidden, self._sum_block), outputs, rows, routing.weights, y)


def _allocate(x: Tensor, rows: int, k: int, fp8: bool) -> Rows:
    values = scratch(x, (rows, pad_k(k)), reference.FP8 if fp8 else x.dtype)
    return Rows(values, scratch(x, (rows, cdiv(k, GROUP.value)), torch.float32) if fp8 else None)


compute_cache_keys(globals())
