"""Loading and saving models whose routed experts are in FP8."""

import json
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import autotune
from autotune import InputError
from autotune.layers import rounding
from autotune_kernels.experts_reference import quantize_experts
from layers.formats import FORMATS, FP8
from layers.moe import SHAPE, Block, experts_of, moe, outcomes, routed
from layers.test_pretrained import add_config, loaded, plain, stored_config, tuned
from layers.tiny import BF16, LLAMA_SHAPES, error, logits, rows, same_bits

FIRST = "model.layers.0.mlp.experts"
SAVES = {"save": autotune.save, "save_pretrained": lambda model, folder: model.save_pretrained(folder)}


@pytest.fixture
def h100(gpu):
    for recipe in ("rowwise", "blockwise"):
        gpu.tune(*LLAMA_SHAPES, recipe=recipe)
        gpu.tune_experts(SHAPE, recipe=recipe)
    return gpu


def publish(model, folder, form, spoil=lambda tensors: None):
    """Writes each expert's layers apart, with scales that no quantizer of ours would pick."""
    form = FORMATS[form]
    model.save_pretrained(folder)
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    for key in [key for key in tensors if ".experts." in key or key.endswith("o_proj.weight")]:
        (n, k), path = tensors[key].shape, key.removesuffix(".weight")
        shape = {"rowwise": (n, 1), "blockwise": (-(-n // 128), -(-k // 128)), "tensorwise": form.scalar}
        scale = spread = torch.empty(shape[form.recipe]).uniform_(0.002, 0.008).to(form.scale_dtype)
        if form.recipe == "blockwise":
            spread = torch.kron(scale, torch.ones(128, 128))[:n, :k]
        tensors |= {key: (tensors[key].float() / spread).to(FP8), f"{path}.{form.scale_name}": scale}
        if form.input_name:
            tensors[f"{path}.{form.input_name}"] = torch.full(form.scalar, 2**-6)
    spoil(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    add_config(folder, form.config)
    return tensors


def same_weights(got, want, tolerance=0.0):
    state = dict(want.named_parameters())
    return all(error(weight, state[key]) <= tolerance for key, weight in got.named_parameters())


@pytest.mark.parametrize(
    ("kind", "form", "layers"),
    [
        ("qwen3_moe", "fp8-block", "mlp.experts.3.{}_proj gate up down"),
        ("deepseek_v3", "fp8-block", "mlp.experts.3.{}_proj gate up down"),
        ("qwen3_moe", "compressed-channel", "mlp.experts.3.{}_proj gate up down"),
        ("mixtral", "compressed-channel", "block_sparse_moe.experts.3.w{} 1 3 2"),
        ("mixtral", "compressed-tensor", "block_sparse_moe.experts.3.w{} 1 3 2"),
    ],
)
def test_a_published_checkpoint_runs_on_its_own_values_and_is_saved_as_it_came(
    h100, tmp_path, kind, form, layers
):
    source = moe(kind, num_hidden_layers=1)
    stored, (pattern, *names) = publish(source, tmp_path, form), layers.split()
    keys = [f"model.layers.0.{pattern.format(name)}.weight" for name in names]
    first, second = tuned(tmp_path), loaded(tmp_path)
    for model in (first, second):
        [experts] = experts_of(model)
        held = *experts.gate_up_proj.fp8_values[3].chunk(2), experts.down_proj.fp8_values[3]
        assert all(same_bits(values, stored[key]) for values, key in zip(held, keys, strict=True))
        assert error(experts(*(call := routed(9))), source.get_submodule(FIRST)(*call)) < 0.1
    assert outcomes(first.hf_quantizer.summary) == ["fp8"] and same_bits(logits(first), logits(second))

    for name, model in zip(SAVES, (first, second), strict=True):
        SAVES[name](model, folder := tmp_path / name)
        assert all(same_bits(load_file(folder / "model.safetensors")[key], stored[key]) for key in keys)
        assert all(same_bits(logits(load(folder)), logits(model)) for load in (tuned, loaded))
        logits(stock := plain(folder))  # compressed-tensors dequantizes at the first call
        assert same_weights(model, stock, 0.01)


def qwen3_vl():
    """Its experts are published transposed, and its sizes are unlike, so that a wrong turn shows."""
    text = {"hidden_size": 384, "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    text |= {"vocab_size": 96, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 384}
    vision |= {"num_position_embeddings": 4, "deepstack_visual_indexes": []}
    config = AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    return AutoModelForImageTextToText.from_config(config, dtype=BF16).eval()


def publish_stacked(model, folder, form, end, grid, transposed=False, spoil=lambda tensors: None):
    """`grid` gives the shape of a stack's scale. Returns the stacks that the FP8 values stand for."""
    model.save_pretrained(folder)
    tensors = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    exact = {}
    for key in [key for key in tensors if ".experts." in key]:
        stack = tensors[key].mT if transposed else tensors[key]
        scale = spread = torch.empty(grid(*stack.shape)).uniform_(0.002, 0.008)
        for dim in range(3):
            spread = spread if spread.dim() > dim else spread[..., None]
            spread = spread.repeat_interleave(stack.shape[dim] // spread.shape[dim], dim)
        tensors |= {key: (stack.float() / spread).to(FP8).contiguous(), key + end: scale}
        tensors[f"{key}_input_scale"] = torch.tensor(2**-6)
        wide = (tensors[key].float() * spread).to(BF16)
        exact[key] = wide.mT if transposed else wide
    spoil(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    add_config(folder, FORMATS[form].config)
    return exact


def blocks(count, n, k):
    return count, n // 128, k // 128


@pytest.mark.parametrize(
    ("transposed", "form", "end", "grid"),
    [
        (True, "fp8-block", "_scale_inv", blocks),
        (False, "fp8-block", "_scale_inv", blocks),
        (True, "compressed-channel", "_scale", lambda count, n, k: (count, 1, k)),
        (False, "compressed-channel", "_scale", lambda count, n, k: (count, n, 1)),
        (True, "compressed-tensor", "_weight_scale", lambda count, n, k: ()),
        (False, "fp8-static", "_scale_inv", lambda count, n, k: (count, 1, 1)),
    ],
)
def test_experts_that_are_stored_as_stacks_keep_their_values(h100, tmp_path, transposed, form, end, grid):
    exact = publish_stacked(qwen3_vl() if transposed else moe(), tmp_path, form, end, grid, transposed)
    for load in (tuned, loaded):
        model = load(tmp_path, AutoModelForImageTextToText) if transposed else load(tmp_path)
        assert len(experts_of(model)) == len(exact) // 2
        for key, want in exact.items():
            got = model.get_parameter(key)
            assert got.fp8_values.is_contiguous() and torch.equal(got.dequantize(), want)


@pytest.mark.parametrize("load", [tuned, loaded])
@pytest.mark.parametrize("transposed", [True, False])
def test_stacks_whose_scales_run_along_the_inputs_are_dequantized(h100, tmp_path, transposed, load):
    def inputs(count, n, k):
        return (count, n, 1) if transposed else (count, 1, k)

    source = qwen3_vl() if transposed else moe()
    exact = publish_stacked(source, tmp_path, "compressed-channel", "_scale", inputs, transposed)
    model = load(tmp_path, AutoModelForImageTextToText) if transposed else load(tmp_path)
    assert not experts_of(model) and all(torch.equal(model.get_parameter(k), w) for k, w in exact.items())


@pytest.mark.parametrize("load", [tuned, loaded])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda tensors, key: tensors[key].view(torch.uint8)[2, 3].fill_(0xFF),
            "down_proj.2.weight holds NaN",
        ),
        (lambda tensors, key: tensors.pop(f"{key}_scale_inv"), "down_proj.0 needs one of"),
        (lambda tensors, key: tensors.update({f"{key}_scale_inv": torch.ones(3, 1, 1)}), "has 4 experts"),
        (lambda tensors, key: tensors.update({key: tensors[key].to(BF16)}), "has a scale, but is BF16"),
    ],
)
def test_a_bad_stack_is_refused_by_name(tmp_path, load, spoil, message):
    model, key = moe(num_hidden_layers=1), f"{FIRST}.down_proj"
    publish_stacked(model, tmp_path, "fp8-block", "_scale_inv", blocks, spoil=lambda found: spoil(found, key))
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_convert_keeps_the_values_of_experts_that_transformers_loaded_in_fp8(gpu, tmp_path):
    source, model, call = moe(num_hidden_layers=1), moe(num_hidden_layers=1), routed(9)
    old = source.get_submodule(FIRST)
    fp8 = quantize_experts(old.gate_up_proj.data, old.down_proj.data, "blockwise")
    # Without a GPU, `from_pretrained` would dequantize them.
    replace_with_fp8_linear(model, ["lm_head", ".*self_attn"], FineGrainedFP8Config(), pre_quantized=True)
    names = "gate_up_proj", "down_proj", "gate_up_proj_scale_inv", "down_proj_scale_inv"
    model.get_submodule(FIRST).load_state_dict(dict(zip(names, fp8, strict=True)), assign=True)
    assert outcomes(autotune.convert(model, filter=lambda name, layer: name == FIRST)) == ["fp8"]
    [experts] = experts_of(model)
    assert experts.down_proj.fp8_values.data_ptr() == fp8.down.data_ptr()
    assert error(experts(*call), old(*call)) < 0.1
    model.save_pretrained(tmp_path)
    assert same_bits(logits(tuned(tmp_path)), logits(model))


def test_convert_takes_experts_that_compressed_tensors_loaded(h100, tmp_path):
    autotune.convert(source := moe(num_hidden_layers=1))
    source.save_pretrained(tmp_path)
    assert outcomes(autotune.convert(model := plain(tmp_path))) == ["fp8"]
    assert same_weights(model, source, 0.01) and error(logits(model), logits(source)) < 0.1


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_a_16_bit_checkpoint_is_quantized_a_stack_at_a_time(h100, tmp_path, monkeypatch, recipe):
    (source := moe()).save_pretrained(tmp_path)
    seen, alive, quantize = [], [], rounding.quantize_stack

    def counting(stack, recipe):
        seen.append(weakref.ref(stack.untyped_storage()))
        alive.append(sum(storage() is not None for storage in seen))
        return quantize(stack, recipe)

    monkeypatch.setattr(rounding, "quantize_stack", counting)
    model = tuned(tmp_path, device_map="auto", recipe=recipe)
    assert alive == [1] * 4
    assert str(model.hf_quantizer.summary) == str(autotune.convert(source, recipe=recipe))
    assert same_bits(logits(model), logits(source))


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
@pytest.mark.parametrize("form", [None, "fp8-block"])
def test_experts_that_go_to_disk_stay_in_16_bits(h100, tmp_path, form):
    source = moe()
    publish(source, tmp_path, form) if form else source.save_pretrained(tmp_path)
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    model = tuned(tmp_path, device_map=places | {"model.layers.1": "disk"}, recipe="blockwise")
    assert outcomes(model.hf_quantizer.summary) == ["fp8", "it is offloaded to disk"]
    twin = tuned(tmp_path, recipe="blockwise", filter=lambda name, layer: ".1." not in name)
    assert same_bits(logits(model), logits(twin))


@pytest.mark.parametrize("load", [tuned, loaded])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors, key: tensors[key].view(torch.uint8)[3, 3].fill_(0xFF), "up_proj.weight holds NaN"),
        (lambda tensors, key: tensors[f"{key}_scale_inv"].zero_(), "up_proj.weight_scale_inv is zero"),
        (lambda tensors, key: tensors[f"{key}_scale_inv"].fill_(torch.nan), "up_proj.weight_scale_inv must"),
        (lambda tensors, key: tensors.pop(f"{key}_scale_inv"), "up_proj needs one of"),
    ],
)
def test_a_bad_expert_is_refused_by_name(tmp_path, load, spoil, message):
    key = f"{FIRST}.2.up_proj.weight"
    publish(moe(num_hidden_layers=1), tmp_path, "fp8-block", lambda tensors: spoil(tensors, key))
    with pytest.raises(InputError, match=f"{FIRST}.2.{message}"):
        load(tmp_path)


@pytest.mark.parametrize("load", [tuned, loaded])
def test_a_checkpoint_that_lacks_an_expert_is_refused(tmp_path, load):
    def drop(tensors):
        for key in [key for key in tensors if ".experts.2." in key]:
            del tensors[key]

    publish(moe(num_hidden_layers=1), tmp_path, "fp8-block", drop)
    with pytest.raises(InputError, match=rf"it lacks {FIRST}.2.\w+.weight"):
        load(tmp_path)


@pytest.mark.parametrize("load", [tuned, loaded])
@pytest.mark.parametrize("name", ["bias", "pre_quant_scale"])
def test_a_tensor_that_stacking_would_drop_is_refused(tmp_path, load, name):
    extra = {f"model.layers.0.block_sparse_moe.experts.2.w1.{name}": torch.ones(128)}
    publish(moe("mixtral", num_hidden_layers=1), tmp_path, "fp8-block", lambda tensors: tensors.update(extra))
    with pytest.raises(InputError, match=f"no place for its {next(iter(extra))}"):
        load(tmp_path)


def test_experts_that_loading_leaves_alone_get_their_saved_16_bit_weights(tmp_path):
    autotune.convert(model := moe(num_hidden_layers=1))
    autotune.save(model, tmp_path)
    for load in (tuned, loaded):
        experts = load(tmp_path, invariant=True).get_submodule(FIRST)
        assert not experts_of(experts) and same_weights(experts, model.get_submodule(FIRST))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"moe_intermediate_size": 192}, "a multiple of 128"), ({"hidden_act": "gelu"}, "not SwiGLU")],
)
def test_experts_that_cannot_run_in_fp8_are_dequantized(h100, tmp_path, changes, reason):
    publish(source := moe(num_hidden_layers=1, **changes), tmp_path, "fp8-block")
    first, second = tuned(tmp_path), loaded(tmp_path)
    [outcome] = outcomes(first.hf_quantizer.summary)
    assert outcome.startswith("dequantized: ") and reason in outcome
    for model in (first, second):
        assert all(type(w) is torch.nn.Parameter for w in model.get_submodule(FIRST).parameters())
        assert same_weights(model, source, 0.04)


