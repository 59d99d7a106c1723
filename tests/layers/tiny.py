"""Small models, and ways to compare them."""

import torch
from torch import nn

import autotune

BF16 = torch.bfloat16
LLAMA_SHAPES = [(128, 128), (64, 128), (256, 128), (128, 256)]
IDS = torch.arange(3, 11)[None]


def causal_lm(kind="llama", **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 96}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(kind, **sizes | heads | tokens | changes)
    return AutoModelForCausalLM.from_config(config, dtype=BF16).eval()


@torch.no_grad()
def logits(model, ids=IDS):
    return model(ids).logits


def linear(n, k, bias=True):
    return nn.Linear(k, n, bias, dtype=BF16).requires_grad_(False)


def stack(*shapes):
    return nn.Sequential(*(linear(n, k) for n, k in shapes))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = linear(256, 128), linear(256, 128), linear(128, 256)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """Uses every producer, and every part of a quantized input. K is padded in FP8."""

    def __init__(self, recipe, scale=None, k=200, width=64, device="cpu", **options):
        super().__init__()
        self.recipe, self.scale = recipe, scale
        self.gain = nn.Parameter(torch.rand(k, dtype=BF16, device=device))
        self.q, self.gate_up, self.down = (
            autotune.Linear.from_linear(
                linear(*shape).to(device), recipe=recipe, input_scale=scale and 0.02, **options
            )
            for shape in ((width, k), (2 * width, k), (k, width))
        )

    def forward(self, x, residual):
        scale = self.q.input_scale if self.scale == "tensor" else self.scale
        ops, options = autotune.ops, {"recipe": self.recipe, "scale": scale}
        shared, total = ops.rms_norm_quantize(x, self.gain, 1e-5, residual=residual, **options)
        joined = self.gate_up(shared)
        plain = ops.quantize(x, **options)
        return (
            total,
            self.q(x),
            self.q(shared),
            self.q(ops.rms_norm_quantize(x, self.gain, **options)),
            self.down(ops.silu_mul_quantize(joined, **options)),
            self.down(ops.silu_mul_quantize(self.q(plain), joined.chunk(2, -1)[1], **options)),
            plain.values,
            plain.scale,
            plain.dequantize(),
        )


SCALINGS = [("rowwise", None), ("blockwise", None), ("tensorwise", "tensor"), ("tensorwise", 0.02)]
"""The first arguments of `Block`."""


def all_same_bits(got, want):
    return all(
        a.shape == b.shape and same_bits(a.flatten(), b.flatten()) for a, b in zip(got, want, strict=True)
    )


def rows(m, k=128):
    return torch.randn(m, k, dtype=BF16)


def error(got, want):
    return ((got.float() - want.float()).norm() / want.float().norm()).item()


def converted(model):
    return [name for name, module in model.named_modules() if isinstance(module, autotune.Linear)]


def weights(summary):
    return [layer.weights for layer in summary.layers]


def reasons(summary):
    return {layer.name: layer.reason for layer in summary.layers}


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(
        a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8)
    )


def same_state(a, b):
    first, second = a.state_dict(), b.state_dict()
    return first.keys() == second.keys() and all(same_bits(first[key], second[key]) for key in first)
