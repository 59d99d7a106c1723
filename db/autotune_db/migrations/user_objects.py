"""Keeps the views, indexes and triggers that users have added to a database, while its tables change."""

from __future__ import annotations

import re
import uuid
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import sqlalchemy as sa


class Blocked(Exception):
    """Something of the user's would be lost or broken. The message names it."""


@contextmanager
def preserved(
    connection: sa.Connection,
    *,
    tables: Sequence[str],
    ours: Collection[str],
    dropped: tuple[str, Sequence[str]],
) -> Iterator[None]:
    """Surrounds a change to `tables`, during which no trigger of the user's fires. Raises Blocked.

    `ours` names the views and indexes that the migration itself replaces. `dropped` is a table, and the
    columns that it loses.
    """
    keep = _in_sqlite if connection.dialect.name == "sqlite" else _in_postgres
    with keep(connection, tables, ours, *dropped):
        yield


def _blocked(objects: Sequence[str], table: str, columns: Sequence[str]) -> Blocked:
    return Blocked(
        f"{table} loses the columns {', '.join(columns)}, and these would not survive: {'; '.join(objects)}"
    )


# PostgreSQL alters a table in place. It refuses to drop a column that a view uses, silently drops an index
# or a constraint on one, and does not look inside a trigger's function.

_DEPENDENTS = """
SELECT replace(pg_describe_object(classid, objid, 0), 'rule _RETURN on ', '')
FROM pg_depend JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
WHERE refclassid = to_regclass('pg_class') AND attrelid = to_regclass(:table) AND attname = ANY (:columns)
  AND (classid, objid) NOT IN (
    SELECT tableoid, oid FROM pg_class WHERE relname = ANY (:ours)
    UNION SELECT tableoid, oid FROM pg_constraint WHERE contype = 'n'
  )
UNION
SELECT pg_describe_object(t.tableoid, t.oid, 0) FROM pg_trigger AS t JOIN pg_proc AS p ON p.oid = tgfoid
WHERE tgrelid = to_regclass(:table) AND prosrc ~* :row_field
ORDER BY 1
"""
_ACTIVE_TRIGGERS = """
SELECT tgname, tgenabled = 'A' FROM pg_trigger
WHERE tgrelid = to_regclass(:table) AND NOT tgisinternal AND tgenabled IN ('O', 'A')
"""


@contextmanager
def _in_postgres(
    connection: sa.Connection,
    tables: Sequence[str],
    ours: Collection[str],
    table: str,
    columns: Sequence[str],
) -> Iterator[None]:
    row_field = rf'\m(new|old)\."?({"|".join(columns)})\M'
    values = {"table": table, "columns": list(columns), "ours": list(ours), "row_field": row_field}
    if dependents := connection.scalars(sa.text(_DEPENDENTS), values).all():
        raise _blocked(dependents, table, columns)
    triggers = [
        (owner, _quoted(name).replace("%", "%%"), "ALWAYS" if always else "")
        for owner in tables
        for name, always in connection.execute(sa.text(_ACTIVE_TRIGGERS), {"table": owner})
    ]
    for owner, name, _ in triggers:
        connection.exec_driver_sql(f"ALTER TABLE {owner} DISABLE TRIGGER {name}")
    yield
    for owner, name, when in triggers:
        connection.exec_driver_sql(f"ALTER TABLE {owner} ENABLE {when} TRIGGER {name}")


# SQLite alters a table by copying it. That drops its triggers and indexes, and fails while any view or
# trigger names a table that is missing. So all are dropped first, and made again from their own text.


class _Object(NamedTuple):
    kind: str
    name: str
    table: str
    sql: str


@contextmanager
def _in_sqlite(
    connection: sa.Connection,
    tables: Sequence[str],
    ours: Collection[str],
    table: str,
    columns: Sequence[str],
) -> Iterator[None]:
    # Views come first, because a trigger can be on a view.
    query = "SELECT type, name, tbl_name, sql FROM sqlite_master WHERE sql NOT NULL ORDER BY type DESC, rowid"
    objects = [
        each
        for each in map(_Object._make, connection.exec_driver_sql(query))
        if each.name not in ours
        and (each.kind in ("view", "trigger") or (each.kind == "index" and each.table in tables))
    ]
    for each in reversed(objects):
        connection.exec_driver_sql(f"DROP {each.kind} {_quoted(each.name)}")
    # A view or trigger may be broken already, or call a function that only the user's program defines.
    excused = _faults(connection, [each for each in objects if each.kind != "index"], columns)
    orphans = _tables_with_orphans(connection)
    yield
    faults = _faults(connection, objects, columns)
    broken = [f"{each.kind} {each.name} ({why})" for each, why in faults.items() if each not in excused]
    broken += [f"a foreign key of table {name}" for name in _tables_with_orphans(connection) - orphans]
    if broken:
        raise _blocked(broken, table, columns)
    for each in objects:
        connection.exec_driver_sql(each.sql)


def _faults(
    connection: sa.Connection, objects: Sequence[_Object], columns: Sequence[str]
) -> dict[_Object, str]:
    """Makes each object and tries it out, then undoes that."""

    def create(each: _Object) -> None:
        # SQLite reads "n" as a text if there is no such column, but [n] only ever as a column.
        connection.exec_driver_sql(re.sub(f'(?i)"({"|".join(columns)})"', r"[\1]", each.sql))

    faults = {}
    with _undone(connection):
        for each in objects:
            if each.kind == "view":
                create(each)
        for each in objects:
            try:
                with _undone(connection):
                    if each.kind != "view":
                        create(each)
                    for statement in _uses(connection, each):
                        # The comment keeps the driver from reusing what it compiled for an earlier schema.
                        connection.exec_driver_sql(f"EXPLAIN {statement} -- {uuid.uuid4()}").close()
            except sa.exc.OperationalError as error:
                if getattr(error.orig, "sqlite_errorname", "") != "SQLITE_ERROR":
                    raise  # a full disk, say, which is no fault of this object
                faults[each] = str(error.orig)
    return faults


def _uses(connection: sa.Connection, each: _Object) -> list[str]:
    """SQLite checks a view or a trigger only when it compiles a statement that uses it."""
    table = _quoted(each.table)
    if each.kind == "view":
        return [f"SELECT * FROM {table}"]
    if each.kind == "index":
        return []
    names = [_quoted(row[1]) for row in connection.exec_driver_sql(f"PRAGMA table_info({table})")]
    changes = ", ".join(f"{name} = {name}" for name in names)
    return [f"INSERT INTO {table} DEFAULT VALUES", f"UPDATE {table} SET {changes}", f"DELETE FROM {table}"]


def _tables_with_orphans(connection: sa.Connection) -> set[str]:
    """Only references to our tables are checked: SQLite raises an error for a malformed one elsewhere."""
    query = """
        SELECT DISTINCT m.name FROM sqlite_master AS m, pragma_foreign_key_list(m.name) AS f
        WHERE m.type = 'table' AND lower(f."table") IN ('gpus', 'runs', 'measurements', 'winners')
    """
    names = connection.exec_driver_sql(query).scalars().all()
    return {n for n in names if connection.exec_driver_sql(f"PRAGMA foreign_key_check({_quoted(n)})").first()}


@contextmanager
def _undone(connection: sa.Connection) -> Iterator[None]:
    connection.exec_driver_sql("SAVEPOINT trial")
    try:
        yield
    finally:
        # After some faults, SQLite has already rolled the whole transaction back.
        if getattr(connection.connection.driver_connection, "in_transaction", False):
            connection.exec_driver_sql("ROLLBACK TO trial")
            connection.exec_driver_sql("RELEASE trial")


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
