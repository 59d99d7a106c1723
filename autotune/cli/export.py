"""`autotune export`"""

from __future__ import annotations

from pathlib import Path

import click

from autotune._errors import AutotuneError
from autotune._resolve.records import source_of
from autotune.cli import options
from autotune.cli.output import note, say, warn
from autotune.cli.selection import select
from autotune.report.words import counted
from autotune_db.location import is_address


@click.command()
@click.option(
    "--out", required=True, type=click.Path(), help="The table to write, or a folder for an engine's."
)
@click.option(
    "--format",
    type=click.Choice(["table", "vllm", "sglang"], case_sensitive=False),
    default="table",
    show_default=True,
    help="Our own JSON table, or the files that an engine reads.",
)
@click.option(
    "--linear-only",
    is_flag=True,
    help="Leave out fusions and experts, so that every release reads the table.",
)
@options.only_gpu
@options.layers
@options.experts
@options.recipe("all")
@options.db
def export(
    out: str,
    format: str,
    linear_only: bool,
    gpu: str | None,
    model: str | None,
    shapes: str | None,
    tp: tuple[int, ...],
    layout: str | None,
    experts: str | None,
    ep: int,
    recipe: str | None,
    db: str | None,
) -> None:
    """Write the database's winners to a JSON table, or to an engine's tables.

    `autotune import` reads the table, and lookup serves from it when AUTOTUNE_TABLE names it. The flags
    narrow it, and --gpu adds shipped winners as in `autotune show`. A file that is not a table is
    never overwritten. An engine's tables come from `autotune run --engine`.

    \b
    Examples:
      autotune export --out h100.json --gpu h100
      autotune export --out tables --format vllm
    """
    from autotune.report.winners import untuned_experts_note
    from autotune_db.table import write_table

    if is_address(out):
        raise click.BadParameter("a table is written to a file, not to a URL.", param_hint="--out")
    if out == "-":
        raise click.BadParameter("a table is written to a file, not to standard output.", param_hint="--out")
    if format == "table" and Path(out).is_dir():
        raise click.BadParameter(f"{out!r} is a directory.", param_hint="--out")
    if not out:
        raise click.BadParameter("it is empty.", param_hint="--out")
    selection = select(db, gpu, model, shapes, tp, layout, recipe, experts=experts, ep=ep)
    winners = selection.merged()
    if linear_only and winners and not (winners := [winner for winner in winners if winner.key.layer]):
        raise AutotuneError("nothing to export: no winner is a linear layer's")
    # An empty table would replace a good one, and leave the servers that read it untuned.
    if not winners:
        raise AutotuneError(f"nothing to export: {selection.if_empty}{selection.hint}")
    if format != "table":
        from autotune.cli.engine_tables import export_tables

        export_tables(winners, format, Path(out))
        return
    write_table(Path(out), winners)
    say(f"Wrote {counted(len(winners), 'winner')} to {out}")
    if (
        selection.workload
        and not linear_only
        and (untuned := untuned_experts_note(winners, selection.workload))
    ):
        note(untuned)
    if not all(winner.key.layer for winner in winners):
        note("Older releases refuse this version 2 table: upgrade servers first, or add --linear-only.")
    if shipped := sum(source_of(winner) == "shipped" for winner in winners):
        note(f"The shipped tables gave {shipped} of them. Served or imported from here, they count as tuned.")
    if replayed := sum(winner.provenance.replayed for winner in winners):
        warn(f"the table has {counted(replayed, 'replayed winner')}, which any measured one will outrank")
