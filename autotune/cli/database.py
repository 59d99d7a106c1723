"""The database that --db names, for commands that only read it and so must not create it."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NamedTuple

from autotune._errors import InputError
from autotune._lookup import reload
from autotune.cli.options import named_workload, names_layers
from autotune.cli.output import warn
from autotune_db.location import Location, database_location
from autotune_db.records import Gpu, StorageError, Winner, slot
from autotune_db.server import Server

if TYPE_CHECKING:
    from autotune.models.workload import Shape


class Selection(NamedTuple):
    winners: list[Winner]
    """The database's."""
    shapes: tuple[Shape, ...]
    if_empty: str
    """What to tell the user if there are no winners."""
    shipped: list[Winner]
    """The package's, if a GPU was named."""
    hint: str
    """To follow `if_empty`, in a command that has --gpu."""

    def merged(self) -> list[Winner]:
        """Both, less each shipped winner that would outrank a user's if they were in one table."""
        from autotune._records import bucket_of

        own = defaultdict(list)
        for winner in self.winners if self.shipped else ():
            if not winner.provenance.replayed:
                own[winner.gpu, winner.layer, winner.mode].append(bucket_of(winner))

        def gives_way(winner: Winner) -> bool:
            bucket, rivals = bucket_of(winner), own[winner.gpu, winner.layer, winner.mode]
            return any(bucket.overlaps(rival) and bucket.precedence <= rival.precedence for rival in rivals)

        kept = [winner for winner in self.shipped if not gives_way(winner)]
        return sorted(self.winners + kept, key=slot) if kept else self.winners


def locate(db: str | None) -> Location:
    try:
        return database_location(db)
    except StorageError as error:
        raise InputError(str(error)) from None


def _locate_to_read(db: str | None) -> Location:
    location = locate(db)
    # The usual database is missing until the first run; one named for this command is likelier mistyped.
    if db and not isinstance(location, Server) and not location.exists():
        raise InputError(f"the database {location} does not exist")
    return location


def _stored(location: Location) -> list[Winner]:
    if isinstance(location, Server):
        from autotune_db import postgres

        return postgres.read_winners(location)
    from autotune_db import reader

    try:
        return reader.read_winners(location)
    except FileNotFoundError:
        return []


@contextmanager
def serving_from(db: str | None) -> Iterator[None]:
    """Has lookup and `Linear` answer from this database. They never connect to a server, so this does."""
    from autotune._sources import in_place_of_the_database

    try:
        location = _locate_to_read(db)
    except InputError:
        if db:
            raise
        location = None  # A bad AUTOTUNE_DB gets lookup's own warning.
    with ExitStack() as stack:
        stack.callback(reload)
        if isinstance(location, Server):
            stack.enter_context(in_place_of_the_database(_stored(location)))
        elif db and location:
            stack.enter_context(_database_variable(str(location.absolute())))
        reload()
        yield


@contextmanager
def _database_variable(value: str) -> Iterator[None]:
    before = os.environ.get("AUTOTUNE_DB")
    os.environ["AUTOTUNE_DB"] = value
    try:
        yield
    finally:
        if before is None:
            os.environ.pop("AUTOTUNE_DB", None)
        else:
            os.environ["AUTOTUNE_DB"] = before


def select(
    db: str | None,
    gpu: str | None,
    model: str | None,
    shapes: str | None,
    tp: tuple[int, ...],
    layout: str | None,
) -> Selection:
    """The current winners that pass the filters, in slot order."""
    from autotune._shipped import shipped_gpus

    wanted: tuple[Shape, ...] = ()
    if names_layers(model, shapes, tp, layout):
        wanted = named_workload(model, shapes, tp, layout).shapes
    location = _locate_to_read(db)
    stored = sorted(_stored(location), key=slot)
    named = None if gpu is None else _gpu_named(gpu, stored)
    winners = [winner for winner in stored if named in (None, winner.gpu)]
    shipped = shipped_for(named) if named else []
    if shipped:
        if_empty = f"no winner in {location} or in the shipped tables passes the filters"
    elif stored:
        if_empty = f"no winner in {location} passes the filters"
    else:
        if_empty = f"{location} holds no winners yet; add some with `autotune run`"
    names = " or ".join(shipped_gpus())
    hint = f". For the shipped tables, add --gpu {names}" if names and gpu is None else ""
    if sizes := {(shape.n, shape.k) for shape in wanted}:
        winners, shipped = (
            [w for w in found if (w.layer.n, w.layer.k) in sizes] for found in (winners, shipped)
        )
    return Selection(winners, wanted, if_empty, shipped, hint)


def shipped_for(gpu: Gpu) -> list[Winner]:
    from autotune._shipped import shipped_winners

    return shipped_winners(gpu, lambda error: warn(f"{error}; going on without it"))


def _gpu_named(name: str, winners: list[Winner]) -> Gpu | None:
    """None if it is unknown and there are no winners anyway."""
    from autotune._records import as_gpu
    from autotune._shipped import shipped_gpus
    from autotune._sources import find_device

    stored = {winner.gpu for winner in winners}
    if device := find_device(name, stored):
        return as_gpu(device)
    known = {
        "the database has": sorted({repr(gpu.name) for gpu in stored}),
        "tables are shipped for": list(shipped_gpus()),
    }
    if choices := [f"{where} {', '.join(names)}" for where, names in known.items() if names]:
        raise InputError(f"no GPU is named {name!r}; {'; '.join(choices)}")
    return None
