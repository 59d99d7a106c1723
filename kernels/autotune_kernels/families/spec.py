"""What the search, lookup and `Linear` need to know of a kernel family, without importing Triton."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from autotune_kernels.config import Params
from autotune_kernels.device import Device
from autotune_kernels.problem import Problem, Scaling, next_power_of_2


class Family(ABC):
    name: ClassVar[str]
    """Also the name of its file in `autotune_kernels.gpu`."""

    parameters: ClassVar[Mapping[str, tuple[int, ...]]]
    """Each parameter's values, in an order that makes neighbours behave alike. The search varies the first
    parameters first."""

    free: ClassVar[tuple[str, ...]] = ()
    """Parameters that neither `why_illegal` nor `smem_bytes` reads. They speed up listing the space."""

    portable: ClassVar[bool] = True
    """False if it rests on an experimental part of Triton, which a new release may break."""

    @abstractmethod
    def why_illegal(self, p: Params, problem: Problem, device: Device) -> str | None:
        """Why these parameters cannot run. Those that can are right for every M."""

    @abstractmethod
    def suits(self, p: Params, problem: Problem, m: int, device: Device) -> bool:
        """Whether legal parameters are worth the search's time at this M."""

    @abstractmethod
    def guess(self, problem: Problem, m: int, device: Device) -> Params:
        """Where the search starts, and what runs untuned."""

    def seeds(self, problem: Problem, m: int, device: Device) -> list[Params]:
        """The guess, and any rivals to it that single steps from it would not reach."""
        return [self.guess(problem, m, device)]

    def smem_bytes(self, p: Params, problem: Problem, device: Device) -> int:
        """At least the shared memory that the compiled kernel asks for."""
        return 0

    def input_scaling(self, p: Params, problem: Problem) -> Scaling | None:
        """None if the kernel reads 16-bit activations, and so needs one launch instead of two."""
        return problem.scaling


def covering(size: int, smallest: int, largest: int) -> int:
    """The power of two in `smallest..largest` that comes nearest to covering `size`."""
    return min(max(next_power_of_2(size), smallest), largest)
