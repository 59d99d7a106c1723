"""What an audit has to say."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Literal

Check = Literal["name", "file", "key", "field", "block_k", "shared_memory", "gap", "missing"]

_LONGEST_QUOTE = 40


@dataclass(frozen=True)
class Finding:
    level: Literal["fault", "warning"]
    check: Check
    message: str
    rows: tuple[int, ...] = ()  # the keys of the rows that it is about


def fault(check: Check, message: str, *rows: int) -> Finding:
    return Finding("fault", check, message, rows)


def warning(check: Check, message: str, *rows: int) -> Finding:
    return Finding("warning", check, message, rows)


def quoted(value: object) -> str:
    """A value from a table, short enough for a message."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
