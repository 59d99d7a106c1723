"""Loading the FP8 checkpoints that other tools write."""

import copy
import json

import pytest
import torch
from torch import nn

import autotune
from autotune import AutotuneWarning, InputError
from autotune_kernels.device import Device
from layers.formats import FORMATS, FP8, PLAIN, STATIC, quantized, write
from layers.tiny import (
    BF16,
    LLAMA_SHAPES,
    causal_lm,
    converted,
    error,
    linear,
    logits,
    reasons,
    rows,
    same_bits,
    same_state,
    stack,
    weights,
)

ODD = [(1100, 200), (130, 1100)]


def checkpoint(folder, model, name="fp8", shards=1):
    tensors = quantized(model, FORMATS[name])
    write(folder, tensors, FORMATS[name].config, shards)
    return tensors


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_keeps_its_own_values_and_scales(gpu, tmp_path, name, shards):
    form, source, model = FORMATS[name], stack(*ODD), stack(*ODD)
    tensors = checkpoint(tmp_path, source, name, shards)
    assert weights(autotune.load(model, tmp_path)) == ["fp8", "fp8"]
    for path, layer in model.named_children():
        assert f"recipe={form.recipe}" in repr(layer)
        assert same_bits(layer.weight_fp8[:, : layer.in_features], tensors[f"{path}.weight"])
        assert (layer.weight_scale.flatten() == tensors[f"{path}.{form.scale_name}"].float().flatten()).all()
        assert layer.input_scale == (2**-6 if form.input_name else None)
    assert all(error(model(x), source(x)) < 0.06 for x in (rows(1, 200), rows(40, 200)))


@pytest.mark.parametrize("name", ["fp8-static", "fp8-block", "fbgemm"])
@pytest.mark.parametrize("place", ["cpu", "a100", "disabled"])
def test_without_fp8_it_dequantizes(gpu, monkeypatch, tmp_path, name, place):
    if place == "disabled":
        monkeypatch.setenv("AUTOTUNE_DISABLE", "1")
    else:
        gpu.device = Device("A100", 80, 108) if place == "a100" else None
    source, model, x = stack(*ODD), stack(*ODD), rows(4, 200)
    checkpoint(tmp_path, source, name)
    assert weights(autotune.load(model, tmp_path)) == ["both" if place == "cpu" else "bf16"] * 2
    assert torch.equal(model(x), source(x)) and gpu.launched == []


def test_second_copies_are_dequantized_within_the_budget(gpu, tmp_path):
    gpu.tune(ODD[0], recipe="rowwise")
    gpu.tune(ODD[1], few=50.0, recipe="rowwise")
    source, model = stack(*ODD), stack(*ODD)
    tensors = checkpoint(tmp_path, source, "fbgemm")
    assert weights(autotune.load(model, tmp_path, memory_budget=1.5)) == ["fp8", "both"]
    assert torch.equal(model[1].weight, source[1].weight)
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    assert torch.equal(model[1].weight_scale, tensors["1.weight_scale"][:, 0])


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_model_built_on_the_meta_device_comes_out_whole(tmp_path, kind):
    source = causal_lm(kind, tie_word_embeddings=True, head_dim=32)
    tensors = quantized(source, FORMATS["fp8-block"])
    del tensors["lm_head.weight"]
    write(tmp_path, tensors, FORMATS["fp8-block"].config)
    with torch.device("meta"):
        model = causal_lm(kind, tie_word_embeddings=True, head_dim=32)
    with pytest.raises(InputError, match="device='cuda'"):
        autotune.load(model, tmp_path)
    autotune.load(model, tmp_path, device="cpu")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(logits(model), logits(source))


def test_a_meta_buffer_that_nothing_computes_is_named(tmp_path):
    checkpoint(tmp_path, stack(*ODD))
    model = stack(*ODD)
    model.register_buffer("table", torch.ones(3), persistent=False)
    with pytest.raises(InputError, match="buffer table is on the meta device"):
        autotune.load(model.to("meta"), tmp_path, device="cpu")


