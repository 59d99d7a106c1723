"""Our quantizer, followed by cuBLASLt through `torch._scaled_mm`."""

from __future__ import annotations

from typing import ClassVar

from autotune_kernels.config import Params
from autotune_kernels.device import Device
from autotune_kernels.families.spec import DenseFamily
from autotune_kernels.problem import Problem, Scaling


class ScaledMm(DenseFamily):
    name = "scaled_mm"
    parameters: ClassVar = {"per_tensor": (0, 1), "pdl": (0, 1)}

    def why_illegal(self, p: Params, problem: Problem, device: Device) -> str | None:
        if problem.blockwise:
            return "it takes no block scales"
        if p["per_tensor"] and problem.recipe != "tensorwise":
            return "one scale for all tokens is coarser than this recipe allows"
        return "torch needs N to be a multiple of 16" if problem.n % 16 else None

    def guess(self, problem: Problem, m: int, device: Device) -> Params:
        return Params(per_tensor=int(problem.static), pdl=int(device.has_dependent_launch))

    def input_scaling(self, p: Params, problem: Problem) -> Scaling | None:
        return "tensor" if p["per_tensor"] and not problem.static else problem.scaling
