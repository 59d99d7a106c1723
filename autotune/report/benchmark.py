"""The installed choices against the baselines: a row for each cell, then the scores."""

from __future__ import annotations

from collections.abc import Sequence

from rich.text import Text

from autotune.benchmark.results import BEST_FP8, BenchmarkRow, baseline_names, own_kernel_rows, scores
from autotune.report.terminal import NOTHING, Column, microseconds, speed_up, table
from autotune.report.words import counted


def benchmark_report(rows: Sequence[BenchmarkRow]) -> str:
    baselines = baseline_names(rows)
    columns = [Column("NxK"), Column("M", numeric=True), Column("Choice"), Column("Time us", numeric=True)]
    columns += [Column(baseline, numeric=True) for baseline in baselines]
    legend = [f"Under each baseline is our speed-up over it; {NOTHING} means that it refuses the shape."]
    if not all(map(_is_tuned, rows)):
        legend.append("* marks a default, replayed or stale choice. `autotune run` tunes it.")
    own = own_kernel_rows(rows)
    share = (
        f"Our own kernels are the choice in {own} of {counted(len(rows), 'cell')} ({own / len(rows):.0%})."
    )
    text = table(columns, (_line(row, baselines) for row in rows))
    return "\n\n".join([text, "\n".join(legend), _scores_table(rows), share])


def _is_tuned(row: BenchmarkRow) -> bool:
    return row.choice.source in ("tuned", "shipped") and not row.choice.stale


def _line(row: BenchmarkRow, baselines: Sequence[str]) -> list[str | Text]:
    kernel = row.choice.kernel if _is_tuned(row) else f"{row.choice.kernel}*"
    ours = [f"{row.n}x{row.k}", str(row.m), kernel, microseconds(row.time_us)]
    return [*ours, *(speed_up(row.speed_up(baseline)) for baseline in baselines)]


def _scores_table(rows: Sequence[BenchmarkRow]) -> str:
    numbers = (Column(title, numeric=True) for title in ("Cells", "Geometric mean", "Worst"))
    lines: list[list[str | Text]] = [
        [
            "best FP8 baseline" if baseline == BEST_FP8 else baseline,
            str(score.cells),
            speed_up(score.geometric_mean),
            speed_up(score.worst.speed_up),
            f"{score.worst.n}x{score.worst.k} at M={score.worst.m}",
        ]
        for baseline, score in scores(rows).items()
    ]
    return table([Column("Against"), *numbers, Column("Worst cell")], lines)
