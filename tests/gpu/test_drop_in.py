"""`QuantizationConfig` and drop-in layers on the real kernels, with `generate` in CUDA graphs."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, CompileConfig

import autotune
from layers.tiny import causal_lm, converted, error, logits, weights
from rig import DEVICE, needs_gpu

pytestmark = [needs_gpu, pytest.mark.skipif(DEVICE.capability != 90, reason="needs an untuned FP8 default")]

# Just large enough for FP8 untuned, at every M and in both modes.
SIZES = {"hidden_size": 4096, "intermediate_size": 8192, "num_attention_heads": 32, "num_hidden_layers": 2}
UP = "model.layers.0.mlp.up_proj"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    with torch.device("cuda"):
        causal_lm(**SIZES).save_pretrained(path := tmp_path_factory.mktemp("llama"))
    return path


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder).cuda()


def tuned(folder, **options):
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=autotune.QuantizationConfig(), **options
    )


def ids(tokens):
    return torch.arange(3, 3 + tokens, device="cuda")[None]


def test_loading_never_holds_the_model_in_16_bits_and_saving_keeps_it(folder, tmp_path):
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model = tuned(folder)
    summary = model.hf_quantizer.summary
    assert "fp8" in weights(summary) and torch.cuda.max_memory_allocated() - before < summary.bytes_before
    assert 0 < error(logits(model, ids(5)), logits(plain(folder), ids(5))) < 0.25
    model.save_pretrained(tmp_path)
    assert error(logits(tuned(tmp_path), ids(5)), logits(model, ids(5))) < 0.15
    assert torch.equal(tuned(tmp_path).get_submodule(UP).weight, model.get_submodule(UP).weight)


@pytest.mark.parametrize("way", ["quantizer", "convert"])
def test_generate_with_a_static_cache_replays_a_cuda_graph(folder, monkeypatch, way):
    torch.compiler.reset()
    model = tuned(folder) if way == "quantizer" else plain(folder)
    if way == "convert":
        autotune.convert(model)
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    options |= {"cache_implementation": "static", "compile_config": CompileConfig(fullgraph=True)}
    model.generate(ids(4), **options)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    got = model.generate(ids(4), **options)
    assert len(replays) >= 6  # of the 7 steps after the prompt's
    want = logits(model, got.sequences[:, :-1])[0, 3:]
    assert error(torch.cat(got.logits), want) < 0.25


@torch.no_grad()
def test_a_captured_graph_sees_a_write_to_a_drop_in_weight(folder):
    layer = tuned(folder).get_submodule(UP)
    x = torch.randn(16, 4096, device="cuda", dtype=torch.bfloat16)
    want = layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x)
    layer.weight.data.neg_()
    graph.replay()
    assert error(y, -want) < 0.05


@pytest.mark.parametrize("drop_in", [False, True])
def test_a_merged_lora_gives_the_adapted_output(folder, drop_in):
    peft = pytest.importorskip("peft")
    model = plain(folder)
    autotune.convert(model, drop_in=drop_in)
    base = logits(model, ids(20))
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    want = logits(model, ids(20))
    assert error(logits(model.merge_and_unload(), ids(20)), want) < 0.6 * error(base, want)


@torch.no_grad()
def test_autocast_to_the_other_16_bit_type_runs_in_it(folder):
    layer, x = tuned(folder).get_submodule(UP), torch.randn(16, 4096, device="cuda")
    with torch.autocast("cuda", torch.float16):
        y = layer(x)
    assert y.dtype is torch.float16 and error(y, layer(x.bfloat16())) < 0.05


@pytest.mark.parametrize("way", ["device_map", "convert, then offload", "offload, then convert"])
def test_layers_that_are_offloaded_to_the_host_run_on_the_gpu(folder, way):
    accelerate = pytest.importorskip("accelerate")
    model = plain(folder)
    want = logits(model, ids(5))
    if way == "device_map":
        places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], 0)
        model = tuned(folder, device_map=places | {"model.layers.1": "cpu", "lm_head": 0})
    elif way == "convert, then offload":
        autotune.convert(model, drop_in=True)
        accelerate.cpu_offload(model, "cuda")
    else:
        autotune.convert(accelerate.cpu_offload(model.cpu(), "cuda"))
    assert len(converted(model)) == 14 and 0 < error(logits(model, ids(5)), want) < 0.25
    assert model.model.layers[1].mlp.up_proj.weight_fp8.is_meta


def test_a_drop_in_model_goes_to_the_host_and_back(folder):
    model = tuned(folder)
    twin = copy.deepcopy(model).cpu().cuda()
    assert torch.equal(twin.get_submodule(UP).weight, model.get_submodule(UP).weight)
    assert error(logits(twin, ids(5)), logits(model, ids(5))) < 0.15
