"""`autotune import`"""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

from autotune._errors import InputError
from autotune.cli import completion, options
from autotune.cli.database import locate
from autotune.cli.output import say, warn
from autotune.report.words import counted
from autotune_db.location import is_address
from autotune_db.records import StorageError, Winner, slot

if TYPE_CHECKING:
    from autotune_db.store import Store

_MOST_WARNINGS = 5


@click.command("import")
@click.argument("sources", metavar="FILE|URL...", nargs=-1, required=True, shell_complete=completion.files)
@options.db
def import_(sources: tuple[str, ...], db: str | None) -> None:
    """Merge JSON tables and other databases into the database.

    Where both have a winner for the same bucket, the later one is used. The sources are only read. If any is
    bad, nothing is imported. A table of vLLM's or SGLang's, under its own name, gives `autotune run --engine`
    places to start from.

    \b
    Examples:
      autotune import h100.json h200.json
      autotune import configs/N=4096,K=7168,*
      autotune import node7/autotune.db --db postgresql://tuner@db.example.com/tuning
    """
    from autotune.cli.engine_tables import import_tables
    from autotune.engines.tables.importing import is_engine_table, read_engine_table
    from autotune_db.importing import read_source
    from autotune_db.store import Store

    location = locate(db)
    theirs = [source for source in sources if not is_address(source) and is_engine_table(Path(source))]
    ours = [source for source in sources if source not in theirs]
    try:
        tables = [read_engine_table(Path(source)) for source in theirs]
        winners = [winner for source in ours for winner in read_source(source)]
    except (StorageError, InputError) as error:
        raise InputError(f"{error}; nothing was imported") from None
    with Store(location) as store:
        if ours:
            _merge(store, winners, f"from {counted(len(ours), 'source')} into {location}")
        if tables:
            import_tables(store, tables)


def _merge(store: Store, winners: list[Winner], description: str) -> None:
    from autotune._resolve.precedence import illegal_picks
    from autotune._resolve.records import WHY_STALE, is_stale, operation_for

    taken = {slot(winner) for winner in store.winners()}
    changed = store.merge(winners)
    added = len({slot(winner) for winner in winners} - taken)
    say(f"Read {counted(len(winners), 'winner')} {description}")
    say(f"{added} added, {changed - added} replaced older ones, {len(winners) - changed} were no newer")

    # An engine's rows are checked when they are exported.
    served = (winner for winner in winners if operation_for(winner.key).served)
    faults = Counter(reason for winner in served for _, reason in illegal_picks(winner))
    for fault, count in faults.most_common(_MOST_WARNINGS):
        warn(f"{counted(count, 'config')} cannot run: {fault}")
    if others := sum(count for _, count in faults.most_common()[_MOST_WARNINGS:]):
        warn(f"{counted(others, 'more config')} cannot run, for other reasons")
    if faults:
        warn("such configs are stored, since another release may run them, and lookup passes over them")
    if stale := sum(map(is_stale, winners)):
        warn(f"{counted(stale, 'stale winner')}: {WHY_STALE}")
