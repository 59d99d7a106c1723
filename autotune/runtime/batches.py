"""The inputs and references that a harness keeps while their M is being timed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Batches(Generic[T]):
    """One for each M. A problem's buckets take turns, and a reference costs far more than a timing does."""

    def __init__(self) -> None:
        self._by_m: dict[int, T] = {}
        self._latest = 0

    def at(self, m: int, make: Callable[[], T]) -> T:
        if m not in self._by_m:
            self._by_m[m] = make()
        self._latest = m
        return self.latest

    @property
    def latest(self) -> T:
        """The one that `at` gave last."""
        return self._by_m[self._latest]

    def release_latest(self) -> None:
        self._by_m.pop(self._latest, None)
