"""What the Hopper families share: a ring of shared-memory stages, the warp that fills it, and the epilogue.

`full[s]` says that stage s has arrived, and `empty[s]` that the math warps are done with it.

With FOLD > 1 each operand's `[rows, K]` is read as `[rows * FOLD, K / FOLD]`, and the products of like
stretches of K are summed: a few tokens then fill wgmma's 64 rows, in place of zeros.

A Triton tensor's sides are powers of two, so a tile of 48, 96 or 192 columns is two panels: a main one, and
a side panel of half its width. Such widths fill the SMs' rounds on layers that the others divide badly.
"""

from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from autotune_kernels.config import Params
from autotune_kernels.device import Device
from autotune_kernels.families.pipeline import main_columns
from autotune_kernels.gpu.common import GROUP, await_previous_kernel, locate_tile
from autotune_kernels.gpu.launcher import persistent_programs
from autotune_kernels.gpu.quantize import Quantizer
from autotune_kernels.gpu.versions import async_load, tma_load, tma_store
from autotune_kernels.problem import Problem, cdiv
from autotune_kernels.reference import Quantized, Weight

# An SM's 65,536 registers, shared by the loader's warpgroup and two of math warps.
LOADER_REGISTERS = gl.constexpr(40)
TEAM_REGISTERS = gl.constexpr(232)
ALL_REGISTERS = 168


