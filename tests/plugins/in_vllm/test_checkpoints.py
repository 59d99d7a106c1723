"""FP8 checkpoints, through the entry point."""

import pytest
import torch
from vllm import envs
from vllm.config import OffloadConfig, UVAOffloadConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights

import autotune
from autotune.models.shape_lists import parse_file
from autotune_kernels.device import Device
from plugins.checkpoints import FORMATS, HIDDEN, WIDTH, Checkpoint
from plugins.in_vllm.rig import StockKernel

SHAPES = (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)


def kernel_of(layer):
    return (getattr(layer, "scheme", None) or layer.quant_method).fp8_linear


def keeps_stock(layer):
    return layer.prepared_by_stock and layer.quant_method.apply(layer, torch.zeros(1, 1)) == "stock"


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("dtype", "bias"), [(torch.bfloat16, False), (torch.float16, True)])
def test_each_format_runs_our_kernels_at_any_m_and_compiles_only_at_the_start(rig, form, dtype, bias):
    checkpoint = Checkpoint(form, dtype=dtype, bias=bias)
    model = rig.load(checkpoint)
    compiled = len(rig.gpu.compiled)
    for m in (1, 2, 17, 100, 513, 5000):
        rig.gpu.launched.clear()
        x = torch.randn(m, HIDDEN).to(dtype)
        y, _ = model(x)
        assert y.dtype == dtype and checkpoint.error(y, x) < 0.13
        assert [launch[:2] for launch in rig.gpu.launched] == list(SHAPES)
    assert len(rig.gpu.compiled) == compiled
    [line] = rig.lines
    assert "2 linear layers: 0 tuned, 0 shipped, 2 default, 0 declined." in line
    assert f"[{FORMATS[form]}: 768x256*1, 256x384*1]" in line
    assert {(handle.problem.n, handle.problem.bias) for handle in rig.precompiled} == {
        (768, bias),
        (256, bias),
    }


@pytest.mark.parametrize("form", FORMATS)
def test_there_is_no_second_copy_of_a_weight(rig, form):
    layer = rig.load(Checkpoint(form)).down_proj
    tensors = [*layer.parameters(), *layer.buffers(), *vars(layer).values(), *vars(kernel_of(layer)).values()]
    held = sum(t.untyped_storage().nbytes() for t in tensors if isinstance(t, torch.Tensor))
    assert HIDDEN * WIDTH < held <= HIDDEN * WIDTH + 4 * HIDDEN + 4


@pytest.mark.parametrize("form", FORMATS)
def test_reloaded_weights_serve_from_the_same_memory(rig, form):
    model = rig.load(Checkpoint(form))
    addresses = {name: parameter.data_ptr() for name, parameter in model.named_parameters()}
    rig.reload(model, new := Checkpoint(form, seed=1))
    x = torch.randn(5, HIDDEN).bfloat16()
    assert new.error(model(x)[0], x) < 0.13
    assert addresses == {name: parameter.data_ptr() for name, parameter in model.named_parameters()}
    assert len(rig.lines) == 1


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("deep_gemm", [False, True])
def test_mla_can_read_a_weight(rig, form, deep_gemm):
    """It scales the weight itself, or with DeepGEMM runs the layer on an identity matrix."""
    checkpoint = Checkpoint(form)
    layer = rig.load(checkpoint).down_proj
    layer.quant_method.use_deep_gemm = deep_gemm
    want = checkpoint.layers["down_proj"][0]
    assert (get_and_maybe_dequant_weights(layer) - want).norm() < 0.06 * want.norm()


def test_the_line_tells_what_is_tuned_and_its_shapes_can_be_read(rig):
    rig.gpu.tune(SHAPES[0])
    rig.load(Checkpoint("channel"))
    [line] = rig.lines
    assert "1 tuned, 0 shipped, 1 default" in line
    assert line.endswith("To tune the rest: autotune run --recipe rowwise --shapes 256x384")
    assert tuple((shape.n, shape.k) for shape in parse_file(line, "log").shapes) == SHAPES


