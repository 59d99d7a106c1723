"""Every use of a private part of torch or Triton, so that a new release of either is checked in one file.

It imports without Triton, which only the functions that need it load. So it can hold no device code, and the
one private call that kernels make is in `gpu/versions.py`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from types import BuiltinFunctionType, CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import GetAttrKey, register_pytree_node

from autotune_kernels.device import Device
from autotune_kernels.triton_releases import has_cheap_launch, minor_release

# Nothing here decides a binary or its launch options, so editing it leaves stored times fresh.
AFFECTS_KERNEL_HASH = False

# Torch: tensors, devices and streams


write_count: Callable[[Tensor], int] = attrgetter("_version")
"""How often a tensor was written in place. It raises RuntimeError for one made in inference mode."""


wrapper_tensor: Callable[..., Any] = Tensor._make_wrapper_subclass
"""Makes an instance of a tensor subclass that has sizes and strides, but no memory of its own."""

arguments_of: Callable[[Any], Sequence[Any]] = attrgetter("_schema.arguments")
"""An ATen op's arguments, each with its `name` and `alias_info`."""


def has_values(tensor: Tensor) -> bool:
    """False for the meta and fake tensors that tracers and shape checks run a model on."""
    return not (tensor.is_meta or is_fake(tensor))


def is_current(device: torch.device) -> bool:
    """Whether kernels can be launched on a tensor's device without switching to it."""
    # Only a GPU has an index. Testing `device.type` instead would build a string on every call.
    return (index := device.index) is None or index == torch._C._cuda_getDevice()


def raw_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


def is_capturing(index: int | None) -> bool:
    """Whether a CUDA graph is being captured, for a call on the device that has this index.

    Asking the driver takes a microsecond or two, so it is not asked about the default stream. That one has
    the handle 0, and cannot be captured.
    """
    if index is not None and not raw_stream(index):
        return False
    return torch.cuda.is_current_stream_capturing()


def new_empty(device: torch.device) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """An allocator that takes sizes, strides and a dtype. Inductor's takes half the time of `torch.empty`."""
    inductors = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    return inductors or (lambda *form: torch.empty_strided(*form[:2], dtype=form[2], device=device))


_PLAIN_DISPATCH = {
    torch._C.DispatchKeySet(backend).add(autograd).raw_repr()
    for backend, autograd in (
        (torch._C.DispatchKey.CPU, torch._C.DispatchKey.AutogradCPU),
        (torch._C.DispatchKey.CUDA, torch._C.DispatchKey.AutogradCUDA),
    )
}


def only_autograd_and_backend(keys: Any) -> bool:
    """Whether an op's dispatch keys are those of ordinary tensors, with no tracer, mode or subclass."""
    return keys.raw_repr() in _PLAIN_DISPATCH


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo then never compiles it or what it calls. Unlike `torch.compiler.disable`, this adds no call."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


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


LaunchFunction = Callable[[int, int, Sequence[Any]], None]
"""Launches one kernel, given the number of programs, the stream and the kernel's arguments."""


class CLauncher(NamedTuple):
    """A kernel's C launcher, without the Python that Triton runs before it on every launch."""

    launch: LaunchFunction
    encoders: Mapping[int, Callable[[Any], list[Any]]]
    """For each descriptor's position, what gives the arguments that replace it: a tensor map, then sizes."""


def c_launcher(compiled: Any, args: Sequence[Any]) -> CLauncher | None:
    """None unless it is seen to get what Triton's ordinary launch with `args` would give it.

    The version alone does not settle that: a build from source bears the number of a release that it may
    differ from, and a profiler may have replaced the launcher.
    """
    import triton

    if not has_cheap_launch(triton.__version__):
        return None
    try:
        return _checked_c_launcher(compiled, args, minor_release(triton.__version__))
    except (AttributeError, ImportError, LookupError, TypeError, ValueError):  # laid out in another way
        return None


