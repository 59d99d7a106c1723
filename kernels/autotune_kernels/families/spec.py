"""What the search, lookup and `Linear` need to know of a kernel family, without importing Triton."""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from autotune_kernels.config import Params
from autotune_kernels.device import Device
from autotune_kernels.problem import Problem, Scaling, next_power_of_2

P = TypeVar("P", contravariant=True)


class Family(ABC, Generic[P]):
    """One kernel of an operation, and the parameters that it can be tuned over."""

    name: ClassVar[str]
    """Stored with every result, as the parameters' names are, so it must never change."""

    parameters: ClassVar[Mapping[str, tuple[int, ...]]]
    """Each parameter's values, in an order that makes neighbours behave alike. The search varies the first
    parameters first."""

    free: ClassVar[tuple[str, ...]] = ()
    """Parameters that neither `why_illegal` nor `smem_bytes` reads. They speed up listing the space.

    If `suits` refuses their first values, it is not asked about the others.
    """

    portable: ClassVar[bool] = True
    """False if it rests on an experimental part of Triton, which a new release may break.

    It is always False for another package's family, which may be uninstalled.
    """

    only_listed_values: ClassVar[bool] = True
    """False if a value that the search never tries can be legal too, as in a row of someone's table."""

    @abstractmethod
    def why_illegal(self, p: Params, problem: P, device: Device) -> str | None:
        """Why these parameters cannot run. Those that can are right for every M."""

    def suits(self, p: Params, problem: P, m: int, device: Device) -> bool:
        """Whether legal parameters are worth the search's time at this M."""
        return True

    @abstractmethod
    def guess(self, problem: P, m: int, device: Device) -> Params:
        """Where the search starts."""

    def seeds(self, problem: P, m: int, device: Device) -> list[Params]:
        """The guess, and any other good starts that single steps from it would not reach."""
        return [self.guess(problem, m, device)]

    def smem_bytes(self, p: Params, problem: P, device: Device) -> int:
        """At least the shared memory that the compiled kernel asks for."""
        return 0

    def variant(self, p: Params, problem: P) -> Hashable:
        """Tells apart groups of configs that behave so differently that each is searched on its own."""
        return None

    @abstractmethod
    def source_hash(self) -> str:
        """Changes when the compiled code may, so that times which were stored before are seen to be stale."""


class DenseFamily(Family[Problem]):
    """A kernel for the dense linear layer. Other packages subclass it, so its interface must stay."""

    @property
    def plan(self) -> str:
        """The class that launches the kernel, as `module:Class`. It is imported only to compile or run."""
        return f"autotune_kernels.gpu.{self.name}:Plan"

    def plan_class(self) -> Callable[..., Any]:
        """Imports `plan`, and with it torch and Triton."""
        found: Callable[..., Any] = pkgutil.resolve_name(self.plan)
        return found

    def input_scaling(self, p: Params, problem: Problem) -> Scaling | None:
        """None if the kernel reads 16-bit activations, and so needs one launch instead of two."""
        return problem.scaling

    def variant(self, p: Params, problem: Problem) -> Hashable:
        """The host pays for each launch, so configs with no quantizer are a variant of their own."""
        return self.input_scaling(p, problem) is None

    def source_hash(self) -> str:
        from autotune_kernels.fingerprint import family_hash

        return family_hash(self)


def covering(size: int, smallest: int, largest: int) -> int:
    """The power of two in `smallest..largest` that comes nearest to covering `size`."""
    return min(max(next_power_of_2(size), smallest), largest)
