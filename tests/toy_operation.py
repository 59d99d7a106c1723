"""A whole operation in one module: `activation(x * gain)`. Its key has fields that the dense layer lacks."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import triton
import triton.language as tl

from autotune_kernels.config import Config, Params
from autotune_kernels.families.spec import Family
from autotune_kernels.operations import register
from autotune_kernels.operations.spec import Cost, Operation


@dataclass(frozen=True)
class Gate:
    operation: ClassVar = "toy"

    width: int
    activation: str


@triton.jit(do_not_specialize=["count"])
def gate(x_ptr, gain_ptr, y_ptr, count, WIDTH: tl.constexpr, RELU: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(x_ptr + index, index < count) * tl.load(gain_ptr + index % WIDTH)
    tl.store(y_ptr + index, tl.maximum(y, 0) if RELU else tl.abs(y), index < count)


def launch(problem, p, x, gain):
    y, constants = torch.empty_like(x), (problem.width, problem.activation == "relu", p["block"])
    grid = (triton.cdiv(x.numel(), p["block"]),)
    gate.run(x, gain, y, x.numel(), *constants, num_warps=p["warps"], grid=grid, warmup=x.is_meta)
    return y


class Fused(Family):
    name = "fused"
    parameters: ClassVar = {"block": (64, 256, 1024), "warps": (1, 2, 4)}

    def why_illegal(self, p, problem, device):
        return "a thread needs an element" if p["block"] < 32 * p["warps"] else None

    def guess(self, problem, m, device):
        return Params(block=256, warps=4)

    def source_hash(self):
        return gate.cache_key[:16]


class GateHarness:
    def __init__(self, problem, device, copies):
        gain = torch.randn(problem.width, device="cuda")
        self.problem, self.gains = problem, [gain.clone() for _ in range(copies)]

    @staticmethod
    def compile(problem, m, config, device):
        x = torch.empty(m, problem.width, device="meta")
        launch(problem, config.params, x, x[0])

    @staticmethod
    def check_setup(problem, device):
        pass

    def call(self, config, m):
        x = torch.linspace(-1, 1, m * self.problem.width, device="cuda").view(m, -1)
        activation = getattr(torch, self.problem.activation)
        self.expected = activation(x * self.gains[0])
        if config == TOY.baseline:
            return lambda i: activation(x * self.gains[i])
        return lambda i: launch(self.problem, config.params, x, self.gains[i])

    def fault_in(self, y, config):
        return None if torch.equal(y, self.expected) else "it differs from torch"

    def release(self):
        pass


class Toy(Operation):
    name = Gate.operation
    problem_type = Gate
    families: ClassVar = {Fused.name: Fused()}
    harness = f"{__name__}:GateHarness"
    baseline = Config.of("torch")
    baseline_title, config_title = "torch", "the fused kernel"

    def cost(self, problem):
        return Cost(weight_bytes=4 * problem.width, products_per_token=problem.width)


TOY = register(Toy())
