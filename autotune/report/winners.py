"""Winners as text: a section for each GPU and setting, a table for each problem, a row for each bucket."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean
from textwrap import fill
from typing import Any

from rich.text import Text

from autotune._resolve.buckets import Bucket
from autotune._resolve.precedence import (
    ORIGINS,
    as_on_this_host,
    best_first,
    spans,
    winner_at,
    without_split_buckets,
)
from autotune._resolve.records import (
    WHY_STALE,
    bucket_of,
    config_of,
    is_stale,
    operation_for,
    setting_label,
    size_label,
    source_of,
)
from autotune.models.traffic import Traffic
from autotune.models.workload import Shape, Workload
from autotune.report.sizes import selecting_size
from autotune.report.terminal import NOTHING, Column, heading, microseconds, speed_up, styled, table
from autotune.report.words import counted, tritons_of
from autotune_db.records import Key, Winner, slot
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.problem import RECIPES, Problem

_WIDTH = 80
_EAGER = "Eager is the choice without a graph, where the cost of launches counts."
_STALE = f"stale: {WHY_STALE}. It still serves;\ntune it again."


def winners_report(
    winners: Sequence[Winner],
    shapes: Sequence[Shape] = (),
    traffic: Traffic | None = None,
    workload: Workload | None = None,
) -> str:
    """`shapes`, where known, give the layers their names and their order. `traffic` weights the totals.

    With the `workload` that the winners were chosen for, it says what part of that each mean covers.
    """
    sections = defaultdict(list)
    for winner in sorted(map(as_on_this_host, winners), key=_place):
        sections[winner.gpu, winner.key.operation, setting_label(winner.key), source_of(winner)].append(
            winner
        )
    blocks = []
    for (gpu, operation, setting, source), found in sections.items():
        found = without_split_buckets(found)
        origin = "replayed, not measured here" if source == "replayed" else "measured"
        if source == "shipped":
            origin = f"shipped, from {tritons_of(found)}"
        parts = f"{gpu.name} ({gpu.sm_count} SMs), {setting}:", origin
        title = " ".join(parts)
        blocks.append(heading(title) if len(title) <= _WIDTH else "\n".join(map(heading, parts)))
        blocks.extend(_problems(found, shapes))
        totals = list(_traffic_totals(found, traffic) if traffic else _means(found))
        if workload and not traffic and operation == Problem.operation:
            totals += _limits(found, workload)
        if operation == ExpertsProblem.operation and _has_eager(winners):
            totals.append("  Eager calls use the same winners.")
        blocks.append("\n".join(totals))
    if workload and (untuned := untuned_experts_note(winners, workload)):
        blocks.append(fill(untuned, _WIDTH))
    legend = list(dict.fromkeys(operation_for(found[0].key).legend for found in sections.values()))
    if _has_eager(winners):
        legend.append(_EAGER)
    if any(map(is_stale, winners)):
        legend.append(_STALE)
    return "\n\n".join([*blocks, "\n".join(legend)])


def _place(winner: Winner) -> tuple[object, ...]:
    """What lookup serves comes first; then measured before shipped and replayed; then the usual recipe."""
    is_served, is_usual = operation_for(winner.key).served, winner.key.fields.get("recipe") == RECIPES[0]
    return not is_served, ORIGINS.index(source_of(winner)), winner.gpu.name, not is_usual, slot(winner)


def _has_eager(winners: Sequence[Winner]) -> bool:
    """A replay has no eager winners, and so needs no columns for them."""
    return any(winner.mode == "eager" for winner in winners)


def _columns(winners: Sequence[Winner]) -> list[Column]:
    """Wide enough for all the winners, so that the tables of different problems line up."""
    choice_width = max(len(_choice(winner)) for winner in winners)
    columns = [
        Column("M", min_width=max(len(str(bucket_of(winner))) for winner in winners)),
        Column("Choice", min_width=choice_width),
        Column("Time us", numeric=True),
        Column("Speed-up", numeric=True),
    ]
    if _has_eager(winners):
        columns += [Column("Eager", min_width=choice_width), Column("Speed-up", numeric=True)]
    return [*columns, Column("")]


def _problems(winners: Sequence[Winner], shapes: Sequence[Shape]) -> Iterator[str]:
    columns, with_eager = _columns(winners), _has_eager(winners)
    names = defaultdict(list)
    for shape in shapes:
        names[f"{shape.n}x{shape.k}"].append(shape.name)
    places: dict[object, int] = {(shape.n, shape.k): place for place, shape in enumerate(shapes)}
    problems: dict[Key, dict[Bucket, dict[str, Winner]]] = {}
    for winner in winners:
        problems.setdefault(winner.key, {}).setdefault(bucket_of(winner), {})[winner.mode] = winner
    for key in sorted(problems, key=lambda key: places.get(selecting_size(key), len(shapes))):
        size = size_label(key)
        title = f"{size}  {', '.join(name for name in names[size] if name != size)}".rstrip()
        rows = [_row(bucket, modes, with_eager) for bucket, modes in problems[key].items()]
        yield f"{heading(title)}\n{table(columns, rows)}"


def _row(bucket: Bucket, modes: Mapping[str, Winner], with_eager: bool) -> list[str | Text]:
    graph, eager = modes.get("graph"), modes.get("eager")
    row: list[str | Text] = [str(bucket)]
    row += [_choice(graph), microseconds(graph.time_us), speed_up(graph.speed_up)] if graph else [NOTHING] * 3
    if with_eager:
        row += [_choice(eager), speed_up(eager.speed_up)] if eager else [NOTHING] * 2
    stale = any(map(is_stale, modes.values()))
    return [*row, styled("stale", "yellow") if stale else ""]


def _means(winners: Sequence[Winner]) -> Iterator[str]:
    operation = operation_for(winners[0].key)
    yield f"Geometric mean speed-up over {operation.baseline_title}:"
    for mode in ("graph", "eager"):
        if found := [winner for winner in winners if winner.mode == mode]:
            mean, wins = geometric_mean(w.speed_up for w in found), sum(w.beats_baseline for w in found)
            share = f"{wins} of {counted(len(found), 'bucket')}"
            yield f"  {mode} {mean:.2f}x ({operation.config_title} wins {share})"


def _limits(winners: Sequence[Winner], workload: Workload) -> Iterator[str]:
    """What keeps the mean of some linear layers from being their model's."""
    tuned, wanted = {selecting_size(w.key) for w in winners}, {(s.n, s.k) for s in workload.shapes}
    if not wanted <= tuned:
        yield f"  It covers only {len(wanted & tuned)} of the {len(wanted)} shapes of linear layers."
    if workload.expert_weights:
        billions = workload.expert_weights / 1e9
        yield f"  It leaves out the routed experts, which hold {billions:.3g} billion weights."
    if workload.recipe not in (None, winners[0].key.fields.get("recipe")):
        yield f"  It is not for the checkpoint's recipe, which is {workload.recipe}."


