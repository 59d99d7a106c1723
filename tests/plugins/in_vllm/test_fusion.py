"""The fusion pass, inside vLLM's own compiler."""

import inspect

import pytest
import torch
from torch.fx.passes import split_module
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.config import CompilationConfig, PassConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context

from plugins.checkpoints import HIDDEN, WIDTH, Checkpoint


@pytest.fixture(autouse=True)
def _without_cuda(monkeypatch):
    """Leaves out vLLM's passes that name its CUDA ops, and an argument that only newer torch takes."""
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda self, graph: None)
    split = split_module.split_module
    if "tuple_return" not in inspect.signature(split).parameters:
        monkeypatch.setattr(
            split_module, "split_module", lambda *args, tuple_return=None, **named: split(*args, **named)
        )
    torch.compiler.reset()


def load(rig, *args, **settings):
    passes = PassConfig(fuse_norm_quant=False, fuse_act_quant=False)
    return rig.load(
        *args,
        compiled=True,
        compilation_config=CompilationConfig(pass_config=passes, compile_sizes=[]),
        **settings,
    )


def run(rig, model, x, residual):
    """The output, and whether each layer's input came quantized."""
    rig.gpu.launched.clear()
    with set_current_vllm_config(rig.config), set_forward_context(None, rig.config), torch.inference_mode():
        y, total = model(x, residual)
    return y, total, [quantized for _, _, quantized in rig.gpu.launched]


def check(rig, model, checkpoint, m):
    x, residual = torch.randn(2, m, HIDDEN).bfloat16()
    y, total, quantized = run(rig, model, x.clone(), residual.clone())
    assert checkpoint.error(total.float() - residual, x) < 0.13 and checkpoint.error(y, total) < 0.13
    return quantized


@pytest.mark.parametrize("form", ["channel", "static", "fp8-block"])
def test_norms_and_silu_are_fused_and_one_graph_serves_every_m(rig, form):
    model = load(rig, checkpoint := Checkpoint(form, bias=True))
    compiled = len(rig.gpu.compiled)
    for m in (40, 1, 700):
        assert check(rig, model, checkpoint, m) == [True] * 4
    assert len(rig.gpu.compiled) == compiled


def test_a_layer_with_a_16_bit_weight_gets_the_norms_output_unquantized(rig):
    rig.gpu.tune((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH), few=90.0)
    budget = {"autotune_memory_budget": 2}
    model = load(rig, checkpoint := Checkpoint(None), "autotune", additional_config=budget)
    assert check(rig, model, checkpoint, 40) == [False, True] * 2
    assert check(rig, model, checkpoint, 4) == []