def test_a_loaded_llama_is_fused_and_warm(gpu, tmp_path):
    gpu.tune(*LLAMA_SHAPES, recipe="tensorwise", static=True)
    source, model = causal_lm(), causal_lm()
    checkpoint(tmp_path, source, "modelopt")
    summary = autotune.load(model, tmp_path)
    count = len(gpu.compiled)
    gpu.launched.clear()
    assert error(logits(model), logits(source)) < 0.1
    assert (128, 256, True) in gpu.launched and len(gpu.compiled) == count
    assert summary.untuned == () and "16 bits" in reasons(summary)["lm_head"]


def test_a_layer_that_cannot_be_swapped_is_dequantized(gpu, tmp_path):
    def build():
        return nn.Sequential(nn.MultiheadAttention(128, 4, dtype=BF16), linear(128, 128))

    source, model = build(), build()
    checkpoint(tmp_path, source, "fbgemm")
    assert "dequantized" in reasons(autotune.load(model, tmp_path))["0.out_proj"]
    assert converted(model) == ["1"] and same_state(model[0], source[0])


def test_what_a_16_bit_model_has_no_use_for_is_passed_over(tmp_path):
    source, model = causal_lm(), causal_lm()
    attention = "model.layers.0.self_attn"
    unused = {f"{attention}.{name}": torch.ones(1) for name in ("k_proj.k_scale", "rotary_emb.inv_freq")}
    unused[f"{attention}.q_proj.weight_zero_point"] = torch.zeros(1).to(FP8)
    write(tmp_path, quantized(source, FORMATS["fp8"]) | unused | {"draft.norm.weight": torch.ones(1)}, PLAIN)
    (tmp_path / "consolidated.safetensors").write_bytes(b"the same model in another layout")
    with pytest.warns(AutotuneWarning, match=r"no place for draft\.norm\.weight of"):
        autotune.load(model, str(tmp_path))
    assert torch.equal(logits(model), logits(source))


def refused(folder, message, model=None, **options):
    model = stack(*ODD) if model is None else model
    before = copy.deepcopy(model)
    with pytest.raises(InputError, match=message):
        autotune.load(model, folder, **options)
    assert same_state(model, before) and converted(model) == []


@pytest.mark.parametrize(
    ("changes", "config", "message"),
    [
        ({"1.weight_scale": None}, PLAIN, "1 needs one of weight_scale and weight_scale_inv, and has 0"),
        ({"1.weight_scale_inv": torch.ones(1)}, PLAIN, "and has 2"),
        ({"1.weight_scale": torch.ones(2, 9)}, PLAIN, "does not fit a tensorwise 130x1100"),
        ({"1.weight_scale": torch.tensor(torch.nan)}, PLAIN, "finite"),
        ({"1.weight_scale": torch.ones(1, dtype=torch.uint8)}, PLAIN, "floating-point"),
        ({"1.weight_scale": torch.tensor(torch.inf)}, PLAIN, r"1\.weight_scale must hold finite"),
        ({"1.weight_scale": torch.tensor(0.0)}, PLAIN, r"1\.weight_scale is zero"),
        ({"1.weight": torch.eye(130, 1100).log().mul(0).to(FP8)}, PLAIN, r"1\.weight holds NaN"),
        ({"1.weight": torch.full((130, 1100), 255).byte().view(FP8)}, PLAIN, r"1\.weight holds NaN"),
        ({"1.weight_zero_point": torch.ones(1)}, PLAIN, "symmetric"),
        ({"1.weight": torch.zeros(130, 1100).to(torch.float8_e5m2)}, PLAIN, "F8_E5M2"),
        ({"1.weight": torch.zeros(130, 1100, dtype=torch.uint8)}, PLAIN, "has a scale, but is U8"),
        ({"1.weight": torch.zeros(130, 64).to(FP8)}, PLAIN, r"the model's is \[130, 1100\]"),
        ({"experts.up": torch.zeros(2, 2, 4, 4).to(FP8)}, PLAIN, r"experts\.up is F8_E4M3 \[2, 2, 4, 4\]"),
        ({"1.bias": None, "2.bias": torch.ones(1)}, PLAIN, r"lacks the model's 1\.bias; it has 2\.bias"),
        ({"1.pre_quant_scale": torch.ones(1100)}, PLAIN, "no place for its 1.pre_quant_scale"),
        ({}, STATIC, "needs one of input_scale and activation_scale"),
        ({"0.input_scale": torch.zeros(1)}, STATIC, "not one positive number"),
        ({}, PLAIN | {"weight_block_size": [128, 128]}, "does not fit a blockwise"),
        ({}, PLAIN | {"weight_block_size": [64, 64]}, r"blocks of \[64, 64\]"),
        ({}, {"quant_method": "awq"}, "awq"),
        ({}, {}, "no quantization config"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path, changes, config, message):
    tensors = quantized(stack(*ODD), FORMATS["fp8"]) | changes
    write(tmp_path, {key: tensor for key, tensor in tensors.items() if tensor is not None}, config)
    refused(tmp_path, message)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model-2-of-2.safetensors", None, "cannot read .*model-2-of-2"),
        ("model-2-of-2.safetensors", lambda data: data[:-9], "not fully downloaded"),
        ("model-2-of-2.safetensors", lambda data: b"version https://git-lfs", "git lfs pull"),
        ("model.safetensors.index.json", lambda data: data[:-9], "not valid JSON"),
        ("model.safetensors.index.json", lambda data: data.replace(b'"model-1', b'"../m'), "own folder"),
        ("config.json", None, "holds no config.json"),
    ],
)
def test_a_damaged_folder_changes_nothing(tmp_path, name, damage, message):
    checkpoint(tmp_path, stack(*ODD), shards=2)
    path = tmp_path / name
    path.unlink() if damage is None else path.write_bytes(damage(path.read_bytes()))
    refused(tmp_path, message)


