"""Device code of the `hopper_precise` family.

Each GROUP of K is multiplied on its own and then added to FP32 sums, times its block scales if it has any.
The tensor cores would idle during that addition, so two teams of four warps split a tile's rows and take
turns at them. A team works through its rows in one or two slabs of 64.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from autotune_kernels.config import Params
from autotune_kernels.device import Device
from autotune_kernels.families.hopper_precise import sums_per_thread
from autotune_kernels.gpu.common import AT_START, GROUP, STAGGERED, await_previous_kernel, release_next_kernel
from autotune_kernels.gpu.launcher import Launcher
from autotune_kernels.gpu.pipeline import (
    ALL_REGISTERS,
    LOADER_REGISTERS,
    TEAM_REGISTERS,
    PipelinePlan,
    advance,
    drain,
    load_tiles,
    locate_panels,
    make_ring,
    make_staging,
    mma_layout,
    plan_walk,
    store_output,
    unfold,
)
from autotune_kernels.problem import Problem

SLAB = gl.constexpr(64)


@triton.jit
def take_turn(TEAM: tl.constexpr, NOW: tl.constexpr) -> None:
    """Waits on a named barrier of the team's own. Triton numbers its barriers from 0, one for a partition."""
    if NOW:
        WAIT: tl.constexpr = "bar.sync 9, 256; // $0" if TEAM else "bar.sync 8, 256; // $0"
        tl.inline_asm_elementwise(WAIT, "=r", [], tl.int32, False, 1)


@triton.jit
def pass_turn(TEAM: tl.constexpr, NOW: tl.constexpr) -> None:
    """Lets the other team queue its products behind those that this one has started."""
    if NOW:
        ARRIVE: tl.constexpr = "bar.arrive 8, 256; // $0" if TEAM else "bar.arrive 9, 256; // $0"
        tl.inline_asm_elementwise(ARRIVE, "=r", [], tl.int32, False, 1)


@gluon.jit
def start_product(
    ring: gl.tuple,
    stage: gl.tensor,
    ROW: gl.constexpr,
    PART: gl.constexpr,
    PANEL: gl.constexpr,
    spent: gl.tensor,
) -> gl.tensor:
    """Multiplies a slab by one GROUP of K, into the registers of `spent`."""
    x = ring[0].index(stage).slice(ROW, SLAB).slice(PART * GROUP, GROUP, dim=1)
    w = ring[1][PANEL].index(stage).slice(PART * GROUP, GROUP, dim=1).permute((1, 0))
    return warpgroup_mma(x, w, spent, use_acc=False, is_async=True)


@gluon.jit
def block_scale(
    scales: gl.tuple, slot: gl.tensor, ROW: gl.constexpr, PANEL: gl.constexpr, MMA: gl.constexpr
) -> gl.tensor:
    """`[SLAB, 1]`: the product of both operands' scales, for each row."""
    ROWS: gl.constexpr = gl.SliceLayout(1, MMA)
    if len(scales) == 0:
        return gl.full((SLAB,), 1.0, gl.float32, ROWS)[:, None]
    else:  # noqa: RET505 - Gluon would compile what follows a return
        x_slots, w_slots = scales[2], scales[3]
        w_scale = w_slots.index(slot * (w_slots.shape[0] // x_slots.shape[0]) + PANEL).load(ROWS)
        return (x_slots.index(slot).slice(ROW, SLAB).load(ROWS) * w_scale)[:, None]


@gluon.jit
def finish_slab(
    sums: gl.tensor,
    first_m: gl.tensor,
    first_n: gl.tensor,
    work: gl.tuple,
    bias_ptr: gl.tensor,
    staging: gl.tensor,
    BLOCKWISE: gl.constexpr,
    FOLD: gl.constexpr,
    STORE_PARTS: gl.constexpr,
) -> None:
    x_scale_ptr, w_scale_ptr, output, _, _ = work
    y = unfold(sums, FOLD)
    if not BLOCKWISE:
        m = first_m + gl.arange(0, y.shape[0], gl.SliceLayout(1, y.type.layout))
        n = first_n + gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))
        y = (
            y
            * gl.load(w_scale_ptr + n, n < output[2])[None, :]
            * gl.load(x_scale_ptr + m, m < output[1])[:, None]
        )
    store_output(y, first_m, first_n, output, bias_ptr, staging, STORE_PARTS)


