"""How `bench` finds and calls the optional baselines, with stand-ins for their packages."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from autotune._errors import AutotuneWarning
from autotune.benchmark import baselines
from autotune.benchmark.compare import _works
from autotune_kernels.problem import Problem
from autotune_kernels.reference import FP8, dequantize_weight, quantize_weight

PEERS = ("vllm._custom_ops", "deep_gemm", "vllm.third_party.deep_gemm", "flashinfer.gemm")


@pytest.fixture(autouse=True)
def _an_h100_with_no_peers(monkeypatch):
    for name in PEERS:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(baselines, "_vllm_ops", lambda: None)
    monkeypatch.setattr(baselines, "_quantizers", lambda problem, scale: [baselines._by_group])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    for finder in (finders := (baselines._deep_gemm, baselines._flashinfer)):
        finder.cache_clear()
    yield
    for finder in finders:
        finder.cache_clear()


def race(n=256, k=256, recipe="blockwise"):
    """The baselines of a layer with two different weights, and what each weight should give."""
    x, *weights = (torch.randn(rows, k, dtype=torch.bfloat16) for rows in (4, n, n))
    fp8 = [quantize_weight(weight, recipe) for weight in weights]
    return baselines.baselines(Problem(n, k, recipe), x, weights, fp8), [x @ weight.t() for weight in weights]


def fp8_blockscale_gemm_sm90(input, weight, input_scale=None, weight_scale=None, out=None, out_dtype=None):
    if len(weight) % 64:
        raise ValueError("N must be a multiple of 64")
    assert (input.dtype, weight.dtype, input_scale) == (torch.bfloat16, FP8, None)
    dense = dequantize_weight(baselines.Weight(weight, weight_scale), weight.shape[1])
    return (input.float() @ dense.t()).to(out_dtype)


def install_flashinfer(monkeypatch, gemm=fp8_blockscale_gemm_sm90):
    monkeypatch.setitem(sys.modules, "flashinfer.gemm", SimpleNamespace(fp8_blockscale_gemm_sm90=gemm))


def test_with_no_peers_only_torchs_baselines_run():
    assert list(race()[0]) == ["bf16", "scaled_mm"]


@pytest.mark.parametrize("name", ["deep_gemm", "vllm.third_party.deep_gemm"])
def test_deepgemm_has_its_dependent_launch_on_before_it_runs(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, module := Mock(spec=["set_pdl", "fp8_gemm_nt"]))
    race()[0]["deepgemm"][0](0)
    assert [call[0] for call in module.mock_calls] == ["set_pdl", "fp8_gemm_nt"]
    module.set_pdl.assert_called_once_with(True)


def test_a_deepgemm_that_has_no_dependent_launch_still_runs(monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", module := Mock(spec=["fp8_gemm_nt"]))
    race()[0]["deepgemm"][0](0)
    module.fp8_gemm_nt.assert_called_once()


def test_flashinfer_gets_the_16_bit_input_and_each_copy_of_the_weight(monkeypatch):
    install_flashinfer(monkeypatch)
    found, wanted = race()
    (call,) = found["flashinfer"]
    assert _works(call, wanted[0], refusable=False)
    assert _works(lambda _: call(1), wanted[1], refusable=False)


def test_a_shape_that_flashinfer_refuses_keeps_its_column_and_gets_no_time(monkeypatch):
    install_flashinfer(monkeypatch)
    found, wanted = race(n=200)
    assert not _works(found["flashinfer"][0], wanted[0], refusable=True)


def test_flashinfer_is_only_for_blockwise_layers_on_hopper(monkeypatch):
    install_flashinfer(monkeypatch, gemm := Mock())
    assert "flashinfer" not in race(recipe="rowwise")[0]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    assert "flashinfer" not in race()[0]
    gemm.assert_not_called()


def test_a_flashinfer_from_before_that_kernel_is_left_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer.gemm", SimpleNamespace())
    assert "flashinfer" not in race()[0]


@pytest.mark.parametrize("error", [FileNotFoundError("no ninja"), RuntimeError("no ninja\nand a long log")])
def test_a_flashinfer_that_cannot_be_built_is_tried_once_and_named(monkeypatch, error):
    install_flashinfer(monkeypatch, gemm := Mock(side_effect=error))
    with pytest.warns(AutotuneWarning, match=r"flashinfer.* does not work here \(\w+: no ninja\)$"):
        assert "flashinfer" not in race()[0] | race()[0]
    gemm.assert_called_once()


def test_a_peer_that_fails_on_import_is_named_and_the_next_copy_is_used(monkeypatch, tmp_path):
    (tmp_path / "deep_gemm.py").write_text("raise AssertionError")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "deep_gemm")
    monkeypatch.setitem(sys.modules, "vllm.third_party.deep_gemm", Mock())
    with pytest.warns(AutotuneWarning, match=r"deep_gemm is installed .* \(AssertionError\)"):
        assert "deepgemm" in race()[0]
