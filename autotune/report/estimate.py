"""Estimates the times of a linear layer that nobody has tuned, from those of the shipped layers.

At each M a layer's time is taken to be `a + b * N * K + c * K + d * N + e * waves * K`: the launches; reading
the weight or doing the arithmetic, whichever limits it at that M; quantizing the input; writing the output;
and the waves of tiles, of which a part-filled one takes as long as a full one. No one set of coefficients
suits every size, so each layer gets a fit of its own, in which layers of like size count most. Only reports
use this: lookup may not import it.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune._resolve.buckets import EDGES
from autotune._resolve.precedence import winner_at
from autotune._resolve.records import bucket_of
from autotune.report.coverage import Coverage, Setting
from autotune_db.records import Winner
from autotune_kernels.operations.selection import MARGIN
from autotune_kernels.problem import cdiv

# A fit to few shapes follows their noise, so it goes without the last two terms.
_FEWEST_SHAPES, _SHAPES_FOR_EVERY_TERM = 6, 12
# How far a layer's N and K, and its number of weights, may lie beyond those of the measured layers.
_SIDE_REACH, _WEIGHTS_REACH = 2, 4
# Neither cuBLAS nor our kernels get their wide loads on other sizes.
_ALIGNMENT = 16
_TILE = 128

Size = tuple[int, int]
Measured = Mapping[Size, Sequence[Winner]]
"""Each size's winner at each of `EDGES`."""
_Array = NDArray[np.floating[Any]]
_Times = Mapping[Size, _Array]
"""Each size's BF16 times and its FP8 times, as two rows with a column for each of `EDGES`."""


class Estimate(NamedTuple):
    """One call in a CUDA graph. Its names are those of a `Winner`'s times."""

    baseline_us: float
    fp8_us: float

    @property
    def beats_baseline(self) -> bool:
        return self.fp8_us * MARGIN <= self.baseline_us

    @property
    def time_us(self) -> float:
        return self.fp8_us if self.beats_baseline else self.baseline_us

    @property
    def speed_up(self) -> float:
        return self.baseline_us / self.time_us


class Estimator:
    """For one GPU and recipe. `others` are the layers of any recipe.

    Their BF16 times hold here too. Their FP8 times show how time goes with size, which a recipe's own few
    layers cannot, and those then set the level.
    """

    def __init__(self, measured: Measured, others: Measured | None = None) -> None:
        self.measured, self.others = measured, others or {}
        layers = {**self.others, **measured}
        self._times_us = {
            size: np.array([(w.baseline_us, _fp8_us(w)) for w in found]).T for size, found in layers.items()
        }
        self._sm_count = next((found[0].gpu.sm_count for found in layers.values()), 1)

    def why_unknown(self, n: int, k: int) -> str | None:
        if len(self.measured) < _FEWEST_SHAPES:
            return "too few shipped layers to estimate from"
        if n % _ALIGNMENT or k % _ALIGNMENT:
            return f"no estimate, because N or K is no multiple of {_ALIGNMENT}"
        known = np.array([(a, b, a * b) for a, b in self.measured])
        reach, size = np.array([_SIDE_REACH, _SIDE_REACH, _WEIGHTS_REACH]), np.array([n, k, n * k])
        if any(size * reach < known.min(axis=0)) or any(size > known.max(axis=0) * reach):
            return "too far from the shipped sizes to estimate"
        return None

    def estimates(self, n: int, k: int) -> dict[int, Estimate]:
        """By M. Empty if the layer is too unlike the measured ones."""
        if self.why_unknown(n, k):
            return {}
        return dict(zip(EDGES, map(Estimate, *self._predicted(self._times_us, (n, k)).tolist()), strict=True))

    @cached_property
    def layer_error(self) -> float:
        """The error that nine in ten of a layer's times stay within, when it is left out of the fit."""
        known = self._times_us
        errors = [
            self._predicted({other: known[other] for other in known if other != size}, size) / known[size] - 1
            for size in self.measured
        ]
        return float(np.quantile(np.abs(errors), 0.9))

    @cached_property
    def _recipe_levels(self) -> dict[Size, _Array]:
        """The logarithm of each of this recipe's FP8 times over the fit to all recipes."""
        known = self._times_us
        return {size: np.log(known[size] / _fitted(known, size, self._sm_count))[1] for size in self.measured}

    def _predicted(self, known: _Times, size: Size) -> _Array:
        levels = {own: level for own, level in self._recipe_levels.items() if own in known}
        times_us = _fitted(known, size, self._sm_count)
        times_us[1] *= np.exp(np.average([*levels.values()], axis=0, weights=_nearness(levels, size) ** 2))
        return times_us


def estimators(shipped: Iterable[Winner]) -> dict[Setting, Estimator]:
    """One for each GPU and recipe, from the linear layers that were timed at every standard M."""
    coverage = Coverage(shipped)
    layers = {setting: _measured(coverage, setting) for setting in coverage.settings()}
    found = {}
    for setting, own in layers.items():
        alike = (measured for other, measured in layers.items() if other.gpu == setting.gpu)
        found[setting] = Estimator(own, dict(ChainMap(*alike)))
    return found


def _measured(coverage: Coverage, setting: Setting) -> dict[Size, Sequence[Winner]]:
    found: dict[Size, Sequence[Winner]] = {}
    for key in coverage.keys(setting):
        if layer := key.layer:
            spans = coverage.spans(setting.gpu, key, "graph")
            timed = [w for m in EDGES if (w := winner_at(spans, m)) and bucket_of(w).m == m]
            if len(timed) == len(EDGES):
                found[layer.n, layer.k] = timed
    return found


def _fp8_us(winner: Winner) -> float:
    return winner.best.time_us if winner.best else winner.baseline_us


def _nearness(others: Iterable[Size], size: Size) -> _Array:
    """In doublings: those of the number of weights count most, and those of N over K half as much."""
    n, k = np.log2(np.array(list(others)) / size).T
    nearness: _Array = 1 / np.sqrt((n + k) ** 2 + ((n - k) / 2) ** 2 + 0.25)
    return nearness


def _terms(sizes: Iterable[Size], m: int, sm_count: int) -> _Array:
    """In units that give them about the same magnitude."""
    n, k = np.array(list(sizes)).T
    waves = np.ceil(cdiv(m, _TILE) * np.ceil(n / _TILE) / sm_count)
    return np.array([np.ones_like(n), n * k / 2**24, k / 2**12, n / 2**12, waves * k / 2**12]).T


def _fitted(known_us: _Times, size: Size, sm_count: int) -> _Array:
    """The times of `size`, by the least squared relative error in the known ones."""
    nearness, count = _nearness(known_us, size), None if len(known_us) >= _SHAPES_FOR_EVERY_TERM else 3
    fitted = []
    for m, both_us in zip(EDGES, np.array(list(known_us.values())).T, strict=True):
        terms = _terms([*known_us, size], m, sm_count)[:, :count]
        fitted.append([_solve(terms[:-1] * (nearness / us)[:, None], nearness) @ terms[-1] for us in both_us])
    return np.array(fitted).T


def _solve(terms: _Array, targets: _Array) -> _Array:
    """A term that comes out negative is dropped, so that no layer's estimate can be."""
    while True:
        coefficients: _Array = np.linalg.lstsq(terms, targets, rcond=None)[0]
        if coefficients.min() > -1e-9:
            return coefficients
        terms[:, coefficients.argmin()] = 0
