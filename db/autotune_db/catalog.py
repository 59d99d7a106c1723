"""Winners in memory, as lookup asks for them: one key at a time. Standard library only."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol

from autotune_db.records import Gpu, Key, Winner


class Catalog(Protocol):
    """Winners may be decoded only when asked for, so either method can raise StorageError."""

    def gpus(self) -> Iterable[Gpu]: ...

    def winners(self, gpu: Gpu, key: Key) -> list[Winner]:
        """Those of every bucket and mode."""


class ListCatalog:
    def __init__(self, winners: Iterable[Winner]) -> None:
        self._winners: dict[tuple[Gpu, Key], list[Winner]] = defaultdict(list)
        for winner in winners:
            self._winners[winner.gpu, winner.key].append(winner)

    def gpus(self) -> Iterable[Gpu]:
        return {gpu for gpu, _ in self._winners}

    def winners(self, gpu: Gpu, key: Key) -> list[Winner]:
        return self._winners.get((gpu, key), [])
