"""Device code of the `gemv` family. A program computes BLOCK_N outputs of one token, on CUDA cores."""

import torch
import triton
import triton.language as tl

from autotune_kernels.config import Params
from autotune_kernels.device import Device
from autotune_kernels.gpu.common import (
    AT_END,
    AT_START,
    GROUP,
    apply_scales_and_bias,
    await_previous_kernel,
    release_next_kernel,
    saturate,
    store_tile,
)
from autotune_kernels.gpu.launcher import Launcher
from autotune_kernels.problem import Problem, cdiv
from autotune_kernels.reference import Quantized, Weight


@triton.jit
def load_step(pointers: tl.tensor, k: tl.tensor, START: tl.constexpr, END: tl.constexpr) -> tl.tensor:
    """Loads columns `START + k` of rows that are END long. Only a step that crosses END is masked."""
    if START + k.shape[1] <= END:
        values = tl.load(pointers + START)
    else:
        values = tl.load(pointers + START, START + k < END, 0.0)
    return values


@triton.jit
def group_scales(
    pointers: tl.tensor, stride: tl.tensor, START: tl.constexpr, BLOCK_K: tl.constexpr, END: tl.constexpr
) -> tl.tensor:
    """`[rows, BLOCK_K]`: the block scale of each column from START on, with one load per GROUP."""
    group = tl.minimum(START // GROUP + tl.arange(0, BLOCK_K // GROUP), END // GROUP - 1)
    scales = tl.load(pointers[:, :, None] + group[None, :, None] * stride)
    ROWS: tl.constexpr = pointers.shape[0]
    return tl.reshape(tl.broadcast_to(scales, (ROWS, BLOCK_K // GROUP, GROUP)), (ROWS, BLOCK_K))


@triton.jit(do_not_specialize=["M"])
def gemv(
    x_ptr: tl.tensor,
    x_scale_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCKWISE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`x_scale_ptr` holds the scales of an FP8 `x`, or the static scale at which a 16-bit one saturates."""
    QUANTIZED: tl.constexpr = x_ptr.dtype.element_ty == tl.float8e4nv
    X_WIDTH: tl.constexpr = PADDED_K if QUANTIZED else K
    release_next_kernel(PDL == AT_START)
    # Consecutive programs take different tokens, so that those which read the same weights run together.
    m = tl.program_id(0) % M
    first_n = tl.program_id(0) // M * BLOCK_N
    n = first_n + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)[None, :]
    w_rows = w_ptr + tl.minimum(n, N - 1).to(tl.int64)[:, None] * PADDED_K
    # `x` is loaded once for each row of weights. That gives it their register layout, where a broadcast
    # after the load would go through shared memory.
    zero_per_row = tl.zeros((BLOCK_N, 1), tl.int32)
    x_row = x_ptr + m.to(tl.int64) * X_WIDTH + zero_per_row

    w_next = load_step(w_rows + k, k, 0, PADDED_K)
    w_scale = 1.0 if BLOCKWISE else tl.load(w_scale_ptr + n, n < N)
    await_previous_kernel(PDL)
    x_scale = tl.load(x_scale_ptr + m) if QUANTIZED and not BLOCKWISE else 1.0

    acc = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for start in tl.static_range(0, K, BLOCK_K):
        w = w_next
        if start + BLOCK_K < K:
            w_next = load_step(w_rows + k, k, start + BLOCK_K, PADDED_K)
        x = load_step(x_row + k, k, start, X_WIDTH).to(tl.float32)
        if BLOCKWISE:
            w_scales = w_scale_ptr + first_n // GROUP * (PADDED_K // GROUP) + zero_per_row
            x *= group_scales(w_scales, 1, start, BLOCK_K, PADDED_K)
            if QUANTIZED:
                x *= group_scales(x_scale_ptr + m + zero_per_row, M.to(tl.int64), start, BLOCK_K, PADDED_K)
        elif x_scale_ptr is not None and not QUANTIZED:
            x = saturate(x, tl.load(x_scale_ptr))
        acc += w.to(tl.float16).to(tl.float32) * x
    release_next_kernel(PDL == AT_END)
    store_tile(y_ptr, apply_scales_and_bias(tl.sum(acc, 1), x_scale, w_scale, bias_ptr, n, N), m, n, M, N)


class Plan:
    def __init__(self, p: Params, problem: Problem, device: Device) -> None:
        self._n = problem.n
        self._tiles_n = cdiv(problem.n, p["block_n"])
        self.launch = Launcher(
            gemv,
            warps=p["warps"],
            pdl=p["pdl"],
            K=problem.k,
            PADDED_K=problem.padded_k,
            BLOCK_N=p["block_n"],
            BLOCK_K=p["block_k"],
            BLOCKWISE=problem.blockwise,
        )

    def __call__(
        self, x: torch.Tensor | Quantized, weight: Weight, bias: torch.Tensor | None, y: torch.Tensor
    ) -> None:
        m = y.shape[0]
        source = x if isinstance(x, Quantized) else (x, weight.input_scale)
        self.launch(m * self._tiles_n, *source, weight.values, weight.scale, bias, y, m, self._n)