def _checked_c_launcher(compiled: Any, args: Sequence[Any], release: tuple[int, int]) -> CLauncher | None:
    from triton.backends.nvidia.driver import CudaLauncher, make_tensordesc_arg

    launcher = compiled.run
    if type(launcher) is not CudaLauncher or _adds_arguments(launcher):
        return None
    unused = (None,) if release >= (3, 8) else ()

    def encode(form: Any, descriptor: Any) -> list[Any]:
        return list(make_tensordesc_arg(descriptor, form, *unused))

    # Where the GPU has no TMA, descriptors have no formats and this raises.
    formats = getattr(compiled.metadata, "tensordesc_meta", None) or ()
    positions = [position for position, arg in enumerate(args) if is_descriptor(arg)]
    encoders = {position: partial(encode, form) for position, form in zip(positions, formats, strict=True)}
    encoded = [part for i, arg in enumerate(args) for part in (encoders[i](arg) if i in encoders else [arg])]

    seen: list[tuple[Any, ...]] = []

    def spy(*given: Any) -> None:
        seen.append(given)

    spied = copy.copy(launcher)
    c_function, spied.launch = _swap_c_function(launcher.launch, spy)
    if not isinstance(c_function, BuiltinFunctionType):
        return None
    bind = _bind_own_launcher if release == (3, 6) else _bind_shared_launcher
    # An empty grid comes first: it runs nothing, should Triton reach the driver by a way round the spy.
    for programs, stream in ((0, 0), (7, 11)):
        seen.clear()
        spied(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *args)
        bind(spy, compiled)(programs, stream, encoded)
        if len(seen) != 2 or not _same_arguments(*seen):
            return None
    return CLauncher(bind(c_function, compiled), encoders)


def _adds_arguments(launcher: Any) -> bool:
    """Whether each launch needs scratch memory from Triton, or the state of its race detector."""
    has_scratch = launcher.global_scratch_size or launcher.profile_scratch_size
    return bool(has_scratch or getattr(launcher, "gsan_enabled", False))


def _swap_c_function(launch: Any, other: Callable[..., None]) -> tuple[Any, Callable[..., None]]:
    """The C function that `launch` ends in, and a twin of `launch` that ends in `other`."""
    if not isinstance(launch, FunctionType):  # only a kernel with descriptors has a wrapper
        return launch, other
    cells = list(launch.__closure__ or ())
    index = launch.__code__.co_freevars.index("launcher")
    c_function, cells[index] = cells[index].cell_contents, CellType(other)
    return c_function, FunctionType(launch.__code__, launch.__globals__, closure=tuple(cells))


def _same_arguments(a: Any, b: Any) -> bool:
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(map(_same_arguments, a, b))
    if type(a) is not type(b):
        return False
    # Python cannot read a tensor map.
    return a is b or type(a).__name__ == "PyCUtensorMap" or (isinstance(a, int) and a == b)


# Each None below is scratch memory, or a launch hook or its metadata, which only profilers use. The arguments
# are spelled out because unpacking a tuple of them is slower.


def _bind_own_launcher(c_function: Callable[..., None], compiled: Any) -> LaunchFunction:
    """Triton 3.6 builds a C function for each signature, which takes the kernel's arguments one by one."""
    function, metadata, launcher = compiled.function, compiled.packed_metadata, compiled.run
    cooperative, pdl = launcher.launch_cooperative_grid, launcher.launch_pdl
    return lambda programs, stream, args: c_function(
        programs, 1, 1, stream, function, cooperative, pdl, None, None, metadata, None, None, None, *args
    )


def _bind_shared_launcher(c_function: Callable[..., None], compiled: Any) -> LaunchFunction:
    """Since 3.7 one C function serves every kernel. It takes their signature, and their arguments as one."""
    function, metadata, launcher = compiled.function, compiled.packed_metadata, compiled.run
    cooperative, pdl = launcher.launch_cooperative_grid, launcher.launch_pdl
    annotations, signature = launcher.arg_annotations, launcher.kernel_signature
    return lambda programs, stream, args: c_function(
        programs, 1, 1, stream, function, cooperative, pdl, metadata, None, None, None, None, None,
        annotations, signature, args,
    )  # fmt: skip
