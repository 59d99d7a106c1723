"""Decides one row of an engine's table.

A row serves a whole bucket, and replaces both the engine's default and any table that the engine has. So
the finalists race those across the bucket, and the best on average wins among those that lose nowhere.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from autotune.tuner.backends.base import BenchmarkBackend, times
from autotune.tuner.selection import MARGIN, TuningResult, race_across
from autotune.tuner.task import TuningTask
from autotune_kernels.config import Config

# A row within this of the engine's own is level with it.
_LEVEL = 1.01


@dataclass(frozen=True)
class EngineVerdict(TuningResult):
    falls_behind: bool = False

    @property
    def lead_fades(self) -> bool:
        """Whether the engine's own table does better somewhere, by changing rows within the bucket."""
        return self.falls_behind


def race_points(task: TuningTask) -> list[int]:
    """The top, the other ends, and even steps between: time jumps where tiles spill into another wave."""
    bucket = task.bucket
    step = max(bucket.m // 16, 8)
    return [bucket.m, *range(bucket.m - step, bucket.m_min, -step), *bucket.other_ends]


def decide_row(
    backend: BenchmarkBackend,
    task: TuningTask,
    field: Sequence[Config],
    default: Config,
    present: Callable[[int], Config],
    incumbent: Config | None,
) -> EngineVerdict:
    """`present(m)` is what the engine runs today at this M."""
    points = race_points(task)
    today = {m: present(m) for m in points}
    settled = [*today.values(), *filter(None, [incumbent])]
    races, running = race_across(backend, task.problem, points, "graph", default, [*field, *settled])
    ends = {race.m: times(race.outcomes) for race in races}

    def lag(config: Config) -> float:
        return max(end[config] / end.get(today[m], end[default]) for m, end in ends.items())

    def cost(config: Config) -> float:
        # A newcomer must gain more than the noise.
        handicap = 1 if config == default or config in settled else MARGIN
        return handicap * geometric_mean(end[config] for end in ends.values())

    allowed = [c for c in running if all(end[c] <= end[default] for end in ends.values())]
    level = [config for config in allowed if lag(config) <= _LEVEL]
    chosen = min(level, key=cost) if level else min(allowed, key=lag)
    # Where the default stays, the best row is stored all the same, to seed other searches.
    best = min((c for c in running if c != default), key=cost, default=None) if chosen == default else chosen
    top = {config: ends[points[0]][config] for config in running}
    return EngineVerdict(chosen != default, best, None, top, tuple(races), default, falls_behind=not level)
