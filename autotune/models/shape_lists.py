"""Shapes that the user lists: typed, given as pairs, or in a file of any format that we read."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from autotune._errors import InputError
from autotune.models import plugin_log
from autotune.models.csv_shapes import HEADER_ROWS, read_csv
from autotune.models.engine_logs import is_engine_log, read_log
from autotune.models.files import read_text
from autotune.models.json_shapes import read_json
from autotune.models.rows import TIMES, collect, from_list, from_pair
from autotune.models.shape import Workload

MAX_TABLE_CHARS = 4 << 20  # a log is only searched, so it may be longer

_STARTS_AS_LIST = re.compile(rf"\s*\d+ *[{TIMES}]")
_STARTS_AS_JSON = re.compile(r'\s*(\{|\[\s*[\[\]{"])')  # a log's line or a title may start with [ too


def listed_workload(shapes: str | os.PathLike[str] | Iterable[tuple[int, int]]) -> Workload:
    if isinstance(shapes, str) and _is_typed(shapes):
        return _pairs(from_list(shapes), "the shape list")
    if isinstance(shapes, str | os.PathLike):
        path = Path(os.path.expanduser(shapes))  # noqa: PTH111 (Path's raises for an unknown user)
        return parse_file(read_text(path), str(path))
    if not isinstance(shapes, Iterable):
        raise InputError(f"shapes must be a list, a path or (N, K) pairs, not {type(shapes).__name__}")
    return _pairs(shapes, "the shape list")


def parse_file(text: str, source: str) -> Workload:
    if not text.strip():
        raise InputError(f"{source} is empty")
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # from a web page or a chat
    if plugin_log.has_line(text):
        return plugin_log.read_lines(text, source)
    if is_engine_log(text):
        return read_log(text, source)
    if text.startswith("PK\x03\x04") or "\0" in text:
        raise InputError(f"{source} is not a text file: save a spreadsheet as CSV, and unpack an archive")
    if len(text) > MAX_TABLE_CHARS:
        raise InputError(
            f"{source} is over the limit of {MAX_TABLE_CHARS >> 20} MiB for a list of shapes, "
            "and is not an engine log that names a missing table"
        )
    if _STARTS_AS_JSON.match(text) or source.lower().endswith(".json"):
        return read_json(text, source)
    if table := read_csv(text, source):
        return table
    if _STARTS_AS_LIST.match(text):
        return _pairs(from_list(text), source)
    raise InputError(
        f"{source} has no header with columns N and K in its first {HEADER_ROWS} rows, "
        "and is not JSON, a list of NxK or an engine log that names a missing table"
    )


def _is_typed(text: str) -> bool:
    """Whether a mistake in it is better reported as a bad list than as a missing file."""
    looks_like_path = "/" in text or re.search(r"\.[A-Za-z]+$", text)
    return not looks_like_path and not os.path.exists(text)  # noqa: PTH110 (Path's raises for a long name)


def _pairs(pairs: Iterable[object], source: str) -> Workload:
    rows = (from_pair(pair, f"{source}, item {number}") for number, pair in enumerate(pairs, 1))
    return Workload(collect(rows, source))
