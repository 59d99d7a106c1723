"""Device code of the `hopper` family.

With two teams of math warps, they take alternate output tiles and `turn` hands the tensor cores back and
forth, so one team's epilogue hides behind the other's work.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from autotune_kernels.config import Params
from autotune_kernels.device import Device
from autotune_kernels.families.hopper import sums_per_thread
from autotune_kernels.gpu.common import AT_START, STAGGERED, await_previous_kernel, release_next_kernel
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
    output_layout,
    plan_walk,
    store_output,
    unfold,
)
from autotune_kernels.problem import Problem


@gluon.jit
def stage_before(stage: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    return gl.where(stage == 0, STAGES, stage) - 1


@gluon.jit
def no_sums(x_stages: gl.tensor, panel: gl.tensor) -> gl.tensor:
    ROWS: gl.constexpr = x_stages.shape[1]
    COLUMNS: gl.constexpr = panel.shape[1]
    return gl.zeros((ROWS, COLUMNS), gl.float32, mma_layout(gl.num_warps(), COLUMNS))


@gluon.jit
def multiply(ring: gl.tuple, first: gl.tensor, steps: gl.tensor, handover: gl.tensor) -> gl.tuple:
    """Each panel's sums, from the `steps` stages that start at number `first`."""
    x_stages, panels, full, empty = ring
    STAGES: gl.constexpr = x_stages.shape[0]
    main, side = no_sums(x_stages, panels[0]), no_sums(x_stages, panels[len(panels) - 1])
    stage, phase = first % STAGES, first // STAGES & 1
    for step in range(steps):
        mbarrier.wait(full.index(stage), phase)
        x = x_stages.index(stage)
        pending = warpgroup_mma(x, panels[0].index(stage).permute((1, 0)), main, is_async=True)
        # This step's products stay in flight, so it is the stage before this one that comes free.
        if len(panels) == 2:
            beside = warpgroup_mma(x, panels[1].index(stage).permute((1, 0)), side, is_async=True)
            main, side = warpgroup_mma_wait(2, deps=(pending, beside))
        else:
            main = warpgroup_mma_wait(1, deps=(pending,))
        mbarrier.arrive(empty.index(stage_before(stage, STAGES)), pred=step > 0)
        stage, phase = advance(stage, phase, STAGES)
    if handover is not None:
        mbarrier.arrive(handover)
    if len(panels) == 2:
        main, side = warpgroup_mma_wait(0, deps=(main, side))
    else:
        main = warpgroup_mma_wait(0, deps=(main,))
    mbarrier.arrive(empty.index(stage_before(stage, STAGES)))
    return main, side


