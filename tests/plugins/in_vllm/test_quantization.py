"""`--quantization autotune`."""

from unittest.mock import Mock

import pytest
import torch
from vllm import envs
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.utils.torch_utils import set_default_torch_dtype

from autotune import InputError
from autotune.engines.plugins.vllm import compat
from plugins.checkpoints import HIDDEN, WIDTH, Checkpoint

GATE_UP, DOWN = (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)


def load(rig, checkpoint, budget=None, **settings):
    extra = {} if budget is None else {"autotune_memory_budget": budget}
    return rig.load(checkpoint, "autotune", additional_config=extra, **settings)


def fp8_layers_at(rig, model, checkpoint, m):
    rig.gpu.launched.clear()
    x = torch.randn(m, HIDDEN).to(checkpoint.dtype)
    assert checkpoint.error(model(x)[0], x) < 0.13
    return [launch[:2] for launch in rig.gpu.launched]


@pytest.mark.parametrize(("dtype", "bias"), [(torch.bfloat16, False), (torch.float16, True)])
def test_layers_that_win_are_quantized_and_the_router_is_not(rig, dtype, bias):
    rig.gpu.tune(GATE_UP, DOWN, (8, HIDDEN))
    model = load(rig, checkpoint := Checkpoint(None, dtype=dtype, bias=bias))
    assert fp8_layers_at(rig, model, checkpoint, 4) == [GATE_UP, DOWN]
    assert model.gate.weight.dtype == dtype and model.down_proj.weight.dtype == torch.float8_e4m3fn
    assert "3 linear layers: 2 tuned, 0 shipped, 0 default, 1 declined" in rig.lines[0]
    want = checkpoint.layers["down_proj"][0]
    assert (get_and_maybe_dequant_weights(model.down_proj) - want).norm() < 0.06 * want.norm()


def test_a_k_that_needs_padding_is_quantized(rig):
    rig.gpu.tune((672, HIDDEN), (HIDDEN, 336))
    model = load(rig, checkpoint := Checkpoint(None, width=336))
    assert len(fp8_layers_at(rig, model, checkpoint, 4)) == 2


def test_a_layer_that_always_loses_stays_in_16_bits(rig):
    rig.gpu.tune(GATE_UP)
    rig.gpu.tune(DOWN, one=90.0, few=90.0, many=90.0)
    model = load(rig, checkpoint := Checkpoint(None))
    assert fp8_layers_at(rig, model, checkpoint, 100) == [GATE_UP]
    assert "1 because 16 bits are faster at every M" in rig.lines[0]


@pytest.mark.parametrize(("budget", "in_fp8"), [(0.6, [GATE_UP, DOWN]), (0.9, [GATE_UP]), (1.6, [])])
def test_the_budget_decides_which_layers_keep_16_bits_for_the_m_where_fp8_loses(rig, budget, in_fp8):
    rig.gpu.tune(GATE_UP, DOWN, few=90.0)
    model = load(rig, checkpoint := Checkpoint(None), budget)
    assert fp8_layers_at(rig, model, checkpoint, 4) == in_fp8
    assert fp8_layers_at(rig, model, checkpoint, 100) == [GATE_UP, DOWN]
    held = sum(p.nbytes for layer in (model.gate_up_proj, model.down_proj) for p in layer.parameters())
    assert held <= budget * 2 * 3 * WIDTH * HIDDEN


@pytest.mark.parametrize(("few", "in_fp8"), [(41.0, [GATE_UP, DOWN]), (90.0, [GATE_UP])])
def test_with_no_budget_given_no_layer_gets_over_3_percent_slower(rig, few, in_fp8):
    rig.gpu.tune(GATE_UP)
    rig.gpu.tune(DOWN, few=few)
    model = load(rig, checkpoint := Checkpoint(None))
    assert ("no room for both" in rig.lines[0]) == (DOWN not in in_fp8)
    assert fp8_layers_at(rig, model, checkpoint, 100) == in_fp8
    rig.reload(model, other := Checkpoint(None, seed=1))
    assert fp8_layers_at(rig, model, other, 100) == in_fp8


def test_the_compile_cache_follows_which_layers_keep_16_bits(rig):
    keys = []
    for few in (20.0, 90.0):
        rig.gpu.forget_winners()
        rig.gpu.tune(GATE_UP, DOWN, few=few)
        load(rig, Checkpoint(None), 2)
        keys.append(envs.compile_factors()["AUTOTUNE_PLUGIN"])
    assert keys[0] != keys[1]


def test_reloading_renews_both_copies_in_place(rig):
    rig.gpu.tune(GATE_UP, DOWN, few=90.0)
    model = load(rig, Checkpoint(None), 2)
    addresses = {name: parameter.data_ptr() for name, parameter in model.named_parameters()}
    rig.reload(model, new := Checkpoint(None, seed=1))
    assert [len(fp8_layers_at(rig, model, new, m)) for m in (4, 100)] == [0, 2]
    assert addresses == {name: parameter.data_ptr() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("flag", ["is_bmm", "_use_min_latency_gemm"])
def test_a_weight_that_the_model_multiplies_by_itself_stays_in_16_bits(rig, monkeypatch, flag):
    """DeepSeek's layers hand such a weight to kernels of their own, which know nothing of our scales."""
    monkeypatch.setattr(RowParallelLinear, flag, True, raising=False)
    rig.gpu.tune(GATE_UP, DOWN)
    model = load(rig, checkpoint := Checkpoint(None))
    assert torch.equal(model.down_proj.weight, checkpoint.tensors["down_proj.weight"])
    assert "1 because the model multiplies by the weight itself" in rig.lines[0]
    rig.reload(model, new := Checkpoint(None, seed=1))
    assert fp8_layers_at(rig, model, new, 4) == [GATE_UP]


def test_deepseeks_joined_projection_is_known_to_read_its_own_weight(rig, monkeypatch):
    from vllm.model_executor.models import deepseek_v2

    monkeypatch.setattr(deepseek_v2, "current_platform", Mock())  # any question about it gets a yes
    with rig.default_config(), torch.device("meta"), set_default_torch_dtype(torch.bfloat16):
        v3, other = (deepseek_v2.DeepSeekV2FusedQkvAProjLinear(k, [1536, 576]) for k in (7168, 5120))
    assert compat.reads_weight_itself(v3) and not compat.reads_weight_itself(other)


def test_random_weights_load(rig):
    rig.gpu.tune(GATE_UP, DOWN)
    model = load(rig, Checkpoint(None), load_format="dummy")
    assert model.down_proj.weight.dtype == torch.float8_e4m3fn and model.down_proj.weight.float().any()


@pytest.mark.parametrize("budget", [0.3, "0.7", True, float("nan")])
def test_a_wrong_budget_is_refused(rig, budget):
    with pytest.raises(InputError, match="autotune_memory_budget must be a number"):
        load(rig, Checkpoint(None), budget)


def test_an_fp8_checkpoint_is_refused(rig):
    with pytest.raises(ValueError, match="does not match the quantization method"):
        load(rig, Checkpoint("channel"))
