"""A gated MLP as one operation: `down(silu(gate(x)) * up(x))`, from quantized input to 16-bit output.

A config is that of the kernel for the gate and the up projection. A gated family's has SwiGLU as its
epilogue. A dense family's stands for running the layers separately, which is the choice wherever it is
faster. The down projection is timed with its default config, and served with its own winner.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from autotune_kernels.config import BF16, Config, Params
from autotune_kernels.device import Device
from autotune_kernels.families.gated import GATED, GatedHopperPrecise, quantizes_output
from autotune_kernels.families.spec import DenseFamily, Family
from autotune_kernels.operations import register
from autotune_kernels.operations.dense import DENSE, default_fp8
from autotune_kernels.operations.selection import best_of_each
from autotune_kernels.operations.spec import Cost, Fields, Mode, Operation
from autotune_kernels.problem import Problem
from autotune_kernels.registry import BUILT_IN


@dataclass(frozen=True)
class GatedMlp:
    """`hidden` is the size of its input and output, and `width` that of the gate's output."""

    operation: ClassVar[str] = "gated-mlp"

    hidden: int
    width: int
    recipe: str = "rowwise"
    precise: bool = False
    static: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "precise", self.down.precise)

    @classmethod
    def ending_in(cls, down: Problem) -> GatedMlp:
        return cls(down.n, down.k, down.recipe, down.precise, down.static)

    @property
    def down(self) -> Problem:
        return Problem(self.hidden, self.width, self.recipe, self.precise, self.static)

    @property
    def gate_up(self) -> Problem:
        return Problem(2 * self.width, self.hidden, self.recipe, self.precise, self.static)


def gives_fp8(config: Config, gate_up: Problem) -> bool:
    """Whether a gated kernel quantizes its output for the down projection."""
    return config.kernel == GatedHopperPrecise.name and quantizes_output(config.params, gate_up)


class _OnGateUp(Family[GatedMlp]):
    """A family of the joined gate and up projection, as one of the whole MLP."""

    def __init__(self, family: DenseFamily) -> None:
        self._family, self._problems = family, dict[GatedMlp, Problem]()
        for name in ("name", "parameters", "free", "portable"):
            setattr(self, name, getattr(family, name))

    def _gate_up(self, problem: GatedMlp) -> Problem:
        """Listing the space asks for it thousands of times."""
        return self._problems.get(problem) or self._problems.setdefault(problem, problem.gate_up)

    def why_illegal(self, p: Params, problem: GatedMlp, device: Device) -> str | None:
        return self._family.why_illegal(p, self._gate_up(problem), device)

    def suits(self, p: Params, problem: GatedMlp, m: int, device: Device) -> bool:
        # A `pdl` of 3 differs from 1 only in the quantizer, which is not the config's here.
        return p.get("pdl") != 3 and self._family.suits(p, self._gate_up(problem), m, device)

    def guess(self, problem: GatedMlp, m: int, device: Device) -> Params:
        return self._family.guess(problem.gate_up, m, device)

    def seeds(self, problem: GatedMlp, m: int, device: Device) -> list[Params]:
        return self._family.seeds(problem.gate_up, m, device)

    def smem_bytes(self, p: Params, problem: GatedMlp, device: Device) -> int:
        return self._family.smem_bytes(p, self._gate_up(problem), device)

    def source_hash(self) -> str:
        return self._family.source_hash()


class GatedMlpOperation(Operation[GatedMlp]):
    name = GatedMlp.operation
    problem_type = GatedMlp
    families: Mapping[str, Family[GatedMlp]] = {
        name: _OnGateUp(family) for name, family in {**GATED, **BUILT_IN}.items()
    }
    harness = "autotune.runtime.gated_harness:GatedHarness"
    modes = ("graph",)
    follows_producer = True
    legend = (
        "A gated MLP is timed whole. Its choice is a kernel for the gate and the up\n"
        "projection with SwiGLU built in, or to run its layers separately."
    )

    def cost(self, problem: GatedMlp) -> Cost:
        weights = 3 * problem.hidden * problem.width
        return Cost(weight_bytes=weights, products_per_token=weights)

    def distance(self, problem: GatedMlp, other: GatedMlp) -> float:
        return DENSE.distance(problem.gate_up, other.gate_up)

    def compile_key(self, problem: GatedMlp, m: int, config: Config) -> Hashable | None:
        if config == BF16:
            return problem, m  # its job compiles the kernels that every config of this M shares
        if config.kernel in GATED:
            return config, problem.hidden, math.gcd(problem.width, 16), replace(problem, hidden=1, width=1)
        return DENSE.compile_key(problem.gate_up, m, config)

    def default(self, problem: GatedMlp, m: int, device: Device, *, portable: bool = False) -> Config | None:
        """Untuned, the layers run separately."""
        return default_fp8(problem.gate_up, m, device, portable=portable)

    def closest(self, problem: GatedMlp) -> GatedMlp | None:
        closest = DENSE.closest(problem.down)
        return None if closest is None else GatedMlp.ending_in(closest)

    def finalists(
        self,
        problem: GatedMlp,
        ms: Sequence[int],
        device: Device,
        mode: Mode,
        searched: Mapping[Config, float],
    ) -> list[Config]:
        """The leaders, and the best of each way to run the MLP."""
        ways = best_of_each(searched, lambda config: config.kernel in GATED)
        return list(dict.fromkeys([*list(searched)[:3], *ways]))

    def layer_size(self, key: Fields) -> tuple[object, object]:
        return key.get("hidden"), key.get("width")

    def size_label(self, key: Fields) -> str:
        return f"hidden {key.get('hidden')}, width {key.get('width')}"

    def setting_label(self, key: Fields) -> str:
        return f"{DENSE.setting_label(key)}, gated MLP"

    def config_label(self, config: Config) -> str:
        return "separate" if config.kernel in BUILT_IN else config.kernel


GATED_MLP = register(GatedMlpOperation())