@gluon.jit
def panel_scales(work: gl.tuple, corner: gl.tuple, PANEL: gl.constexpr, FOLD: gl.constexpr) -> gl.tuple:
    """The activations' scales and the weight's, laid out as the panel's output is."""
    x_scale_ptr, w_scale_ptr, output, ring, _, _ = work
    COLUMNS: gl.constexpr = ring[1][PANEL].shape[1]
    OUT: gl.constexpr = output_layout(mma_layout(gl.num_warps(), COLUMNS), FOLD)
    m = corner[0] + gl.arange(0, ring[0].shape[1] // FOLD, gl.SliceLayout(1, OUT))
    n = corner[1][PANEL] + gl.arange(0, COLUMNS // FOLD, gl.SliceLayout(0, OUT))
    return gl.load(x_scale_ptr + m, m < output[1])[:, None], gl.load(w_scale_ptr + n, n < output[2])[None, :]


@gluon.jit
def compute_tiles(
    work: gl.tuple,
    bias_ptr: gl.tensor,
    TEAM: gl.constexpr,
    TEAMS: gl.constexpr,
    FOLD: gl.constexpr,
    STORE_PARTS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    _, _, output, ring, walk, turn = work
    steps = walk[3]
    # The widest tile has no registers for both its scales and a bias.
    EARLY_SCALES: gl.constexpr = bias_ptr is None or ring[1][0].shape[1] < 256
    staging = make_staging(output[0], STORE_PARTS)

    await_previous_kernel(PDL)
    done = 0
    programs = gl.num_programs(0)
    for tile in range(gl.program_id(0) + TEAM * programs, walk[0] * walk[1], TEAMS * programs):
        corner = locate_panels(tile, ring, walk, FOLD)
        # Asked for now, so that their latency hides behind the products.
        if EARLY_SCALES:
            x_scale, w_scale = panel_scales(work, corner, 0, FOLD)
        side_x_scale, side_w_scale = panel_scales(work, corner, len(ring[1]) - 1, FOLD)

        if TEAMS == 2:
            mbarrier.wait(turn.index(TEAM), (done & 1) ^ (1 - TEAM))
            main, side = multiply(ring, (2 * done + TEAM) * steps, steps, turn.index(1 - TEAM))
        else:
            main, side = multiply(ring, done * steps, steps, None)
        done += 1  # noqa: SIM113 - Gluon has no enumerate
        if not EARLY_SCALES:
            x_scale, w_scale = panel_scales(work, corner, 0, FOLD)
        y = unfold(main, FOLD) * w_scale * x_scale
        store_output(y, corner[0], corner[1][0], output, bias_ptr, staging, STORE_PARTS)
        if len(ring[1]) == 2:
            side_y = side * side_w_scale * side_x_scale
            store_output(side_y, corner[0], corner[1][1], output, bias_ptr, staging, STORE_PARTS // 2)
    drain(staging, STORE_PARTS)


@gluon.jit(do_not_specialize=["M", "group_m", "folded_k"])
def hopper(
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
    PDL: gl.constexpr,
) -> None:
    release_next_kernel(PDL == AT_START or PDL == STAGGERED)  # noqa: SIM109 - Gluon has no `in`
    w_descs = (w_desc,) if side_desc is None else (w_desc, side_desc)
    ring = make_ring(x_desc, w_descs, STAGES, 1)
    # Triton gives an unused barrier's memory to something else, which the barrier can then overwrite.
    if TEAMS == 2:
        turn = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
        for team in gl.static_range(2):
            mbarrier.init(turn.index(team), count=1)
    walk = plan_walk(ring, M, N, N, group_m, folded_k, FOLD)
    work = x_scale_ptr, w_scale_ptr, (y_target, M, N), ring, walk, turn if TEAMS == 2 else ()
    if TEAMS == 1:
        gl.warp_specialize(
            [
                (compute_tiles, (work, bias_ptr, 0, TEAMS, FOLD, STORE_PARTS, PDL)),
                (load_tiles, (x_desc, w_descs, ring, walk, (), FOLD, PDL)),
            ],
            [1],
            [LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (compute_tiles, (work, bias_ptr, 0, TEAMS, FOLD, STORE_PARTS, PDL)),
                (compute_tiles, (work, bias_ptr, 1, TEAMS, FOLD, STORE_PARTS, PDL)),
                (load_tiles, (x_desc, w_descs, ring, walk, (), FOLD, PDL)),
            ],
            [4, 1],
            [TEAM_REGISTERS, LOADER_REGISTERS],
        )


def _registers(p: Params) -> int:
    """Registers a thread at launch. The loader's four warps then hand most of theirs to the math warps."""
    if p["teams"] * p["warps"] == 8:
        return ALL_REGISTERS
    # Few enough to leave room on the SM for the kernels before and after this one.
    sums = sums_per_thread(p)
    return 160 if sums > 64 else 104 if sums > 32 else 80


class Plan(PipelinePlan):
    def __init__(self, p: Params, problem: Problem, device: Device) -> None:
        super().__init__(p, problem, device, p["block_m"])
        self.launch = Launcher(
            hopper,
            warps=p["warps"],
            pdl=p["pdl"],
            maxnreg=_registers(p),
            FOLD=p["fold"],
            STAGES=p["stages"],
            TEAMS=p["teams"],
            STORE_PARTS=p["store_parts"],
        )
