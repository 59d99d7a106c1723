"""Which configs of any operation can run, and which of those a search should try."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

from autotune_kernels.config import Config, Params
from autotune_kernels.device import Device
from autotune_kernels.families.spec import Family
from autotune_kernels.operations import operation_of
from autotune_kernels.operations.spec import AnyProblem


def why_illegal(config: Config, problem: AnyProblem, device: Device) -> str | None:
    """Why an FP8 config, which may come from anyone's table, cannot run; None if it can."""
    family = operation_of(problem).families.get(config.kernel)
    if family is None:
        return f"unknown kernel {config.kernel!r}"
    if config.params.keys() != family.parameters.keys():
        return f"{config.kernel} takes the parameters {', '.join(family.parameters)}"
    for name, value in config.params.items():
        if family.only_listed_values and value not in family.parameters[name]:
            return f"{name} must be one of {family.parameters[name]}, not {value}"
    if device.has_fp8 and _lacks_pdl(config.params, device):
        return "this GPU has no dependent launch"
    return _why_unfit(family, config.params, problem, device)


def _lacks_pdl(p: Params, device: Device) -> bool:
    return bool(p.get("pdl")) and not device.has_dependent_launch


def _why_unfit(family: Family[Any], p: Params, problem: AnyProblem, device: Device) -> str | None:
    if not device.has_fp8:
        return f"{device.name} has no FP8 support (compute capability 8.9 or later)"
    if reason := family.why_illegal(p, problem, device):
        return reason
    if (smem_bytes := family.smem_bytes(p, problem, device)) > device.smem_bytes:
        return f"needs {smem_bytes} bytes of shared memory, and this GPU has {device.smem_bytes}"
    return None


@lru_cache(maxsize=128)
def _legal_in(family: Family[Any], problem: AnyProblem, device: Device) -> tuple[tuple[Config, ...], ...]:
    """In groups that differ only in their free parameters."""
    free = [rest for rest in _combinations(family, family.free) if not _lacks_pdl(rest, device)]
    return tuple(
        tuple(Config(family.name, Params(bound | rest)) for rest in free)
        for bound in _combinations(family, [name for name in family.parameters if name not in family.free])
        if free and not _lacks_pdl(bound, device) and not _why_unfit(family, bound, problem, device)
    )


def _combinations(family: Family[Any], names: Collection[str]) -> Iterator[Params]:
    for values in itertools.product(*(family.parameters[name] for name in names)):
        yield Params(zip(names, values, strict=True))


def legal_configs(problem: AnyProblem, device: Device) -> list[Config]:
    families = operation_of(problem).families.values()
    return [config for family in families for group in _legal_in(family, problem, device) for config in group]


@lru_cache(maxsize=512)
def _suited_in(family: Family[Any], problem: AnyProblem, m: int, device: Device) -> tuple[Config, ...]:
    def suits(config: Config) -> bool:
        return family.suits(config.params, problem, m, device)

    groups = (group for group in _legal_in(family, problem, device) if suits(group[0]))
    return tuple(config for first, *others in groups for config in (first, *filter(suits, others)))


def search_space(problem: AnyProblem, m: int, device: Device) -> list[Config]:
    """The legal configs that are worth timing at this M."""
    families = operation_of(problem).families.values()
    return [config for family in families for config in _suited_in(family, problem, m, device)]
