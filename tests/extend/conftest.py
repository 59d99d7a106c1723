import pytest

import autotune
from autotune.tuner.backends import opening
from autotune_kernels.config import BF16
from autotune_kernels.registry import BUILT_IN
from fake_backend import FakeBackend, scattered
from lookup.samples import MEASURED


def favouring_others(config, m, mode):
    return 400.0 if config == BF16 else (200 if config.kernel in BUILT_IN else 5) + scattered(config)


@pytest.fixture
def tune(monkeypatch):
    """Tunes at M=16 on a fake H100, where any other package's kernel is by far the fastest."""

    def run(shapes="4096x4096", trials=24):
        backend = FakeBackend(favouring_others, triton=MEASURED.triton)
        monkeypatch.setattr(opening, "LocalBackend", lambda: backend)
        autotune.tune(shapes=shapes, m=[16], trials=trials)
        return {config.kernel for *_, config in backend.measured}

    return run
