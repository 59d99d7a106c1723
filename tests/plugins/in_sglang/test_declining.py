"""Which layers keep SGLang's kernel, and what the log says. These tests use the fake GPU."""

import pytest
import torch

import autotune
from autotune.models.shape_lists import parse_file
from autotune_kernels.device import Device
from plugins.checkpoints import HIDDEN, WIDTH, Checkpoint
from plugins.in_sglang.rig import DEVICE, RowParallelLinear, fp8, quantize_groups

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="needs the fake GPU")

SHAPES = (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)


def zeros(layer, dtype=torch.bfloat16):
    return torch.zeros(1, layer.input_size, dtype=dtype)


def keeps_stock(layer, x=None):
    return isinstance(layer.quant_method.apply(layer, zeros(layer) if x is None else x), str)


def test_the_line_tells_what_is_tuned_and_its_shapes_can_be_read(rig):
    rig.gpu.tune(SHAPES[0])
    rig.load(Checkpoint("channel"))
    [line] = rig.lines
    assert "1 tuned, 0 shipped, 1 default" in line
    assert line.endswith("To tune the rest: autotune run --recipe rowwise --shapes 256x384")
    assert tuple((shape.n, shape.k) for shape in parse_file(line, "log").shapes) == SHAPES


def test_without_cuda_graphs_eager_modes_configs_serve(rig):
    rig.use_graphs(False)
    rig.load(Checkpoint("channel"))
    assert {handle.mode for handle in rig.precompiled} == {"eager"}


def test_random_weights_are_served(rig):
    model = rig.load(Checkpoint("fp8-block"), load_format="dummy")
    assert not keeps_stock(model.down_proj) and "2 default, 0 declined" in rig.lines[0]


def test_a_16_bit_model_is_left_alone(rig):
    checkpoint, x = Checkpoint(None), torch.randn(3, HIDDEN).bfloat16()
    assert checkpoint.error(rig.load(checkpoint)(x), x) < 0.02
    assert "no FP8 linear layer" in rig.lines[0] and not rig.gpu.launched


@pytest.mark.parametrize("form", ["static", "fp8-block"])
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("deterministic", "deterministic inference is on"),
        ("disabled", "AUTOTUNE_DISABLE is set"),
        ("offload", "weights are offloaded"),
        ("group offload", "weights are offloaded"),
        ("gpu", "untuned, and no default has been measured on NVIDIA L40"),
        ("database", "damaged.db"),
        ("compiler", "our kernel did not run: RuntimeError: the compiler failed"),
    ],
)
@pytest.mark.filterwarnings("ignore:the .* kernel does not work here")
@pytest.mark.filterwarnings("error:.*damaged.db")
def test_what_we_cannot_serve_keeps_the_engines_kernel(rig, monkeypatch, tmp_path, form, fault, reason):
    if fault == "deterministic":
        rig.set("deterministic", enable_deterministic_inference=True)
    elif fault == "disabled":
        monkeypatch.setenv("AUTOTUNE_DISABLE", "1")
    elif fault == "offload":
        rig.set("offload", cpu_offload_gb=1)
    elif fault == "group offload":
        rig.set("offload", offload_group_size=2)
    elif fault == "gpu":
        rig.gpu.device = Device("NVIDIA L40", 89, 142)
    elif fault == "database":
        (tmp_path / "damaged.db").write_bytes(b"SQLite format 3\0" + b"\xff" * 4096)
        monkeypatch.setenv("AUTOTUNE_DB", str(tmp_path / "damaged.db"))
    elif fault == "compiler":
        rig.gpu.broken = lambda problem: True
    autotune.reload()
    model = rig.load(Checkpoint(form))
    assert keeps_stock(model.gate_up_proj) and keeps_stock(model.down_proj)
    [line] = rig.lines
    assert "0 default, 2 declined (2 because " in line and reason in line


@pytest.mark.parametrize(
    ("form", "settings", "quantization", "reason"),
    [
        ("channel", {}, "w8a8_fp8", "matches no recipe"),
        ("fp8-block", {"weight_block_size": [64, 64]}, None, "matches no recipe"),
        ("fp8-block", {"scale_fmt": "ue8m0"}, None, "powers of two"),
    ],
)
def test_other_schemes_keep_the_engines_kernel(rig, form, settings, quantization, reason):
    checkpoint = Checkpoint(form)
    checkpoint.config["quantization_config"] |= settings
    model = rig.load(checkpoint, quantization, load_format="dummy")
    assert keeps_stock(model.down_proj) and "2 declined" in rig.lines[0] and reason in rig.lines[0]


@pytest.mark.parametrize("change", ["requantized", "column-major"])
def test_a_weight_that_a_backend_has_changed_keeps_the_engines_kernel(rig, monkeypatch, change):
    def prepare(weight, scale, *args, **kwargs):
        if change == "requantized":
            scale.format_ue8m0 = True
        else:
            scale.data = scale.data.t().contiguous().t()

    monkeypatch.setattr(fp8, "requant_block_scale_ue8m0_for_deepgemm", prepare)
    model = rig.load(Checkpoint("fp8-block"))
    assert keeps_stock(model.down_proj) and "2 declined" in rig.lines[0]
    assert ("requantized" if change == "requantized" else "unknown layout") in rig.lines[0]


def test_a_layer_whose_weight_the_model_uses_itself_is_declined(rig, monkeypatch):
    monkeypatch.setattr(RowParallelLinear, "keep_plain_weight_layout", True, raising=False)
    model = rig.load(Checkpoint("fp8-block"))
    assert keeps_stock(model.down_proj) and "1 default, 1 declined" in rig.lines[0]


def test_only_the_layer_whose_k_would_need_padding_is_declined(rig):
    model = rig.load(Checkpoint("channel", width=336))
    assert keeps_stock(model.down_proj) and not keeps_stock(model.gate_up_proj)
    assert "1 default, 1 declined (1 because K is not a multiple of 128)" in rig.lines[0]
    assert rig.lines[0].endswith("--shapes 672x256")


def test_a_call_that_we_cannot_serve_goes_to_the_engine_with_one_warning(rig):
    layer = rig.load(Checkpoint("fp8-block")).down_proj
    values, scale = quantize_groups(zeros(layer) + 1, 128)
    assert keeps_stock(layer, zeros(layer, torch.float16))
    assert keeps_stock(layer, (values, scale.int()))
    assert not keeps_stock(layer) and not keeps_stock(layer, (values, scale))
    layer.weight.data = layer.weight.data[:128]  # as context parallelism does while it decodes
    assert keeps_stock(layer)
    [warning] = rig.warnings
    assert "some calls keep the engine's kernel" in warning and "torch.float16" in warning
