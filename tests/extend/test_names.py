"""The names in `autotune.extend`."""

import pytest
import torch

import autotune
from autotune_kernels.fingerprint.modules import EXEMPT, Definition, Path, SourceTree
from docs.manual import PAGES


@pytest.mark.parametrize("name", autotune.extend.__all__)
def test_each_is_in_the_manual_and_the_hash_finds_what_python_finds(name):
    assert f"`{name}" in PAGES["docs/extending.md"]
    target, _ = SourceTree({"autotune", "autotune_kernels"}).resolve(Path("autotune.extend", (name,)))
    found = getattr(autotune.extend, name)
    assert target == (EXEMPT if name == "scratch" else Definition(found.__module__, found.__name__))


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'Kernel'"):
        _ = autotune.extend.Kernel


class Kernel:
    """Notes what it is compiled for."""

    arg_names = ("x_ptr", "M", "BLOCK")

    def __init__(self):
        self.compiled_for = []

    def warmup(self, x, m, grid, **keywords):
        assert "PDL" not in keywords
        self.compiled_for.append(m)
        return m


def test_the_launcher_compiles_again_where_triton_would_specialize_differently():
    launch = autotune.extend.Launcher(kernel := Kernel(), BLOCK=64)
    for m in (1, 16, 32, 5, 7, 1, 2**31):
        launch(1, torch.empty(1, device="meta"), m)
    assert kernel.compiled_for == [1, 16, 5, 2**31]


def test_the_launcher_passes_the_defaults_of_arguments_that_are_left_out():
    triton = pytest.importorskip("triton")

    def function(x_ptr, shift=3, N: "tl.constexpr" = 8, BLOCK: "tl.constexpr" = 16): ...  # noqa: F821

    launched, kernel, x = [], triton.runtime.JITFunction(function), torch.empty(1)
    kernel.warmup = lambda *args, **keywords: {(1, 1, 1): lambda x, *rest: launched.append(rest)}
    launch = autotune.extend.Launcher(kernel, N=32)
    launch(1, x)
    launch(1, x, 5)
    assert launched == [(3, 32, 16), (5, 32, 16)]
