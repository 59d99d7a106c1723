"""The usual rule for picking a bucket's winner from the times of its finalists."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from autotune_kernels.config import Config

# A config must beat the baseline, and a newcomer the incumbent, by more than the noise.
MARGIN = 1.03

# A bucket is split if its fastest config gains this much at the top, but keeps under this share of it below.
_CLEAR_GAIN = 1.1
_KEPT_SHARE = 0.8

# A bucket is narrow if its bottom is above this share of its top.
_NARROW = 0.75
# A config that takes at most this many times as long as the baseline is level with it.
_LEVEL = 1.02

# An eager winner is served on other CPUs than the one that timed it. So it must still win if the host's work
# takes this many times as long. Our launch is mostly Python and the baseline's is C++, and from one machine
# to another the ratio of the two has been seen to move by 1.38.
_SLOWER_HOST = 2.0
_SLOWER_HOST_FOR_BASELINE = 1.4
# A slow CPU also hides a slow kernel behind the baseline's launch, which a CPU this many times as fast shows.
_FASTER_HOST = 2.0


class Comparison(NamedTuple):
    """The finalists, timed side by side with the baseline at several values of M."""

    times_us: Mapping[int, Mapping[Config, float]]
    """For each M, the top of the bucket first: the time of each config that was right, fastest first."""
    baseline: Config
    survivors: Sequence[Config]
    """The configs that were right at every M. The baseline is not among them."""
    incumbent: Config | None
    host_us: Mapping[tuple[int, Config], float] = {}
    """The host's part of each time, by M and config. A CUDA graph has none."""
    gpu_us: Mapping[int, Mapping[Config, float]] = {}
    """For eager calls: the times in a CUDA graph that are known, by M."""

    @property
    def top(self) -> Mapping[Config, float]:
        return next(iter(self.times_us.values()))

    def beats_baseline(self, config: Config) -> bool:
        """Whether a survivor is faster at every M, here and on other hosts."""
        return self._least_gain(config) >= MARGIN and self.holds_on_other_hosts(config)

    def gains_and_never_loses(self, config: Config) -> bool:
        """Whether it is clearly faster at the top of a narrow bucket, and at least level below."""
        return (
            min(self.times_us) > _NARROW * max(self.times_us)
            and self.top[self.baseline] >= _CLEAR_GAIN * self.top[config]
            and self._least_gain(config) * _LEVEL >= 1
            and self.holds_on_other_hosts(config)
        )

    def holds_on_other_hosts(self, config: Config) -> bool:
        return self._holds_on_slower_host(config) and self.holds_on_faster_host(config)

    def holds_on_faster_host(self, config: Config) -> bool:
        for m, graphed in self.gpu_us.items():
            launch_us = self.host_us.get((m, self.baseline), 0.0) / _FASTER_HOST
            if self._kernel_us(m, config) > _LEVEL * max(graphed.get(self.baseline, 0.0), launch_us):
                return False
        return True

    def regrets(self, configs: Sequence[Config]) -> dict[Config, float]:
        """Each one's time over the fastest's, at the top of the bucket: the worse of two hosts' ratios."""
        m, here = next(iter(self.times_us)), {config: self.top[config] for config in configs}
        faster = {
            config: max(self._kernel_us(m, config), self.host_us.get((m, config), 0.0) / _FASTER_HOST)
            for config in configs
        }
        return {config: max(at[config] / min(at.values()) for at in (here, faster)) for config in configs}

    def _kernel_us(self, m: int, config: Config) -> float:
        """A kernel that has no time in a graph is taken to last for the whole eager call."""
        return min(self.gpu_us.get(m, {}).get(config, math.inf), self.times_us[m][config])

    def _holds_on_slower_host(self, config: Config) -> bool:
        for m, at in self.times_us.items():
            ours, theirs = (self.host_us.get((m, one), 0.0) for one in (config, self.baseline))
            if ours * _SLOWER_HOST > max(at[self.baseline], theirs * _SLOWER_HOST_FOR_BASELINE):
                return False
        return True

    def _least_gain(self, config: Config) -> float:
        return min(at[self.baseline] / at[config] for at in self.times_us.values())


class Selection(NamedTuple):
    beats_baseline: bool
    best: Config | None
    """The best config, even if the baseline beat it. None if no config worked."""
    runner_up: Config | None = None
    """A portable config, to run where `best` does not compile. If `best` beat the baseline, so did this."""
    split: bool = False
    """Whether each half of the bucket should be tuned on its own as well."""


def select_fastest(comparison: Comparison, is_portable: Callable[[Config], bool]) -> Selection:
    """The config that is fastest at the top of the bucket, among those that beat the baseline at every M."""
    top, baseline, incumbent = comparison.top, comparison.baseline, comparison.incumbent
    ranked = [config for config in top if config in comparison.survivors]
    if not ranked:
        return Selection(beats_baseline=False, best=None)
    points = comparison.times_us.values()
    ahead = list(filter(comparison.beats_baseline, ranked)) or list(
        filter(comparison.gains_and_never_loses, ranked)
    )
    eligible = ahead or ranked
    # A layer that has only FP8 weights runs the best config even where the baseline won, and on any host.
    cost = {config: top[config] for config in ahead} or comparison.regrets(ranked)
    best = min(cost, key=cost.__getitem__)
    if incumbent is not None and cost.get(incumbent, math.inf) <= cost[best] * MARGIN:
        best = incumbent
    runner_up = next((config for config in eligible if config != best and is_portable(config)), None)
    gains = [at[baseline] / at[ranked[0]] for at in points]
    split = gains[0] >= _CLEAR_GAIN and min(gains) < max(MARGIN, _KEPT_SHARE * gains[0])
    return Selection(bool(ahead), best, runner_up, split)


def best_of_each(fastest_first: Iterable[Config], group_of: Callable[[Config], Hashable]) -> list[Config]:
    best: dict[Hashable, Config] = {}
    for config in fastest_first:
        best.setdefault(group_of(config), config)
    return list(best.values())
