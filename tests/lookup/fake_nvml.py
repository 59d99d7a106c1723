"""Stands in for the NVIDIA driver behind `pynvml`."""

from types import SimpleNamespace

import pynvml


def card(device, uuid="GPU-0000"):
    cores = device.sm_count * (64 if device.capability == 80 else 128)
    return SimpleNamespace(device=device, uuid=uuid, cores=cores, parent=None)


def slice_of(parent, device, uuid):
    return SimpleNamespace(device=device, uuid=uuid, parent=parent)


def install(monkeypatch, *handles):
    """With no handles, there is no driver."""
    cards = [handle for handle in handles if handle.parent is None]

    def first(found, error_code):
        if not found:
            raise pynvml.NVMLError(error_code)
        return found[0]

    missing = pynvml.NVML_ERROR_NOT_FOUND
    calls = {
        "nvmlInit": lambda: first(cards, pynvml.NVML_ERROR_LIBRARY_NOT_FOUND),
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580.0",
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": lambda index: first(cards[index:], missing),
        "nvmlDeviceGetHandleByUUID": lambda uuid: first([h for h in handles if h.uuid == uuid], missing),
        "nvmlDeviceGetUUID": lambda h: h.uuid,
        "nvmlDeviceGetName": lambda h: h.device.name,
        "nvmlDeviceIsMigDeviceHandle": lambda h: h.parent is not None,
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda h: h.parent,
        "nvmlDeviceGetCudaComputeCapability": lambda h: divmod(h.device.capability, 10),
        "nvmlDeviceGetAttributes": lambda h: SimpleNamespace(multiprocessorCount=h.device.sm_count),
        "nvmlDeviceGetNumGpuCores": lambda h: h.cores,
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
