"""Which engine kernel a run's options ask for."""

from __future__ import annotations

import warnings

from autotune._errors import AutotuneWarning, InputError
from autotune.engines.tables.families import family_for
from autotune.engines.tables.installed import TESTED_VERSIONS, Installed, installed
from autotune.models.workload import Workload


def requested_kernel(
    engine: str, work: Workload, recipe: str | None, precise: bool, static: bool | None
) -> Installed:
    family = family_for(engine, recipe or work.recipe or "blockwise")
    title = family.format.title
    if static or (precise and not family.format.blockwise):
        raise InputError(f"{title}'s tables have no {'static' if static else 'precise'} variant")
    if not family.format.blockwise:
        for shape in work.shapes:
            if shape.n % 16 or shape.k % 16:
                raise InputError(
                    f"{title} reads no channelwise table for {shape.n}x{shape.k}: "
                    "N and K must be multiples of 16"
                )
    source = installed(family)
    if not source.is_tested:
        warnings.warn(
            f"{title} {source.version} is not among the releases known to work "
            f"({', '.join(TESTED_VERSIONS[engine])}): check in its log that it reads the tables",
            AutotuneWarning,
            stacklevel=1,
        )
    return source
