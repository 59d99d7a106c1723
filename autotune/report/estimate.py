"""Estimates the times of a linear layer that nobody has tuned, from those of the shipped layers.

At each M a layer's time is taken to be `a + b * N * K + c * K`: the launches; reading the weight or doing the
arithmetic, whichever limits it at that M; and what grows with the input's length, such as quantizing it.
BF16 and FP8 each get their own a, b and c. Only reports use this: lookup may not import it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from autotune._resolve.buckets import EDGES
from autotune._resolve.precedence import winner_at
from autotune._resolve.records import bucket_of, is_timed_as_today
from autotune.report.coverage import Coverage, Setting
from autotune_db.records import Winner
from autotune_kernels.operations.selection import MARGIN

_FEWEST_SHAPES = 6  # twice as many as there are terms to fit
# How far a layer's N and K, and its number of weights, may lie beyond those of the measured layers.
_SIDE_REACH, _WEIGHTS_REACH = 2, 4
# Neither cuBLAS nor our kernels get their wide loads on other sizes.
_ALIGNMENT = 16

Size = tuple[int, int]
_Array = NDArray[np.floating[Any]]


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
    """For one GPU and recipe. `measured` has each size's winner at each of `EDGES`."""

    def __init__(self, measured: Mapping[Size, Sequence[Winner]]) -> None:
        self.measured = measured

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
        times_us = self._coefficients @ _terms([(n, k)])[0]
        return {m: Estimate(*pair) for m, pair in zip(EDGES, times_us.tolist(), strict=True)}

    @cached_property
    def layer_error(self) -> float:
        """The error that nine in ten of a layer's times stay within, when it is left out of the fit."""
        terms, times_us = _terms(self.measured), self._times_us
        errors = [
            _fit(np.delete(terms, row, axis=0), np.delete(times_us, row, axis=0)) @ terms[row] / own_us - 1
            for row, own_us in enumerate(times_us)
        ]
        return float(np.quantile(np.abs(errors), 0.9))

    @cached_property
    def _times_us(self) -> _Array:
        """By size, then M, then BF16 or FP8."""
        return np.array([[(w.baseline_us, _fp8_us(w)) for w in found] for found in self.measured.values()])

    @cached_property
    def _coefficients(self) -> _Array:
        return _fit(_terms(self.measured), self._times_us)


def estimators(shipped: Iterable[Winner]) -> dict[Setting, Estimator]:
    """One for each GPU and recipe, from the linear layers that were timed at every standard M."""
    coverage = Coverage(shipped)
    return {setting: Estimator(_measured(coverage, setting)) for setting in coverage.settings()}


def _measured(coverage: Coverage, setting: Setting) -> dict[Size, list[Winner]]:
    """Times from two timing methods cannot share a fit, so these are the layers of the more common one."""
    current: dict[Size, list[Winner]] = {}
    earlier: dict[Size, list[Winner]] = {}
    for key in coverage.keys(setting):
        if layer := key.layer:
            spans = coverage.spans(setting.gpu, key, "graph")
            timed = [w for m in EDGES if (w := winner_at(spans, m)) and bucket_of(w).m == m]
            if len(timed) == len(EDGES):
                (current if any(map(is_timed_as_today, timed)) else earlier)[layer.n, layer.k] = timed
    return max(current, earlier, key=len)


def _fp8_us(winner: Winner) -> float:
    return winner.best.time_us if winner.best else winner.baseline_us


def _terms(sizes: Iterable[Size]) -> _Array:
    """In units that give the three about the same magnitude."""
    return np.array([(1, n * k / 2**24, k / 2**12) for n, k in sizes])


def _fit(terms: _Array, times_us: _Array) -> _Array:
    """The coefficients, by M and then BF16 or FP8, that give the least squared relative error."""
    fitted = np.apply_along_axis(lambda series: _solve(terms / series[:, None]), 0, times_us)
    return np.moveaxis(fitted, 0, -1)


def _solve(shares: _Array) -> _Array:
    """A term that comes out negative is dropped, so that no layer's estimate can be."""
    while True:
        coefficients: _Array = np.linalg.lstsq(shares, np.ones(len(shares)), rcond=None)[0]
        if coefficients.min() > -1e-9:
            return coefficients
        shares[:, coefficients.argmin()] = 0
