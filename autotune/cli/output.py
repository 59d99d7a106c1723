"""Data goes to standard output, and everything else to standard error."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import click

from autotune.report.words import printable

if TYPE_CHECKING:
    from autotune_db.records import Winner


def say(line: str) -> None:
    click.echo(printable(line))


def note(line: str) -> None:
    click.echo(printable(line), err=True)


def warn(line: str) -> None:
    note(f"Warning: {line}")


def print_json(data: object) -> None:
    click.echo(json.dumps(data, indent=2))


def winner_json(winner: Winner) -> dict[str, Any]:
    """The winner's entry in a JSON table, where it comes from, and whether it is stale here."""
    from autotune._resolve.records import is_stale, source_of
    from autotune_db.entries import to_entry

    return to_entry(winner) | {"source": source_of(winner), "stale": is_stale(winner)}
