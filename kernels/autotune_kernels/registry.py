"""The kernel families by name: our own, and those that other packages register for the dense layer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from autotune_kernels.config import BF16
from autotune_kernels.families.experts import ExpertsFamily, ExpertsGemv, ExpertsHopper, ExpertsTiled
from autotune_kernels.families.gated import GATED
from autotune_kernels.families.gemv import Gemv
from autotune_kernels.families.hopper import Hopper
from autotune_kernels.families.hopper_precise import HopperPrecise
from autotune_kernels.families.scaled_mm import ScaledMm
from autotune_kernels.families.sliced import Sliced
from autotune_kernels.families.spec import DenseFamily
from autotune_kernels.families.swapped import Swapped
from autotune_kernels.families.tiled import Tiled
from autotune_kernels.locks import ProcessLock

if TYPE_CHECKING:
    from autotune_kernels.third_party import Registration

BUILT_IN: Mapping[str, DenseFamily] = {
    family.name: family
    for family in (Gemv(), Swapped(), Tiled(), Hopper(), HopperPrecise(), ScaledMm(), Sliced())
}
# Not beside the classes, where building it would count for the hash of each kernel that imports from there.
EXPERT_FAMILIES: Mapping[str, ExpertsFamily] = {
    family.name: family for family in (ExpertsGemv(), ExpertsTiled(), ExpertsHopper())
}


def is_ours(name: str) -> bool:
    return name in BUILT_IN or name in GATED or name in EXPERT_FAMILIES


def _is_reserved(name: str) -> bool:
    """The engines' kernels are stored under names that begin with the engine's."""
    return is_ours(name) or name == BF16.kernel or name.startswith(("vllm-", "sglang-"))


class Families(Mapping[str, DenseFamily]):
    """A scan of the entry points is slow, so it waits until another name is asked for, or all are listed."""

    def __init__(self) -> None:
        self._registrations: dict[str, Registration] | None = None
        self._lock = ProcessLock()

    def registrations(self) -> Mapping[str, Registration]:
        """What other packages have registered, whether or not it works. This imports none of them."""
        with self._lock:
            if self._registrations is None:
                from autotune_kernels.third_party import scan

                self._registrations = scan(_is_reserved)
            return self._registrations

    def __getitem__(self, name: str) -> DenseFamily:
        if _is_reserved(name):
            return BUILT_IN[name]
        if (family := self.registrations()[name].family()) is None:
            raise KeyError(name)
        return family

    def __iter__(self) -> Iterator[str]:
        yield from BUILT_IN
        yield from [name for name, registration in self.registrations().items() if registration.family()]

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def release_of(self, name: str) -> str:
        """The distribution and version that registered a family. Empty for a built-in one."""
        registration = self._known(name)
        return registration.release if registration else ""

    def was_reported(self, name: str) -> bool:
        registration = self._known(name)
        return registration is not None and registration.fault is not None

    def _known(self, name: str) -> Registration | None:
        return None if _is_reserved(name) else (self._registrations or {}).get(name)


FAMILIES = Families()


def was_reported(name: str) -> bool:
    """Whether this process has already warned that another package's family of this name is broken."""
    return FAMILIES.was_reported(name)
