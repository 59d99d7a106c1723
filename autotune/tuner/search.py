"""Decides which configs of one task to measure next."""

from __future__ import annotations

import itertools
import math
import random
import warnings
from collections import defaultdict
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import TrialState

from autotune.tuner.backends.base import Outcome, times
from autotune_kernels.config import Config
from autotune_kernels.operations import operation_of
from autotune_kernels.operations.spec import AnyProblem, Seed

# A variant whose best is this much slower than the leader gets 1/e as many of Optuna's trials.
_PATIENCE = 0.06


class Variant(NamedTuple):
    """The configs of one family that behave alike, and so are searched together."""

    kernel: str
    group: Hashable


def variant_of(config: Config, problem: AnyProblem) -> Variant:
    return Variant(
        config.kernel, operation_of(problem).families[config.kernel].variant(config.params, problem)
    )


def point_of(config: Config, problem: AnyProblem) -> dict[str, int]:
    """Each parameter's place among its family's values. One with an unlisted value is left out."""
    parameters, p = operation_of(problem).families[config.kernel].parameters, config.params
    return {name: values.index(p[name]) for name, values in parameters.items() if p.get(name) in values}


class Grid:
    """The configs of one variant. Few points of the grid are legal, so moves snap to those that are."""

    def __init__(self, configs: Sequence[Config], problem: AnyProblem) -> None:
        self._configs, self._problem = configs, problem
        self._names = list(point_of(configs[0], problem))
        self._points = np.array([list(point_of(config, problem).values()) for config in configs])
        # A tile's shape decides most of its time, so snapping changes it last.
        self._weights = np.array([3 if name.startswith(("block_", "fold")) else 1 for name in self._names])

    @property
    def ranges(self) -> dict[str, tuple[int, int]]:
        """The lowest and highest place of each parameter that varies."""
        ends = zip(self._names, self._points.min(0).tolist(), self._points.max(0).tolist(), strict=True)
        return {name: (low, high) for name, low, high in ends if low < high}

    def nearest(self, point: Mapping[str, int], taken: Container[Config] = ()) -> Config | None:
        order = self._distances(point).argsort(kind="stable")
        return next((self._configs[i] for i in order if self._configs[i] not in taken), None)

    def neighbours(self, config: Config) -> Iterator[Config]:
        """For each parameter and direction, the nearest config that has moved that way; tiles first."""
        point = point_of(config, self._problem)
        distances = self._distances(point)
        for axis, name in enumerate(self._names):
            for moved in (self._points[:, axis] > point[name], self._points[:, axis] < point[name]):
                if moved.any():
                    yield self._configs[int(np.where(moved, distances, np.inf).argmin())]

    def _distances(self, point: Mapping[str, int]) -> np.ndarray:
        axes = [axis for axis, name in enumerate(self._names) if name in point]
        target = np.array([point[self._names[axis]] for axis in axes])
        distances: np.ndarray = np.abs(self._points[:, axes] - target) @ self._weights[axes]
        return distances


@contextmanager
def quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class _Study:
    """Optuna's model of one variant. It is in memory, and is rebuilt from stored measurements to resume."""

    def __init__(self, grid: Grid, seed: int) -> None:
        self._distributions: dict[str, BaseDistribution] = {
            name: IntDistribution(low, high) for name, (low, high) in grid.ranges.items()
        }
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=4, multivariate=True)
        self._study = optuna.create_study(sampler=sampler)

    def ask(self) -> dict[str, int]:
        trial = self._study.ask(self._distributions)
        # What is measured is the nearest legal config, so that is what `tell` reports in this trial's place.
        self._study.tell(trial, state=TrialState.FAIL)
        return trial.params

    def tell(self, point: Mapping[str, int], time_us: float | None) -> None:
        trial = optuna.trial.create_trial(
            params={name: point[name] for name in self._distributions},
            distributions=self._distributions,
            value=time_us,
            state=TrialState.PRUNED if time_us is None else TrialState.COMPLETE,
        )
        self._study.add_trial(trial)


class Search:
    """Seeds come first. After them, Optuna's proposals alternate with single steps from the fastest configs.

    No config is proposed twice, and none from outside `space`.
    """

    def __init__(self, space: Sequence[Config], problem: AnyProblem, seed: int = 0) -> None:
        self._space = dict.fromkeys(space)
        self._problem = problem
        members = defaultdict(list)
        for config in space:
            members[self._variant_of(config)].append(config)
        self._grids = {variant: Grid(configs, problem) for variant, configs in members.items()}
        self._studies = {variant: _Study(grid, seed) for variant, grid in self._grids.items()}
        self._random = random.Random(seed)
        self._seeds: list[Config] = []
        self._taken: set[Config] = set()
        self.outcomes: dict[Config, Outcome] = {}

    def seed(self, seeds: Iterable[Seed]) -> None:
        """Queues the config nearest to each of these."""
        for config, every_variant in seeds:
            for variant, grid in self._grids.items():
                if variant.kernel == config.kernel and (every_variant or variant == self._variant_of(config)):
                    self._seeds += filter(None, [grid.nearest(point_of(config, self._problem))])

    def tell(self, config: Config, outcome: Outcome) -> None:
        if config in self._space and config not in self.outcomes:
            self._taken.add(config)
            self.outcomes[config] = outcome
            self._studies[self._variant_of(config)].tell(point_of(config, self._problem), outcome.time_us)

    def ask(self, count: int) -> list[Config]:
        """Up to `count` new configs; none once the space is used up."""
        batch = self._take(self._seeds, count)
        if not batch:
            batch = self._take(self._steps(), count - count // 3)
            batch += self._take(self._proposals(), count - len(batch))
        return batch

    def _variant_of(self, config: Config) -> Variant:
        return variant_of(config, self._problem)

    def _take(self, candidates: Iterable[Config], count: int) -> list[Config]:
        batch = []
        for config in itertools.islice((c for c in candidates if c not in self._taken), count):
            self._taken.add(config)
            batch.append(config)
        return batch

    def _steps(self) -> Iterator[Config]:
        for config in itertools.islice(times(self.outcomes), 3):
            yield from self._grids[self._variant_of(config)].neighbours(config)

    def _proposals(self) -> Iterator[Config]:
        best: dict[Variant, float] = {}
        for config, time_us in times(self.outcomes).items():
            best.setdefault(self._variant_of(config), time_us)
        leader = min(best.values(), default=1.0)
        # A variant with no working config yet counts as a fifth behind.
        lag = {variant: min(best.get(variant, 1.2 * leader) / leader - 1, 1) for variant in self._grids}
        while lag:
            [variant] = self._random.choices(
                list(lag), [math.exp(-value / _PATIENCE) for value in lag.values()]
            )
            if proposal := self._grids[variant].nearest(self._studies[variant].ask(), self._taken):
                yield proposal
            else:
                del lag[variant]
