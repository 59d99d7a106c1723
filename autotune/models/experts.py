"""The sizes of routed experts: as a model has them, as one rank holds them, and as a user types them."""

from __future__ import annotations

import re
import reprlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from autotune._errors import InputError
from autotune.models.architecture import ExpertsLayer
from autotune.models.rows import MAX_COUNT, TIMES, from_list, ms_of, name_of, whole, within
from autotune.models.shape import (
    EXPERTS_FIELDS,
    MAX_SHAPES,
    ExpertsShape,
    check_experts,
    join_names,
    left_out,
)

SIZES = EXPERTS_FIELDS[:4]
_ENGINE_ONLY = (
    "The plug-ins and convert leave this model's routed experts alone, since the router's weight multiplies "
    "their input. To tune the engine's own kernel for them, use `autotune run --engine`."
)

ExpertsList = str | Iterable[str | Sequence[int]]
"""The text `ExTOPKxHIDDENxWIDTH,...`, or a list of such texts or of their four numbers."""


class Share(NamedTuple):
    """What one GPU holds of a model's routed experts. `weights` counts those that are left out too."""

    shapes: tuple[ExpertsShape, ...]
    weights: int
    notes: tuple[str, ...]


def listed_experts(listed: ExpertsList, ep: int = 1) -> tuple[ExpertsShape, ...]:
    if not isinstance(listed, Iterable):
        raise InputError(f"experts must be a text or a list of four sizes each, not {type(listed).__name__}")
    items = from_list(listed) if isinstance(listed, str) else listed
    shapes = merge_experts(
        [_typed(item, ep, f"the experts list, item {at}")] for at, item in enumerate(items, 1)
    )
    if not shapes:
        raise InputError("the experts list is empty")
    return shapes


def _typed(item: object, ep: int, where: str) -> ExpertsShape:
    sizes = re.split(f"[{TIMES}]", item) if isinstance(item, str) else item
    if not isinstance(sizes, list | tuple) or len(sizes) != len(SIZES):
        raise InputError(
            f"{where}: {reprlib.repr(item)} is not a layer of experts: "
            "write ExTOPKxHIDDENxWIDTH, such as 128x8x2048x768"
        )
    experts, top_k, hidden, width = (
        whole(size, name, where) for size, name in zip(sizes, SIZES, strict=True)
    )
    return check_experts(ExpertsShape(experts, top_k, hidden, width, ep, required=True), where)


def experts_entry(shape: ExpertsShape) -> dict[str, object]:
    """For a JSON list of shapes. It has no N and no K, so that no reader takes it for a linear layer."""
    return {"operation": "experts", "name": shape.name, **shape.fields, "count": shape.count}


def from_entry(entry: Mapping[str, object], where: str) -> ExpertsShape:
    if missing := [name for name in SIZES if name not in entry]:
        raise InputError(f"{where}: {missing[0]} is missing")
    shape = _typed([entry[name] for name in SIZES], whole(entry.get("ep", 1), "ep", where), where)
    count = within(entry.get("count", 1), "count", MAX_COUNT, where)
    return replace(shape, name=name_of(entry), count=count, ms=ms_of(entry, where))


def merge_experts(alternatives: Iterable[Iterable[ExpertsShape]]) -> tuple[ExpertsShape, ...]:
    """Each size once. Counts add up within an alternative, and between alternatives the largest stands."""
    alike: dict[ExpertsShape, list[ExpertsShape]] = defaultdict(list)
    counts: Counter[ExpertsShape] = Counter()
    for shapes in alternatives:
        together: Counter[ExpertsShape] = Counter()
        for shape in shapes:
            size = ExpertsShape(*shape.sizes)
            alike[size].append(shape)
            together[size] += shape.count
            if len(alike) > MAX_SHAPES:
                raise InputError(f"there are more than {MAX_SHAPES} sizes of experts: tune them in parts")
        counts |= together
    return tuple(
        replace(
            size,
            name=join_names(shape.name for shape in found),
            count=counts[size],
            ms=tuple(sorted({m for shape in found for m in shape.ms})),
            required=any(shape.required for shape in found),
            engine_only=all(shape.engine_only for shape in found),
        )
        for size, found in alike.items()
    )


def share_of(layers: Sequence[ExpertsLayer], tp: int = 1, ep: int = 1, name: str = "experts") -> Share:
    """Expert parallelism deals out whole experts. The ranks that it leaves over split each expert's width."""
    if tp > ep and tp % ep:
        raise InputError(f"EP {ep} is impossible: it does not divide TP {tp}")
    splits = max(tp // ep, 1)
    shapes, reasons = [], []
    for layer in layers:
        try:
            held = _held(layer, splits, ep)
        except _LeftOut as reason:
            reasons.append(str(reason))
        else:
            shapes += [replace(shape, name=name) for shape in held]
    notes = tuple(left_out(reason, some=bool(shapes)) for reason in dict.fromkeys(reasons))
    if any(shape.engine_only for shape in shapes):
        notes += (_ENGINE_ONLY,)
    return Share(merge_experts([shapes]), sum(layer.weights for layer in layers) // (splits * ep), notes)


class _LeftOut(Exception):
    pass


def _held(layer: ExpertsLayer, splits: int, ep: int) -> list[ExpertsShape]:
    """Where EP does not divide the experts, vLLM gives the first ranks one more."""
    if (whole_layer := layer.shape) is None:
        raise _LeftOut(layer.why_not)
    if not layer.quantized:
        raise _LeftOut("the checkpoint does not quantize them")
    if ep > whole_layer.experts:
        raise InputError(f"EP {ep} is impossible: a layer has only {whole_layer.experts} experts")
    if whole_layer.width % splits:
        raise _LeftOut(f"{splits} GPUs cannot split their width of {whole_layer.width} evenly")
    counts = dict.fromkeys((-(-whole_layer.experts // ep), whole_layer.experts // ep))
    held = [replace(whole_layer, experts=count, width=whole_layer.width // splits, ep=ep) for count in counts]
    try:
        return [check_experts(shape, shape.label) for shape in held]
    except InputError as error:
        raise _LeftOut(error) from None
