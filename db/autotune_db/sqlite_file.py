"""Reads a SQLite file that may be busy, read-only, half written or not ours. Standard library only."""

from __future__ import annotations

import shutil
import sqlite3
import stat
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TypeVar

from autotune_db.location import Location
from autotune_db.records import StorageError

T = TypeVar("T")

VERSION_TABLE = "autotune_version"
# A server that is starting waits this long for a tuner's commit, then goes on without the database.
READ_WAIT_S = 10.0

_FOREIGN = "not an fp8-autotune database"
_CAUSES = {
    sqlite3.SQLITE_BUSY: "another process has the database locked",
    sqlite3.SQLITE_CANTOPEN: "no access to the database or its folder",
    sqlite3.SQLITE_CORRUPT: "the database is damaged",
    sqlite3.SQLITE_FULL: "the disk is full",
    sqlite3.SQLITE_IOERR: "the disk is full, over quota or failing",
    sqlite3.SQLITE_NOTADB: f"{_FOREIGN}, or a damaged one",
    sqlite3.SQLITE_READONLY: "the database or its folder is read-only",
}


def read(path: Path, query: Callable[[sqlite3.Connection], T], *, repair: bool = True) -> T | None:
    """Run `query` on one committed state of our database, or give None if the database is empty.

    With `repair`, a killed writer's work is undone in the file itself if possible; otherwise in a copy.
    Raises FileNotFoundError for a missing file and StorageError for every other fault.
    """

    def attempt(file: Path, mode: str) -> T | None:
        uri = f"{file.as_uri()}?mode={mode}"
        with closing(sqlite3.connect(uri, uri=True, timeout=READ_WAIT_S)) as connection:
            return query(connection) if _begin(connection, "main", path) else None

    return _attempt_on(path, attempt, repair)


def copy_to_memory(path: Path, selects: Callable[[set[str]], Mapping[str, str]]) -> sqlite3.Connection | None:
    """Like `read`, but gives a database in memory, for any thread.

    `selects` takes the names of the file's tables and views, and gives a query for each table of the copy.
    """

    def attempt(file: Path, mode: str) -> sqlite3.Connection | None:
        memory = sqlite3.connect(":memory:", uri=True, timeout=READ_WAIT_S, check_same_thread=False)
        with ExitStack() as unless_kept:
            unless_kept.callback(memory.close)
            memory.execute("ATTACH ? AS stored", [f"{file.as_uri()}?mode={mode}"])
            if not (names := _begin(memory, "stored", path)):
                return None
            for table, select in selects(names).items():
                # The name is free until this ends, so `select` may use it for a table of the file's.
                memory.execute(f"CREATE TABLE main.{table} AS {select}")
            memory.commit()
            memory.execute("DETACH stored")
            unless_kept.pop_all()
        return memory

    return _attempt_on(path, attempt, repair=True)


def table_names(connection: sqlite3.Connection, schema: str = "main") -> set[str]:
    """Those of views and indexes too."""
    return {name for (name,) in connection.execute(f"SELECT name FROM {schema}.sqlite_master")}


def _begin(connection: sqlite3.Connection, schema: str, path: Path) -> set[str]:
    """Starts to read, and gives `table_names`: none for an empty database."""
    connection.execute("BEGIN")
    names = table_names(connection, schema)
    if names and VERSION_TABLE not in names:
        raise StorageError(f"{path}: {_FOREIGN}: it holds another program's tables")
    return names


def _attempt_on(path: Path, attempt: Callable[[Path, str], T], repair: bool) -> T:
    try:
        status = path.stat()
    except FileNotFoundError:
        raise
    except OSError as error:
        raise explain(path, error) from error
    # SQLite takes any one-byte file for an empty database, and would wait forever on a pipe.
    if not stat.S_ISREG(status.st_mode) or status.st_size == 1:
        raise StorageError(f"{path}: {_FOREIGN}")
    try:
        return _past_hot_journal(path.resolve(), attempt, repair)
    except (sqlite3.Error, OSError, ValueError) as error:
        raise explain(path, error) from error


def explain(path: Location, error: BaseException) -> StorageError:
    """Word a fault of SQLite, the file system or a stored value for the user."""
    if isinstance(error, ValueError):
        return StorageError(f"{path}: the database is damaged ({error})")
    return StorageError(f"{path}: {_CAUSES.get(_code(error), 'cannot use the database')} ({error})")


def is_busy(error: BaseException) -> bool:
    return _code(error) == sqlite3.SQLITE_BUSY


def _code(error: BaseException) -> int:
    """SQLite's primary result code, or 0 for an error from elsewhere."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _past_hot_journal(file: Path, attempt: Callable[[Path, str], T], repair: bool) -> T:
    """Try read-only first. Only a connection that may write can undo what a killed writer left."""
    for mode in ("ro", "rw") if repair else ("ro",):
        try:
            return attempt(file, mode)
        except sqlite3.OperationalError as error:
            if _code(error) not in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR):
                raise
    with tempfile.TemporaryDirectory(prefix="fp8-autotune-") as folder:
        copy = Path(folder, "copy.db").absolute()
        return attempt(copy, "rw") if _copy_with_journal(file, copy) else attempt(file, "ro")


def _copy_with_journal(file: Path, copy: Path) -> bool:
    """False if there is no journal, or if someone who may write dealt with it during the copy."""
    journal = Path(f"{file}-journal")
    try:
        pages = journal.read_bytes()
        Path(f"{copy}-journal").write_bytes(pages)
        shutil.copyfile(file, copy)
        return journal.read_bytes() == pages
    except FileNotFoundError:
        return False
