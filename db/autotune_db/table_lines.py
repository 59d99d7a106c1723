"""Finds a layer's lines in an exported table without parsing the rest. Standard library only."""

from __future__ import annotations

import json
from bisect import bisect_left, bisect_right
from dataclasses import astuple
from pathlib import Path

from autotune_db.entries import from_entry
from autotune_db.records import Gpu, Layer, StorageError, Winner

OPENING, CLOSING = b'  "winners": [\n', b"  ]\n}\n"
_Key = tuple[tuple[object, ...], tuple[object, ...]]


class LineCatalog:
    """A binary search, which relies on `write_table`'s layout: one winner a line, in slot order."""

    def __init__(self, path: Path, content: bytes, start: int) -> None:
        self._path, self._content = path, content
        self._offsets = range(start + len(OPENING), len(content) - len(CLOSING))
        # By where the line starts. A search over bytes ends with many steps inside one line.
        self._keys: dict[int, _Key] = {}

    def gpus(self) -> list[Gpu]:
        gpus, rest = [], self._offsets
        while rest:
            gpu = self._winner_at(rest[0]).gpu
            gpus.append(gpu)
            rest = rest[bisect_right(rest, astuple(gpu), lo=1, key=lambda at: self._key_at(at)[0]) :]
        return gpus

    def winners(self, gpu: Gpu, layer: Layer) -> list[Winner]:
        key = astuple(gpu), astuple(layer)
        first, last = (search(self._offsets, key, key=self._key_at) for search in (bisect_left, bisect_right))
        lines = self._content[self._offsets.start + first : self._offsets.start + last]
        return [self._decode(line) for line in lines.splitlines()]

    def _key_at(self, offset: int) -> _Key:
        start = self._content.rfind(b"\n", 0, offset) + 1
        if start not in self._keys:
            winner = self._winner_at(start)
            self._keys[start] = astuple(winner.gpu), astuple(winner.layer)
        return self._keys[start]

    def _winner_at(self, offset: int) -> Winner:
        """That of the line which this byte is in."""
        start, end = self._content.rfind(b"\n", 0, offset) + 1, self._content.find(b"\n", offset)
        return self._decode(self._content[start:end])

    def _decode(self, line: bytes) -> Winner:
        try:
            return from_entry(json.loads(line.rstrip(b",")))
        except ValueError as error:
            raise StorageError(f'{self._path}: an entry is not as "crc32" promises: {error}') from error
