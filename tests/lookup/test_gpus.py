"""Which GPU a lookup means when it names none."""

import sys
from types import SimpleNamespace

import pytest

import autotune
from autotune._resolve.gpus import visible_devices
from autotune_kernels.device import Device
from lookup import fake_nvml
from lookup.samples import H100, H200, K, N, store, winner

A100 = Device("NVIDIA A100-SXM4-80GB", 80, 108)
SLICE = Device("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 90, 60)


@pytest.fixture(autouse=True)
def _mixed_machine(monkeypatch):
    h100 = fake_nvml.card(H100, "GPU-aaaa")
    others = fake_nvml.card(H200, "GPU-bbbb"), fake_nvml.card(A100, "GPU-cccc")
    fake_nvml.install(monkeypatch, h100, *others, fake_nvml.slice_of(h100, SLICE, "MIG-dddd"))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace())  # as while another thread imports it


def torch_using(device):
    """A torch whose current device is this one. With None, any call that would open a context fails."""
    if device is None:
        return SimpleNamespace(cuda=SimpleNamespace(is_initialized=lambda: False))
    major, minor = divmod(device.capability, 10)
    properties = SimpleNamespace(
        name=device.name, major=major, minor=minor, multi_processor_count=device.sm_count
    )
    cuda = SimpleNamespace(
        is_initialized=lambda: True, current_device=lambda: 1, get_device_properties={1: properties}.get
    )
    return SimpleNamespace(cuda=cuda)


@pytest.mark.parametrize(
    ("visible", "devices"),
    [
        (None, (H100, H200, A100)),
        ("2, 0", (A100, H100)),
        ("GPU-bb", (H200,)),
        ("MIG-dddd", (SLICE,)),
        ("1,7,0", (H200,)),
        ("", ()),
        ("-1", ()),
        ("GPU-eeee", ()),
    ],
)
def test_visible_devices_are_those_that_cuda_would_see(monkeypatch, visible, devices):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert visible_devices() == devices


def test_lookup_follows_torchs_device_once_there_is_one(monkeypatch):
    store(winner(1.0, device=H100), winner(2.0, device=H200))
    times = [autotune.lookup(16, N, K).time_us]
    for device in (None, H200, H100):
        monkeypatch.setitem(sys.modules, "torch", torch_using(device))
        times.append(autotune.lookup(16, N, K).time_us)
    assert times == [1.0, 1.0, 2.0, 1.0]


def test_reload_sees_a_change_of_visible_devices(monkeypatch):
    store(winner(1.0, device=H100), winner(2.0, device=H200))
    for visible, time_us in [("0", 1.0), ("1", 2.0)]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        autotune.reload()
        assert autotune.lookup(16, N, K).time_us == time_us


def test_with_no_driver_the_answer_is_bf16(monkeypatch):
    store(winner())
    fake_nvml.install(monkeypatch)
    choice = autotune.lookup(16, N, K)
    assert (choice.precision, choice.source, choice.reason) == ("bf16", "default", "no known GPU")
