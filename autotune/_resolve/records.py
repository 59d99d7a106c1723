"""Between what the kernels speak of and what is stored; the two packages do not know each other."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from autotune._choice import Source
from autotune._resolve.buckets import Bucket
from autotune_db.records import Gpu, Layer, Measurement, Pick, Winner, triton_minor
from autotune_kernels.config import Config, Params
from autotune_kernels.device import Device
from autotune_kernels.fingerprint import kernel_hash
from autotune_kernels.problem import Problem
from autotune_kernels.registry import FAMILIES

ORIGINS: tuple[Source, ...] = ("tuned", "shipped", "replayed")


class ShippedWinner(Winner):
    """One that was read from the package's own tables. No file records that: exported, it is as any other."""


def source_of(winner: Winner) -> Source:
    if winner.provenance.replayed:
        return "replayed"
    return "shipped" if isinstance(winner, ShippedWinner) else "tuned"


def as_gpu(device: Device) -> Gpu:
    return Gpu(device.name, device.capability, device.sm_count)


def as_device(gpu: Gpu) -> Device:
    return Device(gpu.name, gpu.capability, gpu.sm_count)


def as_layer(problem: Problem) -> Layer:
    return Layer(problem.n, problem.k, problem.recipe, problem.precise, problem.static)


def config_of(record: Pick | Measurement) -> Config:
    return Config(record.kernel, Params(record.config))


def bucket_of(winner: Winner) -> Bucket:
    return Bucket(winner.m_min, winner.m_max)


def best_first(sources: Iterable[Iterable[Winner]]) -> list[Winner]:
    """Lookup's order: tuned, shipped, replayed; then the earlier source; then the narrowest bucket."""
    ranked = [(rank, winner) for rank, source in enumerate(sources) for winner in source]
    ranked.sort(key=lambda r: (ORIGINS.index(source_of(r[1])), r[0], bucket_of(r[1]).precedence))
    return [winner for _, winner in ranked]


def serving(winners: Sequence[Winner]) -> list[Winner]:
    """Of one GPU and origin. Leaves out a bucket whose halves both have winners, which lookup prefers."""
    stored = {(w.layer, w.mode, bucket_of(w)) for w in winners}

    def is_replaced(winner: Winner) -> bool:
        halves = bucket_of(winner).halves
        return bool(halves) and all((winner.layer, winner.mode, half) in stored for half in halves)

    return [winner for winner in winners if not is_replaced(winner)]


def is_stale(winner: Winner) -> bool:
    """Whether Triton's minor version or the kernel's source has changed since the winner was timed."""
    pick, triton = winner.fp8, _installed_triton()
    if pick and (pick.kernel not in FAMILIES or pick.kernel_hash != kernel_hash(pick.kernel)):
        return True
    return triton is not None and triton_minor(triton) != triton_minor(winner.provenance.triton)


@cache
def _installed_triton() -> str | None:
    # Read from the file: importing Triton is slow, and its distribution goes by several names.
    spec = importlib.util.find_spec("triton")
    if spec is None or spec.origin is None:
        return None
    found = re.search(r"""^__version__ = ['"](.+?)['"]""", Path(spec.origin).read_text("utf-8"), re.MULTILINE)
    return found[1] if found else None
