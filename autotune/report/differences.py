"""How two sets of winners differ in what serves each M."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from autotune._resolve.buckets import Bucket
from autotune._resolve.precedence import best_first, spans
from autotune._resolve.records import bucket_of, config_of, operation_for
from autotune_db.records import Gpu, Key, Mode, Winner, slot
from autotune_kernels.config import Config
from autotune_kernels.timing_method import method_of

Result = Literal["slower", "faster", "same", "not_compared", "lost", "gained"]
Reason = Literal["method", "m", "replayed"]


class Pair(NamedTuple):
    """A range of M, and the winner that serves it on each side. At least one side has one."""

    bucket: Bucket
    a: Winner | None
    b: Winner | None

    @property
    def winner(self) -> Winner:
        """Either one, for the GPU, key and mode that they share."""
        return next(filter(None, (self.a, self.b)))

    @property
    def choice_changed(self) -> bool:
        return self.a is not None and self.b is not None and choice_of(self.a) != choice_of(self.b)

    @property
    def why_not_compared(self) -> Reason | None:
        a, b = self.a, self.b
        if a is None or b is None or a == b:
            return None
        if a.provenance.replayed != b.provenance.replayed:
            return "replayed"
        # Only a kernel's hash tells the method, so a winner with no kernel has an unknown one.
        if not (a.best and b.best and method_of(a.best.kernel_hash) == method_of(b.best.kernel_hash)):
            return "method"
        return None if bucket_of(a).m == bucket_of(b).m else "m"

    @property
    def change_percent(self) -> float | None:
        """How much longer B takes, if the times can be compared."""
        if self.a is None or self.b is None or self.why_not_compared:
            return None
        # Rounded, so that a change of exactly the threshold is not over it.
        return round(100 * (self.b.time_us / self.a.time_us - 1), 9)

    def result(self, threshold_percent: float) -> Result:
        if self.a is None or self.b is None:
            return "lost" if self.a else "gained"
        if self.a.beats_baseline and self.b.best is None:  # B's method is unknown, but no kernel works there
            return "lost"
        if (change := self.change_percent) is None:
            return "not_compared"
        return "same" if abs(change) <= threshold_percent else "slower" if change > 0 else "faster"


def choice_of(winner: Winner) -> Config:
    if winner.beats_baseline and winner.best:
        return config_of(winner.best)
    return operation_for(winner.key).baseline


def pairs(a: Iterable[Winner], b: Iterable[Winner]) -> Iterator[Pair]:
    """Every range that either side serves, cut wherever the winner changes on either side."""
    groups: dict[tuple[Gpu, Key, Mode], tuple[list[Winner], list[Winner]]] = defaultdict(lambda: ([], []))
    for side, winners in enumerate((a, b)):
        for winner in winners:
            groups[winner.gpu, winner.key, winner.mode][side].append(winner)
    for sides in sorted(groups.values(), key=lambda sides: _place((sides[0] or sides[1])[0])):
        ranked = [best_first([winners]) for winners in sides]
        cuts = {span.bucket.m_max for winners in ranked for span in spans(winners) if span.bucket.m_max}
        for left, right in zip(*(spans(winners, cuts) for winners in ranked), strict=True):
            if left.winner or right.winner:
                yield Pair(left.bucket, left.winner, right.winner)


def _place(winner: Winner) -> tuple[object, ...]:
    """By GPU and key, as in a table, and then graphs first."""
    return *slot(winner)[:4], winner.mode != "graph"
