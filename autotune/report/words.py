"""Values as words. Standard library only."""

from __future__ import annotations

from collections.abc import Iterable

from autotune_db.records import Winner


def printable(text: str) -> str:
    """Spells out control characters: a name from someone's file must not drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def tritons_of(winners: Iterable[Winner]) -> str:
    return f"Triton {' and '.join(sorted({winner.provenance.triton for winner in winners}))}"
