"""The installed choices against their rivals: a row for each cell, then the scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from rich.text import Text

from autotune._choice import Choice
from autotune.report.terminal import NOTHING, Column, microseconds, speed_up, table
from autotune.report.words import counted

BEST_FP8 = "best_fp8"
_BORROWED_KERNELS = ("bf16", "scaled_mm")


@dataclass(frozen=True)
class Cell:
    """One layer at one M. A rival's time is None if it refuses the shape."""

    name: str
    n: int
    k: int
    m: int
    choice: Choice
    time_us: float
    rivals_us: Mapping[str, float | None]

    def speed_up(self, rival: str) -> float | None:
        if rival == BEST_FP8:
            rival_us = min((us for name, us in self.rivals_us.items() if us and name != "bf16"), default=None)
        else:
            rival_us = self.rivals_us.get(rival)
        return None if rival_us is None else rival_us / self.time_us


@dataclass(frozen=True)
class WorstCell:
    n: int
    k: int
    m: int
    speed_up: float


@dataclass(frozen=True)
class Score:
    """Our speed-up over one rival, in the cells that it runs."""

    cells: int
    geometric_mean: float
    worst: WorstCell


def scores(cells: Sequence[Cell]) -> dict[str, Score]:
    """For each rival that ran at all, and for the fastest FP8 rival of each cell."""
    found = {}
    for rival in (*_rivals(cells), BEST_FP8):
        ran = [WorstCell(c.n, c.k, c.m, ratio) for c in cells if (ratio := c.speed_up(rival)) is not None]
        if ran:
            mean = geometric_mean(cell.speed_up for cell in ran)
            found[rival] = Score(len(ran), mean, min(ran, key=lambda cell: cell.speed_up))
    return found


def own_kernel_cells(cells: Sequence[Cell]) -> int:
    return sum(cell.choice.kernel not in _BORROWED_KERNELS for cell in cells)


def race_report(cells: Sequence[Cell]) -> str:
    rivals = _rivals(cells)
    columns = [Column("NxK"), Column("M", numeric=True), Column("Choice"), Column("Time us", numeric=True)]
    columns += [Column(rival, numeric=True) for rival in rivals]
    legend = [f"Under each rival is our speed-up over it; {NOTHING} means that it refuses the shape."]
    if not all(map(_is_tuned, cells)):
        legend.append("* marks a default, replayed or stale choice. `autotune run` tunes it.")
    own = own_kernel_cells(cells)
    share = (
        f"Our own kernels are the choice in {own} of {counted(len(cells), 'cell')} ({own / len(cells):.0%})."
    )
    rows = table(columns, (_row(cell, rivals) for cell in cells))
    return "\n\n".join([rows, "\n".join(legend), _scores_table(cells), share])


def _rivals(cells: Sequence[Cell]) -> list[str]:
    return list(dict.fromkeys(rival for cell in cells for rival in cell.rivals_us))


def _is_tuned(cell: Cell) -> bool:
    return cell.choice.source in ("tuned", "shipped") and not cell.choice.stale


def _row(cell: Cell, rivals: Sequence[str]) -> list[str | Text]:
    kernel = cell.choice.kernel if _is_tuned(cell) else f"{cell.choice.kernel}*"
    ours = [f"{cell.n}x{cell.k}", str(cell.m), kernel, microseconds(cell.time_us)]
    return [*ours, *(speed_up(cell.speed_up(rival)) for rival in rivals)]


def _scores_table(cells: Sequence[Cell]) -> str:
    numbers = (Column(title, numeric=True) for title in ("Cells", "Geometric mean", "Worst"))
    rows: list[list[str | Text]] = [
        [
            "best FP8 rival" if rival == BEST_FP8 else rival,
            str(score.cells),
            speed_up(score.geometric_mean),
            speed_up(score.worst.speed_up),
            f"{score.worst.n}x{score.worst.k} at M={score.worst.m}",
        ]
        for rival, score in scores(cells).items()
    ]
    return table([Column("Against"), *numbers, Column("Worst cell")], rows)