@gluon.jit
def make_stages(desc: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    ROWS: gl.constexpr = desc.block_type.shape[0]
    BLOCK_K: gl.constexpr = desc.block_type.shape[1]
    return gl.allocate_shared_memory(desc.dtype, [STAGES, ROWS, BLOCK_K], desc.layout)


@gluon.jit
def make_ring(x_desc: gl.tensor, w_descs: gl.tuple, STAGES: gl.constexpr, READERS: gl.constexpr) -> gl.tuple:
    x_stages = make_stages(x_desc, STAGES)
    main = make_stages(w_descs[0], STAGES)
    panels = (main, make_stages(w_descs[1], STAGES)) if len(w_descs) == 2 else (main,)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(empty.index(stage), count=READERS)
    return x_stages, panels, full, empty


@gluon.jit
def plan_walk(
    ring: gl.tuple,
    M: gl.tensor,
    N: gl.tensor,
    edge: gl.tensor,
    group_m: gl.tensor,
    folded_k: gl.tensor,
    FOLD: gl.constexpr,
) -> gl.tuple:
    """The rows and columns of tiles, their order, the steps in each, and the column that panels end by."""
    BLOCK_N: gl.constexpr = ring[1][0].shape[1] // FOLD * (1 + len(ring[1])) // 2
    tiles_m = gl.cdiv(M, ring[0].shape[1] // FOLD)
    return tiles_m, gl.cdiv(N, BLOCK_N), group_m, gl.cdiv(folded_k, ring[0].shape[2]), edge


@gluon.jit
def locate_panels(tile: gl.tensor, ring: gl.tuple, walk: gl.tuple, FOLD: gl.constexpr) -> gl.tuple:
    """A tile's first row, and the first columns of its main panel and of its side panel, if it has one.

    TMA is slow to load across a tensor's edge, so a panel that would cross it moves back. The columns that
    it then shares with its neighbour get the same values twice.
    """
    tiles_m, tiles_n, group_m, _, edge = walk
    MAIN: gl.constexpr = ring[1][0].shape[1] // FOLD
    tile_m, tile_n = locate_tile(tile, tiles_m, tiles_n, group_m)
    main = tile_n * MAIN
    if len(ring[1]) == 2:
        # Main, side, side, main: so each panel starts at a multiple of its width, and has one block scale.
        main = (tile_n // 2 * 3 + tile_n % 2 * 2) * MAIN
    side = (tile_n // 2 * 6 + 2 + tile_n % 2) * (MAIN // 2)
    starts = gl.minimum(main, gl.maximum(edge - MAIN, 0)), gl.minimum(side, gl.maximum(edge - MAIN // 2, 0))
    return tile_m * (ring[0].shape[1] // FOLD), starts


@gluon.jit
def advance(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def load_scales(
    ring: gl.tuple, scales: gl.tuple, corner: gl.tuple, step: gl.tensor, stage: gl.tensor, FOLD: gl.constexpr
) -> None:
    """Copies a stage's block scales: one of each operand for every tile row and GROUP of K.

    Unlike TMA, these small copies can gather, so they serve any fold and need no padding.
    """
    x_scale_ptr, w_scale_ptr, x_slots, w_slots, M, groups = scales
    PANELS: gl.constexpr = len(ring[1])
    PARTS: gl.constexpr = ring[0].shape[2] // GROUP
    LANES: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    row = gl.arange(0, x_slots.shape[1], LANES)
    w_row = gl.arange(0, w_slots.shape[1], LANES)
    x_ptrs = x_scale_ptr + gl.minimum(corner[0] + row // FOLD, M - 1)
    for part in gl.static_range(PARTS):
        group = gl.minimum(step * PARTS + part, groups - 1)
        slot = stage * PARTS + part
        async_load(x_slots.index(slot), x_ptrs + (row % FOLD * groups + group).to(gl.int64) * M)
        for panel in gl.static_range(PANELS):
            w_ptr = w_scale_ptr + corner[1][panel] // GROUP * groups * FOLD
            async_load(w_slots.index(slot * PANELS + panel), w_ptr + (w_row % FOLD * groups + group))
    async_copy.mbarrier_arrive(ring[2].index(stage))


@gluon.jit
def load_weights(
    w_descs: gl.tuple, ring: gl.tuple, corner: gl.tuple, step: gl.tensor, stage: gl.tensor, FOLD: gl.constexpr
) -> None:
    x_stages, panels, full, _ = ring
    BLOCK_K: gl.constexpr = x_stages.shape[2]
    STAGE_BYTES: gl.constexpr = (x_stages.shape[1] + panels[0].shape[1] * (1 + len(panels)) // 2) * BLOCK_K
    mbarrier.expect(full.index(stage), STAGE_BYTES)
    for panel in gl.static_range(len(panels)):
        first = corner[1][panel] * FOLD
        tma_load(w_descs[panel], [first, step * BLOCK_K], full.index(stage), panels[panel].index(stage))


@gluon.jit
def load_activations(
    x_desc: gl.tensor,
    ring: gl.tuple,
    scales: gl.tuple,
    corner: gl.tuple,
    step: gl.tensor,
    stage: gl.tensor,
    FOLD: gl.constexpr,
) -> None:
    """The scales go first: the stage's barrier cannot complete before the values that follow them."""
    if len(scales) > 0:
        load_scales(ring, scales, corner, step, stage, FOLD)
    tma_load(x_desc, [corner[0] * FOLD, step * ring[0].shape[2]], ring[2].index(stage), ring[0].index(stage))


@gluon.jit
def load_tiles(
    x_desc: gl.tensor,
    w_descs: gl.tuple,
    ring: gl.tuple,
    walk: gl.tuple,
    scales: gl.tuple,
    FOLD: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = ring[0].shape[0]
    steps = walk[3]

    # The first weights are fetched while the quantizer still runs.
    first_corner = locate_panels(gl.program_id(0), ring, walk, FOLD)
    ahead = gl.minimum(steps, STAGES)
    for step in range(ahead):
        load_weights(w_descs, ring, first_corner, step, step, FOLD)
    await_previous_kernel(PDL)
    for step in range(ahead):
        load_activations(x_desc, ring, scales, first_corner, step, step, FOLD)

    stage, phase = ahead % STAGES, ahead // STAGES
    for tile in range(gl.program_id(0), walk[0] * walk[1], gl.num_programs(0)):
        corner = locate_panels(tile, ring, walk, FOLD)
        for step in range(gl.where(tile == gl.program_id(0), ahead, 0), steps):
            mbarrier.wait(ring[3].index(stage), phase ^ 1)
            load_weights(w_descs, ring, corner, step, stage, FOLD)
            load_activations(x_desc, ring, scales, corner, step, stage, FOLD)
            stage, phase = advance(stage, phase, STAGES)


@gluon.constexpr_function
def mma_layout(warps: int, columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 32])


@gluon.constexpr_function
def output_layout(mma: Any, fold: int) -> Any:
    return mma if fold == 1 else gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])


@gluon.jit
def unfold(sums: gl.tensor, FOLD: gl.constexpr) -> gl.tensor:
    """Adds up the products of like stretches of K, and drops the rest."""
    if FOLD > 1:
        MMA: gl.constexpr = sums.type.layout
        row = gl.arange(0, sums.shape[0], gl.SliceLayout(1, MMA))[:, None]
        column = gl.arange(0, sums.shape[1], gl.SliceLayout(0, MMA))[None, :]
        like = gl.where(row % FOLD == column % FOLD, sums, 0.0)
        like = like.reshape((sums.shape[0] // FOLD, FOLD, sums.shape[1] // FOLD, FOLD))
        return gl.convert_layout(gl.sum(gl.sum(like, 3), 1), output_layout(MMA, FOLD))
    else:  # noqa: RET505 - Gluon would compile what follows a return
        return sums


@gluon.jit
def make_staging(y_target: gl.tensor, STORE_PARTS: gl.constexpr) -> gl.tensor:
    if STORE_PARTS:
        return gl.allocate_shared_memory(y_target.dtype, y_target.block_type.shape, y_target.layout)
    else:  # noqa: RET505
        return 0


@gluon.jit
def store_part(y_desc: gl.tensor, staging: gl.tensor, y: gl.tensor, m: gl.tensor, n: gl.tensor) -> None:
    tma.store_wait(0)
    staging.store(y)
    fence_async_shared()
    tma_store(y_desc, [m, n], staging)


@gluon.jit
def store_output(
    y: gl.tensor,
    first_m: gl.tensor,
    first_n: gl.tensor,
    output: gl.tuple,
    bias_ptr: gl.tensor,
    staging: gl.tensor,
    STORE_PARTS: gl.constexpr,
) -> None:
    """Adds the bias to FP32 `y`. The target is a tensor descriptor, or a pointer if STORE_PARTS is 0."""
    target, M, N = output
    HALF: gl.constexpr = y.shape[1] // 2
    m = first_m + gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))
    n = first_n + gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))
    if bias_ptr is not None:
        y += gl.load(bias_ptr + n, n < N).to(gl.float32)[None, :]
    if STORE_PARTS == 0:
        pointers = target + m.to(gl.int64)[:, None] * N + n[None, :]
        gl.store(pointers, y.to(target.dtype.element_ty), (m < M)[:, None] & (n < N)[None, :])
    elif STORE_PARTS == 1:
        store_part(target, staging, y.to(target.dtype), first_m, first_n)
    else:
        # Half the staging memory leaves room for one more stage of a large tile.
        left, right = y.to(target.dtype).reshape((y.shape[0], 2, HALF)).permute((0, 2, 1)).split()
        store_part(target, staging, left, first_m, first_n)
        store_part(target, staging, right, first_m, first_n + HALF)


@gluon.jit
def drain(staging: gl.tensor, STORE_PARTS: gl.constexpr) -> None:
    if STORE_PARTS:
        tma.store_wait(0)
        staging._keep_alive()


class PipelinePlan:
    """Launches a kernel built on the ring, which stores `store_rows` rows of its output at a time."""

    launch: Any

    def __init__(self, p: Params, problem: Problem, device: Device, store_rows: int) -> None:
        self._p = p
        self._sm_count = device.sm_count
        self._folded_k = problem.padded_k // p["fold"]
        self._x_block = [p["block_m"] * p["fold"], p["block_k"]]
        main = main_columns(p)
        self._w_block = [main * p["fold"], p["block_k"]]
        self._side_block = [main // 2, p["block_k"]] if main < p["block_n"] else None
        self._y_block = [store_rows, main // max(p["store_parts"], 1)]
        self._fp8_layout = gl.NVMMASharedLayout.get_default_for(self._x_block, gl.float8e4nv)
        self._y_layout = gl.NVMMASharedLayout.get_default_for(self._y_block, getattr(gl, problem.dtype))
        self._quantize = Quantizer(problem.k, problem.scaling, p["pdl"], tile_rows=p["block_m"])

    def _folded(self, values: torch.Tensor, block: list[int]) -> TensorDescriptor:
        shape = [values.shape[0] * self._p["fold"], self._folded_k]
        return TensorDescriptor(values, shape, [self._folded_k, 1], block, self._fp8_layout)

    def __call__(
        self, x: torch.Tensor | Quantized, weight: Weight, bias: torch.Tensor | None, y: torch.Tensor
    ) -> None:
        p = self._p
        m, n = y.shape
        values, scale = self._quantize(x, weight.input_scale)
        self.launch(
            persistent_programs(cdiv(m, p["block_m"]) * cdiv(n, p["block_n"]), self._sm_count),
            scale,
            weight.scale,
            bias,
            self._folded(values, self._x_block),
            self._folded(weight.values, self._w_block),
            self._side_block and self._folded(weight.values, self._side_block),
            TensorDescriptor.from_tensor(y, self._y_block, self._y_layout) if p["store_parts"] else y,
            m,
            n,
            p["group_m"],
            self._folded_k,
        )
