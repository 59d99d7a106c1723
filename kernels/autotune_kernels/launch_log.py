"""Notes the launches of one call, so that a later call of the same sizes only puts in its own addresses.

Grids, views, descriptors and Triton's dispatch cost the host several times what the launches do.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from autotune_kernels.internals import BareLaunch, is_descriptor, new_empty, raw_stream
from autotune_kernels.problem import cdiv

# Nothing here decides a binary or its launch options, so editing it leaves stored times fresh.
AFFECTS_KERNEL_HASH = False

_MOST_TAPES = 256
_SCRATCH_ALIGNMENT = 512  # that of torch's own allocations


@dataclass
class _Notes:
    """It holds every tensor of the call, so no two of them get one address."""

    launches: list[tuple[Any, int, tuple[Any, ...]]] = field(default_factory=list)
    scratch: list[Tensor] = field(default_factory=list)


_notes: ContextVar[_Notes | None] = ContextVar("notes", default=None)


def scratch(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Unwritten memory that only this call's kernels touch. It is never shared with another call."""
    tensor = like.new_empty(shape, dtype=dtype)
    if (notes := _notes.get()) is not None:
        notes.scratch.append(tensor)
    return tensor


def note_launch(compiled: Any, programs: int, args: tuple[Any, ...]) -> None:
    if (notes := _notes.get()) is not None:
        notes.launches.append((compiled, programs, args))


class Taped:
    """Runs `function`, or the tape of an earlier call with the same key.

    The key must settle the operands' sizes, strides, types and alignment, and their device must be the
    current one. A call gets no tape unless a kernel takes its result, and its kernels take no tensor but
    that, the operands and `scratch`. So work that torch does in between is never skipped.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._tapes: dict[Hashable, _Tape | None] = {}

    def __call__(self, key: Hashable, *operands: Tensor | None) -> Tensor:
        if (tape := self._tapes.get(key)) is not None:
            return tape.play(operands)
        if key in self._tapes:
            return self._function(*operands)
        token = _notes.set(notes := _Notes())
        try:
            y = self._function(*operands)
        finally:
            _notes.reset(token)
        if len(self._tapes) >= _MOST_TAPES:
            self._tapes.clear()
        self._tapes[key] = _Tape.of(notes, operands, y)
        return y


class _Tape:
    """A call's addresses are numbered: its operands', then the result's, then those of its scratch memory."""

    def __init__(self, launches: list[BareLaunch], y: Tensor, scratch: list[Tensor]) -> None:
        self._launches = launches
        self._index, self._empty = y.get_device(), new_empty(y.device)
        self._y = tuple(y.shape), y.stride(), y.dtype
        self._offsets, size = [], 0
        for tensor in scratch:
            self._offsets.append(size)
            size += cdiv(tensor.nbytes, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        self._scratch = (size,), (1,), torch.uint8

    @classmethod
    def of(cls, notes: _Notes, operands: Sequence[Tensor | None], y: Tensor) -> _Tape | None:
        tensors = [*operands, y, *notes.scratch]
        numbers = {tensor.data_ptr(): number for number, tensor in enumerate(tensors) if tensor is not None}
        if len(numbers) < sum(tensor is not None for tensor in tensors):
            return None  # two operands are one this time, and may not be the next
        places = [_addresses_in(args) for _, _, args in notes.launches]
        taken = {address for found in places for address in found.values()}
        if y.data_ptr() not in taken or not taken <= numbers.keys():
            return None
        launches = [
            BareLaunch(*launch, {place: numbers[address] for place, address in found.items()})
            for launch, found in zip(notes.launches, places, strict=True)
        ]
        return cls(launches, y, notes.scratch)

    def play(self, operands: Sequence[Tensor | None]) -> Tensor:
        y = self._empty(*self._y)
        addresses = [0 if operand is None else operand.data_ptr() for operand in operands]
        addresses.append(y.data_ptr())
        if self._offsets:
            memory = self._empty(*self._scratch)
            addresses += map(memory.data_ptr().__add__, self._offsets)
        stream = raw_stream(self._index)
        for launch in self._launches:
            launch.run(stream, addresses)
        return y


def _addresses_in(args: Sequence[Any]) -> dict[int, int]:
    bases = (arg.base if is_descriptor(arg) else arg for arg in args)
    return {place: base.data_ptr() for place, base in enumerate(bases) if isinstance(base, Tensor)}
