"""Other packages' kernels through `Linear`: the example's numbers, and device code that does not import."""

import pytest
import torch

import autotune
from autotune_db.records import Pick
from autotune_kernels import reference
from autotune_kernels.config import Config
from autotune_kernels.plans import make_plan
from autotune_kernels.problem import Problem
from lookup.samples import pick, store, winner
from rig import DEVICE, WHERE, Layer, needs_kernels, randn, worst_row_error

pytestmark = needs_kernels

CONFIG = Config.of("example", block_m=16, block_n=32, stages=3)


@pytest.mark.parametrize(
    "problem",
    [
        Problem(64, 256),
        Problem(37, 200, bias=True),
        Problem(1, 1, "tensorwise", dtype="float16", bias=True),
        Problem(48, 130, "tensorwise", static=True),
    ],
)
def test_the_example_is_right(example, problem):
    layer = Layer(problem, CONFIG)
    for m in (1, 16, 35, 35):
        x = layer.input(m)
        layer.assert_right(layer(x), x)


def test_the_example_takes_quantized_input(example):
    layer = Layer(Problem(37, 200, bias=True), CONFIG)
    x = reference.quantize_input(layer.input(19), "token")
    y = torch.empty(19, 37, dtype=layer.dtype, device=WHERE)
    make_plan(CONFIG, layer.problem, DEVICE)(x, layer.weight, layer.bias, y)
    layer.assert_right(y, x)


def test_a_kernel_that_lets_triton_specialize_m_is_right_at_every_m(example):
    kernel = example.folder / "own_kernel/kernel.py"
    assert '(do_not_specialize=["M"])' in kernel.read_text()
    kernel.write_text(kernel.read_text().replace('(do_not_specialize=["M"])', ""))
    layer = Layer(Problem(80, 256), CONFIG)
    for m in (1, 16, 35):
        x = layer.input(m)
        layer.assert_right(layer(x), x)


def test_the_runner_up_runs_after_one_warning_if_the_device_code_does_not_import(site):
    site.install(kernel="raise SystemExit('no such library')")
    sizes, best = (32, 48, 64), Pick("other", {"block_m": 16, "stages": 2}, "0" * 16, 5.0)
    runner_up = pick(problem=Problem(64, 128), device=DEVICE, portable=True)
    store(*(winner(n=n, k=128, device=DEVICE, best=best, runner_up=runner_up) for n in sizes))
    autotune.reload()
    linears = [torch.nn.Linear(128, n, device=WHERE, dtype=torch.bfloat16) for n in sizes]
    layers = [autotune.Linear.from_linear(linear, mode="graph") for linear in linears]
    x = randn(16, 128)
    with pytest.warns(autotune.AutotuneWarning, match="their-kernels 1.2.*no such library") as caught:
        for layer, linear in zip(layers, linears, strict=True):
            assert worst_row_error(layer(x), linear(x)) < 0.1
    assert [warning.category for warning in caught].count(autotune.AutotuneWarning) == 1