def test_an_index_saved_on_windows_is_read(tmp_path):
    source, model = stack(*ODD), stack(*ODD)
    checkpoint(tmp_path, source, shards=2)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()), indent=1), "utf-16", newline="\r\n")
    autotune.load(model, tmp_path)
    assert torch.equal(model[1].weight, source[1].weight)


def test_other_mistakes_are_named(tmp_path):
    refused(tmp_path / "org/name", "snapshot_download")
    refused(None, "must be a path")
    refused(tmp_path, "holds no .safetensors")
    write(tmp_path, stack(*ODD).state_dict(), {})
    refused(tmp_path, "no FP8 weight")
    checkpoint(tmp_path, stack(*ODD))
    refused(tmp_path, "torch.float32", stack(*ODD).float())
    refused(tmp_path, "cannot use the device", device="gpu")
    source, tied = (stack(*ODD).extend([nn.LayerNorm(8), nn.LayerNorm(8)]) for _ in range(2))
    nn.init.normal_(source[3].weight)
    tied[3].weight = tied[2].weight
    checkpoint(tmp_path, source)
    refused(tmp_path, "differ, but the model ties them", tied)


@pytest.mark.parametrize("name", ["fp8-block", "fbgemm"])
def test_a_zero_scale_is_taken_only_for_values_that_are_zero(tmp_path, name):
    form, model = FORMATS[name], stack(*ODD)
    tensors = quantized(stack(*ODD), form)
    tensors[f"0.{form.scale_name}"][0] = 0
    write(tmp_path, tensors, form.config)
    refused(tmp_path, rf"0\.{form.scale_name} is zero where the weight is not")
    tensors["0.weight"][:128] = 0
    write(tmp_path, tensors, form.config)
    autotune.load(model, tmp_path)
    assert torch.equal(model[0](rows(1, 200))[0, :128], model[0].bias[:128])


def rotation(*locations):
    steps = [{"targets": ["Linear"], "location": location} for location in locations]
    return FORMATS["compressed-channel"].config | {
        "transform_config": {"config_groups": {"r": {"apply": steps}}}
    }


@pytest.mark.parametrize("location", ["input", "output", "q_attn", "k_cache"])
def test_only_a_rotation_that_is_folded_into_the_weights_is_taken(tmp_path, location):
    tensors = quantized(stack(*ODD), FORMATS["compressed-channel"])
    write(tmp_path, tensors, rotation("weight_input", location))
    refused(tmp_path, "transform_config rotates activations")
    write(tmp_path, tensors, rotation("weight_input", "weight_output"))
    assert "0" in reasons(autotune.load(stack(*ODD), tmp_path))
