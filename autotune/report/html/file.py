"""Writes a report whole or not at all, and over nothing but an earlier one."""

from __future__ import annotations

import os
from pathlib import Path

from autotune._errors import AutotuneError, InputError
from autotune_db.atomic import replace_file
from autotune_db.table import SQLITE_MAGIC

_MARK = b'<meta name="generator" content="fp8-autotune'


def check_replaceable(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise InputError(f"{path} is not a regular file; refusing to overwrite it")
    with path.open("rb") as file:
        head = file.read(256)
    if head and not (head.startswith(b"<!doctype html>") and _MARK in head):
        what = "a SQLite database" if head.startswith(SQLITE_MAGIC) else "not an autotune report"
        raise InputError(f"{path} is {what}; refusing to overwrite it")


def write_report(path: Path, html: str) -> None:
    check_replaceable(path)
    try:
        replace_file(Path(os.path.realpath(path)), html.encode())  # through a link, not over it
    except OSError as error:
        raise AutotuneError(f"{path}: cannot write the report ({error.strerror})") from error
