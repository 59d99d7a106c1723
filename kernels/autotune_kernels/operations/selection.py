"""The usual rule for picking a bucket's winner from the times of its finalists."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from autotune_kernels.config import Config

# A config must beat the baseline, and a newcomer the incumbent, by more than the noise.
MARGIN = 1.03

# A bucket is split if its fastest config gains this much at the top, but keeps under this share of it below.
_CLEAR_GAIN = 1.1
_KEPT_SHARE = 0.8


class Comparison(NamedTuple):
    """The finalists, timed side by side with the baseline at several values of M."""

    times_us: Mapping[int, Mapping[Config, float]]
    """For each M, the top of the bucket first: the time of each config that was right, fastest first."""
    baseline: Config
    survivors: Sequence[Config]
    """The configs that were right at every M. The baseline is not among them."""
    incumbent: Config | None

    @property
    def top(self) -> Mapping[Config, float]:
        return next(iter(self.times_us.values()))


class Selection(NamedTuple):
    beats_baseline: bool
    best: Config | None
    """The best config, even if the baseline beat it. None if no config worked."""
    runner_up: Config | None = None
    """A portable config, to run where `best` does not compile."""
    split: bool = False
    """Whether each half of the bucket should be tuned on its own as well."""


def select_fastest(comparison: Comparison, is_portable: Callable[[Config], bool]) -> Selection:
    """The config that is fastest at the top of the bucket, among those that beat the baseline at every M."""
    top, baseline, incumbent = comparison.top, comparison.baseline, comparison.incumbent
    ranked = [config for config in top if config in comparison.survivors]
    if not ranked:
        return Selection(beats_baseline=False, best=None)
    points = comparison.times_us.values()
    ahead = [config for config in ranked if all(at[config] * MARGIN <= at[baseline] for at in points)]
    eligible = ahead or ranked
    best = eligible[0]
    if incumbent is not None and incumbent in eligible and top[incumbent] <= top[best] * MARGIN:
        best = incumbent
    runner_up = next((config for config in ranked if config != best and is_portable(config)), None)
    gains = [at[baseline] / at[ranked[0]] for at in points]
    split = gains[0] >= _CLEAR_GAIN and min(gains) < max(MARGIN, _KEPT_SHARE * gains[0])
    return Selection(bool(ahead), best, runner_up, split)


def best_of_each(fastest_first: Iterable[Config], group_of: Callable[[Config], Hashable]) -> list[Config]:
    best: dict[Hashable, Config] = {}
    for config in fastest_first:
        best.setdefault(group_of(config), config)
    return list(best.values())
