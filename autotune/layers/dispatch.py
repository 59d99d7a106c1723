"""Reads a layer that was pickled by release 0.1.0, which names a class `Dispatch` in this module."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from autotune.runtime.dispatch import make_table, modes_of
from autotune.runtime.handle import Handle


class Dispatch:
    """Receives the pickled attributes, whose names are that release's."""


def upgrade(state: dict[str, Any]) -> None:
    """Turns that release's state of a `Linear` into today's, with the same choices.

    The runners-up are left out, because that release did not check that they beat BF16.
    """
    old = vars(state.pop("_dispatch"))
    del state["_where"]
    handle, gpu = Handle(replace(old["_problem"], bias=False), old["_mode"], old["invariant"]), old["_device"]
    tables = tuple(
        make_table(handle, gpu, mode, edges, [runner.configs[:1] if runner else () for runner in runners])
        for mode, (edges, runners) in zip(modes_of(handle), old["_routes"], strict=True)
    )
    state["_handle"] = str(replace(handle, gpu=gpu, tables=tables))
