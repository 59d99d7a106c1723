"""`convert`, `save` and `load` on the real kernels. The layers are just large enough for FP8 untuned."""

import copy
from unittest import mock

import pytest
import torch

import autotune
from layers.tiny import causal_lm, error, logits, same_state, weights
from rig import DEVICE, needs_gpu

pytestmark = [needs_gpu, pytest.mark.skipif(DEVICE.capability != 90, reason="needs an untuned FP8 default")]


def llama(device="cuda", layers=1):
    torch.manual_seed(0)
    with torch.device(device):
        return causal_lm(
            hidden_size=2048, intermediate_size=4096, num_attention_heads=16, num_hidden_layers=layers
        )


def ids(tokens):
    return torch.randint(3, 96, (1, tokens), device="cuda")


def test_nothing_compiles_after_convert_and_a_graph_replays():
    from triton.runtime.jit import JITFunction

    model = llama()
    plain = copy.deepcopy(model)
    summary = autotune.convert(model, samples=ids(16))
    assert "Fused SiLU and quantizer" in str(summary)
    mlp, plain_mlp = model.model.layers[0].mlp, plain.model.layers[0].mlp
    with mock.patch.object(JITFunction, "run", side_effect=AssertionError("compiled")), torch.no_grad():
        for tokens in (1, 2, 17, 300):
            batch = ids(tokens)
            assert error(logits(model, batch), logits(plain, batch)) < 0.15
            x = torch.randn(1, tokens, 2048, device="cuda", dtype=torch.bfloat16)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = mlp(x)
            x.normal_()
            graph.replay()
            assert 0 < error(y, plain_mlp(x)) < 0.1
        assert model.generate(ids(4), min_new_tokens=4, max_new_tokens=4).shape == (1, 8)


def test_memory_falls_by_what_the_summary_says_and_never_doubles():
    model = llama(layers=8)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    summary = autotune.convert(model, mode="graph", filter=lambda name, layer: "mlp" in name, warm_up=False)
    freed = summary.bytes_before - summary.bytes_after
    assert freed > 0 and before - torch.cuda.memory_allocated() == pytest.approx(freed, rel=0.05)
    # One layer's FP8 copy, and the quantizer's working memory.
    assert torch.cuda.max_memory_allocated() - before < 8 * model.config.hidden_size * 4096 * 2


def test_a_saved_model_loads_onto_the_gpu(tmp_path):
    source, model, batch = llama(), llama("meta"), ids(5)
    before = autotune.convert(source, mode="graph")
    autotune.save(source, tmp_path)
    assert weights(autotune.load(model, tmp_path, device="cuda")) == weights(before)
    assert same_state(model, source) and torch.equal(logits(model, batch), logits(source, batch))


def test_generate_works_under_torch_compile():
    model, prompt = llama(), ids(4)
    autotune.convert(model)
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    plain = model.generate(prompt, **options)
    model.forward = torch.compile(model.forward)
    compiled = model.generate(prompt, **options)
    assert compiled.sequences.shape == plain.sequences.shape == (1, 8)
    assert error(compiled.logits[0], plain.logits[0]) < 0.1


@torch.no_grad()
def test_a_compiled_mlp_gives_the_bits_of_the_eager_fused_one():
    torch.compiler.reset()
    mlp = llama().model.layers[0].mlp
    autotune.convert(mlp, mode="graph")
    compiled = torch.compile(mlp, fullgraph=True, dynamic=True)
    for tokens in (2, 17, 300):
        x = torch.randn(tokens, 2048, device="cuda", dtype=torch.bfloat16)
        assert torch.equal(compiled(x), mlp(x))
