"""A layer of routed experts as an operation: from the router's ids and weights to the summed output."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import replace

from autotune_kernels.config import BF16, Config
from autotune_kernels.device import Device
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.families.experts import ExpertsGemv, ExpertsHopper, ExpertsTiled, guess_block_m
from autotune_kernels.operations import register
from autotune_kernels.operations.dense import MEASURED_CAPABILITIES
from autotune_kernels.operations.spec import Cost, Fields, Operation
from autotune_kernels.registry import EXPERT_FAMILIES

_SIZES = ("experts", "top_k", "hidden", "width")


def default_experts(
    problem: ExpertsProblem, m: int, device: Device, *, portable: bool = False
) -> Config | None:
    """A config that suits this M. Only a portable one runs on 16-bit weights, and so on a GPU with no FP8."""
    applies = {
        ExpertsGemv.name: m == 1 or (m <= 4 and problem.rows_per_expert(m) <= 0.5),
        # Its shortest tile loses to the transposed ones that hold an expert's rows.
        ExpertsHopper.name: guess_block_m(problem, m) in ExpertsHopper.parameters["block_m"],
        ExpertsTiled.name: True,
    }
    for family in (EXPERT_FAMILIES[name] for name in applies if applies[name]):
        params = family.guess(problem, m, device)
        if (family.portable or not portable) and not family.why_illegal(params, problem, device):
            return Config(family.name, params)
    return None


class Experts(Operation[ExpertsProblem]):
    name = ExpertsProblem.operation
    problem_type = ExpertsProblem
    families = EXPERT_FAMILIES
    harness = "autotune.runtime.experts_harness:ExpertsHarness"
    # BF16 is launched in the same way, so it costs the host as much. An eager race would be a tie, and a
    # layer that lost it would keep its 16-bit weights for nothing.
    modes = ("graph",)
    legend = (
        "Experts are timed from the router's choices to the summed output, half of the\n"
        "calls on uniform routing and half on skewed. Speed-ups are over BF16."
    )

    def key(self, problem: ExpertsProblem) -> Fields:
        """Winners are timed in BF16, and serve FP16 as well."""
        return {name: getattr(problem, name) for name in (*_SIZES, "recipe", "ep")}

    def cost(self, problem: ExpertsProblem) -> Cost:
        each = problem.weights_per_expert
        return Cost(problem.experts * each, products_per_token=max(problem.top_k * each // problem.ep, 1))

    def distance(self, problem: ExpertsProblem, other: ExpertsProblem) -> float:
        """The tokens that an expert gets decide the tile, and matter most."""
        ratios = (
            problem.rows_per_expert(1) / other.rows_per_expert(1),
            problem.width / other.width,
            problem.hidden / other.hidden,
        )
        load, width, hidden = (abs(math.log2(ratio)) for ratio in ratios)
        return load + width / 2 + hidden / 4 + (problem.recipe != other.recipe) / 4

    def compile_key(self, problem: ExpertsProblem, m: int, config: Config) -> Hashable | None:
        """BF16 runs our kernels too, with a config that depends on M. EP sizes above 1 share kernels."""
        return (config, problem, m) if config == BF16 else (config, replace(problem, ep=min(problem.ep, 2)))

    def default(
        self, problem: ExpertsProblem, m: int, device: Device, *, portable: bool = False
    ) -> Config | None:
        return default_experts(problem, m, device, portable=portable) if device.has_fp8 else None

    def why_baseline(self, problem: ExpertsProblem, m: int, device: Device) -> str | None:
        if device.capability not in MEASURED_CAPABILITIES:
            return f"FP8 has no measured default on {device.name}"
        # Below this, launches take longer than reading the weights.
        return "too small for FP8 to be sure to win" if problem.weights_per_expert < 1 << 19 else None

    def layer_size(self, key: Fields) -> tuple[object, object]:
        """It is no linear layer, so no N and K select it."""
        return None, None

    def size_label(self, key: Fields) -> str:
        sizes = "x".join(str(key.get(name)) for name in _SIZES)
        return sizes if key.get("ep") == 1 else f"{sizes}, EP {key.get('ep')}"

    def setting_label(self, key: Fields) -> str:
        return f"{key.get('recipe')}, experts"

    def config_label(self, config: Config) -> str:
        return config.kernel.removeprefix("experts_")


EXPERTS = register(Experts())
