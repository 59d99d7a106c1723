"""Loading and saving through transformers: `QuantizationConfig`, `save_pretrained` and `load`."""

import copy
import json
import re
import weakref

import accelerate
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

import autotune
from autotune import AutotuneError, InputError, QuantizationConfig
from autotune.layers import rounding
from layers.formats import FORMATS, FP8, quantized, write
from layers.tiny import (
    BF16,
    IDS,
    LLAMA_SHAPES,
    causal_lm,
    converted,
    error,
    logits,
    reasons,
    same_bits,
    weights,
)

UP = "model.layers.0.mlp.up_proj"
MOE = {"num_local_experts": 4, "num_experts_per_tok": 4}


def tuned(folder, auto=AutoModelForCausalLM, device_map=None, **options):
    config = QuantizationConfig(**options)
    more = {"device_map": device_map, "offload_folder": folder / "offload"}
    model, report = auto.from_pretrained(folder, quantization_config=config, output_loading_info=True, **more)
    assert not any(report.values()), report
    return model


def loaded(folder, auto=AutoModelForCausalLM, **options):
    with torch.device("meta"):
        model = auto.from_config(AutoConfig.from_pretrained(folder), dtype=BF16)
    autotune.load(model.eval(), folder, device="cpu", **options)
    return model


def plain(folder, auto=AutoModelForCausalLM):
    model, report = auto.from_pretrained(folder, dtype=BF16, output_loading_info=True)
    assert not any(report.values()), report
    return model


def stored_config(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def add_config(folder, quantization):
    values = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(values | {"quantization_config": quantization}))


def publish_in_fp8(model, folder):
    """Writes `folder` in FP8 and `folder/wide` dequantized, in the layout that the model is published in."""
    for place in (folder / "wide", folder):
        model.save_pretrained(place)
    wide = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    fp8 = dict(wide)
    for key in [
        key for key in wide if re.search(r"(proj|\.w\d|\.[qkvo])\.weight$", key) and "vision" not in key
    ]:
        fp8[key], fp8[key + "_scale_inv"] = (
            (wide[key].float() * 256).clamp(-448, 448).to(FP8),
            torch.tensor(2**-8),
        )
        wide[key] = (fp8[key].float() / 256).to(BF16)
    save_file(wide, folder / "wide/model.safetensors", {"format": "pt"})
    save_file(fp8, folder / "model.safetensors", {"format": "pt"})
    add_config(folder, FORMATS["fp8"].config)


@pytest.fixture
def mixed(gpu):
    """Attention keeps both copies, keys and values stay in BF16, and the MLP is FP8 alone."""
    attention, keys, *mlp = LLAMA_SHAPES
    for recipe in ("rowwise", "tensorwise", "blockwise"):
        gpu.tune(attention, one=50.0, recipe=recipe)
        gpu.tune(keys, one=50.0, few=50.0, many=50.0, recipe=recipe)
        gpu.tune(*mlp, recipe=recipe)


@pytest.mark.parametrize("device_map", [None, "auto"])
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_a_16_bit_checkpoint_comes_out_as_convert_leaves_it(mixed, tmp_path, recipe, device_map):
    source = causal_lm(tie_word_embeddings=True, attention_bias=True)
    source.save_pretrained(tmp_path)
    model = tuned(tmp_path, device_map=device_map, recipe=recipe, memory_budget=2)
    summary = autotune.convert(source, recipe=recipe, memory_budget=2)
    assert set(weights(summary)) == {"fp8", "both", "bf16", None} and str(model.hf_quantizer.summary) == str(
        summary
    )
    assert all(torch.equal(logits(model, ids), logits(source, ids)) for ids in (IDS, IDS[:, :1]))
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.dtype is BF16
    assert model.get_submodule(UP).weight.shape == (256, 128) and "autotune" in repr(model.config)


def test_each_16_bit_weight_is_freed_before_the_next_is_read(gpu, tmp_path, monkeypatch):
    gpu.tune(*LLAMA_SHAPES)
    causal_lm().float().save_pretrained(tmp_path)
    seen, alive, quantize = [], [], rounding.quantize_weight

    def counting(weight, recipe):
        seen.append(weakref.ref(weight.untyped_storage()))
        alive.append(sum(storage() is not None for storage in seen))
        return quantize(weight, recipe)

    monkeypatch.setattr(rounding, "quantize_weight", counting)
    assert tuned(tmp_path).dtype is BF16
    assert len(alive) == 14 and max(alive) == 1


