"""From a config to something that runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import torch

from autotune_kernels.config import Config
from autotune_kernels.device import Device
from autotune_kernels.internals import shared_memory_bytes
from autotune_kernels.legality import why_illegal
from autotune_kernels.problem import GROUP, Problem, cdiv
from autotune_kernels.reference import FP8, Quantized, Weight
from autotune_kernels.registry import FAMILIES

if TYPE_CHECKING:
    from autotune_kernels.gpu.launcher import Launcher


class Plan(Protocol):
    """The launches that make up one layer under one config. It is bound to the GPU it first runs on."""

    launch: Launcher
    """The main Triton kernel."""

    def __call__(
        self, x: torch.Tensor | Quantized, weight: Weight, bias: torch.Tensor | None, y: torch.Tensor
    ) -> None:
        """Fills `y[M, N]` from `x[M, K]`, for M >= 1. Every tensor is contiguous and 16-byte aligned.

        An `x` that is already quantized has the problem's scaling.
        """


def make_plan(config: Config, problem: Problem, device: Device) -> Plan:
    """A plan that compiles when it is first called."""
    if reason := why_illegal(config, problem, device):
        raise ValueError(f"cannot run {config} on a {problem.n}x{problem.k} layer: {reason}")
    plan: Plan = FAMILIES[config.kernel].plan_class()(config.params, problem, device)
    return plan


def compile_plan(config: Config, problem: Problem, device: Device, *, quantized: bool = False) -> Plan:
    """A plan compiled for Triton's current target and one kind of input. Nothing is launched."""
    plan = make_plan(config, problem, device)
    dtype = getattr(torch, problem.dtype)

    def meta(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    scales = (cdiv(problem.n, GROUP), problem.padded_k // GROUP) if problem.blockwise else (problem.n,)
    input_scale = meta(torch.float32, 1) if problem.static else None
    weight = Weight(meta(FP8, problem.n, problem.padded_k), meta(torch.float32, *scales), input_scale)
    bias = meta(dtype, problem.n) if problem.bias else None
    y = meta(dtype, 1, problem.n)
    if quantized:
        x_scales = (problem.padded_k // GROUP, 1) if problem.blockwise else (1,)
        plan(Quantized(meta(FP8, 1, problem.padded_k), meta(torch.float32, *x_scales)), weight, bias, y)
        return plan  # which may have needed no Triton kernel
    plan(meta(dtype, 1, problem.k), weight, bias, y)
    if (smem_bytes := shared_memory_bytes(plan.launch.compiled)) > device.smem_bytes:
        raise RuntimeError(f"{config} needs {smem_bytes} bytes of shared memory, of {device.smem_bytes}")
    return plan
