"""One launch with everything bound but its addresses. The private calls of torch and Triton are all here."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

# Nothing here decides a binary or its launch options, so editing it leaves stored times fresh.
AFFECTS_KERNEL_HASH = False

_MOST_DESCRIPTORS = 256


def is_current(device: torch.device) -> bool:
    """For the device of a tensor. Only a GPU has an index, and `type` builds a string on every read."""
    return (index := device.index) is None or index == torch._C._cuda_getDevice()


def raw_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def new_empty(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """Takes sizes, strides and a type. Inductor's own allocator costs half of what `torch.empty` does."""
    inductors = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    return inductors or (lambda *form: torch.empty_strided(*form[:2], dtype=form[2], device=device))


def build_launcher(compiled: Any) -> None:
    """Triton 3.6 runs the C compiler at a signature's first launch, which would hold up every timing."""
    with suppress(Exception):  # it only saves time, and needs both the driver's library and that release
        from triton.backends.nvidia.driver import CudaLauncher

        CudaLauncher(compiled.src, compiled.metadata)


def is_descriptor(arg: object) -> bool:
    return hasattr(arg, "block_shape")


def _has_known_launcher(compiled: Any) -> bool:
    """Whether Triton's innermost launcher is the one that `_innermost` was written for."""
    import triton

    metadata = compiled.metadata
    return triton.__version__.startswith("3.6.") and not (
        metadata.global_scratch_size or metadata.profile_scratch_size
    )


def _innermost(compiled: Any) -> tuple[Callable[..., None], list[Any]]:
    """The C launcher, which takes descriptors already encoded, and its arguments that follow the stream."""
    launcher = compiled.run
    launch = launcher.launch
    if cells := getattr(launch, "__closure__", None):
        launch = cells[launch.__code__.co_freevars.index("launcher")].cell_contents
    return launch, [compiled.function, launcher.launch_cooperative_grid, launcher.launch_pdl, None, None]


def _tensor_map(descriptor: Any, metadata: Any) -> Any:
    from triton.backends.nvidia.driver import make_tensordesc_arg

    return make_tensordesc_arg(descriptor, metadata)[0]


class _Address(int):
    """Stands for a descriptor's tensor, which must not be kept alive."""

    def data_ptr(self) -> int:
        return int(self)


class _Descriptors(dict[int, Any]):
    """One argument's descriptor at each address. Torch's allocator hands out the same few again and again."""

    def __init__(self, descriptor: Any, finish: Callable[[Any], Any]) -> None:
        self._form, self._finish = _moved(descriptor, 0), finish

    def __missing__(self, address: int) -> Any:
        if len(self) >= _MOST_DESCRIPTORS:
            self.clear()
        self[address] = found = self._finish(_moved(self._form, address))
        return found


def _moved(descriptor: Any, address: int) -> Any:
    moved = copy.copy(descriptor)
    moved.base = _Address(address)
    return moved


class BareLaunch:
    """`numbers` maps the place of each tensor or descriptor in `args` to that of its address in `run`."""

    def __init__(self, compiled: Any, programs: int, args: Sequence[Any], numbers: Mapping[int, int]) -> None:
        formats = list(getattr(compiled.metadata, "tensordesc_meta", None) or ())
        encodes = _has_known_launcher(compiled) and len(formats) == sum(map(is_descriptor, args))
        launch, head = _innermost(compiled) if encodes else (compiled.run, [compiled.function])
        self._launch: Callable[..., None] = launch
        self._compiled = compiled  # Triton may unload a kernel that nothing holds
        # After the kernel's metadata come those of the launch and two hooks, which only profilers use.
        self._args = [programs, 1, 1, "stream", *head, compiled.packed_metadata, None, None, None]
        self._pointers: list[tuple[int, int]] = []
        self._descriptors: list[tuple[int, int, _Descriptors]] = []
        for place, arg in enumerate(args):
            slot = len(self._args)
            self._args.append(None if place in numbers else arg)
            if is_descriptor(arg) and encodes:
                finish = partial(_tensor_map, metadata=formats.pop(0))
                self._descriptors.append((slot, numbers[place], _Descriptors(arg, finish)))
                self._args += [*arg.shape, *arg.strides]
            elif is_descriptor(arg):
                self._descriptors.append((slot, numbers[place], _Descriptors(arg, lambda moved: moved)))
            elif place in numbers:
                self._pointers.append((slot, numbers[place]))

    def run(self, stream: int, addresses: Sequence[int]) -> None:
        args = self._args.copy()
        args[3] = stream
        for slot, number in self._pointers:
            args[slot] = addresses[number]
        for slot, number, descriptors in self._descriptors:
            args[slot] = descriptors[addresses[number]]
        self._launch(*args)
