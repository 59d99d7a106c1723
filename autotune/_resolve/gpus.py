"""Which GPU this process would use, found without opening a CUDA context."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from functools import cache
from typing import Any

from autotune_kernels.device import Device, device_of


def cuda_is_initialized() -> bool:
    # `torch` has no `cuda` yet while another thread is still importing it.
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda is not None and cuda.is_initialized()


def current_device() -> Device | None:
    """Torch's current device if torch has initialized CUDA, else the first visible one; None with no GPU."""
    if cuda_is_initialized():
        cuda = sys.modules["torch"].cuda
        return device_of(cuda.get_device_properties(cuda.current_device()))
    return next(iter(visible_devices()), None)


def all_alike() -> bool:
    """Whether `current_device` will always give the same answer."""
    return {*visible_devices()} <= {current_device()}


@cache
def visible_devices() -> tuple[Device, ...]:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return ()
    found = []
    try:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = map(str, range(pynvml.nvmlDeviceGetCount())) if visible is None else visible.split(",")
        for name in names:
            found.append(_describe(pynvml, _handle(pynvml, name.strip())))
    except (pynvml.NVMLError, LookupError):
        pass  # as CUDA does, stop at the first entry that names no GPU
    finally:
        pynvml.nvmlShutdown()
    return tuple(found)


def _handle(nvml: Any, name: str) -> Any:
    if name.isdecimal():
        return nvml.nvmlDeviceGetHandleByIndex(int(name))
    if name.startswith("MIG-"):
        return nvml.nvmlDeviceGetHandleByUUID(name)
    handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    # CUDA takes any unique start of a UUID.
    return [h for h in handles if name and nvml.nvmlDeviceGetUUID(h).startswith(name)].pop()


def _describe(nvml: Any, handle: Any) -> Device:
    is_slice = nvml.nvmlDeviceIsMigDeviceHandle(handle)
    card = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle) if is_slice else handle
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(card)
    capability = major * 10 + minor
    if is_slice:
        sm_count = nvml.nvmlDeviceGetAttributes(handle).multiprocessorCount
    else:
        # NVML counts cores, not SMs. An SM has had 128 since compute capability 8.6, and 64 just before.
        sm_count = nvml.nvmlDeviceGetNumGpuCores(handle) // (128 if capability >= 86 else 64)
    return Device(nvml.nvmlDeviceGetName(handle), capability, sm_count)


def driver_version() -> str:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return "unknown"
    try:
        return str(pynvml.nvmlSystemGetDriverVersion())
    finally:
        pynvml.nvmlShutdown()


def processes_on(uuid: str) -> list[int]:
    """The processes that compute on the GPU or MIG slice with this bare UUID; none if NVML will not say."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return []
    try:
        for prefix in ("GPU-", "MIG-"):
            with suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByUUID(prefix + uuid)
                return [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]
        return []
    finally:
        pynvml.nvmlShutdown()
