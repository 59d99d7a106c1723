"""Traffic files: how often a model ran each shape at each M."""

from __future__ import annotations

import json
import os
import reprlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotune._errors import InputError
from autotune._resolve.buckets import MAX_M
from autotune.models.files import parse_json, read_text
from autotune.models.shape import MAX_SHAPES, MAX_SIDE, Shape, Workload, check_size, merge

FORMAT = "fp8-autotune-traffic"
VERSION = 1
MAX_CALLS = 1 << 53  # past this, many JSON tools round

Traffic = Mapping[tuple[int, int], Mapping[int, int]]
"""`{(n, k): {m: calls}}`. The calls of all layers of one shape are added up."""

_LIMITS = {"n": MAX_SIDE, "k": MAX_SIDE, "m": MAX_M, "calls": MAX_CALLS}


def read_traffic(path: str | os.PathLike[str]) -> Traffic:
    """The file's traffic, in order of shape and of M. It has a shape at least, and each shape an M."""
    file = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for an unknown user)
    calls: defaultdict[tuple[int, int], Counter[int]] = defaultdict(Counter)
    for row in read_document(file)["shapes"]:
        calls[row["n"], row["k"]][row["m"]] += row["calls"]
    if not calls:
        raise InputError(f"{file} holds no calls: no linear layer ran while it was recorded")
    if len(calls) > MAX_SHAPES:
        raise InputError(f"{file} holds more than {MAX_SHAPES} different shapes: tune them in parts")
    return {shape: dict(sorted(calls[shape].items())) for shape in sorted(calls)}


def traffic_workload(traffic: Traffic) -> Workload:
    """Each shape with the values of M that it ran. `count` is 1: the calls already cover every layer."""
    return Workload(merge([[Shape("", n, k, ms=tuple(calls)) for (n, k), calls in traffic.items()]]))


def read_document(path: Path) -> dict[str, Any]:
    """The file's JSON, checked. Keys that are not ours are kept, and the list of shapes may be empty."""
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty")
    foreign = f"{path} is not a traffic file, as autotune.record writes them"
    if not text.lstrip().startswith("{"):
        raise InputError(f"{foreign}: it is not a JSON object")
    document = parse_json(text, str(path))
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f'{foreign}: it lacks "format": "{FORMAT}"')
    version = _whole(document, "version", MAX_CALLS, str(path))
    if version > VERSION:
        raise InputError(
            f"{path}: version {version} traffic needs a newer fp8-autotune; this one reads version {VERSION}"
        )
    if not isinstance(document.get("shapes"), list):
        raise InputError(f'{path}: "shapes" must be a list')
    for number, row in enumerate(document["shapes"], 1):
        check_row(row, f"{path}, entry {number}")
    return document


def check_row(row: object, where: str) -> None:
    """Leaves its four numbers as integers."""
    if not isinstance(row, dict):
        raise InputError(f'{where}: {reprlib.repr(row)} is not an object with "n", "k", "m" and "calls"')
    row.update({key: _whole(row, key, most, where) for key, most in _LIMITS.items()})
    check_size(row["n"], row["k"], where)


def document_text(document: Mapping[str, Any]) -> str:
    """A line for each entry, so that files compare and edit well."""
    head = "".join(
        f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in document.items() if key != "shapes"
    )
    rows = ",".join(f"\n    {json.dumps(row)}" for row in document["shapes"])
    return f'{{\n{head}  "shapes": [{rows}\n  ]\n}}\n'


def _whole(fields: Mapping[str, object], key: str, most: int, where: str) -> int:
    if key not in fields:
        raise InputError(f'{where}: "{key}" is missing')
    value = fields[key]
    if isinstance(value, float) and value.is_integer():  # as a data frame saves it
        value = int(value)
    if type(value) is not int or not 1 <= value <= most:
        found = reprlib.repr(fields[key])
        raise InputError(f'{where}: "{key}" must be a whole number from 1 to {most}, not {found}')
    return value
