"""Device code of the `sliced` family, which computes `weight @ x.T` and stores it transposed.

In each step along K, every warp takes a slice of its own. It loads both operands from global memory straight
into the registers of `mma.sync`, so warps do not meet until their sums are added at the end. The first
dimension of each tensor is the warp: weights are `[WARPS, BLOCK_N, SLICE]`, activations are
`[WARPS, SLICE, BLOCK_M]`, and sums are `[WARPS, BLOCK_N, BLOCK_M]`.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from autotune_kernels.config import Params
from autotune_kernels.device import Device
from autotune_kernels.families import sliced as spec
from autotune_kernels.gpu.common import (
    AT_END,
    AT_START,
    GROUP,
    await_previous_kernel,
    release_next_kernel,
    saturate,
    store_tile,
)
from autotune_kernels.gpu.launcher import Launcher
from autotune_kernels.gpu.swapped import fp8_to_bf16
from autotune_kernels.problem import Problem, cdiv
from autotune_kernels.reference import Quantized, Weight

SLICE = gl.constexpr(spec.SLICE)
AHEAD = gl.constexpr(4)  # the steps by which weights are loaded before they are used


@gluon.jit
def indices(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """`0..SIZE` along one axis of a 3-D tensor."""
    LOW: gl.constexpr = 1 if AXIS == 0 else 0
    HIGH: gl.constexpr = 1 if AXIS == 2 else 2
    line = gl.arange(0, SIZE, gl.SliceLayout(LOW, gl.SliceLayout(HIGH, LAYOUT)))
    return line.expand_dims(LOW).expand_dims(HIGH)


@gluon.jit
def load_step(
    rows: gl.tensor, k: gl.tensor, START: gl.constexpr, END: gl.constexpr, CACHE: gl.constexpr
) -> gl.tensor:
    """Loads columns `START + k` of rows that are END long. Only a step that crosses END is masked."""
    if START + k.shape[0] * SLICE <= END:
        values = gl.load(rows + k + START, cache_modifier=CACHE)
    else:
        values = gl.load(rows + k + START, START + k < END, 0.0, cache_modifier=CACHE)
    return values


@gluon.jit
def multiply(w: gl.tensor, x: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Adds `w @ x` in 16 bits. An FP8 `x` becomes FP16, because `fp8_to_bf16` would make its NaNs finite."""
    if x.dtype == gl.bfloat16:
        acc = mma_v2(fp8_to_bf16(w), x, acc)
    else:
        acc = mma_v2(w.to(gl.float16), x.to(gl.float16), acc)
    return acc


@gluon.jit
def first_weights(w_rows: gl.tensor, w_k: gl.tensor, COLUMNS: gl.constexpr) -> gl.tuple:
    """Those of the first AHEAD steps through COLUMNS columns."""
    STEP: gl.constexpr = w_k.shape[0] * SLICE
    ws = ()
    for start in gl.static_range(0, min(AHEAD * STEP, COLUMNS), STEP):
        ws += (load_step(w_rows, w_k, start, COLUMNS, ".cg"),)  # type: ignore[assignment]
    return ws


