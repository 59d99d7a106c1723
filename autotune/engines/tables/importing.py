"""Reads someone's table for an engine, so that its rows can seed a search."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from autotune._errors import InputError
from autotune._resolve.buckets import Bucket, buckets
from autotune._resolve.records import key_of
from autotune.engines.audit.loading import load_table
from autotune.engines.formats import USUAL_BLOCK, intended_name, other_kernel, reaches
from autotune.engines.tables.families import ENGINE_FAMILIES, EngineFamily, EngineProblem, why_faulty
from autotune_db.entries import MAX_INTEGER
from autotune_db.records import SeedRow


class FoundTable(NamedTuple):
    family: EngineFamily
    n: int
    k: int
    rows: dict[int, object]
    """A row that the audit would fault is None."""
    faulty: int

    @property
    def problem(self) -> EngineProblem:
        return EngineProblem(self.family.name, self.n, self.k)

    def seeds(self) -> Iterator[SeedRow]:
        """Each sound row, under every standard bucket in which the engine would use it."""
        key, used = key_of(self.problem), reaches(list(self.rows))
        for bucket in buckets():
            for m, reach in used.items():
                config = self.family.config(self.rows[m])
                if config and Bucket(bucket.m_min, bucket.m).overlaps(Bucket(*reach)):
                    yield SeedRow(key, bucket.m, config.kernel, config.params)


def is_engine_table(path: Path) -> bool:
    return re.match(r"(E=[0-9]+,)?N=[0-9]+,", path.name) is not None


def read_engine_table(path: Path) -> FoundTable:
    """Only the file's name tells which engine and layer it is for."""
    if other := other_kernel(path.name):
        raise InputError(f"{path} is {other}, which autotune does not tune")
    rows, findings = load_table(path)
    if rows is None:
        raise InputError(f"{path}: {findings[0].message}")
    for family in ENGINE_FAMILIES.values():
        name = intended_name(path.name, family.format)
        if name and name.block != USUAL_BLOCK:
            sides = "x".join(map(str, name.block))
            raise InputError(f"{path} is for {sides} blocks, which autotune does not tune")
        if name and name.n and name.k and str(family.table_name(name.n, name.k, name.gpu)) == path.name:
            break
    else:
        raise InputError(f"{path} is not named as an engine's table; `autotune audit` gives the right name")

    def is_sound(row: object) -> bool:
        config = family.config(row)
        if not isinstance(row, dict) or config is None:
            return row is None and not family.format.blockwise
        return max(config.params.values()) <= MAX_INTEGER and not why_faulty(row, name)

    faulty = [m for m, row in rows.items() if not is_sound(row)]
    return FoundTable(family, name.n, name.k, rows | dict.fromkeys(faulty), len(faulty))
