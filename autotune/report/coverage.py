"""Which dense layers are tuned, for the questions that are about a whole model: `report` and `doctor`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from autotune._resolve.buckets import EDGES
from autotune._resolve.precedence import Span, as_it_runs, best_first, spans
from autotune._resolve.records import problem_of, setting_label, source_of
from autotune_db.records import Gpu, Key, Layer, Mode, Winner
from autotune_kernels.problem import RECIPES, Problem


class Setting(NamedTuple):
    """What winners must share for their times to be added up."""

    gpu: Gpu
    recipe: str
    precise: bool
    static: bool

    @classmethod
    def of(cls, winner: Winner) -> Setting:
        fields = winner.key.fields
        return cls(winner.gpu, fields["recipe"], fields["precise"], fields["static"])

    def key(self, n: int, k: int) -> Key:
        return Layer(n, k, self.recipe, self.precise, self.static).key

    @property
    def label(self) -> str:
        return setting_label(self.key(1, 1))

    @property
    def flags(self) -> list[str]:
        """What `autotune run` needs to tune for it."""
        flags = [] if self.recipe == "rowwise" else ["--recipe", self.recipe]
        if self.precise and self.recipe != "blockwise":
            flags.append("--precise")
        return [*flags, "--static"] if self.static else flags


def dense_winners(winners: Iterable[Winner]) -> list[Winner]:
    layers = ((winner, winner.key.layer) for winner in winners if winner.key.operation == Problem.operation)
    return [winner for winner, layer in layers if layer and layer.recipe in RECIPES]


def size_of(winner: Winner) -> tuple[int, int]:
    """A dense winner's N and K."""
    return winner.key.fields["n"], winner.key.fields["k"]


class Coverage:
    def __init__(self, *sources: Iterable[Winner]) -> None:
        """`sources` are in the order that lookup tries them."""
        self._winners: dict[tuple[Gpu, Key, Mode], list[Winner]] = defaultdict(list)
        self._sizes: dict[Setting, set[tuple[int, int]]] = defaultdict(set)
        self._own_sizes: dict[Setting, set[tuple[int, int]]] = defaultdict(set)
        self.unusable: list[Winner] = []
        for stored in best_first(map(dense_winners, sources)):
            if _is_valid(stored.key) and (winner := as_it_runs(stored)):
                self._winners[winner.gpu, winner.key, winner.mode].append(winner)
                self._sizes[Setting.of(winner)].add(size_of(winner))
                if source_of(winner) != "shipped":
                    self._own_sizes[Setting.of(winner)].add(size_of(winner))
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
        return spans(self._winners.get((setting.gpu, setting.key(n, k), mode), ()), cuts=EDGES[:-1])


def _is_valid(key: Key) -> bool:
    try:
        problem_of(key)
    except ValueError:
        return False
    return True
