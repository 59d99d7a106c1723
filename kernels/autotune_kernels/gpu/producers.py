"""The fused producers: kernels that compute a layer's input and quantize it in the same pass."""

import torch
import triton
import triton.language as tl

from autotune_kernels.gpu.common import start_quantizer
from autotune_kernels.gpu.launcher import Launcher
from autotune_kernels.gpu.quantize import Blocks, store_quantized
from autotune_kernels.problem import Scaling
from autotune_kernels.reference import Quantized

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def silu_mul(operands: tl.tuple, row: tl.tensor, k: tl.tensor, K: tl.constexpr) -> tl.tensor:
    gate_ptr, gate_stride, up_ptr, up_stride = operands
    gate = tl.load(gate_ptr + row * gate_stride + k, k < K, 0.0).to(tl.float32)
    up = tl.load(up_ptr + row * up_stride + k, k < K, 0.0).to(tl.float32)
    # The sigmoid's 1 / d is computed as rsqrt(d) ** 2: rsqrt is one instruction, and a division is several.
    root = tl.rsqrt(1.0 + tl.exp2(-LOG2_E * gate))
    return gate * root * root * up


@triton.jit(do_not_specialize=["M"])
def silu_mul_quantize(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    q_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    static_scale_ptr: tl.tensor,
    M: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_quantizer(M, PDL)
    scale = None if static_scale_ptr is None else tl.load(static_scale_ptr)
    operands = gate_ptr, GATE_STRIDE, up_ptr, UP_STRIDE
    store_quantized(silu_mul, operands, q_ptr, scale_ptr, scale, M, K, PADDED_K, BLOCK, SCALING)


@triton.jit
def from_registers(values: tl.tensor, row: tl.tensor, k: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The PRODUCE function for a row that has been computed already."""
    return values


@triton.jit(do_not_specialize=["M"])
def rms_norm_quantize(
    x_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    total_ptr: tl.tensor,
    q_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    static_scale_ptr: tl.tensor,
    M: tl.tensor,
    eps: tl.tensor,
    X_STRIDE: tl.constexpr,
    RESIDUAL_STRIDE: tl.constexpr,
    K: tl.constexpr,
    PADDED_K: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program per row, so BLOCK must cover K. With a residual, `x + residual` goes to `total_ptr`."""
    start_quantizer(M, PDL)
    row = tl.program_id(0).to(tl.int64)
    k = tl.arange(0, BLOCK)
    # With a residual, no later kernel reads `x`. If the two inputs and two outputs just overflow L2, it is
    # the one to evict.
    X_POLICY: tl.constexpr = "" if residual_ptr is None else "evict_first"
    x = tl.load(x_ptr + row * X_STRIDE + k, k < K, 0.0, eviction_policy=X_POLICY)
    gain = tl.load(gain_ptr + k, k < K, 0.0, eviction_policy="evict_last")
    scale = None if static_scale_ptr is None else tl.load(static_scale_ptr)
    if residual_ptr is not None:
        # The sum is rounded to 16 bits before the norm, to match an unfused add followed by a norm.
        residual = tl.load(residual_ptr + row * RESIDUAL_STRIDE + k, k < K, 0.0)
        x = (x.to(tl.float32) + residual.to(tl.float32)).to(x.dtype)
        tl.store(total_ptr + row * K + k, x, k < K)
    x = x.to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x) / K + eps) * gain.to(tl.float32)
    normed = tl.where(k < K, normed, 0.0)  # a NaN in the row must not reach its padding
    store_quantized(from_registers, normed, q_ptr, scale_ptr, scale, M, K, PADDED_K, BLOCK, SCALING)


class SiluMul:
    """`silu(gate) * up`, quantized. Later calls must match the first's strides, types and alignment."""

    def __init__(self, k: int, scaling: Scaling, pdl: int, gate_stride: int, up_stride: int) -> None:
        self._blocks = Blocks(k, scaling, inputs=2)
        strides = {"GATE_STRIDE": gate_stride, "UP_STRIDE": up_stride}
        self.launch = Launcher(silu_mul_quantize, pdl=pdl, **strides, **self._blocks.keywords)

    def __call__(self, gate: torch.Tensor, up: torch.Tensor, static_scale: torch.Tensor | None) -> Quantized:
        m = gate.shape[0]
        out = self._blocks.allocate(gate, m)
        self.launch(m * self._blocks.per_row, gate, up, *out, static_scale, m)
        return out


class RmsNorm:
    """RMSNorm, quantized, for K up to MAX_BLOCK. Later calls must match the first, as in `SiluMul`."""

    def __init__(self, k: int, scaling: Scaling, pdl: int, x_stride: int, residual_stride: int) -> None:
        self._blocks = Blocks(k, scaling, whole_rows=True)
        strides = {"X_STRIDE": x_stride, "RESIDUAL_STRIDE": residual_stride}
        self.launch = Launcher(rms_norm_quantize, pdl=pdl, **strides, **self._blocks.keywords)

    def __call__(
        self,
        x: torch.Tensor,
        gain: torch.Tensor,
        eps: float,
        residual: torch.Tensor | None,
        static_scale: torch.Tensor | None,
    ) -> tuple[Quantized, torch.Tensor | None]:
        """The quantized norm, and `x + residual` if there is a residual."""
        m = x.shape[0]
        out = self._blocks.allocate(x, m)
        total = None if residual is None else x.new_empty(x.shape)
        self.launch(m, x, gain, residual, total, *out, static_scale, m, eps)
        return out, total
