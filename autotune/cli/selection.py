"""The winners that a command's flags ask for: the database's, and the package's."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from autotune._errors import AutotuneError, InputError
from autotune.cli import completion
from autotune.cli.database import locate_to_read, source_winners, stored_winners
from autotune.cli.options import named_workload, names_layers
from autotune.cli.output import warn
from autotune_db.location import Location
from autotune_db.records import Gpu, Winner, slot
from autotune_db.server import Server
from autotune_db.table import SQLITE_MAGIC
from autotune_kernels.device import Device

if TYPE_CHECKING:
    from autotune.models.workload import Shape, Workload


class Selection(NamedTuple):
    winners: list[Winner]
    """The database's."""
    workload: Workload | None
    """The layers that were named, if any."""
    if_empty: str
    """What to tell the user if there are no winners."""
    shipped: list[Winner]
    """The package's, if a GPU was named."""
    hint: str
    """To follow `if_empty`, in a command that has --gpu."""

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return self.workload.shapes if self.workload else ()

    def merged(self) -> list[Winner]:
        """The user's winners, and the shipped ones that take no M from those."""
        from autotune._resolve.precedence import with_shipped

        return sorted(with_shipped(self.winners, self.shipped), key=slot) if self.shipped else self.winners


def select(
    db: str | None,
    gpu: str | None,
    model: str | None,
    shapes: str | None,
    tp: tuple[int, ...],
    layout: str | None,
    recipe: str | None = None,
    *,
    experts: str | None = None,
    ep: int = 1,
    reads_tables: bool = False,
) -> Selection:
    """The current winners that pass the filters, in slot order. With `reads_tables`, `db` may be a table."""
    from autotune._resolve.records import as_gpu, operation_for
    from autotune._resolve.shipped import shipped_gpus, shipped_models
    from autotune.report.sizes import selecting_size, sizes_of

    flags = model, shapes, tp, layout, experts, ep
    wanted = named_workload(*flags) if names_layers(*flags) else None
    location = locate_to_read(db)
    stored = sorted(
        _table_or_database(db, location) if db and reads_tables else stored_winners(location), key=slot
    )
    device = None if gpu is None else _gpu_among(gpu, stored)
    named = as_gpu(device) if device else None
    winners = [winner for winner in stored if named in (None, winner.gpu)]
    shipped = shipped_for(named) if named else []
    if named and shipped:
        models = ", ".join(shipped_models(named))
        if_empty = f"no winner in {location} or in the shipped tables ({models}) passes the filters"
    elif device and not winners:
        if_empty = _why_no_winners(device, stored)
    elif stored:
        if_empty = f"no winner in {location} passes the filters"
    else:
        if_empty = f"{location} holds no winners yet; add some with `autotune run`"
    names = " or ".join(shipped_gpus())
    hint = f". For the shipped tables, add --gpu {names}" if names and gpu is None else ""
    sizes = sizes_of(wanted) if wanted else None

    def recipe_of(winner: Winner) -> object:
        return operation_for(winner.key).recipe(winner.key.fields)

    own, packaged = (
        [winner for winner in found if sizes is None or selecting_size(winner.key) in sizes]
        for found in (winners, shipped)
    )
    if recipe is not None:
        if others := sorted({str(other) for other in map(recipe_of, own + packaged) if other} - {recipe}):
            if_empty += f"; with --recipe {' or '.join(others)}, some do"
        own, packaged = ([w for w in found if recipe_of(w) == recipe] for found in (own, packaged))
    return Selection(own, wanted, if_empty, packaged, hint)


db_or_table = click.option(
    "--db",
    metavar="PATH|URL",
    shell_complete=completion.files,
    help="A database or an exported table.  [default: $AUTOTUNE_DB, else the database in your data folder]",
)


def _table_or_database(name: str, location: Location) -> list[Winner]:
    """A database is read as by any other command, which finishes the work of a writer that was killed."""
    if isinstance(location, Server) or _is_database(location):
        return stored_winners(location)
    try:
        return source_winners(name)
    except InputError as error:  # it exits as for a damaged database, which it may be
        raise AutotuneError(f"{error}; nor is it a SQLite database") from None


def _is_database(path: Path) -> bool:
    if not path.is_file():  # a pipe can be read only once
        return False
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(SQLITE_MAGIC)) in (SQLITE_MAGIC, b"")
    return True  # the database's reader says why it cannot be read


def shipped_for(gpu: Gpu) -> list[Winner]:
    from autotune._resolve.shipped import shipped_winners

    return shipped_winners(gpu, lambda error: warn(f"{error}; going on without it"))


def gpu_named(name: str, stored: Iterable[Gpu]) -> Device | None:
    """A stored or shipped GPU, or else one of a well-known model, which has no winners."""
    from autotune._resolve.gpu_names import typical_device
    from autotune._resolve.sources import find_device

    return find_device(name, stored) or typical_device(name)


def _gpu_among(name: str, winners: list[Winner]) -> Device | None:
    """None if it is unknown and there are no winners anyway."""
    device = gpu_named(name, {winner.gpu for winner in winners})
    if device is None and (choices := _gpus_with_winners(winners)):
        raise InputError(f"no GPU is named {name!r}; {choices}")
    return device


def _gpus_with_winners(stored: list[Winner]) -> str:
    from autotune._resolve.shipped import shipped_gpus

    known = {
        "the database has": sorted({repr(winner.gpu.name) for winner in stored}),
        "tables are shipped for": list(shipped_gpus()),
    }
    return "; ".join(f"{where} {', '.join(names)}" for where, names in known.items() if names)


def _why_no_winners(device: Device, stored: list[Winner]) -> str:
    if not device.has_fp8:
        return f"{device.why_no_fp8}, so every layer stays BF16"
    others = f" ({choices})" if (choices := _gpus_with_winners(stored)) else ""
    return (
        f"nothing is tuned or shipped for {device.name}{others}. Lookup gives it its architecture's "
        "defaults, which have no times; to measure some, use `autotune run` on that GPU"
    )
