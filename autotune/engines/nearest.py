"""Which row of a table an engine takes for each M: the nearest, and of two as near, the first in the file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple


class Reach(NamedTuple):
    m_min: int
    m_max: int | None  # None: no end


def reaches(keys: Sequence[int]) -> dict[int, Reach]:
    """The values of M, from 1 up, that go to each of `keys`, which are distinct and in the file's order.

    A key that no M goes to is left out.
    """
    place = {key: index for index, key in enumerate(keys)}
    found = {}
    start = 1
    for below, above in pairwise(sorted(keys)):
        end = (below + above - (place[above] < place[below])) // 2
        if end >= start:
            found[below] = Reach(start, end)
            start = end + 1
    if keys:
        found[max(keys)] = Reach(start, None)
    return found


def row_at(rows: Mapping[int, object], m: int) -> object:
    """The row that the engine takes for this M; None from no table."""
    return rows[min(rows, key=lambda key: abs(key - m))] if rows else None
