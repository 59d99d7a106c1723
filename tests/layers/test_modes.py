"""What `Linear` compiles and launches, eagerly and in a capture, as far as a stand-in GPU shows it."""

import ast
from pathlib import Path

import pytest
import torch

import autotune_kernels.gpu
from autotune import Linear, ops
from autotune_kernels.device import Device
from autotune_kernels.gpu.quantize import VARYING
from autotune_kernels.internals import is_capturing
from autotune_kernels.registry import FAMILIES
from layers.tiny import error, linear, rows


def test_an_untuned_capture_is_one_launch_and_waits_for_nothing(gpu, monkeypatch):
    source, x = linear(64, 128), rows(777)
    layer = Linear.from_linear(source, fallback=False)
    monkeypatch.setattr(Linear, "_finish_update", lambda self: pytest.fail("it synchronized"))
    gpu.capturing = True
    assert error(layer(x), source(x)) < 0.05
    assert gpu.launched == [(64, 128, False)]


@pytest.mark.parametrize("prepare", [lambda x: x, ops.quantize], ids=["plain", "quantized"])
def test_after_an_eager_warm_up_no_m_compiles_in_either_mode(gpu, prepare):
    gpu.tune((64, 128), modes=["graph"])
    gpu.tune((64, 128), one=50.0, few=50.0, modes=["eager"])
    layer, x = Linear.from_linear(linear(64, 128)), rows(4096)
    for m in (1, 2, 17):
        layer(prepare(x[:m]))
    gpu.broken = lambda problem: pytest.fail("it compiled")
    for gpu.capturing in (False, True):
        for m in (1, 3, 16, 17, 32, 100, 4096):
            gpu.launched.clear()
            layer(prepare(x[:m]))
            assert len(gpu.launched) == (gpu.capturing or m > 16 or prepare is ops.quantize)


def test_no_kernel_is_specialized_on_m():
    """Triton would compile in an M of 1, or a multiple of 16, and a launcher keeps its first kernel."""
    nodes = [
        node
        for path in Path(autotune_kernels.gpu.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
    ]
    launched = {
        ast.unparse(node.args[0])
        for node in nodes
        # The Hopper families hand their kernel to a base class, which makes the launcher.
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in ("Launcher", "super().__init__")
        and node.args
    }
    kernels = [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name in launched]
    assert {"tiled", "hopper", "hopper_precise", "quantize_rows"} <= {kernel.name for kernel in kernels}
    for kernel in kernels:
        [jit] = kernel.decorator_list
        exempt = [word.value for word in getattr(jit, "keywords", ()) if word.arg == "do_not_specialize"]
        names = eval(ast.unparse(exempt[0]), {"VARYING": VARYING}) if exempt else ()
        integers = [
            parameter.arg
            for parameter in kernel.args.args
            if parameter.arg.islower() and not parameter.arg.endswith(("_ptr", "_desc"))
        ]
        if "M" in (parameter.arg for parameter in kernel.args.args):
            assert "M" in names, kernel.name
        else:  # it reads its sizes from memory
            assert not integers, kernel.name


def test_a_small_gpu_runs_only_what_fits_beside_another_gpus_table(gpu):
    gpu.tune((64, 128))
    gpu.device = Device("NVIDIA L40", 89, 142)
    assert Linear.from_linear(linear(64, 128)).weight_fp8 is None
    layer = Linear.from_linear(linear(64, 128), fallback=False)
    for m in (1, 16, 300, 9000):
        layer(rows(m))
    needs = [FAMILIES[c.kernel].smem_bytes(c.params, problem, gpu.device) for c, problem in gpu.compiled]
    assert len(gpu.launched) == 4 and max(needs) <= 99 << 10


def test_a_gpu_with_no_fp8_runs_bf16_even_without_a_fallback(gpu):
    gpu.device = Device("NVIDIA A100", 80, 108)
    source, x = linear(64, 128), rows(32)
    assert torch.equal(Linear.from_linear(source, fallback=False)(x), source(x)) and not gpu.launched


@pytest.mark.parametrize(
    ("stream", "driver_says", "capturing"), [(0, None, False), (0x7F10, False, False), (0x7F10, True, True)]
)
def test_the_driver_is_asked_about_every_stream_but_the_default(monkeypatch, stream, driver_says, capturing):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", {3: stream}.__getitem__, raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: driver_says)
    assert is_capturing(3) is capturing