@pytest.mark.parametrize(
    ("options", "want"), [({}, "bf16"), ({"m": [1]}, "fp8"), ({"memory_budget": 2}, "both")]
)
def test_save_gives_the_very_same_experts_back(gpu, tmp_path, options, want):
    gpu.tune_experts(SHAPE, few=60.0)
    model, fresh = Block(), Block()
    assert outcomes(autotune.convert(model, **options)) == [want]
    autotune.save(model, tmp_path)
    assert json.loads((tmp_path / "autotune/manifest.json").read_text())["version"] == 2
    for _ in range(2):  # the second time, it is converted already
        assert outcomes(autotune.load(fresh, tmp_path)) == [want]
        assert all(same_bits(fresh(x), model(x)) for x in (rows(1), rows(5)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"recipe": "tensorwise"}, "the entry of pool"), ({"stored_as": "other"}, "lacks the experts pool")],
)
def test_a_damaged_entry_for_experts_is_refused(tmp_path, changes, message):
    autotune.convert(model := Block())
    autotune.save(model, tmp_path)
    manifest = json.loads((path := tmp_path / "autotune/manifest.json").read_text())
    manifest["experts"]["pool"] |= changes
    path.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=message):
        autotune.load(Block(), tmp_path)


@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_the_config_tells_fp8_experts_from_those_left_alone(h100, tmp_path, save, recipe):
    model = moe("mixtral")
    autotune.convert(model, recipe=recipe, filter=lambda name, layer: name != FIRST)
    SAVES[save](model, tmp_path)
    assert not any(".mlp." in key for key in load_file(tmp_path / "model.safetensors"))
    config = stored_config(tmp_path)
    ignored = [name for name in config.get("ignore") or config["modules_to_not_convert"] if "experts" in name]
    assert "model.layers.0.block_sparse_moe.experts" in ignored and all(".0" in name for name in ignored)
    logits(stock := plain(tmp_path))
    assert same_weights(model, stock, 0.01) and stock.dtype is BF16
    assert all(same_bits(logits(load(tmp_path)), logits(model)) for load in (tuned, loaded))


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_save_pretrained_keeps_each_layer_of_experts_own_recipe(h100, tmp_path, kind):
    model = moe(kind)
    autotune.convert(model, recipe="blockwise", filter=lambda name, layer: name == FIRST)
    autotune.convert(model, recipe="rowwise", filter=lambda name, layer: name != FIRST)
    model.save_pretrained(tmp_path)
    for again in (tuned(tmp_path), loaded(tmp_path)):
        assert [layer._policy.problem.recipe for layer in experts_of(again)] == ["blockwise", "rowwise"]
        assert same_bits(logits(again), logits(model))


def test_a_given_state_is_saved_in_16_bits(h100, tmp_path):
    autotune.convert(model := moe())
    model.save_pretrained(tmp_path, state_dict=model.state_dict())
    assert stored_config(tmp_path) is None
    assert torch.equal(plain(tmp_path).get_submodule(FIRST).down_proj, model.get_submodule(FIRST).down_proj)
