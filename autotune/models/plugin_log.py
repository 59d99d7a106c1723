"""The line that an engine's plug-in logs as it starts: writing it, and reading the shapes from it."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from autotune._errors import InputError
from autotune.models.shape import Shape, Workload, merge
from autotune_kernels.problem import RECIPES, Problem

_START = "fp8-autotune:"
_STATIC = "static tensorwise"
# A terminal may have wrapped the line anywhere, so it is read with all white space taken out.
_SHAPES = re.compile(r"Shapesbuilt:\[([\w:;,*]{1,100000})\]")
_GROUP = re.compile(rf"(?P<static>static)?(?P<recipe>{'|'.join(RECIPES)}):(?P<layers>.+)")
_LAYER = re.compile(r"(\d{1,9})x(\d{1,9})\*(\d{1,9})")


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
    untuned: dict[str, dict[str, None]] = defaultdict(dict)
    for (problem, outcome, reason), count in tallies.items():
        outcomes[outcome] += count
        if reason:
            reasons[" ".join(reason.split())] += count
        if problem is not None:
            size = f"{problem.n}x{problem.k}"
            built[_STATIC if problem.static else problem.recipe][size] += count
            if outcome != "tuned":
                untuned[f"--recipe {problem.recipe}{' --static' if problem.static else ''}"][size] = None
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
        commands = (f"autotune run {flags} --shapes {','.join(sizes)}" for flags, sizes in untuned.items())
        parts.append(f"To tune the rest: {' && '.join(commands)}")
    return " ".join(parts)


def has_line(text: str) -> bool:
    return _START in text and _SHAPES.search("".join(text.split())) is not None


def read_lines(text: str, source: str) -> Workload:
    """Each rank logs a line, as does each restart. One run tunes one recipe: that of the most layers."""
    found: dict[tuple[str, bool], list[list[Shape]]] = defaultdict(list)
    for listed in dict.fromkeys(_SHAPES.findall("".join(text.split()))):
        for part in listed.split(";"):
            group = _GROUP.fullmatch(part)
            layers = [_LAYER.fullmatch(layer) for layer in group["layers"].split(",")] if group else []
            if group is None or not all(layers):
                raise InputError(f"{source} has a damaged line from the plug-in, at {part!r:.60}")
            shapes = [Shape("", *map(int, layer.groups())) for layer in layers if layer]  # type: ignore[arg-type]
            found[group["recipe"], bool(group["static"])].append(shapes)
    merged = {numerics: merge(lines) for numerics, lines in found.items()}
    chosen = max(merged, key=lambda numerics: sum(shape.count for shape in merged[numerics]))
    notes = [
        f"The {_STATIC if static else recipe} layers are left out; the log gives the command that tunes them."
        for recipe, static in merged
        if (recipe, static) != chosen
    ]
    return Workload(merged[chosen], *chosen, notes=tuple(notes))
