"""Runs kernels on the GPU or, with TRITON_INTERPRET=1, in Triton's interpreter."""

import os

import pytest
import torch

import autotune
from autotune_kernels import reference
from autotune_kernels.device import SHORT_NAMES, device_of
from autotune_kernels.problem import Problem
from autotune_kernels.registry import FAMILIES
from kernel_cases import RECIPES, configs_for

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ON_GPU = torch.cuda.is_available() and not INTERPRETED
DEVICE = device_of(torch.cuda.get_device_properties(0)) if ON_GPU else SHORT_NAMES["h100"]
ON_GPU = ON_GPU and DEVICE.has_fp8
WHERE = "cuda" if ON_GPU else "cpu"
STATIC_SCALE = 8 / 448

needs_kernels = pytest.mark.skipif(not (ON_GPU or INTERPRETED), reason="needs a GPU or TRITON_INTERPRET=1")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU with FP8")


def runnable(problem):
    found = configs_for(problem, DEVICE, pdl=ON_GPU and DEVICE.has_dependent_launch)
    interpretable = ("gemv", "swapped", "tiled")
    return {
        name: config for name, config in found.items() if not INTERPRETED or config.kernel in interpretable
    }


def cases(n, k, recipes=RECIPES, **fields):
    """A (problem, config) parameter for every kernel that can run this shape, in every recipe."""
    problems = {name: Problem(n, k, **RECIPES[name], **fields) for name in recipes}
    return [
        pytest.param(problem, config, id=f"{n}x{k}-{recipe}-{name}")
        for recipe, problem in problems.items()
        for name, config in runnable(problem).items()
    ]


def randn(rows, k, dtype=torch.bfloat16):
    """Each block of 128 x 128, and each row, has a size of its own."""
    blocks = 2 ** torch.empty(-(-rows // 128), -(-k // 128), device=WHERE).uniform_(-2, 0)
    sizes = blocks.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :k]
    sizes = sizes * 2 ** torch.empty(rows, 1, device=WHERE).uniform_(-1, 1)
    return (torch.randn(rows, k, device=WHERE) * sizes).to(dtype)


class Layer:
    """A `Linear` that runs one config."""

    def __init__(self, problem, config, weight=None):
        self.problem, self.config = problem, config
        self.dtype = getattr(torch, problem.dtype)
        linear = torch.nn.Linear(problem.k, problem.n, problem.bias, WHERE, self.dtype)
        linear.weight.data = randn(problem.n, problem.k, self.dtype) / 16 if weight is None else weight
        self.module = autotune.Linear.from_linear(
            linear,
            recipe=problem.recipe,
            precise=problem.precise,
            fallback=False,
            input_scale=STATIC_SCALE if problem.static else None,
        )
        self.bias = self.module.bias
        self.weight = reference.Weight(
            self.module.weight_fp8, self.module.weight_scale, self.module.input_scale
        )
        self.scaling = FAMILIES[config.kernel].input_scaling(config.params, problem)

    def __call__(self, x):
        return self.module(
            x, choice=autotune.Choice("fp8", self.config.kernel, self.config.params, "default")
        )

    def input(self, m):
        return randn(m, self.problem.k, self.dtype)

    def exact(self, x):
        """FP32, from the same quantized values."""
        return reference.linear(x, self.weight, self.bias, self.problem.k, self.scaling)

    def assert_right(self, y, x, tolerance=0.01):
        assert y.dtype == self.dtype
        assert worst_row_error(y, self.exact(x)) < tolerance


def worst_row_error(got, want):
    """NaN if either holds one. A row of a few values may be near zero by chance, so none counts as tiny."""
    assert got.shape == want.shape
    norms = want.double().norm(dim=-1)
    floor = norms.mean() if want.shape[-1] < 16 else 1e-30
    return ((got.double() - want).norm(dim=-1) / norms.clamp_min(floor)).max().item()
