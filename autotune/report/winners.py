"""Winners as tables: a section for each GPU and recipe, a table for each layer, a row for each bucket."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean

from rich.text import Text

from autotune._resolve.buckets import Bucket
from autotune._resolve.records import ORIGINS, best_first, bucket_of, serving, source_of
from autotune.engines.winners import family_of, is_stale
from autotune.models.traffic import Traffic
from autotune.models.workload import Shape
from autotune.report.coverage import gain, time_us
from autotune.report.terminal import NOTHING, Column, heading, microseconds, speed_up, styled, table
from autotune.report.words import counted, recipe_of, tritons_of
from autotune_db.records import Winner, slot
from autotune_kernels.problem import RECIPES

_LEGEND = (
    "Choice is bf16 or an FP8 kernel, timed as a whole layer in a CUDA graph at the\n"
    "top of its bucket. Speed-ups are over BF16."
)
_ENGINE_LEGEND = (
    "For an engine's kernel, Choice is its default or a row: tile, warps, stages. Only\n"
    "the product is timed. Speed-ups are over that default, and lookup never uses these."
)
_EAGER = "Eager is the choice without a graph, where the cost of launches counts."
_STALE = "stale: Triton or the kernel has changed since. It still serves; tune it again."


def winners_report(
    winners: Sequence[Winner], shapes: Sequence[Shape] = (), traffic: Traffic | None = None
) -> str:
    """`shapes`, where known, give the layers their names and their order. `traffic` weights the totals."""
    sections = defaultdict(list)
    for winner in sorted(winners, key=_place):
        sections[winner.gpu, recipe_of(winner.layer), source_of(winner)].append(winner)
    blocks = []
    for (gpu, recipe, source), found in sections.items():
        found = serving(found)
        origin = "replayed, not measured here" if source == "replayed" else "measured"
        if source == "shipped":
            origin = f"shipped, from {tritons_of(found)}"
        blocks.append(heading(f"{gpu.name} ({gpu.sm_count} SMs), {recipe}: {origin}"))
        blocks.extend(_layers(found, shapes))
        blocks.append("\n".join(_traffic_totals(found, traffic) if traffic else _means(found)))
    legend = [*dict.fromkeys(_ENGINE_LEGEND if family_of(w) else _LEGEND for w in winners)]
    legend += [*[_EAGER] * _has_eager(winners), *[_STALE] * any(map(is_stale, winners))]
    return "\n\n".join([*blocks, "\n".join(legend)])


def _place(winner: Winner) -> tuple[object, ...]:
    """Ours before an engine's, measured before shipped and replayed, and the usual recipe first."""
    usual = winner.layer.recipe == RECIPES[0]
    return bool(family_of(winner)), ORIGINS.index(source_of(winner)), winner.gpu.name, not usual, slot(winner)


def _has_eager(winners: Sequence[Winner]) -> bool:
    """A replay has no eager verdicts, and so needs no columns for them."""
    return any(winner.mode == "eager" for winner in winners)


def _columns(winners: Sequence[Winner]) -> list[Column]:
    """Wide enough for all the winners, so that the tables of different layers line up."""
    kernel_width = max(len(_kernel(winner)) for winner in winners)
    eager = [Column("Eager", min_width=kernel_width), Column("Speed-up", numeric=True)]
    return [
        Column("M", min_width=max(len(str(bucket_of(winner))) for winner in winners)),
        Column("Choice", min_width=kernel_width),
        Column("Time us", numeric=True),
        Column("Speed-up", numeric=True),
        *eager * _has_eager(winners),
        Column(""),
    ]


def _layers(winners: Sequence[Winner], shapes: Sequence[Shape]) -> Iterator[str]:
    columns, with_eager = _columns(winners), _has_eager(winners)
    layers: dict[tuple[int, int], dict[Bucket, dict[str, Winner]]] = {(s.n, s.k): {} for s in shapes}
    for winner in winners:
        buckets = layers.setdefault((winner.layer.n, winner.layer.k), {})
        buckets.setdefault(bucket_of(winner), {})[winner.mode] = winner
    for (n, k), buckets in layers.items():
        if buckets:
            size = f"{n}x{k}"
            names = ", ".join(s.name for s in shapes if (s.n, s.k) == (n, k) and s.name != size)
            rows = [_row(bucket, modes, with_eager) for bucket, modes in buckets.items()]
            yield f"{heading(f'{size}  {names}'.rstrip())}\n{table(columns, rows)}"


def _row(bucket: Bucket, modes: Mapping[str, Winner], with_eager: bool) -> list[str | Text]:
    graph, eager = modes.get("graph"), modes.get("eager")
    row: list[str | Text] = [str(bucket)]
    if graph:
        row += [_kernel(graph), microseconds(time_us(graph)), speed_up(gain(graph))]
    else:
        row += [NOTHING] * 3
    if with_eager:
        row += [_kernel(eager), speed_up(gain(eager))] if eager else [NOTHING] * 2
    stale = any(map(is_stale, modes.values()))
    return [*row, styled("stale", "yellow") if stale else ""]


def _means(winners: Sequence[Winner]) -> Iterator[str]:
    baseline, rival = _sides(winners)
    yield f"Geometric mean speed-up over {baseline}:"
    for mode in ("graph", "eager"):
        if found := [winner for winner in winners if winner.mode == mode]:
            mean, wins = geometric_mean(map(gain, found)), sum(w.precision == "fp8" for w in found)
            yield f"  {mode} {mean:.2f}x ({rival} wins {wins} of {counted(len(found), 'bucket')})"


def _traffic_totals(winners: Sequence[Winner], traffic: Traffic) -> Iterator[str]:
    yield f"Speed-up over {_sides(winners)[0]} of the recorded calls, each at its bucket's time:"
    every_call = sum(sum(calls.values()) for calls in traffic.values())
    for mode in ("graph", "eager"):
        layers = defaultdict(list)
        for winner in best_first([winners]):
            if winner.mode == mode:
                layers[winner.layer.n, winner.layer.k].append(winner)
        served: list[tuple[int, Winner]] = []
        for size, found in layers.items():
            for m, count in traffic[size].items():
                served += [(count, winner) for winner in found if bucket_of(winner).covers(m)][:1]
        if served:
            mean = sum(n * w.bf16_us for n, w in served) / sum(n * time_us(w) for n, w in served)
            yield f"  {mode} {mean:.2f}x ({sum(n for n, _ in served)} of {counted(every_call, 'call')} tuned)"


def _sides(winners: Sequence[Winner]) -> tuple[str, str]:
    """What raced in one section: the baseline, and its rival."""
    family = family_of(winners[0])
    return (f"{family.format.title}'s default", "a row") if family else ("BF16", "FP8")


def _row_words(config: Mapping[str, int]) -> str:
    tile = "x".join(str(config.get(f"block_{side}")) for side in "mnk")
    split = f" split {config['split_k']}" if config.get("split_k", 1) > 1 else ""
    return f"{tile} w{config.get('warps')} s{config.get('stages')}{split}{' swap' * bool(config.get('swap'))}"


def _kernel(winner: Winner) -> str:
    """The one that runs."""
    if winner.precision == "fp8" and winner.fp8:
        return _row_words(winner.fp8.config) if family_of(winner) else winner.fp8.kernel
    return "default" if family_of(winner) else "bf16"
