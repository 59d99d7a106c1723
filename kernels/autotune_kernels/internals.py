"""Every use of a private part of torch or Triton, so that a new release of either is checked in one file.

It imports without Triton, which only the functions that need it load.
"""

from __future__ import annotations

import copy
import random
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import GetAttrKey, register_pytree_node

from autotune_kernels.device import Device

# Nothing here decides a binary or its launch options, so editing it leaves stored times fresh.
AFFECTS_KERNEL_HASH = False

# Torch: tensors, devices and streams


write_count: Callable[[Tensor], int] = attrgetter("_version")
"""How often a tensor was written in place. It raises RuntimeError for one made in inference mode."""


def has_values(tensor: Tensor) -> bool:
    """False for the meta and fake tensors that tracers and shape checks run a model on."""
    return not (tensor.is_meta or is_fake(tensor))


def is_current(device: torch.device) -> bool:
    """Whether kernels can be launched on a tensor's device without switching to it."""
    # Only a GPU has an index. Testing `device.type` instead would build a string on every call.
    return (index := device.index) is None or index == torch._C._cuda_getDevice()


def raw_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def new_empty(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """An allocator that takes sizes, strides and a dtype. Inductor's takes half the time of `torch.empty`."""
    inductors = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    return inductors or (lambda *form: torch.empty_strided(*form[:2], dtype=form[2], device=device))


class TorchWork(TorchDispatchMode):
    """A context that notes whether torch reads or writes any tensor's values in this thread.

    Unlike `write_count`, it works in inference mode. Views and uninitialized allocations do not count.
    """

    _ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func.is_view or func.overloadpacket.__name__ in self._ALLOCATIONS):
            self.seen = True
        return func(*args, **(kwargs or {}))


def register_container(kind: type, name: str, tensors: Sequence[str], constants: Sequence[str]) -> None:
    """Lets an exported program take and return `kind(*tensors, *constants)`, given those attributes' names.

    A saved program stores `name`, and the constants as JSON.
    """

    def flatten(value: object) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(value, key) for key in tensors], tuple(getattr(value, key) for key in constants)

    def flatten_with_keys(value: object) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        children, context = flatten(value)
        return list(zip(map(GetAttrKey, tensors), children, strict=True)), context

    register_pytree_node(
        kind,
        flatten,
        lambda children, context: kind(*children, *context),
        serialized_type_name=name,
        to_dumpable_context=list,
        from_dumpable_context=tuple,
        flatten_with_keys_fn=flatten_with_keys,
    )


# Torch: modules


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_global_hooks() -> bool:
    """Whether some hook is registered for the calls of all modules."""
    return bool(_global_forward_hooks or _global_forward_pre_hooks)


def set_global_hook(key: int, hook: Callable[..., None] | None) -> None:
    """Like `register_module_forward_hook`, but under a key of the caller's. None removes the hook."""
    if hook is None:
        _global_forward_hooks.pop(key, None)
    else:
        _global_forward_hooks[key] = hook


def children_of(module: nn.Module) -> dict[str, Any]:
    """The module's own dict of children, which reflects later replacements."""
    return module._modules


