"""What stored winners mean when they are an engine's.

Their recipe is the name of the engine's family. The baseline is the engine's default, so `bf16_us` is that
default's time, and a precision of "bf16" means that no row beat it.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from autotune._errors import AutotuneError
from autotune._resolve import records
from autotune.engines.tables.families import ENGINE_FAMILIES, EngineFamily
from autotune.engines.tables.installed import Installed, installed
from autotune_db.records import Layer, Winner


def family_of(winner: Winner) -> EngineFamily | None:
    """None for a winner of our own kernels."""
    return ENGINE_FAMILIES.get(winner.layer.recipe)


def recipe_served(winner: Winner) -> str:
    """The recipe that a user would name, for any winner."""
    family = family_of(winner)
    return family.format.recipe if family else winner.layer.recipe


def engine_layer(family: EngineFamily, n: int, k: int) -> Layer:
    return Layer(n, k, family.name, precise=family.format.blockwise, static=False)


def is_stale(winner: Winner) -> bool:
    """For any winner. An engine's cannot be judged where that engine is not installed."""
    family = family_of(winner)
    if family is None:
        return records.is_stale(winner)
    try:
        current = _hash_of(installed(family))
    except AutotuneError:
        return False
    changed = winner.fp8 is not None and winner.fp8.kernel_hash != current
    return changed or records.is_stale(replace(winner, fp8=None))


_hash_of = cache(Installed.kernel_hash)
