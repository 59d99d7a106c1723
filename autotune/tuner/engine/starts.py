"""Rows of other people's tables, kept in the database as places for a search to start.

They are stored as measurements that have no time, on a GPU that does not exist, so no run takes them for
results and every GPU's search can use them.
"""

from __future__ import annotations

from autotune._resolve.buckets import buckets, standard_bucket
from autotune._resolve.records import config_of
from autotune.engines.formats import reaches
from autotune.engines.tables.families import EngineFamily
from autotune.engines.tables.importing import FoundTable
from autotune.engines.winners import engine_layer
from autotune.tuner.backends.base import Outcome
from autotune.tuner.backends.local import now
from autotune_db.records import Gpu, Measurement, Provenance
from autotune_db.store import Store
from autotune_kernels.config import Config

_NOWHERE = Gpu("imported engine tables", 1, 1)
_UNTIMED = Outcome("unavailable", detail="imported, not timed")


def add_starts(store: Store, table: FoundTable) -> None:
    """Files each row under the standard buckets in which the engine would use it."""
    family, n, k, rows, _ = table
    layer, new = engine_layer(family, n, k), []
    used = reaches(list(rows))
    for bucket in buckets():
        known = starts(store, family, n, k, bucket.m)
        for key, (m_min, m_max) in used.items():
            config = family.config(rows[key])
            if config and config not in known and m_min <= bucket.m and (m_max or bucket.m) >= bucket.m_min:
                known.append(config)
                new.append(
                    Measurement(layer, bucket.m, "graph", "search", family.name, config.params, "", *_UNTIMED)
                )
    if new:
        store.add_measurements(store.start_run(_NOWHERE, Provenance("", "", "", now(), replayed=False)), new)


def starts(store: Store, family: EngineFamily, n: int, k: int, m: int) -> list[Config]:
    """The last imported first."""
    edge = standard_bucket(m).m
    found = store.measurements(_NOWHERE, engine_layer(family, n, k), edge, triton="", replayed=False)
    return [config_of(measurement) for measurement in reversed(found)]