@gluon.jit
def compute_tiles(
    work: gl.tuple,
    bias_ptr: gl.tensor,
    scales: gl.tuple,
    TEAM: gl.constexpr,
    TEAMS: gl.constexpr,
    FOLD: gl.constexpr,
    STORE_PARTS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    _, _, output, ring, walk = work
    x_stages, panels, full, empty = ring
    ROWS: gl.constexpr = x_stages.shape[1]
    COLUMNS: gl.constexpr = panels[0].shape[1]
    SIDE: gl.constexpr = len(panels) == 2
    OTHER_COLUMNS: gl.constexpr = COLUMNS // len(panels)
    PARTS: gl.constexpr = x_stages.shape[2] // GROUP
    SLABS: gl.constexpr = ROWS // SLAB // TEAMS
    ROW: gl.constexpr = TEAM * SLABS * SLAB
    BLOCKWISE: gl.constexpr = len(scales) > 0
    MMA: gl.constexpr = mma_layout(4, COLUMNS)
    OTHER_MMA: gl.constexpr = mma_layout(4, OTHER_COLUMNS)
    # A team has only the other's turn in which to add up, so it frees the last stage and awaits the next
    # while its own products run. That holds one more stage, which a ring of three cannot spare.
    OVERLAP: gl.constexpr = TEAMS == 2 and x_stages.shape[0] > 3
    staging = make_staging(output[0], STORE_PARTS)

    await_previous_kernel(PDL)
    pass_turn(TEAM, TEAM == 1)
    last_stage = 0
    stage = 0
    phase = 0
    for tile in range(gl.program_id(0), walk[0] * walk[1], gl.num_programs(0)):
        sums = gl.zeros((SLAB, COLUMNS), gl.float32, MMA)
        other = gl.zeros(
            (SLAB, OTHER_COLUMNS), gl.float32, OTHER_MMA
        )  # the second slab's, or the side panel's
        product = gl.zeros((SLAB, COLUMNS), gl.float32, MMA)
        if OVERLAP:
            mbarrier.wait(full.index(stage), phase)
        for step in range(walk[3]):
            if not OVERLAP:
                mbarrier.wait(full.index(stage), phase)
            next_stage, next_phase = advance(stage, phase, x_stages.shape[0])
            take_turn(TEAM, TEAMS == 2)
            pending = start_product(ring, stage, ROW, 0, 0, product)
            if PARTS == 2 or SIDE:
                # The second half of K, or the side panel, runs while the first product is added.
                spare = gl.zeros((SLAB, OTHER_COLUMNS), gl.float32, OTHER_MMA)
                second = start_product(ring, stage, ROW, PARTS - 1, len(panels) - 1, spare)
            pass_turn(TEAM, TEAMS == 2)
            scale = block_scale(scales, stage * PARTS, ROW, 0, MMA)
            if PARTS == 2 or SIDE:
                last_scale = block_scale(scales, stage * PARTS + PARTS - 1, ROW, len(panels) - 1, OTHER_MMA)
            elif SLABS == 2:
                last_scale = block_scale(scales, stage, ROW + SLAB, 0, MMA)
            else:
                last_scale = scale
            if OVERLAP:
                mbarrier.arrive(empty.index(last_stage), pred=step > 0)

            if PARTS == 2 or SIDE:
                sums += warpgroup_mma_wait(1, deps=(pending,)) * scale
                pending = second
            elif SLABS == 2:
                product = warpgroup_mma_wait(0, deps=(pending,))
                # This wait pins the addition here. Moved past the next product's start, it would spill.
                sums = warpgroup_mma_wait(0, deps=(sums + product * scale,))
                take_turn(TEAM, TEAMS == 2)
                pending = start_product(ring, stage, ROW + SLAB, 0, 0, product)
                pass_turn(TEAM, TEAMS == 2)
            if OVERLAP:
                mbarrier.wait(full.index(next_stage), next_phase, pred=step < walk[3] - 1)
            last = warpgroup_mma_wait(0, deps=(pending,))
            if PARTS == 1 and not SIDE:
                product = last
            if not OVERLAP:
                mbarrier.arrive(empty.index(stage))
            if SLABS == 2 or SIDE:
                other += last * last_scale
            else:
                sums += last * last_scale
            last_stage, stage, phase = stage, next_stage, next_phase
        if OVERLAP:
            mbarrier.arrive(empty.index(last_stage))

        m, starts = locate_panels(tile, ring, walk, FOLD)
        finish_slab(sums, m + ROW, starts[0], work, bias_ptr, staging, BLOCKWISE, FOLD, STORE_PARTS)
        if SLABS == 2:
            finish_slab(
                other, m + ROW + SLAB, starts[0], work, bias_ptr, staging, BLOCKWISE, FOLD, STORE_PARTS
            )
        elif SIDE:
            finish_slab(other, m + ROW, starts[1], work, bias_ptr, staging, BLOCKWISE, FOLD, STORE_PARTS // 2)
    take_turn(TEAM, TEAMS == 2 and TEAM == 0)  # the other team's last
    drain(staging, STORE_PARTS)


@gluon.jit(do_not_specialize=["M", "group_m", "folded_k"])
def hopper_precise(
    x_scale_ptr: gl.tensor,
    w_scale_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    x_desc: gl.tensor,
    w_desc: gl.tensor,
    side_desc: gl.tensor,
    y_target: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    group_m: gl.tensor,
    folded_k: gl.tensor,
    FOLD: gl.constexpr,
    STAGES: gl.constexpr,
    TEAMS: gl.constexpr,
    STORE_PARTS: gl.constexpr,
    BLOCKWISE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    release_next_kernel(PDL == AT_START or PDL == STAGGERED)  # noqa: SIM109 - Gluon has no `in`
    w_descs = (w_desc,) if side_desc is None else (w_desc, side_desc)
    ring = make_ring(x_desc, w_descs, STAGES, TEAMS)
    ROWS: gl.constexpr = ring[0].shape[1]
    BLOCK_K: gl.constexpr = ring[0].shape[2]
    if BLOCKWISE:
        SLOTS: gl.constexpr = STAGES * BLOCK_K // GROUP
        W_SLOTS: gl.constexpr = SLOTS * len(w_descs)
        PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        x_slots = gl.allocate_shared_memory(gl.float32, [SLOTS, ROWS], PLAIN)
        w_slots = gl.allocate_shared_memory(gl.float32, [W_SLOTS, SLAB], PLAIN)
    scales = (x_scale_ptr, w_scale_ptr, x_slots, w_slots, M, folded_k // GROUP) if BLOCKWISE else ()
    # A panel must lie within one row of block scales, so it moves back only to the end of the last.
    walk = plan_walk(ring, M, N, gl.cdiv(N, GROUP) * GROUP if BLOCKWISE else N, group_m, folded_k, FOLD)
    work = x_scale_ptr, w_scale_ptr, (y_target, M, N), ring, walk
    if TEAMS == 1:
        gl.warp_specialize(
            [
                (compute_tiles, (work, bias_ptr, scales, 0, TEAMS, FOLD, STORE_PARTS, PDL)),
                (load_tiles, (x_desc, w_descs, ring, walk, scales, FOLD, PDL)),
            ],
            [1],
            [LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (compute_tiles, (work, bias_ptr, scales, 0, TEAMS, FOLD, STORE_PARTS, PDL)),
                (compute_tiles, (work, bias_ptr, scales, 1, TEAMS, FOLD, STORE_PARTS, PDL)),
                (load_tiles, (x_desc, w_descs, ring, walk, scales, FOLD, PDL)),
            ],
            [4, 1],
            [TEAM_REGISTERS, LOADER_REGISTERS],
        )


def _registers(p: Params) -> int:
    """Registers a thread at launch. One team takes few, to leave room for the kernels before and after."""
    return ALL_REGISTERS if p["teams"] == 2 else 144 if sums_per_thread(p) > 96 else 104


class Plan(PipelinePlan):
    def __init__(self, p: Params, problem: Problem, device: Device) -> None:
        super().__init__(p, problem, device, SLAB.value)
        self.launch = Launcher(
            hopper_precise,
            warps=4,
            pdl=p["pdl"],
            maxnreg=_registers(p),
            FOLD=p["fold"],
            STAGES=p["stages"],
            TEAMS=p["teams"],
            STORE_PARTS=p["store_parts"],
            BLOCKWISE=problem.blockwise,
        )
