"""Estimates the times of a linear layer that nobody has tuned, from those of the shipped layers.

At each M a layer's time is taken to be `a + b * N * K + c * K + d * N`: the launches; reading the weight or
doing the arithmetic, whichever limits it at that M; quantizing the input; and writing the output. No one set
of coefficients suits every size, so each layer gets a fit of its own, in which layers of like size count
most. Only reports use this: lookup may not import it.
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
from autotune._resolve.records import bucket_of, is_timed_as_today
from autotune.report.coverage import Coverage, Setting
from autotune_db.records import Winner
from autotune_kernels.operations.selection import MARGIN

# A fit to few shapes follows their noise, so it goes without the output's term.
_FEWEST_SHAPES, _SHAPES_FOR_EVERY_TERM = 6, 12
# How far a layer's N and K, and its number of weights, may lie beyond those of the measured layers.
_SIDE_REACH, _WEIGHTS_REACH = 2, 4
# Neither cuBLAS nor our kernels get their wide loads on other sizes.
_ALIGNMENT = 16

Size = tuple[int, int]
Measured = Mapping[Size, Sequence[Winner]]
"""Each size's winner at each of `EDGES`."""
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
    """For one GPU and recipe. `others` are the layers of any recipe, whose BF16 times hold here too."""

    def __init__(self, measured: Measured, others: Measured | None = None) -> None:
        self.measured, self.others = measured, others or {}
        self._bf16_us = {
            size: [w.baseline_us for w in found] for size, found in {**self.others, **measured}.items()
        }
        self._fp8_us = {size: [_fp8_us(w) for w in found] for size, found in measured.items()}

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
        bf16_us, fp8_us = (_fitted(known, (n, k)).tolist() for known in (self._bf16_us, self._fp8_us))
        return dict(zip(EDGES, map(Estimate, bf16_us, fp8_us), strict=True))

    @cached_property
    def layer_error(self) -> float:
        """The error that nine in ten of a layer's times stay within, when it is left out of the fit."""
        errors = [
            _fitted({other: known[other] for other in known if other != size}, size) / known[size] - 1
            for known in (self._bf16_us, self._fp8_us)
            for size in self.measured
        ]
        return float(np.quantile(np.abs(errors), 0.9))


def estimators(shipped: Iterable[Winner]) -> dict[Setting, Estimator]:
    """One for each GPU and recipe, from the linear layers that were timed at every standard M.

    Times from two timing methods cannot share a fit, so each uses the method that most of its layers have.
    """
    coverage = Coverage(shipped)
    by_method = {setting: _measured(coverage, setting) for setting in coverage.settings()}
    found = {}
    for setting, own in by_method.items():
        is_current = len(own[True]) >= len(own[False])
        alike = (layers[is_current] for other, layers in by_method.items() if other.gpu == setting.gpu)
        found[setting] = Estimator(own[is_current], dict(ChainMap(*alike)))
    return found


def _measured(coverage: Coverage, setting: Setting) -> dict[bool, dict[Size, Sequence[Winner]]]:
    """By whether they were timed by today's method."""
    found: dict[bool, dict[Size, Sequence[Winner]]] = {True: {}, False: {}}
    for key in coverage.keys(setting):
        if layer := key.layer:
            spans = coverage.spans(setting.gpu, key, "graph")
            timed = [w for m in EDGES if (w := winner_at(spans, m)) and bucket_of(w).m == m]
            if len(timed) == len(EDGES):
                found[any(map(is_timed_as_today, timed))][layer.n, layer.k] = timed
    return found


def _fp8_us(winner: Winner) -> float:
    return winner.best.time_us if winner.best else winner.baseline_us


def _terms(sizes: Iterable[Size], count: int) -> _Array:
    """The first `count`, in units that give the four about the same magnitude."""
    return np.array([(1, n * k / 2**24, k / 2**12, n / 2**12)[:count] for n, k in sizes])


def _fitted(known_us: Mapping[Size, Sequence[float]], size: Size) -> _Array:
    """The times of `size` at each M, by the least squared relative error in the known ones."""
    n, k = np.log2(np.array(list(known_us)) / size).T
    # In doublings: those of the number of weights count most, and those of N over K half as much.
    nearness = 1 / np.sqrt((n + k) ** 2 + ((n - k) / 2) ** 2 + 0.25)
    count = 4 if len(known_us) >= _SHAPES_FOR_EVERY_TERM else 3
    terms, by_m = _terms(known_us, count), np.array(list(known_us.values())).T
    coefficients = [_solve(terms * (nearness / times_us)[:, None], nearness) for times_us in by_m]
    fitted: _Array = np.array(coefficients) @ _terms([size], count)[0]
    return fitted


def _solve(terms: _Array, targets: _Array) -> _Array:
    """A term that comes out negative is dropped, so that no layer's estimate can be."""
    while True:
        coefficients: _Array = np.linalg.lstsq(terms, targets, rcond=None)[0]
        if coefficients.min() > -1e-9:
            return coefficients
        terms[:, coefficients.argmin()] = 0
