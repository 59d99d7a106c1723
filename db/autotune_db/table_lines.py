"""Finds one key's lines in an exported table without parsing the rest. Standard library only."""

from __future__ import annotations

import json
from bisect import bisect_left, bisect_right
from dataclasses import astuple
from pathlib import Path

from autotune_db.entries import from_entry
from autotune_db.records import Gpu, Key, StorageError, Winner

OPENING, CLOSING = b'  "winners": [\n', b"  ]\n}\n"
_Place = tuple[tuple[object, ...], tuple[object, ...]]


class LineCatalog:
    """A binary search, which relies on `write_table`'s layout: one winner a line, in slot order."""

    def __init__(self, path: Path, content: bytes, start: int) -> None:
        self._path, self._content = path, content
        self._offsets = range(start + len(OPENING), len(content) - len(CLOSING))
        # By where the line starts. A search over bytes ends with many steps inside one line.
        self._places: dict[int, _Place] = {}

    def gpus(self) -> list[Gpu]:
        gpus, rest = [], self._offsets
        while rest:
            gpu = self._winner_at(rest[0]).gpu
            gpus.append(gpu)
            rest = rest[bisect_right(rest, astuple(gpu), lo=1, key=lambda at: self._place_at(at)[0]) :]
        return gpus

    def winners(self, gpu: Gpu, key: Key) -> list[Winner]:
        place = astuple(gpu), key.order
        first, last = (
            search(self._offsets, place, key=self._place_at) for search in (bisect_left, bisect_right)
        )
        lines = self._content[self._offsets.start + first : self._offsets.start + last]
        return [self._decode(line) for line in lines.splitlines()]

    def _place_at(self, offset: int) -> _Place:
        start = self._content.rfind(b"\n", 0, offset) + 1
        if start not in self._places:
            winner = self._winner_at(start)
            self._places[start] = astuple(winner.gpu), winner.key.order
        return self._places[start]

    def _winner_at(self, offset: int) -> Winner:
        """That of the line which this byte is in."""
        start, end = self._content.rfind(b"\n", 0, offset) + 1, self._content.find(b"\n", offset)
        return self._decode(self._content[start:end])

    def _decode(self, line: bytes) -> Winner:
        try:
            return from_entry(json.loads(line.rstrip(b",")))
        except ValueError as error:
            raise StorageError(f'{self._path}: an entry is not as "crc32" promises: {error}') from error
