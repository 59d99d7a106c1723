"""`autotune import`"""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import click

from autotune._errors import InputError
from autotune.cli import completion, options
from autotune.cli.database import locate, source_winners
from autotune.cli.output import note, say, warn
from autotune.report.words import counted
from autotune_db.location import is_address
from autotune_db.merging import Merge
from autotune_db.records import StorageError, Winner

_MOST_WARNINGS = 5


@click.command("import")
@click.argument("sources", metavar="FILE|URL...", nargs=-1, required=True, shell_complete=completion.files)
@click.option("--dry-run", is_flag=True, help="Only count what would change.")
@options.db
def import_(sources: tuple[str, ...], dry_run: bool, db: str | None) -> None:
    """Merge JSON tables and other databases into the database.

    Where both have a winner for the same bucket, the one from the longer search is used, or else the later
    one. The sources are only read. If any is bad, nothing is imported. A table of vLLM's or SGLang's, under
    its own name, gives `autotune run --engine` places to start from.

    \b
    Examples:
      autotune import h100.json h200.json
      autotune import configs/N=4096,K=7168,*
      autotune import node7/autotune.db --db postgresql://tuner@db.example.com/tuning
    """
    from autotune.cli.engine_tables import import_tables
    from autotune.engines.tables.importing import is_engine_table, read_engine_tables
    from autotune_db.preview import preview_merge
    from autotune_db.store import Store

    location = locate(db)
    theirs = [source for source in sources if not is_address(source) and is_engine_table(Path(source))]
    ours = [source for source in sources if source not in theirs]
    try:
        tables, left_out = read_engine_tables(map(Path, theirs))
        if not (tables or ours):
            raise InputError(left_out[0])
        winners = [winner for source in ours for winner in source_winners(source)]
    except (StorageError, InputError) as error:
        raise InputError(f"{error}; nothing was imported") from None
    if left_out:
        warn(f"{counted(len(left_out), 'engine table')} left out, such as this one: {left_out[0]}")
    description = f"from {counted(len(ours), 'source')} into {location}"
    if dry_run:
        merge = preview_merge(location, winners, _is_outdated)
        if ours:
            _report(merge, winners, description)
        if tables:
            say(f"Read {counted(len(tables), 'engine table')}.")
        if faulty := sum(table.faulty for table in tables):
            warn(f"{counted(faulty, 'faulty row')} left out; `autotune audit` says why")
        say("This was a dry run: nothing was written.")
        return
    with Store(location) as store:
        if ours:
            _report(store.import_winners(winners, _is_outdated), winners, description)
        if tables:
            import_tables(store, tables)


def _is_outdated(winner: Winner) -> bool:
    """Not `is_stale`: the machine that merges a fleet's results may have any Triton."""
    from autotune._resolve.records import operation_for

    if (pick := winner.best) is None:
        return False
    return operation_for(winner.key).kernel_hash(pick.kernel) not in (None, pick.kernel_hash)


def _report(merge: Merge, winners: list[Winner], description: str) -> None:
    from autotune._resolve.precedence import illegal_picks
    from autotune._resolve.records import WHY_STALE, is_stale, operation_for
    from autotune_kernels.registry import was_reported

    say(f"Read {counted(len(winners), 'winner')} {description}")
    unused = len(winners) - len(merge.changes) - merge.held_off
    say(f"{len(merge.added)} added, {len(merge.replacing)} replaced older ones, {unused} were no newer")
    if merge.held_off:
        say(f"{counted(merge.held_off, 'newer winner')} lost to a longer search or a newer timing method")

    # An engine's rows are checked when they are exported.
    served = (winner for winner in winners if operation_for(winner.key).served)
    illegal = [(winner, *found) for winner in served for found in illegal_picks(winner)]
    faults = Counter(reason for _, pick, reason in illegal if not was_reported(pick.kernel))
    for fault, count in faults.most_common(_MOST_WARNINGS):
        warn(f"{counted(count, 'config')} cannot run: {fault}")
    if others := sum(count for _, count in faults.most_common()[_MOST_WARNINGS:]):
        warn(f"{counted(others, 'more config')} cannot run, for other reasons")
    if illegal:
        note(
            "Configs that cannot run are stored, since another release may run them. Lookup passes over them."
        )
    faulty = {id(winner) for winner, *_ in illegal}
    if stale := sum(is_stale(winner) for winner in winners if id(winner) not in faulty):
        warn(f"{counted(stale, 'stale winner')}: {WHY_STALE}")
