"""Decides which configs of one task to measure next."""

from __future__ import annotations

import itertools
import math
import random
import warnings
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import TrialState

from autotune.engines.tables.families import ENGINE_FAMILIES
from autotune.tuner.backends.base import Outcome, times
from autotune_kernels.config import Config
from autotune_kernels.problem import Problem
from autotune_kernels.registry import FAMILIES

_SEARCHABLE = {**FAMILIES, **ENGINE_FAMILIES}


class Kind(NamedTuple):
    """Configs that behave alike. The host pays for each launch, so their number sets a kind apart."""

    kernel: str
    one_launch: bool


def kind_of(config: Config, problem: Problem) -> Kind:
    return Kind(config.kernel, _SEARCHABLE[config.kernel].input_scaling(config.params, problem) is None)


def point_of(config: Config) -> dict[str, int]:
    """Each parameter's place among its values."""
    parameters = _SEARCHABLE[config.kernel].parameters
    return {name: values.index(config.params[name]) for name, values in parameters.items()}


class Grid:
    """The configs of one kind. Few points of the grid are legal, so moves snap to those that are."""

    def __init__(self, configs: Sequence[Config]) -> None:
        self._configs = configs
        self._names = list(point_of(configs[0]))
        self._points = np.array([list(point_of(config).values()) for config in configs])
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
        point = point_of(config)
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


def grids(configs: Sequence[Config], problem: Problem) -> dict[Kind, Grid]:
    by_kind = defaultdict(list)
    for config in configs:
        by_kind[kind_of(config, problem)].append(config)
    return {kind: Grid(members) for kind, members in by_kind.items()}


# A kind whose best is this much slower than the leader gets 1/e as many of Optuna's trials.
_PATIENCE = 0.06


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
    """Optuna's model of one kind. It lives in memory, and is rebuilt from stored measurements to resume."""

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

    def tell(self, config: Config, time_us: float | None) -> None:
        point = point_of(config)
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

    def __init__(self, space: Sequence[Config], problem: Problem, seed: int = 0) -> None:
        self._space = dict.fromkeys(space)
        self._problem = problem
        self._grids = grids(space, problem)
        self._studies = {kind: _Study(grid, seed) for kind, grid in self._grids.items()}
        self._random = random.Random(seed)
        self._seeds: list[Config] = []
        self._taken: set[Config] = set()
        self.outcomes: dict[Config, Outcome] = {}

    def seed(self, configs: Iterable[Config]) -> None:
        """Queues the config nearest to each of these, which must be legal somewhere."""
        for config in configs:
            if grid := self._grids.get(kind_of(config, self._problem)):
                self._seeds += filter(None, [grid.nearest(point_of(config))])

    def seed_every_kind(self, guesses: Iterable[Config]) -> None:
        """Queues, for each kind, the config nearest to its family's guess."""
        for guess in guesses:
            for kind, grid in self._grids.items():
                if kind.kernel == guess.kernel:
                    parameters = FAMILIES[guess.kernel].parameters
                    known = {name: value for name, value in guess.params.items() if value in parameters[name]}
                    point = {name: parameters[name].index(value) for name, value in known.items()}
                    self._seeds += filter(None, [grid.nearest(point)])

    def tell(self, config: Config, outcome: Outcome) -> None:
        if config in self._space and config not in self.outcomes:
            self._taken.add(config)
            self.outcomes[config] = outcome
            self._studies[kind_of(config, self._problem)].tell(config, outcome.time_us)

    def ask(self, count: int) -> list[Config]:
        """Up to `count` new configs; none once the space is used up."""
        batch = self._take(self._seeds, count)
        if not batch:
            batch = self._take(self._steps(), count - count // 3)
            batch += self._take(self._proposals(), count - len(batch))
        return batch

    def _take(self, candidates: Iterable[Config], count: int) -> list[Config]:
        batch = []
        for config in itertools.islice((c for c in candidates if c not in self._taken), count):
            self._taken.add(config)
            batch.append(config)
        return batch

    def _steps(self) -> Iterator[Config]:
        for config in itertools.islice(times(self.outcomes), 3):
            yield from self._grids[kind_of(config, self._problem)].neighbours(config)

    def _proposals(self) -> Iterator[Config]:
        best: dict[Kind, float] = {}
        for config, time_us in times(self.outcomes).items():
            best.setdefault(kind_of(config, self._problem), time_us)
        leader = min(best.values(), default=1.0)
        # A kind with no working config yet counts as a fifth behind.
        lag = {kind: min(best.get(kind, 1.2 * leader) / leader - 1, 1) for kind in self._grids}
        while lag:
            [kind] = self._random.choices(list(lag), [math.exp(-value / _PATIENCE) for value in lag.values()])
            if proposal := self._grids[kind].nearest(self._studies[kind].ask(), self._taken):
                yield proposal
            else:
                del lag[kind]
