"""Device functions that several kernels share. Those without tensors of their own also serve Gluon."""

import triton
import triton.language as tl

from autotune_kernels import problem, reference

FP8_MAX = tl.constexpr(reference.FP8_MAX)
GROUP = tl.constexpr(problem.GROUP)


# Values of PDL, besides 0 for an ordinary launch: when a kernel lets the next one start. An early start
# hides a launch, but the waiting programs take room on the SMs, which can cost a larger layer 30%.
AT_START = tl.constexpr(1)
AT_END = tl.constexpr(2)
STAGGERED = tl.constexpr(3)  # a quantizer once its input is ready, and a GEMM at its start
BY_SIZE = tl.constexpr(4)  # for a producer, which is not tuned: at its start for a few rows, else at its end


@triton.jit
def release_next_kernel(NOW: tl.constexpr) -> None:
    """Lets the next kernel in the stream start. It still waits for this one before it reads our output."""
    if NOW:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def await_previous_kernel(PDL: tl.constexpr) -> None:
    """Until this returns, a dependent launch may write nothing, and read nothing but weights."""
    if PDL:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def start_producer(M: tl.tensor, PDL: tl.constexpr) -> None:
    release_next_kernel(PDL == AT_START)
    if PDL == BY_SIZE and M <= 16:
        release_next_kernel(True)
    await_previous_kernel(PDL)
    release_next_kernel(PDL == STAGGERED)


@triton.jit
def prefetch_to_l2(pointers: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def locate_tile(tile: tl.tensor, tiles_m: tl.tensor, tiles_n: tl.tensor, group_m: tl.tensor) -> tl.tuple:
    """A tile's (row, column). Tiles go down `group_m` rows at a time, so that neighbours share L2."""
    first = tile // (group_m * tiles_n) * group_m
    height = tl.minimum(tiles_m - first, group_m)
    within = tile - first * tiles_n
    return first + within % height, within // height


@triton.jit
def saturate(x: tl.tensor, static_scale: tl.tensor) -> tl.tensor:
    """Holds wide activations to the range that a static scale gives FP8 ones. Infinity becomes NaN."""
    limit = FP8_MAX * static_scale
    wide = x.to(tl.float32)
    return (tl.minimum(tl.maximum(wide, -limit), limit) + 0.0 * wide).to(x.dtype)


@triton.jit
def scale_and_shift(
    sums: tl.tensor, x_scale: tl.tensor, w_scale: tl.tensor, bias_ptr: tl.tensor, n: tl.tensor, N: tl.tensor
) -> tl.tensor:
    """The FP32 output from raw sums. The scales and the column numbers `n` broadcast against them."""
    y = sums * w_scale * x_scale
    if bias_ptr is not None:
        y += tl.load(bias_ptr + tl.minimum(n, N - 1)).to(tl.float32)
    return y


@triton.jit
def store_tile(
    y_ptr: tl.tensor, y: tl.tensor, m: tl.tensor, n: tl.tensor, M: tl.tensor, N: tl.tensor
) -> None:
    tl.store(y_ptr + m.to(tl.int64) * N + n, y.to(y_ptr.dtype.element_ty), (m < M) & (n < N))
