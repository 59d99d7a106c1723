"""The values of M at which a model's layers will run, as far as the user has said."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable

from autotune._errors import InputError
from autotune._resolve.buckets import buckets
from autotune.models.traffic import Traffic, read_traffic

Mix = tuple[tuple[int, int], ...]
"""Pairs of M and a number of calls, whose times add up."""


class Usage:
    """From the `m` and `traffic` arguments of `convert`, which it checks."""

    def __init__(self, m: Iterable[int] | None, traffic: str | os.PathLike[str] | None) -> None:
        if m is not None and (isinstance(m, str | bytes) or not isinstance(m, Iterable)):
            raise InputError(f"m takes a list of whole numbers, such as [1, 16], not {m!r}")
        if traffic is not None and not isinstance(traffic, str | os.PathLike):
            raise InputError(f"traffic must be the path of a file from autotune.record, not {traffic!r:.80}")
        self.named = [] if m is None else list(m)
        if m is not None:
            buckets(self.named)  # which refuses anything but values of M
        self._traffic: Traffic = {} if traffic is None else read_traffic(traffic)

    def mixes(self, n: int, k: int, sampled: Collection[int] = ()) -> tuple[Mix, ...]:
        """What an N x K layer must be fast at; nothing if that is unknown.

        Only a recording tells how often each M occurs, so any other M is a mix of its own. The M that
        samples gave the layer count only if the user has said nothing else.
        """
        recorded = [tuple(self._traffic[n, k].items())] if (n, k) in self._traffic else []
        alone = self.named if self.named or recorded else sampled
        return (*recorded, *(((m, 1),) for m in sorted(set(alone))))
