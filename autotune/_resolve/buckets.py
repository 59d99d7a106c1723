"""Ranges of M that share one choice."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from autotune._errors import InputError

EDGES = tuple(1 << power for power in range(14))
MAX_M = 1 << 20

RIDGE_M = 256
"""Up to about this M a layer's time is that of reading its weight. Above, it grows with M."""


class Bucket(NamedTuple):
    """`m_min..m_max`; an `m_max` of None is open-ended."""

    m_min: int
    m_max: int | None

    @property
    def m(self) -> int:
        """Where the bucket is searched and its times are taken."""
        return self.m_max or EDGES[-1]

    @property
    def other_ends(self) -> tuple[int, ...]:
        """The other values of M at which a winner must beat the baseline."""
        return tuple(end for end in (self.m_min, self.m_max or 2 * self.m) if end != self.m)

    @property
    def width(self) -> float:
        return (self.m_max or float("inf")) - self.m_min

    @property
    def precedence(self) -> tuple[float, int]:
        """Of the buckets that cover an M, the one that sorts first by this serves it."""
        return self.width, -self.m_min

    @property
    def halves(self) -> tuple[Bucket, ...]:
        """The upper half and the lower; none if it is too narrow for one config to be far off anywhere."""
        size = self.width + 1
        if self.m_max is None or size < max(16, self.m_max / 4):
            return ()
        middle = self.m_max - int(size) // 2
        return Bucket(middle + 1, self.m_max), Bucket(self.m_min, middle)

    def parts(self) -> Iterator[Bucket]:
        """Itself and every bucket that halving can make of it, the lower ones first."""
        yield self
        for half in reversed(self.halves):
            yield from half.parts()

    def share_at(self, m: int) -> float:
        """About what share of its time at the top a 16-bit layer takes at this M."""
        return max(m, RIDGE_M) / max(self.m, RIDGE_M)

    def covers(self, m: int) -> bool:
        return self.m_min <= m <= (self.m_max or m)

    def overlaps(self, other: Bucket) -> bool:
        return self.covers(other.m_min) or other.covers(self.m_min)

    def __str__(self) -> str:
        if self.m_max is None:
            return f"{self.m_min}+"
        return f"{self.m_min}-{self.m_max}" if self.width else str(self.m_min)


def buckets(upper_edges: Iterable[int] | None = None) -> list[Bucket]:
    """The buckets that end at these values of M, in order; by default, those that cover every M."""
    named = list(EDGES if upper_edges is None else upper_edges)
    if not named:
        raise InputError("no value of M was given")
    for m in named:
        if type(m) is not int or not 1 <= m <= MAX_M:
            raise InputError(f"M must be a whole number from 1 to {MAX_M}, not {m!r}")
    # A bucket starts after the standard edge below it, so it is the same whatever else was named.
    return [
        Bucket(max((edge for edge in EDGES if edge < m), default=0) + 1, None if m == EDGES[-1] else m)
        for m in sorted(set(named))
    ]


def standard_bucket(m: int) -> Bucket:
    """The one of `buckets()` that covers M."""
    return buckets([next((edge for edge in EDGES if edge >= m), EDGES[-1])])[0]
