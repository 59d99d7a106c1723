"""vLLM's own model classes, compiled, against the same weights in transformers."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from vllm import ModelRegistry

from plugins.checkpoints import HIDDEN, WIDTH, quantization_config, quantized

pytestmark = pytest.mark.usefixtures("compiler")

HEAD, TOKENS = 64, 64


class Attention(nn.Module):
    """One sequence, with no cache. vLLM's own backends all need a GPU."""

    def __init__(self, num_heads, head_size, scale, *args, **settings):
        super().__init__()
        self.scale = scale

    def forward(self, *parts):
        q, k, v = (part.unflatten(-1, (-1, HEAD)).transpose(0, 1) for part in parts)
        k, v = (part.repeat_interleave(len(q) // len(part), 0) for part in (k, v))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale)
        return mixed.transpose(0, 1).flatten(1)


class Pretrained:
    """A one-layer model's checkpoint, as `Rig.load` takes it."""

    dtype = torch.bfloat16

    def __init__(self, model_type, form):
        sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "head_dim": HEAD, "vocab_size": TOKENS}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.AutoConfig.for_model(
            model_type, num_hidden_layers=1, pad_token_id=0, initializer_range=0.05, **sizes, **heads
        )
        self.model, self.tensors = transformers.AutoModelForCausalLM.from_config(config), {}
        for name, parameter in self.model.named_parameters():
            if parameter.dim() == 1:  # gains and biases start as constants, which would hide their loss
                parameter.data += torch.rand_like(parameter) - 0.5
            if form and name.endswith("proj.weight"):
                parts = quantized(parameter.data, form)
                self.tensors |= {name.removesuffix("weight") + part: value for part, value in parts.items()}
            else:
                self.tensors[name] = parameter.data.to(self.dtype)
        self.config = config.to_dict() | {"architectures": [type(self.model).__name__]}
        self.config |= {"quantization_config": quantization_config(form)} if form else {}


SILU, GELU = [True, False, True, True], [True, False, True, False]
"""Whether the inputs of qkv_proj, o_proj, gate_up_proj and down_proj come quantized."""


@pytest.mark.parametrize(
    ("model_type", "module", "form", "fused"),
    [
        ("mistral", "llama", "static", SILU),
        ("qwen2", "qwen2", None, SILU),
        ("qwen3", "qwen3", "fp8-block", SILU),
        ("gemma3_text", "gemma3", "channel", GELU),
    ],
)
def test_a_model_is_fused_and_computes_what_transformers_does(
    rig, monkeypatch, model_type, module, form, fused
):
    if form is None:
        rig.gpu.tune((8 * HEAD, HIDDEN), (HIDDEN, HIDDEN), (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH))
    checkpoint = Pretrained(model_type, form)
    # Given only a class's name, vLLM would start a process to look at it.
    [name] = checkpoint.config["architectures"]
    ModelRegistry.register_model(name, model_class := ModelRegistry.models[name].load_model_cls())
    if model_class.__name__ == "TransformersForCausalLM":  # 0.35 runs Qwen2 from transformers' code
        module = "transformers.base"
    monkeypatch.setattr(f"vllm.model_executor.models.{module}.Attention", Attention)
    model = rig.load(checkpoint, None if form else "autotune", compiled=True)
    assert "4 linear layers" in rig.lines[0] and "0 declined" in rig.lines[0]
    tokens = torch.randint(1, TOKENS, (20,))
    got, quantized_inputs = rig.run(model, tokens, torch.arange(len(tokens)))
    want = checkpoint.model.model(tokens[None]).last_hidden_state[0]
    assert (got - want).norm() < 0.15 * want.norm() and quantized_inputs == fused