def untuned_experts_note(winners: Sequence[Winner], workload: Workload) -> str | None:
    tuned = {size_label(winner.key) for winner in winners}
    untuned = [shape.label for shape in workload.experts if shape.label not in tuned]
    return f"No winner here is for the routed experts {', '.join(untuned)}." if untuned else None


def _traffic_totals(winners: Sequence[Winner], traffic: Traffic) -> Iterator[str]:
    baseline = operation_for(winners[0].key).baseline_title
    yield f"Speed-up over {baseline} of the recorded calls, each at its bucket's time:"
    # Only some of a model's layers are part of another operation, so the others' calls are not its own.
    own = {selecting_size(winner.key) for winner in winners}
    if winners[0].key.layer or winners[0].key.operation == ExpertsProblem.operation:
        own = {size for size in traffic if len(size) == len(selecting_size(winners[0].key))}
    every_call = sum(sum(calls.values()) for size, calls in traffic.items() if size in own)
    for mode in ("graph", "eager"):
        ranked: dict[Any, list[Winner]] = defaultdict(list)
        for winner in best_first([winners]):
            if winner.mode == mode:
                ranked[selecting_size(winner.key)].append(winner)
        served: list[tuple[int, Winner]] = []
        for size, found in ranked.items():
            ranges = spans(found)
            served += [
                (count, w) for m, count in traffic.get(size, {}).items() if (w := winner_at(ranges, m))
            ]
        if served:
            mean = sum(n * w.baseline_us for n, w in served) / sum(n * w.time_us for n, w in served)
            yield f"  {mode} {mean:.2f}x ({sum(n for n, _ in served)} of {counted(every_call, 'call')} tuned)"


def _choice(winner: Winner) -> str:
    """The config that runs."""
    operation = operation_for(winner.key)
    return operation.config_label(
        config_of(winner.best) if winner.beats_baseline and winner.best else operation.baseline
    )
