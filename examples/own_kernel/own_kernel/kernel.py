"""The family's device code: one program computes one tile of the output."""

import torch
import triton
import triton.language as tl

from autotune.extend import Device, Launcher, Params, Problem, Quantized, Quantizer, Weight

BLOCK_K = tl.constexpr(128)  # FP8 rows are padded with zeros to a multiple of this, so K needs no mask


@triton.jit(do_not_specialize=["M"])
def matmul(
    x_ptr,
    x_scale_ptr,
    w_ptr,
    w_scale_ptr,
    bias_ptr,
    y_ptr,
    M,
    N: tl.constexpr,
    PADDED_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    tile, tiles_m = tl.program_id(0).to(tl.int64), tl.cdiv(M, BLOCK_M)
    m = tile % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tile // tiles_m * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, PADDED_K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + m * PADDED_K + k[None, :], m < M, 0.0)
        w = tl.load(w_ptr + n * PADDED_K + k[:, None], n < N, 0.0)
        sums = tl.dot(x, w, sums, out_dtype=tl.float32)
    y = sums * tl.load(x_scale_ptr + m, m < M) * tl.load(w_scale_ptr + n, n < N)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + n, n < N).to(tl.float32)
    tl.store(y_ptr + m * N + n, y.to(y_ptr.dtype.element_ty), (m < M) & (n < N))


class Plan:
    def __init__(self, p: Params, problem: Problem, device: Device) -> None:
        self.p = p
        self.quantize = Quantizer(problem)
        self.launch = Launcher(
            matmul,
            stages=p["stages"],
            N=problem.n,
            PADDED_K=problem.padded_k,
            BLOCK_M=p["block_m"],
            BLOCK_N=p["block_n"],
        )

    def __call__(
        self, x: torch.Tensor | Quantized, weight: Weight, bias: torch.Tensor | None, y: torch.Tensor
    ) -> None:
        m, n = y.shape
        values, scale = self.quantize(x, weight)
        programs = triton.cdiv(m, self.p["block_m"]) * triton.cdiv(n, self.p["block_n"])
        self.launch(programs, values, scale, weight.values, weight.scale, bias, y, m)
