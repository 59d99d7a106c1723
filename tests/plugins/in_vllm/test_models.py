"""vLLM's own model classes: the shapes that they build, and the checkpoints that we write for them."""

import importlib
import re
from unittest import mock

import pytest
import torch
import transformers
import vllm
from packaging.version import Version
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm import ModelRegistry
from vllm.config import DeviceConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry

import autotune
from autotune.models.workload import workload
from layers.tiny import LLAMA_SHAPES, causal_lm, same_bits

# Routers, and convolutions that vLLM holds as linear layers.
NO_GEMM = re.compile(r"(conv1d|\.gate|router|expert_gate)$")
NEWER = pytest.mark.skipif(
    Version(vllm.__version__) < Version("0.35"), reason="this vLLM cannot build it here"
)


class NoExperts(nn.Module):
    """Routed experts need a GPU even to be built."""

    def __init__(self, *args, **keywords):
        super().__init__()

    def __getattr__(self, name):
        return super().__getattr__(name) if name.startswith("_") else mock.MagicMock()


@pytest.fixture
def configured(rig, monkeypatch):
    """Gives the `VllmConfig` of a folder, whose model class can then be built with no GPU."""
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())
    for attention in (Attention, MLAAttention):
        monkeypatch.setattr(attention, "__init__", lambda self, *args, **keywords: nn.Module.__init__(self))
        monkeypatch.setattr(attention, "process_weights_after_loading", lambda self, *dtype: None)

    def configured(folder):
        model = ModelConfig(str(folder), skip_tokenizer_init=True, dtype="bfloat16", enforce_eager=True)
        module = importlib.import_module(ModelRegistry.models[model.architectures[0]].module_name)
        for base in {module, importlib.import_module("vllm.model_executor.models.qwen3_next")}:
            for name in {"FusedMoE", "FusedMoEFactory"}.intersection(vars(base)):
                monkeypatch.setattr(base, name, NoExperts)
        return VllmConfig(model, device_config=DeviceConfig("cpu"))

    return configured


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("phi3", {}),
        ("gpt2", {}),
        ("qwen3_moe", {}),
        ("qwen3_next", {}),
        ("deepseek_v3", {}),
        ("minicpm3", {}),
        pytest.param("olmo_hybrid", {}, marks=NEWER),
        pytest.param("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}, marks=NEWER),
    ],
)
def test_the_fused_shapes_are_those_that_vllm_builds(configured, tmp_path, kind, changes):
    name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=6, architectures=[name], **changes)
    config.save_pretrained(tmp_path)
    config = configured(tmp_path)
    with set_current_vllm_config(config), torch.device("meta"):
        layers = initialize_model(config).named_modules()
    built = {
        (layer.output_size, layer.input_size)
        for path, layer in layers
        if isinstance(layer, LinearBase) and not NO_GEMM.search(path)
    }
    assert {(shape.n, shape.k) for shape in workload(tmp_path, layout="fused").shapes} == built


def test_vllm_loads_what_save_pretrained_wrote(configured, gpu, tmp_path):
    gpu.tune(*LLAMA_SHAPES[:1], (256, 128))  # so k and v, which vLLM joins with q, and `down` stay in BF16
    source = causal_lm()
    autotune.convert(source)
    source.save_pretrained(tmp_path)
    config = configured(tmp_path)
    with set_current_vllm_config(config), torch.no_grad():
        block = get_model_loader(config.load_config).load_model(config, config.model_config).model.layers[0]
    ours = source.model.layers[0]
    assert torch.equal(block.mlp.down_proj.weight, ours.mlp.down_proj.weight)
    joined = block.self_attn.qkv_proj
    assert same_bits(joined.weight.t()[:128], ours.self_attn.q_proj.weight_fp8)
    assert torch.equal(joined.weight_scale.flatten()[:128], ours.self_attn.q_proj.weight_scale)


def test_vllm_expects_saved_experts_and_routers_in_16_bits(configured, gpu, tmp_path):
    gpu.tune(*LLAMA_SHAPES)
    source = causal_lm("mixtral")
    autotune.convert(source)
    source.save_pretrained(tmp_path)
    quantization = configured(tmp_path).quant_config

    def is_fp8(name):
        return quantization.get_scheme_dict(nn.Linear(1, 1), f"model.layers.0.{name}") is not None

    assert is_fp8("self_attn.o_proj")
    assert not is_fp8("block_sparse_moe.gate") and not is_fp8("block_sparse_moe.experts.0.gate_proj")
