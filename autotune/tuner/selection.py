"""Turns a search's leaders into a verdict. The least of many noisy times flatters, so they race anew."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from autotune._resolve.buckets import Bucket
from autotune.tuner.backends.base import BenchmarkBackend, Outcome, times
from autotune.tuner.search import kind_of
from autotune_db.records import Mode
from autotune_kernels.config import BF16, Config
from autotune_kernels.problem import Problem
from autotune_kernels.registry import FAMILIES

# FP8 must beat BF16, and a newcomer the incumbent, by more than the noise.
MARGIN = 1.03

_LEADERS = 4
# A bucket is worth halving if its leader gains this much at the top, but keeps less than this share below.
_CLEAR_GAIN = 1.1
_KEPT_SHARE = 0.8
# The most that one kind of config costs the host beyond another.
_HOST_SPREAD_US = 100
# How much slower a search's time can be for having been taken on a throttled card.
_THROTTLE_SPREAD = 1.15


class NoResult(Exception):
    """The bucket cannot be decided. The message says why."""


class Race(NamedTuple):
    m: int
    outcomes: dict[Config, Outcome]


@dataclass(frozen=True)
class TuningResult:
    """`times_us` holds BF16 and the FP8 configs that were right at every end, as timed at the top."""

    fp8_wins: bool
    best: Config | None
    runner_up: Config | None
    times_us: Mapping[Config, float]
    races: tuple[Race, ...]
    baseline: Config = BF16

    @property
    def lead_fades(self) -> bool:
        """Whether the config that is fastest at the top serves the bucket's other end badly."""
        leader = next((config for config in self.times_us if config != BF16), BF16)
        ends = [times(race.outcomes) for race in self.races]
        gains = [end[BF16] / end[leader] for end in ends]
        return gains[0] >= _CLEAR_GAIN and min(gains) < max(MARGIN, _KEPT_SHARE * gains[0])


def finalists(searched: Mapping[Config, float], problem: Problem, mode: Mode) -> list[Config]:
    """From the search's times, fastest first. The best portable config always runs, to be the runner-up."""
    least_us = min(searched.values(), default=0.0)
    if mode == "graph":
        # A throttled card can favour another tile or family than the search's cool one did.
        tiles = _best_of_each(searched, lambda c: (c.kernel, *map(c.params.get, ("block_m", "block_n"))))
        field = list(dict.fromkeys([*list(searched)[:2], *tiles, *searched]))[:_LEADERS]
        near = (config for config, time_us in searched.items() if time_us <= least_us * _THROTTLE_SPREAD)
        field += _best_of_each(near, lambda config: config.kernel)
    else:
        near = (config for config, time_us in searched.items() if time_us <= least_us + _HOST_SPREAD_US)
        field = _best_of_each(near, lambda config: kind_of(config, problem))
    return list(dict.fromkeys(field + portable(searched)[:1]))


def _best_of_each(fastest_first: Iterable[Config], group_of: Callable[[Config], object]) -> list[Config]:
    best: dict[object, Config] = {}
    for config in fastest_first:
        best.setdefault(group_of(config), config)
    return list(best.values())


def race_across(
    backend: BenchmarkBackend,
    problem: Problem,
    ms: Iterable[int],
    mode: Mode,
    baseline: Config,
    rivals: Iterable[Config],
) -> tuple[list[Race], list[Config]]:
    """A race at each M, and the configs that were right in them all. One that fails runs in no later race."""
    running = list(dict.fromkeys([baseline, *rivals]))
    races = []
    for m in ms:
        outcomes = backend.compare(problem, m, mode, running)
        if outcomes is None:
            continue
        if outcomes[baseline].status != "ok":
            name = "BF16" if baseline == BF16 else "the engine's default"
            raise NoResult(f"{name} could not be timed at M={m}: {outcomes[baseline].detail}")
        races.append(Race(m, outcomes))
        running = [config for config in running if outcomes[config].status == "ok"]
    return races, running


def decide(
    backend: BenchmarkBackend,
    problem: Problem,
    bucket: Bucket,
    mode: Mode,
    field: list[Config],
    incumbent: Config | None,
) -> TuningResult:
    """Races the field against BF16 and the incumbent, at the top of the bucket and then at its other ends."""
    rivals = [*field, *filter(None, [incumbent])]
    races, running = race_across(backend, problem, (bucket.m, *bucket.other_ends), mode, BF16, rivals)
    ends = [times(race.outcomes) for race in races]
    top = {config: time_us for config, time_us in ends[0].items() if config in running}
    fp8 = [config for config in top if config != BF16]
    ahead = [config for config in fp8 if all(end[config] * MARGIN <= end[BF16] for end in ends)]
    pool = ahead or fp8
    best = pool[0] if pool else None
    if best and incumbent in pool and top[incumbent] <= top[best] * MARGIN:
        best = incumbent
    runner_up = next((config for config in portable(fp8) if config != best), None)
    return TuningResult(bool(ahead), best, runner_up, top, tuple(races))


def portable(configs: Iterable[Config]) -> list[Config]:
    return [config for config in configs if FAMILIES[config.kernel].portable]
