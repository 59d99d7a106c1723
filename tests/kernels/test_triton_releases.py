"""Which releases of Triton have the cheap launch."""

import subprocess
import sys

import pytest

from autotune_kernels.triton_releases import has_cheap_launch


@pytest.mark.parametrize("version", ["3.6.0", "3.7.0", "3.7.1", "3.8.0+git1a2b3c4", "3.9.0", "3.9"])
def test_a_known_release_has_the_cheap_launch(version):
    assert has_cheap_launch(version)


@pytest.mark.parametrize("version", ["3.5.1", "3.10.0", "3.60.0", "13.6.0", "4.6.0", "3", "", "unknown"])
def test_any_other_has_not(version):
    assert not has_cheap_launch(version)


def test_asking_loads_neither_torch_nor_triton():
    code = "import sys, autotune_kernels.triton_releases; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "triton"} & set(loaded)
