"""The parts of `autotune export` and `autotune import` that deal in vLLM's and SGLang's tables."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from autotune._errors import AutotuneError
from autotune._resolve.records import WHY_STALE, is_stale
from autotune.cli.output import say, warn
from autotune.engines.formats import ENGINES
from autotune.engines.tables.export import Table, tables_of, write_tables
from autotune.engines.tables.importing import FoundTable
from autotune.engines.tables.installed import KERNEL_FILES, installed
from autotune.engines.tables.operation import family_for
from autotune.report.words import counted
from autotune_db.records import Winner
from autotune_db.store import Store

_WHEN_READ = {
    ("vllm", "blockwise"): "Start vLLM with --linear-backend triton",
    ("sglang", "blockwise"): "Start SGLang with --fp8-gemm-backend triton",
}


def export_tables(winners: Sequence[Winner], engine: str, folder: Path) -> None:
    if not (tables := tables_of(winners, engine)):
        raise AutotuneError(
            f"nothing to export: no winner is for {ENGINES[engine]}'s kernel, and ours say nothing about it; "
            f"tune it with `autotune run --engine {engine}`"
        )
    paths = write_tables(folder, tables)
    say(f"Wrote {counted(len(tables), 'table')} to {folder}:")
    for path in paths:
        say(f"  {path.name}")
    say(f"Put {'it' if len(tables) == 1 else 'them'} in {_engine_folder(tables[0])}")
    for recipe in sorted({table.name.format.recipe for table in tables}):
        if flag := _WHEN_READ.get((engine, recipe)):
            say(f"{flag}: no other back end reads blockwise tables.")
            say("On an H100 the engine's default back end is faster than its Triton one.")
        else:
            say("SGLang reads channelwise tables with no flag; restart it.")
    for table in tables:
        if table.untuned:
            ranges = ", ".join(map(str, table.untuned))
            warn(f"{table.name.n}x{table.name.k} is not tuned at M={ranges}, which get the engine's default")
    if stale := sum(is_stale(winner) for table in tables for winner in table.winners):
        warn(f"{counted(stale, 'stale winner')}: {WHY_STALE}")


def _engine_folder(table: Table) -> str:
    format = table.name.format
    with suppress(AutotuneError):
        return str(installed(family_for(format.engine, format.recipe)).folder)
    return f"<site-packages>/{format.engine}/{PurePosixPath(KERNEL_FILES[format.engine]).parent}/configs"


def import_tables(store: Store, tables: Sequence[FoundTable]) -> None:
    store.add_seeds(seed for table in tables for seed in table.seeds())
    say(f"Read {counted(len(tables), 'engine table')}. `autotune run --engine` will start from their rows.")
    if faulty := sum(table.faulty for table in tables):
        warn(f"{counted(faulty, 'faulty row')} left out; `autotune audit` says why")