def test_a_layer_that_lost_to_bf16_still_runs_fp8_since_there_is_no_other_weight(rig):
    rig.gpu.tune(*SHAPES, few=90.0)
    model = rig.load(Checkpoint("channel"))
    rig.gpu.launched.clear()
    model(torch.randn(4, HIDDEN).bfloat16())
    assert len(rig.gpu.launched) == 2


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("invariant", "VLLM_BATCH_INVARIANT is set"),
        ("disabled", "AUTOTUNE_DISABLE is set"),
        ("offload", "weights are offloaded"),
        ("scheme", "the quantization scheme matches no recipe"),
        ("gpu", "untuned, and no default has been measured on NVIDIA L40"),
        ("database", "damaged.db"),
        ("compiler", "our kernel did not run: RuntimeError: the compiler failed"),
    ],
)
@pytest.mark.filterwarnings("ignore:the .* kernel does not work here")
@pytest.mark.filterwarnings("error:.*damaged.db")
def test_what_we_cannot_serve_keeps_the_engines_kernel(rig, monkeypatch, tmp_path, fault, reason):
    settings = {}
    if fault == "invariant":
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    elif fault == "disabled":
        monkeypatch.setenv("AUTOTUNE_DISABLE", "1")
    elif fault == "offload":
        settings["offload_config"] = OffloadConfig(uva=UVAOffloadConfig(cpu_offload_gb=1))
    elif fault == "gpu":
        rig.gpu.device = Device("NVIDIA L40", 89, 142)
    elif fault == "database":
        (tmp_path / "damaged.db").write_bytes(b"SQLite format 3\0" + b"\xff" * 4096)
        monkeypatch.setenv("AUTOTUNE_DB", str(tmp_path / "damaged.db"))
    elif fault == "compiler":
        rig.gpu.broken = lambda problem: True
    autotune.reload()
    model = rig.load(Checkpoint("channel-static" if fault == "scheme" else "channel"), **settings)
    assert keeps_stock(model.gate_up_proj) and keeps_stock(model.down_proj)
    [line] = rig.lines
    assert "0 default, 2 declined (2 because " in line and reason in line


def test_an_unmeasured_gpu_is_served_once_it_is_tuned(rig, monkeypatch):
    monkeypatch.setattr("autotune.engines.plugins.startup.MEASURED_CAPABILITIES", ())
    rig.gpu.tune(SHAPES[0])
    model = rig.load(Checkpoint("channel"))
    assert keeps_stock(model.down_proj) and "1 tuned, 0 shipped, 0 default, 1 declined" in rig.lines[0]
    assert rig.lines[0].endswith("--shapes 256x384")


def test_only_the_layer_whose_k_would_need_padding_is_declined(rig):
    model = rig.load(Checkpoint("channel", width=336))
    assert isinstance(kernel_of(model.down_proj), StockKernel)
    assert "1 default, 1 declined (1 because K is not a multiple of 128)" in rig.lines[0]
    assert rig.lines[0].endswith("--shapes 672x256")


@pytest.mark.parametrize("form", ["channel", "fp8-block"])
def test_a_layer_whose_weight_the_model_uses_itself_is_handed_back(rig, monkeypatch, form):
    monkeypatch.setattr("vllm.model_executor.layers.linear.RowParallelLinear.is_bmm", True, raising=False)
    model = rig.load(Checkpoint(form))
    assert keeps_stock(model.down_proj) and "1 default, 1 declined" in rig.lines[0]


def test_the_compile_cache_follows_which_layers_are_ours_and_not_their_configs(rig):
    def key():
        rig.load(Checkpoint("channel"))
        return envs.compile_factors()["AUTOTUNE_PLUGIN"]

    untuned = key()
    rig.gpu.tune(*SHAPES)
    assert key() == untuned
    rig.gpu.device = Device("NVIDIA L40", 89, 142)
    assert key() != untuned


@pytest.mark.parametrize("algorithm", ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"])
def test_modelopts_formats_are_compiled_at_the_start_and_counted(rig, algorithm):
    form = {"FP8": "static", "FP8_PB_WO": "block"}.get(algorithm, "channel")
    checkpoint = Checkpoint(form)
    # As a plain word, "gate" would leave out gate_up_proj too.
    settings = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["gat[e]"]}
    checkpoint.config["quantization_config"] = settings
    for name, scale in checkpoint.tensors.items():
        if name.endswith("weight_scale") and form != "static":
            checkpoint.tensors[name] = scale[:, None, :, None] if form == "block" else scale.flatten()
    model = rig.load(checkpoint)
    compiled = len(rig.gpu.compiled)
    x = torch.randn(40, HIDDEN).bfloat16()
    assert checkpoint.error(model(x)[0], x) < 0.13 and len(rig.gpu.compiled) == compiled
    assert f"[{FORMATS[form]}: 768x256*1, 256x384*1]" in rig.lines[0] and "0 declined" in rig.lines[0]


@pytest.mark.parametrize("form", ["channel", "static", "fp8-block", None])
def test_two_tensor_parallel_ranks_add_up_to_the_whole_layer(rig, monkeypatch, form):
    checkpoint, x, total = Checkpoint(form, bias=True, width=512), torch.randn(5, HIDDEN).bfloat16(), 0
    rig.gpu.tune((512, HIDDEN), (HIDDEN, 256))
    monkeypatch.setattr(linear, "tensor_model_parallel_all_reduce", lambda part: part)
    monkeypatch.setattr(get_tp_group(), "world_size", 2)
    for rank in (0, 1):
        monkeypatch.setattr(get_tp_group(), "rank_in_group", rank)
        model = rig.load(checkpoint, None if form else "autotune")
        compiled = len(rig.gpu.compiled)
        total += model(x)[0].float()
        assert len(rig.gpu.compiled) == compiled and "512x256*1, 256x256*1]" in rig.lines[rank]
    assert checkpoint.error(total, x) < 0.13
