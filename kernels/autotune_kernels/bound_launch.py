"""A launch that can be repeated on other memory, and the tensor maps that are kept for it."""

from __future__ import annotations

import random
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from autotune_kernels.internals import CLauncher, LaunchFunction, c_launcher, is_descriptor
from autotune_kernels.launch_log import Launch

MAX_TENSOR_MAPS = 16384
"""How many tensor maps are kept in the whole process: a few MB."""

_c_launchers: weakref.WeakKeyDictionary[Any, CLauncher | None] = weakref.WeakKeyDictionary()
_tables: weakref.WeakValueDictionary[Hashable, _TensorMaps] = weakref.WeakValueDictionary()
_slots: list[tuple[weakref.ref[_TensorMaps], int]] = []
_random = random.Random(0)


def can_bind(launch: Launch) -> bool:
    """Moving a descriptor to another address takes knowing what its Triton reads from it."""
    return _c_launcher_of(launch) is not None or not any(map(is_descriptor, launch.args))


def _c_launcher_of(launch: Launch) -> CLauncher | None:
    if launch.compiled not in _c_launchers:
        _c_launchers[launch.compiled] = c_launcher(launch.compiled, launch.args)
    return _c_launchers[launch.compiled]


class BoundLaunch:
    """A launch that `can_bind` accepts, with every argument bound except the stream and the addresses.

    `sources[i]` is the index, in the `addresses` that `run` takes, of the tensor or descriptor `args[i]`.
    """

    __slots__ = ("_args", "_compiled", "_launch", "_pointers", "_programs", "_tensor_maps")

    def __init__(self, launch: Launch, sources: Mapping[int, int]) -> None:
        compiled, self._programs, args = launch
        launcher = _c_launcher_of(launch)
        self._launch: LaunchFunction = launcher.launch if launcher else partial(_ordinary_launch, compiled)
        self._compiled = compiled  # Triton unloads a kernel that nothing refers to
        self._args: list[Any] = []
        self._pointers: list[tuple[int, int]] = []
        self._tensor_maps: list[tuple[int, int, _TensorMaps]] = []
        for position, arg in enumerate(args):
            slot = len(self._args)
            self._args.append(None if position in sources else arg)
            if is_descriptor(arg):
                assert launcher is not None
                table = _table_for(compiled, position, arg, launcher.encoders[position])
                self._tensor_maps.append((slot, sources[position], table))
                self._args += table.sizes
            elif position in sources:
                self._pointers.append((slot, sources[position]))

    def run(self, stream: int, addresses: Sequence[int]) -> None:
        """`stream` must be the current one."""
        args = self._args.copy()
        for slot, source in self._pointers:
            args[slot] = addresses[source]
        for slot, source, table in self._tensor_maps:
            args[slot] = table[addresses[source]]
        self._launch(self._programs, stream, args)


def _ordinary_launch(compiled: Any, programs: int, stream: int, args: Sequence[Any]) -> None:
    compiled[programs, 1, 1](*args)  # Triton finds the current stream itself


class _TensorMaps(dict[int, Any]):
    """One kernel argument's tensor maps, by address. Torch's allocator reuses the same few addresses.

    A map holds only an address and sizes, so it is right for whatever tensor lies there now.
    """

    def __init__(self, descriptor: Any, encode: Callable[[Any], list[Any]]) -> None:
        self._encode = encode
        self._fields = {name: value for name, value in vars(descriptor).items() if name != "base"}
        tensor_map, *sizes = encode(descriptor)
        self.sizes = sizes
        """The kernel's arguments that follow the map."""
        self._keep(descriptor.base.data_ptr(), tensor_map)

    def __missing__(self, address: int) -> Any:
        # Triton only reads a descriptor's fields, and copying a real one takes longer than encoding it.
        moved = SimpleNamespace(**self._fields, base=SimpleNamespace(data_ptr=address.__int__))
        return self._keep(address, self._encode(moved)[0])

    def _keep(self, address: int, tensor_map: Any) -> Any:
        if len(_slots) < MAX_TENSOR_MAPS:
            _slots.append((weakref.ref(self), address))
        else:
            # A model visits its weights in a cycle, so evicting the oldest would drop the one needed next.
            slot = _random.randrange(MAX_TENSOR_MAPS)
            owner, evicted = _slots[slot]
            _slots[slot] = weakref.ref(self), address
            if (table := owner()) is not None:
                table.pop(evicted, None)
        self[address] = tensor_map
        return tensor_map


def _table_for(
    compiled: Any, position: int, descriptor: Any, encode: Callable[[Any], list[Any]]
) -> _TensorMaps:
    """Launches that differ only in M share the maps of their weights, which do not depend on it."""
    # The dtype and layout are compiled in. Every other field counts, since releases add some that are not.
    fields = (value for name, value in vars(descriptor).items() if name not in ("base", "layout"))
    key = compiled, position, *(tuple(value) if isinstance(value, list) else value for value in fields)
    if (table := _tables.get(key)) is None:
        table = _tables[key] = _TensorMaps(descriptor, encode)
    return table