@gluon.jit
def accumulate(
    acc: gl.tensor,
    ws: gl.tuple,
    operands: gl.tuple,
    first_k: gl.tensor,
    M: gl.tensor,
    W_COLUMNS: gl.constexpr,
    X_COLUMNS: gl.constexpr,
    GROUPS: gl.constexpr,
    STATIC: gl.constexpr,
) -> gl.tensor:
    """Adds the products of the columns from `first_k` on, in unrolled steps. `ws` are their `first_weights`.

    GROUPS is the number of block scales in a row, or 0.
    """
    w_rows, w_k, w_scales, x_rows, x_k, x_scales = operands
    ACC: gl.constexpr = acc.type.layout
    STEP: gl.constexpr = acc.shape[0] * SLICE
    w_rows += first_k
    x_rows += first_k
    x_next = load_step(x_rows, x_k, 0, X_COLUMNS, "")
    for start in gl.static_range(0, X_COLUMNS, STEP):
        w, x = ws[start // STEP], x_next
        if start + STEP < X_COLUMNS:
            x_next = load_step(x_rows, x_k, start + STEP, X_COLUMNS, "")
        if start + AHEAD * STEP < W_COLUMNS:
            ws += (load_step(w_rows, w_k, start + AHEAD * STEP, W_COLUMNS, ".cg"),)
        if STATIC:
            x = saturate(x, x_scales)
        if GROUPS:
            group = gl.minimum((first_k + start + indices(acc.shape[0], 0, ACC) * SLICE) // GROUP, GROUPS - 1)
            scale = gl.load(w_scales + group)
            if x.dtype == gl.float8e4nv:
                scale *= gl.load(x_scales + group.to(gl.int64) * M)
            acc += multiply(w, x, gl.zeros(acc.shape, gl.float32, ACC)) * scale
        else:
            acc = multiply(w, x, acc)
    return acc


@gluon.jit(do_not_specialize=["M"])
def sliced(
    x_ptr: gl.tensor,
    x_scale_ptr: gl.tensor,
    w_ptr: gl.tensor,
    w_scale_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    y_ptr: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.constexpr,
    PADDED_K: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    WARPS: gl.constexpr,
    BLOCKWISE: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """`x_scale_ptr` holds the scales of an FP8 `x`, or the static scale at which a 16-bit one saturates."""
    QUANTIZED: gl.constexpr = x_ptr.dtype.element_ty == gl.float8e4nv
    STATIC: gl.constexpr = x_scale_ptr is not None and not QUANTIZED
    X_WIDTH: gl.constexpr = PADDED_K if QUANTIZED else K
    GROUPS: gl.constexpr = PADDED_K // GROUP if BLOCKWISE else 0
    # The last two chunks of K are unrolled, and multiplied first. A loop then takes any that lie before them.
    CHUNK: gl.constexpr = AHEAD * WARPS * SLICE
    LOOPED: gl.constexpr = max((K - 1) // CHUNK - 1, 0) * CHUNK
    ACC: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    # Each thread holds a quarter of a slice's row, in one piece.
    W: gl.constexpr = gl.DotOperandLayout(0, ACC, SLICE // 4)
    X: gl.constexpr = gl.DotOperandLayout(1, ACC, SLICE // 4)
    # One thread holds every warp's sum for an output.
    SUM: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 16, 2], [1, 1, WARPS], [1, 2, 0])
    Y: gl.constexpr = gl.SliceLayout(0, SUM)

    release_next_kernel(PDL == AT_START)
    # Consecutive programs take different tokens, so that those which read the same weights run together.
    tiles_m = gl.cdiv(M, BLOCK_M)
    first_m = gl.program_id(0) % tiles_m * BLOCK_M
    first_n = gl.program_id(0) // tiles_m * BLOCK_N
    m = first_m + gl.arange(0, BLOCK_M, gl.SliceLayout(0, Y))[None, :]
    n = first_n + gl.arange(0, BLOCK_N, gl.SliceLayout(1, Y))[:, None]

    # Rows past the end of an operand repeat its last row, and their sums are not stored.
    w_rows = w_ptr + gl.minimum(first_n + indices(BLOCK_N, 1, W), N - 1).to(gl.int64) * PADDED_K
    x_rows = x_ptr + gl.minimum(first_m + indices(BLOCK_M, 2, X), M - 1).to(gl.int64) * X_WIDTH
    w_k = indices(WARPS, 0, W) * SLICE + indices(SLICE, 2, W)
    x_k = indices(WARPS, 0, X) * SLICE + indices(SLICE, 1, X)
    ws = first_weights(w_rows + LOOPED, w_k, PADDED_K - LOOPED)
    w_scale = 1.0 if BLOCKWISE else gl.load(w_scale_ptr + gl.minimum(n, N - 1))
    await_previous_kernel(PDL)

    x_scale = gl.load(x_scale_ptr + gl.minimum(m, M - 1)) if QUANTIZED and not BLOCKWISE else 1.0
    # Loaded here, the bias arrives while the products are computed.
    bias = gl.load(bias_ptr + gl.minimum(n, N - 1)) if bias_ptr is not None else None
    if STATIC:
        x_scales = gl.load(x_scale_ptr)
    elif QUANTIZED and BLOCKWISE:
        x_scales = x_scale_ptr + gl.minimum(first_m + indices(BLOCK_M, 2, ACC), M - 1)
    else:
        x_scales = 1.0
    operands = w_rows, w_k, w_scale_ptr + first_n // GROUP * GROUPS, x_rows, x_k, x_scales

    acc = gl.zeros((WARPS, BLOCK_N, BLOCK_M), gl.float32, ACC)
    acc = accumulate(acc, ws, operands, LOOPED, M, PADDED_K - LOOPED, X_WIDTH - LOOPED, GROUPS, STATIC)
    if LOOPED:
        # No load is carried between iterations, because Triton would give each FP8 value a register.
        for first_k in range(0, LOOPED, CHUNK):
            chunk = first_weights(w_rows + first_k, w_k, CHUNK)
            acc = accumulate(acc, chunk, operands, first_k, M, CHUNK, CHUNK, GROUPS, STATIC)

    release_next_kernel(PDL == AT_END)
    y = gl.sum(gl.convert_layout(acc, SUM), 0) * w_scale * x_scale
    if bias is not None:
        y += bias.to(gl.float32)
    store_tile(y_ptr, y, m, n, M, N)


class Plan:
    def __init__(self, p: Params, problem: Problem, device: Device) -> None:
        self._block_m, self._block_n = p["block_m"], p["block_n"]
        self.launch = Launcher(
            sliced,
            warps=p["warps"],
            pdl=p["pdl"],
            K=problem.k,
            PADDED_K=problem.padded_k,
            BLOCK_M=p["block_m"],
            BLOCK_N=p["block_n"],
            WARPS=p["warps"],
            BLOCKWISE=problem.blockwise,
        )

    def __call__(
        self, x: torch.Tensor | Quantized, weight: Weight, bias: torch.Tensor | None, y: torch.Tensor
    ) -> None:
        m, n = y.shape
        source = x if isinstance(x, Quantized) else (x, weight.input_scale)
        tiles = cdiv(m, self._block_m) * cdiv(n, self._block_n)
        self.launch(tiles, *source, weight.values, weight.scale, bias, y, m, n)