def test_the_options_are_those_of_convert(gpu, tmp_path):
    gpu.tune(*LLAMA_SHAPES, (96, 128), one=50.0)
    causal_lm().save_pretrained(tmp_path)
    model = tuned(tmp_path, filter=lambda name, layer: "layers" not in name, include=["head"], m=[8])
    assert converted(model) == ["lm_head"] and weights(model.hf_quantizer.summary)[-1] == "fp8"
    config = QuantizationConfig.from_dict(json.loads(model.config.to_json_string())["quantization_config"])
    assert (config.include, config.m) == (["head"], [8])
    for options, message in [
        ({"recipe": "rows"}, "unknown recipe"),
        ({"m": 3}, "m takes"),
        ({"mode": 1}, "mode"),
    ]:
        with pytest.raises(InputError, match=message):
            QuantizationConfig(**options)


@pytest.mark.parametrize("name", FORMATS)
def test_an_fp8_checkpoint_keeps_its_values_as_load_does(gpu, tmp_path, name):
    source, form = causal_lm(), FORMATS[name]
    tensors = quantized(source, form)
    write(tmp_path, tensors, form.config, shards=2)
    source.config.save_pretrained(tmp_path)
    if "quant_algo" not in form.config:
        add_config(tmp_path, form.config)
    model = tuned(tmp_path)
    assert len(converted(model)) == 14 and "bf16" not in weights(model.hf_quantizer.summary)
    assert same_bits(model.get_submodule(UP).weight_fp8, tensors[f"{UP}.weight"])
    assert (
        torch.equal(logits(model), logits(loaded(tmp_path))) and error(logits(model), logits(source)) < 0.15
    )


@pytest.mark.parametrize(
    ("changes", "quantization", "message"),
    [
        ({f"{UP}.weight_scale": torch.tensor(0.0)}, None, "weight_scale is zero"),
        ({f"{UP}.pre_quant_scale": torch.ones(128)}, None, "no place for its .*pre_quant_scale"),
        ({f"{UP}.weight": torch.zeros(256, 128, dtype=torch.int8)}, None, "has a scale, but is I8"),
        ({}, {"quant_method": "awq"}, "awq"),
    ],
)
def test_a_checkpoint_that_would_give_wrong_output_is_refused(tmp_path, changes, quantization, message):
    source = causal_lm()
    write(tmp_path, quantized(source, FORMATS["fp8"]) | changes, {})
    source.config.save_pretrained(tmp_path)
    add_config(tmp_path, quantization or FORMATS["fp8"].config)
    with pytest.raises(InputError, match=message):
        tuned(tmp_path)


def multimodal():
    text = causal_lm("ministral3", head_dim=32).config.to_dict()
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"model_type": "pixtral", "head_dim": 16, "image_size": 28, "patch_size": 14}
    config = transformers.Mistral3Config(text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=BF16)


def untied():
    model = causal_lm()
    model.config.tie_word_embeddings = True
    return model


def with_fp32_bias():
    sizes = {
        "moe_intermediate_size": 32,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "first_k_dense_replace": 1,
    }
    model = causal_lm("glm4_moe", head_dim=32, **sizes)
    model.model.layers[1].mlp.gate.e_score_correction_bias = 1 + torch.arange(4.0) * 1e-4
    return model


def with_computed_buffer():
    sizes = {
        "mamba_d_ssm": 128,
        "mamba_n_heads": 4,
        "mamba_d_head": 32,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
    }
    return causal_lm("falcon_h1", ssm_multipliers=[0.5, 2.0, 0.25, 1.5, 0.75], **sizes)


