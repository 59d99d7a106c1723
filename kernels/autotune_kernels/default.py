"""What runs where nothing has been tuned."""

from __future__ import annotations

from autotune_kernels.config import Config
from autotune_kernels.device import Device
from autotune_kernels.families import FAMILIES
from autotune_kernels.legality import why_illegal
from autotune_kernels.problem import Problem

# The rules below come from timings on these compute capabilities, and say nothing about others.
MEASURED_CAPABILITIES = (90,)


def default_fp8(problem: Problem, m: int, device: Device, *, portable: bool = False) -> Config | None:
    """A legal FP8 config that suits this M, or None on a GPU with no FP8."""
    preferred = ("gemv",) * (m == 1) + ("hopper", "hopper_precise") + ("swapped",) * (m <= 32) + ("tiled",)
    for name in preferred:
        family = FAMILIES[name]
        config = Config(name, family.guess(problem, m, device))
        if (family.portable or not portable) and not why_illegal(config, problem, device):
            return config
    return None


def fp8_should_win(problem: Problem, m: int) -> bool:
    """Whether the layer is large enough that the default FP8 config can be expected to beat BF16."""
    if m == 1:
        return min(problem.n, problem.k) >= 256
    # Quantizing costs as much for any N, and storing the output as much for any K.
    if problem.k < 1024 or m <= 128:
        return problem.k >= 1024 and problem.n >= 512
    return problem.n * problem.k >= 4 << 20 and problem.n >= (1024 if m <= 2048 else 1280)
