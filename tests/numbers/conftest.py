import pytest
import torch

import rig
from autotune.runtime import dispatch, experts_dispatch, producers
from autotune_kernels.device import Device

if rig.INTERPRETED:
    import interpreter

    interpreter.mend()


@pytest.fixture(autouse=True)
def _kernels(monkeypatch):
    torch.manual_seed(0)
    if rig.INTERPRETED:
        # The interpreter runs TMA, but not the PTX of a dependent launch.
        monkeypatch.setattr(Device, "has_dependent_launch", False)
        for module in (dispatch, experts_dispatch, producers):
            monkeypatch.setattr(module, "gpu_of", lambda device: rig.DEVICE)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


@pytest.fixture
def poisoned_scratch(monkeypatch):
    """Memory that a kernel reads before any has written it holds NaN, or an index far out of range."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*arguments, **keywords):
        tensor = new_empty(*arguments, **keywords)
        tensor.view(torch.uint8).fill_(0xFF if tensor.is_floating_point() else 0x7F)
        return tensor

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
