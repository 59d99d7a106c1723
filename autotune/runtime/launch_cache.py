"""Records the launches of a call, so that a later call of the same size only fills in its own addresses.

Working out grids, views and descriptors, and Triton's dispatch, cost the host several times what the
launches themselves do.
"""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from autotune_kernels.bound_launch import BoundLaunch, can_bind
from autotune_kernels.internals import TorchWork, is_descriptor, new_empty, raw_stream
from autotune_kernels.launch_log import LaunchLog, logging_launches
from autotune_kernels.problem import cdiv

CAPACITY = 16384  # every M of an engine's largest batch
_SCRATCH_ALIGNMENT = 512  # as torch aligns its own allocations


class LaunchCache:
    """Calls `function(*operands)`, or replays the launches of an earlier call with the same key.

    The key must determine the operands' row counts, strides, dtypes and alignment, and their device must be
    the current one. The result has the leading dimensions of the first operand.

    A call is replayed only if a kernel writes its result, and its kernels take no tensors but that result,
    the operands and `scratch` memory. One that has torch make a tensor in between is always run in full.
    With `watch_torch`, so is one in which torch writes to or reads one of those, as in `y += bias`. Watching
    slows recording down, so it is for kernels from other packages. Where Triton's C launcher is not one that
    we know, a replay uses the ordinary launch, and a call with TMA descriptors is run in full.

    Each key is recorded when it is first seen. Once the cache is full, a new key replaces the oldest.
    """

    def __init__(self, function: Callable[..., Tensor], watch_torch: bool = False) -> None:
        self._function, self._watch_torch = function, watch_torch
        self._entries: OrderedDict[Hashable, Callable[..., Tensor]] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def __call__(self, key: Hashable, *operands: Tensor | None) -> Tensor:
        if (entry := self._entries.get(key)) is None:
            return self._record(key, operands)
        return entry(*operands)

    def _record(self, key: Hashable, operands: Sequence[Tensor | None]) -> Tensor:
        work = TorchWork() if self._watch_torch else None
        with logging_launches() as log, work or nullcontext():
            y = self._function(*operands)
        launches = [] if work and work.seen else _bound_launches(log, operands, y)
        entry = _Recording(launches, operands[0], y, log.scratch).replay if launches else self._function
        with self._lock:
            self._entries[key] = entry
            if len(self._entries) > CAPACITY:
                self._entries.popitem(last=False)
        return y


def _bound_launches(log: LaunchLog, operands: Sequence[Tensor | None], y: Tensor) -> list[BoundLaunch]:
    """The launches, to be given the addresses of the operands, the result and the scratch, in that order.

    It is empty if the call cannot be replayed.
    """
    tensors = [*operands, y, *log.scratch]
    indices = {tensor.data_ptr(): index for index, tensor in enumerate(tensors) if tensor is not None}
    if len(indices) < sum(tensor is not None for tensor in tensors):
        return []  # two operands share an address, so there is no telling which of them a kernel was given
    if any(_hides_address(arg, indices) for launch in log.launches for arg in launch.args):
        return []
    addresses = [_addresses_in(launch.args) for launch in log.launches]
    used = {address for found in addresses for address in found.values()}
    if y.data_ptr() not in used or not used <= indices.keys() or not all(map(can_bind, log.launches)):
        return []
    return [
        BoundLaunch(launch, {position: indices[address] for position, address in found.items()})
        for launch, found in zip(log.launches, addresses, strict=True)
    ]


def _hides_address(arg: Any, addresses: Container[int], in_tuple: bool = False) -> bool:
    """Whether an argument points to memory in a form whose address a replay cannot replace."""
    if isinstance(arg, Tensor) or is_descriptor(arg):
        return in_tuple or not isinstance(arg.base if is_descriptor(arg) else arg, Tensor)
    if isinstance(arg, tuple | list):
        return any(_hides_address(item, addresses, in_tuple=True) for item in arg)
    if isinstance(arg, int):
        return arg != 0 and arg in addresses
    return hasattr(arg, "data_ptr")  # such as the result of `triton.reinterpret`


def _addresses_in(args: Sequence[Any]) -> dict[int, int]:
    """The address of each tensor or descriptor among a kernel's arguments, by position."""
    bases = (arg.base if is_descriptor(arg) else arg for arg in args)
    return {position: base.data_ptr() for position, base in enumerate(bases) if isinstance(base, Tensor)}


class _Recording:
    """A call's launches and the sizes of what it allocates. It holds no tensor."""

    def __init__(self, launches: list[BoundLaunch], x: Any, y: Tensor, scratch: list[Tensor]) -> None:
        self._launches = launches
        self._index, self._empty = y.get_device(), new_empty(y.device)
        # The shape of the last input, and the sizes, strides and dtype of its result.
        self._last: tuple[Any, Any] = x.shape, (tuple(y.shape), y.stride(), y.dtype)
        self._offsets, size = [], 0
        for tensor in scratch:
            self._offsets.append(size)
            size += cdiv(tensor.nbytes, _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        self._scratch = (size,), (1,), torch.uint8

    def replay(self, *operands: Any) -> Tensor:
        last_shape, result = self._last
        if (shape := operands[0].shape) != last_shape:
            sizes = (*shape[:-1], result[0][-1])
            result = sizes, tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))), result[2]
            self._last = shape, result
        y = self._empty(*result)
        addresses = []  # plain loops are the fastest way to fill so short a list
        for operand in operands:
            addresses.append(0 if operand is None else operand.data_ptr())
        addresses.append(y.data_ptr())
        if self._offsets:
            memory = self._empty(*self._scratch)  # held until the launches are queued
            start = memory.data_ptr()
            for offset in self._offsets:
                addresses.append(start + offset)
        stream = raw_stream(self._index)
        for launch in self._launches:
            launch.run(stream, addresses)
        return y