LAYOUTS = {
    "renamed": multimodal,
    "joined experts": lambda: causal_lm("mixtral", **MOE),
    "untied": untied,
    "kept in FP32": with_fp32_bias,
    "computed buffer": with_computed_buffer,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_tensor_has_the_name_type_and_tie_that_transformers_gives_it(tmp_path, layout):
    auto = transformers.AutoModelForImageTextToText if layout == "renamed" else AutoModelForCausalLM
    publish_in_fp8(LAYOUTS[layout](), tmp_path)
    reference = plain(tmp_path / "wide", auto)
    want = dict(reference.named_parameters()) | dict(reference.named_buffers())
    first = loaded(tmp_path, auto, drop_in=True)
    autotune.save(first, tmp_path / "own")
    for model in (first, tuned(tmp_path, auto), loaded(tmp_path / "own", auto, drop_in=True)):
        got = dict(model.named_parameters()) | dict(model.named_buffers())
        assert got.keys() == want.keys() and converted(model)
        assert all(got[key].dtype == want[key].dtype and torch.equal(got[key], want[key]) for key in want)
        assert torch.equal(logits(model), logits(reference))


def test_experts_that_transformers_splits_for_compressed_tensors_load_as_fp8_layers(gpu, tmp_path):
    sizes = {"head_dim": 32, "intermediate_size_mlp": 256, "num_hidden_layers": 1, "num_local_experts": 2}
    source, form = causal_lm("llama4_text", **sizes), FORMATS["compressed-channel"]
    block = source.model.layers[0].feed_forward
    block.experts = transformers.quantizers.base.SequentialLlama4TextExperts(source.config).to(BF16)
    write(tmp_path, quantized(source, form), {})
    source.config.save_pretrained(tmp_path)
    add_config(tmp_path, form.config)
    model = tuned(tmp_path)
    assert "model.layers.0.feed_forward.experts.1.up_proj" in converted(model)
    assert all(torch.equal(model.get_parameter(key), value) for key, value in source.named_parameters())
    with pytest.raises(InputError, match="holds each expert apart"):
        loaded(tmp_path)


def test_a_model_that_was_changed_after_it_was_built_still_loads(tmp_path):
    def build():
        model = causal_lm()
        model.model.norm.float().weight.data.uniform_(1, 1.01)
        model.extra = nn.Linear(4, 4, dtype=BF16)
        return model

    source, model = build(), build()
    write(tmp_path, quantized(source, FORMATS["fp8"]), FORMATS["fp8"].config)
    autotune.load(model, tmp_path)
    assert all(torch.equal(model.get_parameter(key), value) for key, value in source.named_parameters())


@pytest.mark.parametrize("knows_ties", [False, True])
@pytest.mark.parametrize("in_fp8", [False, True])
def test_layers_on_disk_stay_in_16_bits_and_run(gpu, tmp_path, monkeypatch, in_fp8, knows_ties):
    def as_in_transformers_5_5(*args, **keywords):
        return {key: entry for key, entry in index(*args, **keywords).items() if key != "lm_head.weight"}

    index = transformers.modeling_utils.accelerate_disk_offload
    if not knows_ties:
        monkeypatch.setattr(transformers.modeling_utils, "accelerate_disk_offload", as_in_transformers_5_5)
    gpu.tune(*LLAMA_SHAPES)
    publish_in_fp8(causal_lm(tie_word_embeddings=True), tmp_path)
    places = {"model.layers.0": "cpu", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    places |= dict.fromkeys(["model.embed_tokens", "model.layers.1", "lm_head"], "disk")
    model = tuned(tmp_path if in_fp8 else tmp_path / "wide", device_map=places)
    assert [kind is None for kind in weights(model.hf_quantizer.summary)] == [False] * 7 + [True] * 8
    assert error(logits(model), logits(plain(tmp_path / "wide"))) < 0.1


def test_a_device_map_is_made_for_the_sizes_in_fp8(gpu, tmp_path):
    gpu.tune(*LLAMA_SHAPES)
    source = causal_lm(num_hidden_layers=8)
    source.save_pretrained(tmp_path)
    memory = {"cpu": int(0.75 * source.get_memory_footprint())}
    options = {"quantization_config": QuantizationConfig(), "device_map": "auto", "max_memory": memory}
    assert len(converted(AutoModelForCausalLM.from_pretrained(tmp_path, **options))) == 56


def test_what_save_wrote_comes_back_bit_for_bit(mixed, tmp_path):
    source = causal_lm()
    before = autotune.convert(source, memory_budget=2, precise=False, mode="graph")
    autotune.save(source, tmp_path)
    model = tuned(tmp_path)
    assert weights(model.hf_quantizer.summary) == weights(before) and model.get_submodule(UP)._mode == "graph"
    assert all(torch.equal(logits(model, ids), logits(source, ids)) for ids in (IDS, IDS[:, :1]))


def test_save_pretrained_over_what_save_wrote_leaves_no_old_weight_in_use(mixed, tmp_path):
    old, new = causal_lm(), causal_lm()
    for model in (old, new):
        autotune.convert(model, memory_budget=2)
    autotune.save(old, tmp_path)
    new.save_pretrained(tmp_path)
    for model in (tuned(tmp_path, memory_budget=2), loaded(tmp_path, memory_budget=2)):
        assert all(error(logits(model, ids), logits(new, ids)) < 0.1 for ids in (IDS, IDS[:, :1]))


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
@pytest.mark.parametrize("way", ["default", "drop_in", "quantizer"])
def test_save_pretrained_writes_the_same_model(gpu, tmp_path, recipe, way):
    gpu.tune(*LLAMA_SHAPES, recipe=recipe)
    model = causal_lm(tie_word_embeddings=True, attention_bias=True)
    if way == "quantizer":
        model.save_pretrained(tmp_path / "wide")
        model = tuned(tmp_path / "wide", recipe=recipe)
    else:
        autotune.convert(model, recipe=recipe, drop_in=way == "drop_in")
    copy.deepcopy(model).save_pretrained(tmp_path, max_shard_size="200KB")
    assert torch.equal(logits(tuned(tmp_path)), logits(model))
    assert torch.equal(logits(loaded(tmp_path)), logits(model))
    assert error(logits(plain(tmp_path)), logits(model)) < 0.1


@pytest.mark.parametrize("drop_in", [False, True])
def test_save_pretrained_keeps_each_layers_own_recipe(gpu, tmp_path, drop_in):
    model, recipes = causal_lm(), {"self_attn": "blockwise", "0.mlp": "tensorwise", "1.mlp": "rowwise"}
    for part, recipe in recipes.items():
        gpu.tune(*LLAMA_SHAPES, recipe=recipe)
        autotune.convert(model, recipe=recipe, drop_in=drop_in, filter=lambda name, _, p=part: p in name)
    model.save_pretrained(tmp_path)
    assert len(stored_config(tmp_path)["config_groups"]) == 3
    for again in (tuned(tmp_path), loaded(tmp_path)):
        assert torch.equal(logits(again), logits(model)) and len(converted(again)) == 14
        for path in converted(again):
            assert again.get_submodule(path)._problem == model.get_submodule(path)._problem
    assert error(logits(plain(tmp_path)), logits(model)) < 0.1


@pytest.mark.parametrize("drop_in", [False, True])
@pytest.mark.parametrize("given", ["plain", "converted", "offloaded"])
def test_save_pretrained_writes_the_state_that_it_is_given(mixed, tmp_path, given, drop_in):
    model, other = causal_lm(), causal_lm()
    want = logits(model if given == "offloaded" else other)
    autotune.convert(model, memory_budget=2, drop_in=drop_in)
    if given == "converted":
        autotune.convert(other, memory_budget=2, drop_in=drop_in)
    elif given == "offloaded":
        accelerate.cpu_offload(model.model.layers[0].mlp, "cpu")
        other = model
    model.save_pretrained(tmp_path, state_dict=other.state_dict())
    assert stored_config(tmp_path) is None and error(logits(plain(tmp_path)), want) < 0.1


def test_fp8_values_under_a_name_that_the_model_lacks_are_not_saved(mixed, tmp_path):
    autotune.convert(model := causal_lm())
    with pytest.raises(AutotuneError, match="drop_in=True"):
        model.save_pretrained(tmp_path, state_dict=model.model.state_dict())


@pytest.mark.parametrize("save", [autotune.save, lambda model, folder: model.save_pretrained(folder)])
def test_a_saved_encoder_decoder_with_a_head_of_its_own_generates(gpu, tmp_path, save):
    gpu.tune(*LLAMA_SHAPES)
    auto, sizes = (
        transformers.AutoModelForSeq2SeqLM,
        {"d_model": 128, "d_ff": 256, "num_layers": 1, "num_heads": 2},
    )
    source = auto.from_config(
        transformers.T5Config(vocab_size=96, decoder_start_token_id=0, **sizes), dtype=BF16
    )
    source.lm_head.weight = nn.Parameter(torch.randn(96, 128, dtype=BF16))
    autotune.convert(source.eval())
    save(source, tmp_path)
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    models = source, tuned(tmp_path, auto), loaded(tmp_path, auto), plain(tmp_path, auto)
    want, *ours, stock = (model.generate(IDS, **options).logits[0] for model in models)
    assert all(torch.equal(got, want) for got in ours) and error(stock, want) < 0.15


def test_a_layer_in_16_bits_is_saved_so_unless_engines_join_it_with_one_in_fp8(gpu, tmp_path):
    gpu.tune((128, 128), (256, 128))
    model = causal_lm(num_hidden_layers=1)
    autotune.convert(model)
    model.save_pretrained(tmp_path)
    in_fp8 = {
        key.split(".")[-2] for key, t in load_file(tmp_path / "model.safetensors").items() if t.dtype is FP8
    }
    assert in_fp8 == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj"}
    assert stored_config(tmp_path)["ignore"] == ["model.layers.0.mlp.down_proj", "lm_head"]


def test_a_model_that_has_all_its_16_bit_weights_is_saved_as_they_are(gpu, tmp_path):
    gpu.tune(*LLAMA_SHAPES, one=50.0)
    model = causal_lm()
    want = logits(model)
    autotune.convert(model, memory_budget=2)
    model.save_pretrained(tmp_path)
    assert stored_config(tmp_path) is None and torch.equal(logits(plain(tmp_path)), want)


@pytest.mark.parametrize("drop_in", [False, True])
def test_a_model_of_which_only_a_part_was_given_to_convert_is_saved_dequantized(gpu, tmp_path, drop_in):
    gpu.tune(*LLAMA_SHAPES)
    model = causal_lm()
    autotune.convert(model.model.layers, drop_in=drop_in)
    model.save_pretrained(tmp_path)
    assert stored_config(tmp_path) is None and error(logits(plain(tmp_path)), logits(model)) < 0.1


@pytest.mark.parametrize("save", [autotune.save, lambda model, folder: model.save_pretrained(folder)])
def test_the_config_names_experts_and_routers_that_stayed_in_16_bits(gpu, tmp_path, save):
    from compressed_tensors.utils.match import match_name

    gpu.tune(*LLAMA_SHAPES)
    model = causal_lm("mixtral", **MOE)
    autotune.convert(model)
    save(model, tmp_path)
    ignore = stored_config(tmp_path)["ignore"]
    for key, tensor in load_file(tmp_path / "model.safetensors").items():
        if tensor.dim() > 1 and "embed" not in key and "scale" not in key:
            ignored = any(match_name(key.removesuffix(".weight"), entry) for entry in ignore)
            assert ignored == (tensor.dtype is not FP8), key
    assert error(logits(plain(tmp_path)), logits(model)) < 0.1


@pytest.mark.parametrize("whole", [False, True])
def test_a_compiled_model_is_saved_under_its_own_names(gpu, tmp_path, whole):
    def compiled(model):
        if not whole:
            model.model.layers[0] = torch.compile(model.model.layers[0])
        return torch.compile(model) if whole else model

    gpu.tune(*LLAMA_SHAPES)
    source = causal_lm()
    autotune.convert(source)
    want = logits(source)
    autotune.save(compiled(source), tmp_path)
    autotune.load(model := compiled(causal_lm()), tmp_path)
    with torch.compiler.set_stance("force_eager"):
        assert torch.equal(logits(model), want) and error(logits(plain(tmp_path)), want) < 0.1


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
@pytest.mark.parametrize("samples", [None, IDS])
def test_convert_keeps_the_values_that_compressed_tensors_loaded(gpu, tmp_path, recipe, samples):
    gpu.tune(*LLAMA_SHAPES, recipe=recipe)
    source = causal_lm()
    autotune.convert(source, recipe=recipe)
    source.save_pretrained(tmp_path)
    model = plain(tmp_path)
    assert weights(autotune.convert(model, samples=samples)) == ["fp8"] * 14 + [None]
    assert same_bits(model.get_submodule(UP).weight_fp8, source.get_submodule(UP).weight_fp8)
    assert error(logits(model), logits(source)) < 0.05
    model.save_pretrained(tmp_path / "again")
    assert torch.equal(logits(tuned(tmp_path / "again")), logits(model))


@pytest.mark.parametrize("name", ["fp8-block", "fp8-static"])
def test_convert_keeps_the_values_of_the_fp8_layers_of_transformers(gpu, tmp_path, name):
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    form, source, model = FORMATS[name], causal_lm(), causal_lm()
    tensors = quantized(source, form)
    config = transformers.FineGrainedFP8Config.from_dict(dict(form.config))
    replace_with_fp8_linear(model, ["lm_head"], config, pre_quantized=True).load_state_dict(
        tensors, assign=True
    )
    summary = autotune.convert(model, filter=lambda name, layer: name != UP)
    assert "filter" in reasons(summary)[UP]
    with pytest.raises(AutotuneError, match=f"cannot save {UP}"):
        model.save_pretrained(tmp_path)
    autotune.convert(model)
    assert same_bits(model.get_submodule(UP).weight_fp8, tensors[f"{UP}.weight"])
    assert error(logits(model), logits(source)) < 0.15


@pytest.mark.parametrize("drop_in", [False, True])
def test_generate_with_a_static_cache_compiles_its_step_as_one_graph(gpu, drop_in):
    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return graph

    torch.compiler.reset()
    gpu.tune(*LLAMA_SHAPES)
    model, graphs = causal_lm(num_hidden_layers=1), []
    autotune.convert(model, drop_in=drop_in)
    options = {"cache_implementation": "static", "min_new_tokens": 5, "max_new_tokens": 5}
    config = transformers.CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True  # or only a GPU would
    assert torch.equal(model.generate(IDS, compile_config=config, **options), model.generate(IDS, **options))
    (graph,) = graphs
    assert (graph.count("autotune.linear"), graph.count("autotune.silu_mul_linear")) == (6, 1)
