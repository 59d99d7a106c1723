"""What a check found."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """A `note` is worth knowing, and a `problem` needs mending. Every problem has a `next_step`."""

    topic: Literal["gpu", "versions", "kernels", "settings", "plug-in", "database", "winners"]
    level: Literal["ok", "note", "problem"]
    message: str
    next_step: str | None = None
