import pytest
import torch

from layers.fake_gpu import FakeGpu, forget_kernels


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def gpu(monkeypatch, tmp_path_factory):
    """Makes the CPU pass for an H100, whose kernels are the torch reference."""
    fake = FakeGpu(monkeypatch, tmp_path_factory.mktemp("winners") / "table.json")
    fake.install()
    yield fake
    forget_kernels()
