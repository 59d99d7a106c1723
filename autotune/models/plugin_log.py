"""The line that an engine's plug-in logs as it starts: writing it, and reading the shapes from it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from autotune._errors import InputError
from autotune.models.engine_logs import is_engine_log
from autotune.models.shape import Shape, Workload, merge
from autotune_kernels.problem import RECIPES, Problem

_START = "fp8-autotune:"
_STATIC = "static tensorwise"
# A terminal may have wrapped the line anywhere, with colours and the name of the process on each row.
_GAP = r"(?:\s|\x1b\[[\d;]*[mK]|\(\w{1,60} pid=\d+\))"


def _wrapped(text: str) -> str:
    """A pattern for the text, with gaps anywhere in it."""
    return "".join(f"{re.escape(letter)}{_GAP}*+" for letter in text.replace(" ", ""))


_SHAPES = re.compile(rf"{_wrapped('Shapes built: [')}((?:{_GAP}|[\w:;,*])*+\]?)")
_REPORT = re.compile(rf"{_wrapped(_START)}(?:\d+ linear|the engine offered|every layer keeps|layers keep)")
_GROUP = re.compile(rf"(?P<recipe>{'|'.join(RECIPES)}|(?P<static>static)tensorwise):(?P<layers>.+)")
_LAYER = re.compile(r"([1-9]\d{0,8})x([1-9]\d{0,8})\*([1-9]\d{0,8})")


class Tally(NamedTuple):
    """What became of a layer: "tuned", "shipped", "default", or "declined" for a reason.

    `problem` is None if the layer's scheme matches no recipe.
    """

    problem: Problem | None
    outcome: str
    reason: str = ""


def format_line(tallies: Mapping[Tally, int], seconds: float) -> str:
    """`seconds` is how long the kernels took to compile or load."""
    if not tallies:
        return f"{_START} the engine offered the plug-in no FP8 linear layer, so nothing has changed."
    outcomes: Counter[str] = Counter()
    reasons: Counter[str] = Counter()
    built: dict[str, Counter[str]] = defaultdict(Counter)
    untuned: dict[tuple[str, bool], dict[str, None]] = defaultdict(dict)
    for (problem, outcome, reason), count in tallies.items():
        outcomes[outcome] += count
        if reason:
            reasons[" ".join(reason.split())] += count
        if problem is not None:
            size = f"{problem.n}x{problem.k}"
            built[_STATIC if problem.static else problem.recipe][size] += count
            if outcome != "tuned":
                untuned[problem.recipe, problem.static][size] = None
    counts = ", ".join(f"{outcomes[name]} {name}" for name in ("tuned", "shipped", "default", "declined"))
    why = "; ".join(f"{count} because {reason}" for reason, count in reasons.items())
    parts = [f"{_START} {outcomes.total()} linear layers: {counts}{f' ({why})' if why else ''}."]
    if outcomes["declined"] < outcomes.total():
        parts.append(f"Kernels ready in {seconds:.1f} s.")
    if built:
        groups = (
            f"{recipe}: {', '.join(f'{size}*{count}' for size, count in sizes.items())}"
            for recipe, sizes in built.items()
        )
        parts.append(f"Shapes built: [{'; '.join(groups)}].")
    if untuned:
        commands = (_command(*numerics, sizes) for numerics, sizes in untuned.items())
        parts.append(f"To tune the rest: {' && '.join(commands)}")
    return " ".join(parts)


def _command(recipe: str, static: bool, sizes: Iterable[str]) -> str:
    return f"autotune run --recipe {recipe}{' --static' if static else ''} --shapes {','.join(sizes)}"


def has_line(text: str) -> bool:
    """Where the plug-in names no shapes, the engine's own warnings may."""
    return bool(_SHAPES.search(text) or (_REPORT.search(text) and not is_engine_log(text)))


def read_lines(text: str, source: str) -> Workload:
    """Each rank logs a line, as does each restart. One run tunes one recipe: that of the most layers."""
    found: dict[tuple[str, bool], list[list[Shape]]] = defaultdict(list)
    damaged = []
    for match in _SHAPES.finditer(text):
        if (groups := _read_list(re.sub(_GAP, "", match[1]))) is None:
            damaged.append(match.start())
        for numerics, shapes in groups or ():
            found[numerics].append(shapes)
    notes = []
    if damaged:
        line = text.count("\n", 0, damaged[0]) + 1
        fault = f"{source}, line {line}: the plug-in's list of shapes is damaged or cut short"
        if not found:
            raise InputError(fault)
        notes.append(f"{fault}, so only its whole lists are read.")
    if not found:
        raise InputError(f"the plug-in names no shapes in {source}: see its line that starts with {_START!r}")
    merged = {numerics: merge(lines) for numerics, lines in found.items()}
    chosen = max(merged, key=lambda numerics: sum(shape.count for shape in merged[numerics]))
    notes += [
        f"The {_STATIC if static else recipe} layers are left out, as a run has one recipe. To tune them: "
        + _command(recipe, static, (f"{shape.n}x{shape.k}" for shape in shapes))
        for (recipe, static), shapes in merged.items()
        if (recipe, static) != chosen
    ]
    return Workload(merged[chosen], *chosen, notes=tuple(notes))


def _read_list(listed: str) -> list[tuple[tuple[str, bool], list[Shape]]] | None:
    """Each recipe, whether it is static, and its shapes; None if any part cannot be read."""
    groups = []
    for part in listed.removesuffix("]").split(";"):
        group = _GROUP.fullmatch(part)
        layers = [_LAYER.fullmatch(layer) for layer in group["layers"].split(",")] if group else []
        if group is None or not all(layers):
            return None
        shapes = [Shape("", int(layer[1]), int(layer[2]), int(layer[3])) for layer in layers if layer]
        groups.append(((group["recipe"].removeprefix("static"), bool(group["static"])), shapes))
    return groups if listed.endswith("]") else None