def tensors_of(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own parameters and buffers under every name, whatever methods its class overrides."""
    return {**module._parameters, **module._buffers}


def with_children(module: nn.Module, children: dict[str, Any]) -> nn.Module:
    """A shallow copy of the module that has these children instead."""
    twin = copy.copy(module)
    twin._modules = children
    return twin


def with_tensors(
    module: nn.Module, parameter: Callable[[Tensor], nn.Parameter], buffer: Callable[[Tensor], Tensor]
) -> nn.Module:
    """A shallow copy of the module whose own parameters and buffers are mapped through these functions."""
    twin = copy.copy(module)
    twin._parameters = {name: None if t is None else parameter(t) for name, t in module._parameters.items()}
    twin._buffers = {name: None if t is None else buffer(t) for name, t in module._buffers.items()}
    return twin


# Triton: compiling


class _CompileOnlyDriver:
    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self) -> str:
        # Triton caches a kernel's target and binaries by device, so each target needs its own device name.
        return f"sm{self._capability}"

    def get_current_stream(self, device: object = None) -> int:
        return 0


def compile_only_for(gpu: Device) -> None:
    """Makes Triton compile for `gpu`, which need not be present. This process can then launch nothing."""
    import triton

    triton.runtime.driver.set_active(_CompileOnlyDriver(gpu.capability))


def build_launcher(compiled: Any) -> None:
    """Builds a kernel's C launcher now. Triton 3.6 would run the C compiler at its first launch."""
    with suppress(Exception):  # this only saves time, and fails without libcuda or on another Triton
        from triton.backends.nvidia.driver import CudaLauncher

        CudaLauncher(compiled.src, compiled.metadata)


def shared_memory_bytes(compiled: Any) -> int:
    return int(compiled.metadata.shared)


def constexpr_positions(kernel: Any) -> set[int]:
    """Empty in Triton's interpreter, which compiles nothing in."""
    return {param.num for param in getattr(kernel, "params", ()) if param.is_constexpr}


def default_arguments(kernel: Any) -> dict[str, Any]:
    """Empty in Triton's interpreter, which fills them in itself."""
    return {param.name: param.default for param in getattr(kernel, "params", ()) if param.has_default}


def compute_cache_keys(namespace: Mapping[str, object]) -> None:
    """Call this with `globals()` at the end of any module whose device functions several kernels use.

    On Triton 3.6 a kernel's cache key depends on whether the keys of the functions that it calls were
    computed earlier. Two processes that compile kernels in different orders would then miss each other's
    cached binaries.
    """
    for value in namespace.values():
        getattr(value, "cache_key", None)


# Triton: launching


def is_descriptor(arg: object) -> bool:
    """Whether a kernel's argument is a TMA descriptor, of Triton's class or of Gluon's."""
    return hasattr(arg, "block_shape")


def _has_known_launcher(compiled: Any) -> bool:
    """Whether Triton's C launcher takes its arguments as `_c_launcher` expects."""
    import triton

    metadata = compiled.metadata
    return triton.__version__.startswith("3.6.") and not (
        metadata.global_scratch_size or metadata.profile_scratch_size
    )


def _c_launcher(compiled: Any) -> tuple[Callable[..., None], list[Any]]:
    """The C launcher, which takes descriptors already encoded, and its arguments that follow the stream."""
    launcher = compiled.run
    launch = launcher.launch
    if closure := getattr(launch, "__closure__", None):
        launch = closure[launch.__code__.co_freevars.index("launcher")].cell_contents
    return launch, [compiled.function, launcher.launch_cooperative_grid, launcher.launch_pdl, None, None]


def _tensor_map(descriptor: Any, metadata: Any) -> Any:
    from triton.backends.nvidia.driver import make_tensordesc_arg

    return make_tensordesc_arg(descriptor, metadata)[0]


class _Address(int):
    """Takes the place of a descriptor's tensor, so that a cached descriptor keeps no memory alive."""

    def data_ptr(self) -> int:
        return int(self)


def _at_address(descriptor: Any, address: int) -> Any:
    moved = copy.copy(descriptor)
    moved.base = _Address(address)
    return moved


MAX_DESCRIPTORS = 16384
"""How many descriptors are cached in the whole process: a few MB."""

_descriptor_tables: weakref.WeakValueDictionary[Hashable, _Descriptors] = weakref.WeakValueDictionary()
_descriptor_slots: list[tuple[weakref.ref[_Descriptors], int]] = []
_random = random.Random(0)


class _Descriptors(dict[int, Any]):
    """One kernel argument's descriptors, by address. Torch's allocator reuses the same few addresses."""

    def __init__(self, descriptor: Any, encode: Callable[[Any], Any] | None) -> None:
        self._template, self._encode = _at_address(descriptor, 0), encode

    def __missing__(self, address: int) -> Any:
        descriptor = _at_address(self._template, address)
        if self._encode is not None:
            descriptor = self._encode(descriptor)
        if len(_descriptor_slots) < MAX_DESCRIPTORS:
            _descriptor_slots.append((weakref.ref(self), address))
        else:
            # A model visits its weights in a cycle, so evicting the oldest would drop the one needed next.
            slot = _random.randrange(MAX_DESCRIPTORS)
            owner, evicted = _descriptor_slots[slot]
            _descriptor_slots[slot] = weakref.ref(self), address
            if (table := owner()) is not None:
                table.pop(evicted, None)
        self[address] = descriptor
        return descriptor


def _descriptors_for(compiled: Any, position: int, arg: Any, encode: Any) -> _Descriptors:
    """Launches that differ only in M share the descriptors of their weights, which do not depend on it."""
    # The dtype and layout are compiled in, so the kernel and the position stand for them.
    sizes = tuple(arg.shape), tuple(arg.strides), tuple(arg.block_shape)
    key = compiled, position, sizes, getattr(arg, "padding", None), encode is None
    return _descriptor_tables.setdefault(key, _Descriptors(arg, encode))


class BoundLaunch:
    """One launch of a compiled kernel, with every argument bound except the stream and the addresses.

    `sources[i]` is the index, in the `addresses` that `run` takes, of the tensor or descriptor `args[i]`.
    """

    def __init__(self, compiled: Any, programs: int, args: Sequence[Any], sources: Mapping[int, int]) -> None:
        formats = list(getattr(compiled.metadata, "tensordesc_meta", None) or ())
        encodes = _has_known_launcher(compiled) and len(formats) == sum(map(is_descriptor, args))
        launch, head = _c_launcher(compiled) if encodes else (compiled.run, [compiled.function])
        self._launch: Callable[..., None] = launch
        self._compiled = compiled  # Triton may unload a kernel that nothing refers to
        # The three Nones are the launch metadata and the two launch hooks, which only profilers use.
        self._args = [programs, 1, 1, "stream", *head, compiled.packed_metadata, None, None, None]
        self._pointers: list[tuple[int, int]] = []
        self._descriptors: list[tuple[int, int, _Descriptors]] = []
        for position, arg in enumerate(args):
            slot = len(self._args)
            self._args.append(None if position in sources else arg)
            if is_descriptor(arg):
                encode = partial(_tensor_map, metadata=formats.pop(0)) if encodes else None
                table = _descriptors_for(compiled, position, arg, encode)
                self._descriptors.append((slot, sources[position], table))
                if encodes:
                    self._args += [*arg.shape, *arg.strides]
            elif position in sources:
                self._pointers.append((slot, sources[position]))

    def run(self, stream: int, addresses: Sequence[int]) -> None:
        args = self._args.copy()
        args[3] = stream
        for slot, source in self._pointers:
            args[slot] = addresses[source]
        for slot, source, descriptors in self._descriptors:
            args[slot] = descriptors[addresses[source]]
        self._launch(*args)
