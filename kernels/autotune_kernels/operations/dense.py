"""The dense linear layer as an operation: `y = x @ weight.T`, from 16-bit activations to 16-bit output."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from autotune_kernels.config import BF16, Config
from autotune_kernels.device import Device
from autotune_kernels.legality import why_illegal
from autotune_kernels.operations import register
from autotune_kernels.operations.selection import best_of_each
from autotune_kernels.operations.spec import Cost, Fields, Mode, Operation
from autotune_kernels.problem import Problem
from autotune_kernels.registry import BUILT_IN, FAMILIES

# The rules for untuned layers come from timings on these compute capabilities, and say nothing about others.
MEASURED_CAPABILITIES = (90,)

_LEADERS = 4
# The most that one variant of a family costs the host beyond another.
_HOST_SPREAD_US = 100
# How much slower a search's time can be for having been taken on a throttled card.
_THROTTLE_SPREAD = 1.15


def default_fp8(problem: Problem, m: int, device: Device, *, portable: bool = False) -> Config | None:
    """A legal FP8 config that suits this M, or None on a GPU with no FP8."""
    applies = {
        "gemv": m == 1,
        "sliced": _saves_a_launch(problem, m) and device.capability in MEASURED_CAPABILITIES,
        "hopper": True,
        "hopper_precise": True,
        "swapped": m <= 32,
        "tiled": True,
    }
    for family in (FAMILIES[name] for name in applies if applies[name]):
        config = Config(family.name, family.guess(problem, m, device))
        if (family.portable or not portable) and not why_illegal(config, problem, device):
            return config
    return None


def _saves_a_launch(problem: Problem, m: int) -> bool:
    """Whether it is among the small layers on which one launch of `sliced` beats a quantizer and a GEMM."""
    return m <= 16 and min(problem.n, problem.k) >= 256 and problem.n * problem.k <= 4 << 20


def fp8_should_win(problem: Problem, m: int) -> bool:
    """Whether the layer is large enough that the default FP8 config can be expected to beat BF16."""
    if m == 1:
        return min(problem.n, problem.k) >= 256
    if _saves_a_launch(problem, m):
        return True
    # Quantizing costs as much for any N, and storing the output as much for any K.
    if problem.k < 1024 or m <= 128:
        return problem.k >= 1024 and problem.n >= 512
    narrowest = 1024 if m <= 1024 and not problem.blockwise else 1280
    return problem.n * problem.k >= 4 << 20 and problem.n >= narrowest


class Dense(Operation[Problem]):
    name = Problem.operation
    problem_type = Problem
    families = FAMILIES
    harness = "autotune.runtime.dense_harness:DenseHarness"
    legend = (
        "Choice is bf16 or an FP8 kernel, timed as a whole layer in a CUDA graph at the\n"
        "top of its bucket. Speed-ups are over BF16."
    )

    def key(self, problem: Problem) -> Fields:
        """Winners are timed in BF16 with no bias, and serve FP16 and biased layers as well."""
        return {name: getattr(problem, name) for name in ("n", "k", "recipe", "precise", "static")}

    def cost(self, problem: Problem) -> Cost:
        return Cost(weight_bytes=problem.n * problem.k, products_per_token=problem.n * problem.k)

    def distance(self, problem: Problem, other: Problem) -> float:
        """N sets the number of tiles, which matters more than their depth K."""
        if problem.precise != other.precise:
            return math.inf
        return abs(math.log2(problem.n / other.n)) + abs(math.log2(problem.k / other.k)) / 4

    def compile_key(self, problem: Problem, m: int, config: Config) -> Hashable | None:
        """Our kernels see N only through its alignment, so layers that differ in no other way share them."""
        if config == BF16:
            return None
        if config.kernel not in BUILT_IN:
            return config, problem  # another package's kernel may compile in anything
        numerics = problem.scaling, problem.precise, problem.dtype, problem.bias
        return config, problem.k, math.gcd(problem.n, 16), *numerics

    def default(self, problem: Problem, m: int, device: Device, *, portable: bool = False) -> Config | None:
        return default_fp8(problem, m, device, portable=portable)

    def closest(self, problem: Problem) -> Problem | None:
        """A static scale changes the quantizer, and leaves the GEMM as it is for rowwise."""
        return replace(problem, recipe="rowwise", static=False) if problem.static else None

    def why_baseline(self, problem: Problem, m: int, device: Device) -> str | None:
        if device.capability not in MEASURED_CAPABILITIES:
            return f"FP8 has no measured default on {device.name}"
        return None if fp8_should_win(problem, m) else "too small for FP8 to be sure to win"

    def finalists(
        self,
        problem: Problem,
        ms: Sequence[int],
        device: Device,
        mode: Mode,
        searched: Mapping[Config, float],
    ) -> list[Config]:
        least_us = min(searched.values(), default=0.0)
        if mode == "eager":
            # The search timed graphs. Without one, a slower kernel can win by costing the host less.
            near = (config for config, time_us in searched.items() if time_us <= least_us + _HOST_SPREAD_US)
            return best_of_each(near, lambda c: (c.kernel, FAMILIES[c.kernel].variant(c.params, problem)))
        # A throttled card can favour another tile or family than the search's cool one did.
        tiles = best_of_each(searched, lambda c: (c.kernel, *map(c.params.get, ("block_m", "block_n"))))
        leaders = list(dict.fromkeys([*list(searched)[:2], *tiles, *searched]))[:_LEADERS]
        near = (config for config, time_us in searched.items() if time_us <= least_us * _THROTTLE_SPREAD)
        return list(dict.fromkeys(leaders + best_of_each(near, lambda config: config.kernel)))

    def size_label(self, key: Fields) -> str:
        return f"{key.get('n')}x{key.get('k')}"

    def setting_label(self, key: Fields) -> str:
        return ", ".join([str(key.get("recipe")), *(flag for flag in ("precise", "static") if key.get(flag))])


DENSE = register(Dense())
