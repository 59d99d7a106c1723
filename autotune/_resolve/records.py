"""Converts between the kernels' values and the stored ones. Neither package imports the other."""

from __future__ import annotations

import importlib.util
import re
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NoReturn

from autotune._choice import Source
from autotune._resolve.buckets import Bucket
from autotune_db.records import Gpu, Key, Measurement, Pick, SeedRow, Winner, triton_minor
from autotune_kernels.config import Config, Params
from autotune_kernels.device import Device
from autotune_kernels.operations import find_operation, operation_of
from autotune_kernels.operations.spec import AnyProblem, Fields, Operation, fields_label
from autotune_kernels.timing_method import CURRENT, method_of

WHY_STALE = "Triton, the kernel or the timing method has changed"


class ShippedWinner(Winner):
    """A winner that was read from the package's own tables. Once exported, it is like any other."""


class _UnknownOperation(Operation[Any]):
    """Stands in for an operation that this release lacks, so that its winners can still be listed."""

    baseline = Config.of("baseline")
    baseline_title, config_title = "the baseline", "a kernel"
    served = False

    def __init__(self, name: str) -> None:
        self.name, self.families = name, {}

    def problem(self, key: Fields) -> NoReturn:
        raise ValueError(f"unknown operation {self.name!r}")

    def cost(self, problem: Any) -> NoReturn:
        raise NotImplementedError("it has no problems")

    def source_hash(self, kernel: str) -> None:
        return None


def key_of(problem: AnyProblem) -> Key:
    return Key(problem.operation, operation_of(problem).key(problem))


def operation_for(key: Key) -> Operation[Any]:
    return find_operation(key.operation) or _UnknownOperation(key.operation)


@lru_cache(maxsize=4096)
def problem_of(key: Key) -> Any:
    """Raises ValueError if this release cannot run it."""
    operation = operation_for(key)
    try:
        problem = operation.problem(key.fields)
    except TypeError as error:
        raise ValueError(f"not a key of the {key.operation} operation ({error})") from None
    # A problem may have defaults, and fields that are no part of its key.
    if (names := operation.key(problem).keys()) != key.fields.keys():
        raise ValueError(f"not a key of the {key.operation} operation (its fields are {', '.join(names)})")
    return problem


def is_understood(key: Key) -> bool:
    """Whether this release knows its operation and what each of its fields means."""
    try:
        return key.layer is not None or problem_of(key) is not None
    except ValueError:
        return False


def size_label(key: Key) -> str:
    """An operation's own label would leave out a field that it does not know."""
    return operation_for(key).size_label(key.fields) if is_understood(key) else fields_label(key.fields)


def setting_label(key: Key) -> str:
    return operation_for(key).setting_label(key.fields) if is_understood(key) else key.operation


def source_of(winner: Winner) -> Source:
    if winner.provenance.replayed:
        return "replayed"
    return "shipped" if isinstance(winner, ShippedWinner) else "tuned"


def as_gpu(device: Device) -> Gpu:
    return Gpu(device.name, device.capability, device.sm_count)


def as_device(gpu: Gpu) -> Device:
    return Device(gpu.name, gpu.capability, gpu.sm_count)


def config_of(record: Pick | Measurement | SeedRow) -> Config:
    return Config(record.kernel, Params(record.config))


def bucket_of(winner: Winner) -> Bucket:
    return Bucket(winner.m_min, winner.m_max)


def is_timed_as_today(winner: Winner) -> bool:
    """Whether its times can be compared with new ones."""
    return winner.best is not None and method_of(winner.best.kernel_hash) == CURRENT


def is_stale(winner: Winner) -> bool:
    """Whether Triton's minor version, the kernel or the timing method has changed since it was timed.

    False where that cannot be told, as for the kernel of an engine that is not installed. False for a
    replayed winner too: it never claimed to be timed here, and replaying again would not renew it.
    """
    if winner.provenance.replayed:
        return False
    operation, pick = operation_for(winner.key), winner.best
    current = operation.kernel_hash((pick or operation.baseline).kernel)
    if current is None:
        return False
    if pick and (pick.kernel not in operation.families or pick.kernel_hash != current):
        return True
    triton = installed_triton()
    return triton is not None and triton_minor(triton) != triton_minor(winner.provenance.triton)


@cache
def installed_triton() -> str | None:
    # Read from the file: importing Triton is slow, and its distribution goes by several names.
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        return None
    found = re.search(r"""^__version__ = ['"](.+?)['"]""", Path(spec.origin).read_text("utf-8"), re.MULTILINE)
    return found[1] if found else None
