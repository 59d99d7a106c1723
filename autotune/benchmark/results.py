"""The times that `autotune bench` takes, and our score against each baseline."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from autotune._choice import Choice

BEST_FP8 = "best_fp8"
_BORROWED_KERNELS = ("bf16", "scaled_mm")


@dataclass(frozen=True)
class BenchmarkRow:
    """One layer at one M.

    A baseline's time is that of its fastest variant, and None if it refuses the shape.
    """

    name: str
    n: int
    k: int
    m: int
    choice: Choice
    time_us: float
    baselines_us: Mapping[str, float | None]

    def speed_up(self, baseline: str) -> float | None:
        if baseline == BEST_FP8:
            baseline_us = min(
                (us for name, us in self.baselines_us.items() if us and name != "bf16"), default=None
            )
        else:
            baseline_us = self.baselines_us.get(baseline)
        return None if baseline_us is None else baseline_us / self.time_us


@dataclass(frozen=True)
class WorstRow:
    n: int
    k: int
    m: int
    speed_up: float


@dataclass(frozen=True)
class Score:
    """Our speed-up over one baseline, in the cells that it runs."""

    cells: int
    geometric_mean: float
    worst: WorstRow


def scores(rows: Sequence[BenchmarkRow]) -> dict[str, Score]:
    """For each baseline that ran at all, and for the fastest FP8 baseline of each row."""
    found = {}
    for baseline in (*baseline_names(rows), BEST_FP8):
        ran = [WorstRow(c.n, c.k, c.m, ratio) for c in rows if (ratio := c.speed_up(baseline)) is not None]
        if ran:
            mean = geometric_mean(row.speed_up for row in ran)
            found[baseline] = Score(len(ran), mean, min(ran, key=lambda row: row.speed_up))
    return found


def own_kernel_rows(rows: Sequence[BenchmarkRow]) -> int:
    return sum(row.choice.kernel not in _BORROWED_KERNELS for row in rows)


def baseline_names(rows: Sequence[BenchmarkRow]) -> list[str]:
    return list(dict.fromkeys(baseline for row in rows for baseline in row.baselines_us))
