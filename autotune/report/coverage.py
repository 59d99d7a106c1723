"""Which stored winner serves each M of a layer, by lookup's rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from autotune._resolve.buckets import EDGES, Bucket
from autotune._resolve.records import as_device, best_first, bucket_of, config_of, source_of
from autotune_db.records import Gpu, Layer, Mode, Winner
from autotune_kernels.legality import why_illegal
from autotune_kernels.problem import RECIPES, Problem


class Setting(NamedTuple):
    """What winners must share for their times to be added up."""

    gpu: Gpu
    recipe: str
    precise: bool
    static: bool

    @classmethod
    def of(cls, winner: Winner) -> Setting:
        return cls(winner.gpu, winner.layer.recipe, winner.layer.precise, winner.layer.static)

    def layer(self, n: int, k: int) -> Layer:
        return Layer(n, k, self.recipe, self.precise, self.static)

    @property
    def flags(self) -> list[str]:
        """What `autotune run` needs to tune for it."""
        recipe = ["--recipe", self.recipe] * (self.recipe != "rowwise")
        return (
            recipe
            + ["--precise"] * (self.precise and self.recipe != "blockwise")
            + ["--static"] * self.static
        )


class Span(NamedTuple):
    """A range of M, and the winner that serves it, if any."""

    bucket: Bucket
    winner: Winner | None


def ours(winners: Iterable[Winner]) -> list[Winner]:
    """Leaves out the winners of serving engines' kernels, which have recipes of their own."""
    return [winner for winner in winners if winner.layer.recipe in RECIPES]


def as_it_runs(winner: Winner) -> Winner | None:
    """The winner with its first config that this release can run; None if it needs one and has none."""
    layer = winner.layer
    try:
        problem = Problem(layer.n, layer.k, layer.recipe, layer.precise, layer.static)
    except ValueError:
        return None
    picks = filter(None, (winner.fp8, winner.runner_up))
    best = next((p for p in picks if not why_illegal(config_of(p), problem, as_device(winner.gpu))), None)
    if best is None and winner.precision == "fp8":
        return None
    return winner if best is winner.fp8 else replace(winner, fp8=best)


def time_us(winner: Winner) -> float:
    """Of what runs: the FP8 kernel, or BF16 where that won."""
    return winner.fp8.time_us if winner.precision == "fp8" and winner.fp8 else winner.bf16_us


def gain(winner: Winner) -> float:
    return winner.bf16_us / time_us(winner)


class Coverage:
    def __init__(self, *sources: Iterable[Winner]) -> None:
        """`sources` are in the order that lookup tries them."""
        self._winners: dict[tuple[Gpu, Layer, Mode], list[Winner]] = defaultdict(list)
        self._sizes: dict[Setting, set[tuple[int, int]]] = defaultdict(set)
        self._own_sizes: dict[Setting, set[tuple[int, int]]] = defaultdict(set)
        self.unusable: list[Winner] = []
        for stored in best_first(map(ours, sources)):
            if winner := as_it_runs(stored):
                self._winners[winner.gpu, winner.layer, winner.mode].append(winner)
                self._sizes[Setting.of(winner)].add((winner.layer.n, winner.layer.k))
                if source_of(winner) != "shipped":
                    self._own_sizes[Setting.of(winner)].add((winner.layer.n, winner.layer.k))
            else:
                self.unusable.append(stored)

    def settings(self) -> list[Setting]:
        return sorted(
            self._sizes,
            key=lambda s: (s.gpu.name, s.gpu.sm_count, RECIPES.index(s.recipe), s.precise, s.static),
        )

    def sizes(self, setting: Setting) -> set[tuple[int, int]]:
        """The (N, K) that have a winner."""
        return self._sizes.get(setting, set())

    def own_sizes(self, setting: Setting) -> set[tuple[int, int]]:
        """Those with a winner that is not shipped."""
        return self._own_sizes.get(setting, set())

    def spans(self, setting: Setting, n: int, k: int, mode: Mode) -> list[Span]:
        """Every M from 1 up, cut at the standard edges and wherever the winner changes."""
        ranked = [(bucket_of(w), w) for w in self._winners.get((setting.gpu, setting.layer(n, k), mode), ())]
        ends = {end for bucket, _ in ranked for end in (bucket.m_min - 1, bucket.m_max) if end}
        edges = sorted({*EDGES[:-1], *ends})
        spans: list[Span] = []
        for below, m_max in zip([0, *edges], [*edges, None], strict=True):
            winner = next((w for bucket, w in ranked if bucket.covers(below + 1)), None)
            same = spans and below not in EDGES[:-1] and spans[-1].winner is winner
            spans.append(Span(Bucket(spans.pop().bucket.m_min if same else below + 1, m_max), winner))
        return spans


def joined(spans: Iterable[Span]) -> list[Span]:
    """With neighbours that have the same winner, or none, as one."""
    found: list[Span] = []
    for bucket, winner in spans:
        if found and found[-1].winner is winner and found[-1].bucket.m_max == bucket.m_min - 1:
            bucket = Bucket(found.pop().bucket.m_min, bucket.m_max)
        found.append(Span(bucket, winner))
    return found


def gaps(spans: Iterable[Span]) -> list[Bucket]:
    return [span.bucket for span in joined(spans) if span.winner is None]


def winners_in(spans: Iterable[Span]) -> list[Winner]:
    """Each once, though a narrower one may cut it in two."""
    return list({id(span.winner): span.winner for span in spans if span.winner}.values())


def winner_at(spans: Sequence[Span], m: int) -> Winner | None:
    return next(span.winner for span in spans if span.bucket.covers(m))
