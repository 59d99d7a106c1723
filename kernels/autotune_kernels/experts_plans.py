"""From a config of the experts operation to something that runs."""

from __future__ import annotations

import pkgutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from autotune_kernels.config import BF16, Config
from autotune_kernels.device import Device
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.experts_reference import ExpertWeights
from autotune_kernels.legality import why_illegal
from autotune_kernels.plans import check_fits, meta
from autotune_kernels.reference import FP8
from autotune_kernels.registry import EXPERT_FAMILIES

if TYPE_CHECKING:
    from autotune_kernels.gpu.launcher import Launcher


class Routing(NamedTuple):
    """`ids[M, top_k]` and their `weights`. An id that is not an index into the experts adds nothing.

    With an `expert_map`, an id is an index into that, and the value there is the expert's.
    """

    ids: Tensor
    weights: Tensor
    expert_map: Tensor | None = None

    def of_ids(self) -> tuple[Tensor, Tensor | None, int]:
        """What a kernel needs to tell a slot's expert: the ids, the map and its length."""
        return self.ids, self.expert_map, 0 if self.expert_map is None else len(self.expert_map)


class ExpertsPlan(Protocol):
    """The launches that make up one layer. It is bound to the GPU and to the dtypes that it first runs on."""

    launches: Sequence[Launcher]

    def __call__(self, x: Tensor, routing: Routing, weights: ExpertWeights, y: Tensor) -> None:
        """Fills `y[M, hidden]`, which may be `x`, for M >= 1. Tensors are contiguous and 16-byte aligned."""


def make_experts_plan(
    config: Config, problem: ExpertsProblem, device: Device, fp8: bool = True
) -> ExpertsPlan:
    """A plan that compiles when it is first called. Only a default config can take 16-bit weights."""
    if config == BF16 or (fp8 and why_illegal(config, problem, device)):
        raise ValueError(f"these experts cannot run {config}: {why_illegal(config, problem, device)}")
    plan_class = pkgutil.resolve_name(EXPERT_FAMILIES[config.kernel].plan)
    plan: ExpertsPlan = plan_class(config.params, problem, device)
    return plan


def compile_experts_plan(
    config: Config, problem: ExpertsProblem, device: Device, fp8: bool = True
) -> ExpertsPlan:
    """A plan compiled for Triton's current target, int32 ids and FP32 router weights. Nothing is launched."""
    plan, dtype = make_experts_plan(config, problem, device, fp8), getattr(torch, problem.dtype)
    stacks = (2 * problem.width, problem.hidden), (problem.hidden, problem.width)
    weights = ExpertWeights(
        *(meta(FP8 if fp8 else dtype, problem.experts, *shape) for shape in stacks),
        *(meta(torch.float32, *shape) for shape in (problem.scale_shapes() if fp8 else ())),
    )
    x = meta(dtype, 1, problem.hidden)
    plan(x, Routing(meta(torch.int32, 1, problem.top_k), meta(torch.float32, 1, problem.top_k)), weights, x)
    for launch in plan.launches:
        check_fits(launch, config, device)
    return plan
