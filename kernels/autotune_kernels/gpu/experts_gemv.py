"""Device code of the `experts_gemv` family, for a few tokens: two matrix-vector kernels, and no sort.

The first computes each slot's `silu(gate) * up`. In the second, a program runs the down projections of all
of one token's slots, so it has their weighted sum without another launch. Activations stay in 16 bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from autotune_kernels.config import Params
from autotune_kernels.device import Device
from autotune_kernels.experts_plans import Routing
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.experts_reference import ExpertWeights
from autotune_kernels.families.experts import values_per_thread
from autotune_kernels.gpu.common import (
    GROUP,
    await_previous_kernel,
    prefetch_to_l2,
    release_next_kernel,
    swiglu,
)
from autotune_kernels.gpu.gemv import load_step, multiply, run_scales, weight_rows
from autotune_kernels.gpu.launcher import Launcher
from autotune_kernels.gpu.routing import expert_of
from autotune_kernels.internals import compute_cache_keys
from autotune_kernels.launch_log import scratch
from autotune_kernels.problem import cdiv, next_power_of_2


@triton.jit(do_not_specialize=["M", "map_length"])
def gate_up_gemv(
    x_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    map_length: tl.tensor,
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    hidden_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    THREAD_VALUES: tl.constexpr,
    BLOCKWISE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program computes BLOCK_N hidden values of one slot."""
    FP8: tl.constexpr = w_scale_ptr is not None
    RUN: tl.constexpr = min(THREAD_VALUES, 16 if FP8 else 8)
    GROUPS: tl.constexpr = (K + GROUP - 1) // GROUP
    # In this order, so that the second kernel may read the routing as soon as it starts.
    await_previous_kernel(PDL)
    release_next_kernel(PDL)
    # Consecutive programs take different slots, so that those which read the same weights run together.
    slot, first_n = tl.program_id(0) % (M * TOP_K), tl.program_id(0) // (M * TOP_K) * BLOCK_N
    routing = (ids_ptr,) if map_ptr is None else (ids_ptr, map_ptr, map_length)
    expert = expert_of(routing, slot, True, EXPERTS)
    if expert < 0:
        return
    n, k = first_n + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    gate_row = expert * (2 * N) + tl.minimum(n, N - 1)
    gate_rows, up_rows = weight_rows(w_ptr, gate_row, k, K), weight_rows(w_ptr, gate_row + N, k, K)
    gate_next, up_next = load_step(gate_rows, k, 0, K), load_step(up_rows, k, 0, K)
    gate_scale = tl.load(w_scale_ptr + gate_row) if FP8 and not BLOCKWISE else 1.0
    up_scale = tl.load(w_scale_ptr + gate_row + N) if FP8 and not BLOCKWISE else 1.0
    # As in `gemv`, loading `x` once for each row of weights gives it their register layout.
    x_row = x_ptr + (slot // TOP_K).to(tl.int64) * K + tl.zeros((BLOCK_N, 1), tl.int32) + k

    gate_acc = tl.zeros((BLOCK_N, BLOCK_K // RUN), tl.float32)
    up_acc = gate_acc
    for start in tl.static_range(0, K, BLOCK_K):
        gate, up = gate_next, up_next
        if start + BLOCK_K < K:
            gate_next = load_step(gate_rows, k, start + BLOCK_K, K)
            up_next = load_step(up_rows, k, start + BLOCK_K, K)
        x = load_step(x_row, k, start, K).to(tl.float32)
        gate_sums, up_sums = multiply(gate, x, RUN), multiply(up, x, RUN)
        if FP8 and BLOCKWISE:
            scales = w_scale_ptr + (expert * (2 * N) + first_n) // GROUP * GROUPS
            gate_sums *= run_scales(scales, 1, start, BLOCK_K, RUN, GROUPS)
            up_sums *= run_scales(scales + N // GROUP * GROUPS, 1, start, BLOCK_K, RUN, GROUPS)
        gate_acc += gate_sums
        up_acc += up_sums
    y = swiglu(tl.sum(gate_acc, 1) * gate_scale, tl.sum(up_acc, 1) * up_scale)
    tl.store(hidden_ptr + slot.to(tl.int64) * N + n, y.to(hidden_ptr.dtype.element_ty), n < N)


@triton.jit(do_not_specialize=["M", "map_length"])
def down_gemv(
    hidden_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    map_length: tl.tensor,
    weight_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    y_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    THREAD_VALUES: tl.constexpr,
    BLOCKWISE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program computes BLOCK_N outputs of one token. `weight_ptr` has the router's weights.

    Its tile has a row for each of those outputs in each of the token's slots, so it reads them side by side.
    """
    FP8: tl.constexpr = w_scale_ptr is not None
    RUN: tl.constexpr = min(THREAD_VALUES, 16 if FP8 else 8)
    PLACES: tl.constexpr = triton.next_power_of_2(TOP_K)
    token, first_n = tl.program_id(0) % M, tl.program_id(0) // M * BLOCK_N
    row, k = tl.arange(0, BLOCK_N * PLACES)[:, None], tl.arange(0, BLOCK_K)[None, :]
    slot = token * TOP_K + row % PLACES
    routing = (ids_ptr,) if map_ptr is None else (ids_ptr, map_ptr, map_length)
    expert = expert_of(routing, slot, row % PLACES < TOP_K, EXPERTS)
    is_here = expert >= 0
    w_row = tl.where(is_here, expert * N + tl.minimum(first_n + row // PLACES, N - 1), 0)
    w_rows = w_ptr + w_row.to(tl.int64) * K
    # The weights arrive while the first kernel finishes.
    w_next = tl.load(w_rows + k, is_here & (k < K), 0.0)
    if PDL:
        for start in tl.static_range(BLOCK_K, K, BLOCK_K):
            prefetch_to_l2(w_rows + tl.minimum(start + tl.arange(0, BLOCK_K // RUN)[None, :] * RUN, K - 1))
    weight = tl.load(weight_ptr + slot, is_here, 0.0).to(tl.float32)
    if FP8 and BLOCKWISE:
        place = tl.arange(0, PLACES)[None, :, None, None]
        owner = expert_of(routing, token * TOP_K + place, place < TOP_K, EXPERTS)
        block = tl.maximum(owner, 0) * tl.cdiv(N, GROUP) + first_n // GROUP
        block_scales = w_scale_ptr + block * (K // GROUP)
        if PDL:
            prefetch_to_l2(block_scales)
    elif FP8:
        weight *= tl.load(w_scale_ptr + w_row, is_here, 0.0)
    await_previous_kernel(PDL)
    release_next_kernel(PDL)

    hidden_rows = hidden_ptr + slot.to(tl.int64) * K
    acc = tl.zeros((BLOCK_N * PLACES, BLOCK_K // RUN), tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        w = w_next
        if start + BLOCK_K < K:
            w_next = tl.load(w_rows + start + BLOCK_K + k, is_here & (start + BLOCK_K + k < K), 0.0)
        hidden = tl.load(hidden_rows + start + k, is_here & (start + k < K), 0.0)
        sums = multiply(w, hidden.to(tl.float32), RUN)
        if FP8 and BLOCKWISE:
            # As in `run_scales`, the load is kept small enough for each thread to repeat it.
            group = tl.minimum(start // GROUP + tl.arange(0, BLOCK_K // GROUP), K // GROUP - 1)
            scales = tl.load(block_scales + group[None, None, :, None], owner >= 0, 0.0)
            scales = tl.broadcast_to(scales, (BLOCK_N, PLACES, BLOCK_K // GROUP, GROUP // RUN))
            sums *= tl.reshape(scales, sums.shape)
        acc += sums
    y = tl.sum(tl.reshape(tl.sum(acc * weight, 1), (BLOCK_N, PLACES)), 1)
    n = first_n + tl.arange(0, BLOCK_N)
    tl.store(y_ptr + token.to(tl.int64) * N + n, y.to(y_ptr.dtype.element_ty), n < N)


@triton.jit(do_not_specialize=["M", "map_length"])
def local_down_gemv(
    hidden_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    map_ptr: tl.tensor,
    map_length: tl.tensor,
    weight_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    y_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    THREAD_VALUES: tl.constexpr,
    BLOCKWISE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`down_gemv` for expert parallelism, where most slots are other ranks' and masking them saves no math.

    A program takes one token's local slots in turn, so every row of its tile is an output.
    """
    FP8: tl.constexpr = w_scale_ptr is not None
    RUN: tl.constexpr = min(THREAD_VALUES, 16 if FP8 else 8)
    token, first_n = tl.program_id(0) % M, tl.program_id(0) // M * BLOCK_N
    n, k = first_n + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    routing = (ids_ptr,) if map_ptr is None else (ids_ptr, map_ptr, map_length)
    places = tl.arange(0, triton.next_power_of_2(TOP_K))
    is_here = expert_of(routing, token * TOP_K + places, places < TOP_K, EXPERTS) >= 0
    place = tl.min(tl.where(is_here, places, TOP_K))
    await_previous_kernel(PDL)
    release_next_kernel(PDL)

    y = tl.zeros((BLOCK_N,), tl.float32)
    while place < TOP_K:
        slot = token * TOP_K + place
        expert = expert_of(routing, slot, True, EXPERTS)
        w_row = expert * N + tl.minimum(n, N - 1)
        w_rows = weight_rows(w_ptr, w_row, k, K)
        w_next = load_step(w_rows, k, 0, K)
        w_scale = tl.load(w_scale_ptr + w_row) if FP8 and not BLOCKWISE else 1.0
        hidden_row = hidden_ptr + slot.to(tl.int64) * K + tl.zeros((BLOCK_N, 1), tl.int32) + k
        acc = tl.zeros((BLOCK_N, BLOCK_K // RUN), tl.float32)
        for start in tl.static_range(0, K, BLOCK_K):
            w = w_next
            if start + BLOCK_K < K:
                w_next = load_step(w_rows, k, start + BLOCK_K, K)
            sums = multiply(w, load_step(hidden_row, k, start, K).to(tl.float32), RUN)
            if FP8 and BLOCKWISE:
                block = expert * tl.cdiv(N, GROUP) + first_n // GROUP
                sums *= run_scales(w_scale_ptr + block * (K // GROUP), 1, start, BLOCK_K, RUN, K // GROUP)
            acc += sums
        y += tl.sum(acc, 1) * w_scale * tl.load(weight_ptr + slot).to(tl.float32)
        place = tl.min(tl.where(is_here & (places > place), places, TOP_K))
    tl.store(y_ptr + token.to(tl.int64) * N + n, y.to(y_ptr.dtype.element_ty), n < N)


class Plan:
    def __init__(self, p: Params, problem: ExpertsProblem, device: Device) -> None:
        def launcher(kernel: object, n: int, k: int, block_n: int, block_k: int, values: int) -> Launcher:
            return Launcher(
                kernel,
                warps=p["warps"],
                pdl=p["pdl"],
                N=n,
                K=k,
                EXPERTS=problem.experts,
                TOP_K=problem.top_k,
                BLOCK_N=block_n,
                BLOCK_K=block_k,
                THREAD_VALUES=values,
                BLOCKWISE=problem.blockwise,
            )

        self._p, self._problem = p, problem
        gate_up_values, down_values = values_per_thread(p, problem)
        hidden, width = problem.hidden, problem.width
        down, self._outputs = down_gemv, p["down_block_n"]
        if problem.ep > 1:  # the tile keeps its size
            down, self._outputs = local_down_gemv, self._outputs * next_power_of_2(problem.top_k)
        self._gate_up = launcher(gate_up_gemv, width, hidden, p["block_n"], p["block_k"], gate_up_values)
        self._down = launcher(down, hidden, width, self._outputs, p["down_block_k"], down_values)
        self.launches = self._gate_up, self._down

    def __call__(self, x: Tensor, routing: Routing, weights: ExpertWeights, y: Tensor) -> None:
        problem, m, ids = self._problem, len(x), routing.of_ids()
        hidden = scratch(x, (m * problem.top_k, problem.width), x.dtype)
        programs = len(hidden) * cdiv(problem.width, self._p["block_n"])
        self._gate_up(programs, x, *ids, weights.gate_up, weights.gate_up_scale, hidden, m)
        programs = m * cdiv(problem.hidden, self._outputs)
        self._down(programs, hidden, *ids, routing.weights, weights.down, weights.down_scale, y, m)


compute_cache_keys(globals())
