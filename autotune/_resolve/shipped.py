"""The measured tables that come with the package.

A table's file is named `GPU.RECIPE.MODEL.json.gz`, so that a lookup opens only those that could answer it.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

import autotune_db
from autotune._resolve.records import ShippedWinner, as_gpu, operation_for
from autotune_db.catalog import Catalog
from autotune_db.packed import SUFFIX, packed_catalog, read_packed
from autotune_db.records import Gpu, Key, StorageError, Winner
from autotune_kernels.device import SHORT_NAMES
from autotune_kernels.problem import RECIPES

FOLDER = Path(autotune_db.__file__).with_name("shipped")
SWITCH = "_AUTOTUNE_SHIPPED"
"""For tests and benchmarks: the variable that names another folder, or is empty to leave the tables out."""

OnFault = Callable[[StorageError], None]
"""Hears of a table that cannot be read. Unless it raises, the other tables go on serving."""

_GPU_NAMES = {as_gpu(device): name for name, device in SHORT_NAMES.items()}


def file_name(gpu: str, recipe: str, model: str) -> str:
    return f"{gpu}.{recipe}.{model}{SUFFIX}"


def shipped_gpus() -> dict[str, Gpu]:
    """Those that have a table, by their short names."""
    return {name: gpu for gpu, name in _GPU_NAMES.items() if _paths(gpu)}


def shipped_models(gpu: Gpu) -> list[str]:
    """As `--model` takes them: the table of `llama-70b-tp4` is for `llama-70b --tp 4`."""
    names = {path.name.removesuffix(SUFFIX).split(".", 2)[2] for path in _paths(gpu)}
    return sorted(name.replace("-tp", " --tp ") for name in names)


def shipped_winners(gpu: Gpu, on_fault: OnFault) -> list[Winner]:
    layers: dict[Key, dict[Path, list[Winner]]] = defaultdict(lambda: defaultdict(list))
    for path in _paths(gpu):
        try:
            for winner in read_packed(path):
                if winner.gpu == gpu:
                    layers[winner.key][path].append(winner)
        except StorageError as error:
            on_fault(error)
    return [winner for tables in layers.values() for winner in _newest(tables.values())]


class ShippedCatalog:
    """Opens each table once, when its GPU and recipe are first asked for."""

    def __init__(self, on_fault: OnFault) -> None:
        self._on_fault = on_fault
        self._opened: dict[tuple[Gpu, str], list[Catalog]] = {}

    def gpus(self) -> Iterable[Gpu]:
        return shipped_gpus().values()

    def winners(self, gpu: Gpu, key: Key) -> list[Winner]:
        recipe = operation_for(key).recipe(key.fields)
        if recipe not in RECIPES:
            return []
        group = gpu, str(recipe)
        if group not in self._opened:
            self._opened[group] = [*filter(None, map(self._open, _paths(*group)))]
        return _newest(table.winners(gpu, key) for table in self._opened[group])

    def _open(self, path: Path) -> Catalog | None:
        try:
            return packed_catalog(path)
        except StorageError as error:
            self._on_fault(error)
            return None


def _paths(gpu: Gpu, recipe: str = "*") -> list[Path]:
    folder = os.environ.get(SWITCH, FOLDER)
    if not folder or gpu not in _GPU_NAMES:
        return []
    return sorted(Path(folder).glob(file_name(_GPU_NAMES[gpu], recipe, "*")))


def _newest(tables: Iterable[list[Winner]]) -> list[Winner]:
    """Where several models have the same layer, only the newest table's winners are used.

    If they were mixed, an older table's narrow buckets would be preferred to a newer one's wide ones.
    """
    newest = max(filter(None, tables), key=lambda found: max(w.provenance.date for w in found), default=[])
    return [ShippedWinner(**vars(winner)) for winner in newest]
