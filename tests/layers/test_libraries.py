"""Converted models in the hands of peft, accelerate, diffusers and sentence-transformers."""

import copy

import accelerate
import diffusers
import peft
import pytest
import safetensors.torch
import torch
import transformers

import autotune
from autotune import Linear
from layers.formats import FORMATS, quantized, write
from layers.moe import SHAPE, moe
from layers.tiny import BF16, IDS, LLAMA_SHAPES, causal_lm, converted, error, logits, reasons, rows, weights

TIMES = {"fp8": {}, "both": {"one": 50.0}, "bf16": {"one": 50.0, "few": 50.0, "many": 50.0}}
MIXED = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
MIXED |= {"model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "cpu"}


@pytest.fixture(params=TIMES)
def kind(request, gpu):
    gpu.tune(*LLAMA_SHAPES, **TIMES[request.param])
    return request.param


@pytest.fixture(params=[False, True], ids=["default", "drop_in"])
def convert(request):
    return lambda model: autotune.convert(model, memory_budget=2, drop_in=request.param)


def with_lora(model, size=0.05, **options):
    config = peft.LoraConfig(target_modules="all-linear", **options)
    model = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    generator = torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            parameter.data.normal_(std=size, generator=generator)
    return model.eval()


@pytest.mark.parametrize("first", ["lora", "convert"])
@pytest.mark.parametrize(("dora", "safe"), [(False, False), (False, True), (True, False)])
def test_a_lora_works_merged_or_not(gpu, kind, convert, first, dora, safe):
    model = causal_lm()
    base, want = logits(model), logits(with_lora(copy.deepcopy(model), use_dora=dora))
    if first == "lora":
        summary = convert(model := with_lora(model, use_dora=dora))
        assert {reason for name, reason in reasons(summary).items() if "lora_" in name} == {
            "it is part of an adapter"
        }
    else:
        convert(model)
        model = with_lora(model, use_dora=dora)
    assert error(logits(model), want) < 0.1 < 0.25 < error(base, want)
    merged = model.merge_and_unload(safe_merge=safe)
    gpu.launched.clear()
    assert error(logits(merged), want) < 0.12
    assert len(converted(merged)) == 14 and len(gpu.launched) == (0 if kind == "bf16" else 14)


@pytest.mark.parametrize("drop_in", [False, True])
@pytest.mark.parametrize("few", [20.0, 50.0])
def test_a_faint_lora_survives_a_merge_into_weights_that_came_in_fp8(gpu, tmp_path, few, drop_in):
    gpu.tune(*LLAMA_SHAPES, few=few)
    write(tmp_path, quantized(causal_lm(), FORMATS["fbgemm"]), FORMATS["fbgemm"].config)
    autotune.load(model := causal_lm(), tmp_path, memory_budget=2, drop_in=drop_in)
    layer, eye = model.model.layers[0].mlp.up_proj, torch.eye(128, dtype=BF16)
    before, model = layer(eye).float(), with_lora(model, size=0.008)
    change = model.get_submodule("base_model.model.model.layers.0.mlp.up_proj").get_delta_weight("default")
    model.merge_and_unload()
    change = change.detach().float().T
    assert ((layer(eye) - before) * change).sum() / change.square().sum() == pytest.approx(1, abs=0.2)


def test_a_lora_trains_on_a_converted_model(kind, convert):
    model = causal_lm()
    plain = with_lora(copy.deepcopy(model))
    convert(model)
    gradients = []
    for each in (with_lora(model), plain):
        each(IDS, labels=IDS).loss.backward()
        gradients.append(torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]))
    assert error(*gradients) < 0.2


def test_an_adapter_alone_is_saved_and_loads_on_a_plain_model(gpu, convert, tmp_path):
    gpu.tune(*LLAMA_SHAPES)
    model = causal_lm()
    plain = copy.deepcopy(model)
    convert(model)
    model = with_lora(model)
    autotune.save(model, tmp_path)
    assert error(logits(peft.PeftModel.from_pretrained(plain, tmp_path)), logits(model)) < 0.1
    autotune.load(fresh := with_lora(causal_lm()), tmp_path)
    assert torch.equal(logits(fresh), logits(model))


PLACEMENTS = {
    "hooks": lambda model, _: accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True),
    "host": lambda model, _: accelerate.cpu_offload(model, "cpu"),
    "host, with buffers": lambda model, _: accelerate.cpu_offload(model, "cpu", offload_buffers=True),
    "part on disk": lambda model, folder: accelerate.dispatch_model(model, MIXED, offload_dir=folder),
}


@pytest.mark.parametrize("place", PLACEMENTS)
def test_a_placed_model_is_converted(gpu, kind, convert, place, tmp_path):
    model = causal_lm()
    want = logits(model)
    summary = convert(PLACEMENTS[place](model, tmp_path))
    count = 7 if "disk" in place else 14
    assert weights(summary).count(kind) == count
    assert ("offloaded to disk" in str(summary)) == ("disk" in place)
    gpu.launched.clear()
    assert error(logits(model), want) < 0.1 and len(gpu.launched) == (0 if kind == "bf16" else count)
    assert all(tensor.is_meta for tensor in model.parameters()) == ("host" in place)


@pytest.mark.parametrize("place", PLACEMENTS)
def test_a_converted_model_is_placed(kind, convert, place, tmp_path):
    model = causal_lm()
    want = logits(model)
    convert(model)
    PLACEMENTS[place](model, tmp_path)
    assert all(error(logits(model), want) < 0.1 for _ in range(2))


def test_an_offloaded_layer_travels_in_fp8_and_leaves_nothing_behind(gpu, tmp_path):
    gpu.tune(*LLAMA_SHAPES)
    model = accelerate.cpu_offload(causal_lm(), "cpu")
    summary = autotune.convert(model, samples=IDS)
    assert all(0.01 < layer.error < 0.06 for layer in summary.layers[:-1])
    want, layer = logits(model), model.model.layers[0].mlp.up_proj
    assert layer.weight_fp8.is_meta and layer._hf_hook.weights_map["weight"].stored_bytes < 1.1 * 256 * 128
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert torch.equal(layer(x := rows(4)), copy.deepcopy(layer)(x)) and error(logits(model), want) < 0.05


def test_a_layer_follows_tensors_that_were_moved_without_it(kind, convert):
    convert(model := causal_lm())
    layer = model.model.layers[0].mlp.up_proj
    accelerate.hooks.add_hook_to_module(layer, accelerate.hooks.AlignDevicesHook("meta"))
    assert layer(rows(4)).is_meta


def denoiser():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 8, "joint_attention_dim": 32, "in_channels": 8}
    blocks = {
        "num_layers": 1,
        "num_single_layers": 1,
        "pooled_projection_dim": 8,
        "axes_dims_rope": (4, 6, 6),
    }
    return diffusers.FluxTransformer2DModel(**sizes, **blocks).to(BF16).eval()


@torch.no_grad()
def denoise(model):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=BF16) for shape in ((1, 20, 8), (1, 4, 32), (1, 8), (1,))]
    return model(*inputs, torch.zeros(20, 3), torch.zeros(4, 3)).sample


def test_diffusers_fuses_converted_projections_and_they_convert_again(gpu, kind, convert):
    gpu.tune((384, 128))
    model = denoiser()
    want = denoise(model)
    convert(model)
    model.fuse_qkv_projections()
    assert error(denoise(model), want) < 0.05
    convert(model)
    assert "transformer_blocks.0.attn.to_qkv" in converted(model) and error(denoise(model), want) < 0.05


@pytest.mark.parametrize("save", [autotune.save, lambda model, folder: model.save_pretrained(folder)])
def test_a_saved_diffusers_model_loads_in_diffusers(gpu, convert, save, tmp_path):
    gpu.tune(*LLAMA_SHAPES, (512, 128))
    summary = convert(model := denoiser())
    assert "fp8" in weights(summary)
    save(model, tmp_path)
    loaded, report = type(model).from_pretrained(tmp_path, torch_dtype=BF16, output_loading_info=True)
    assert not any(report.values()) and error(denoise(loaded), denoise(model)) < 0.05
    if save is autotune.save:
        autotune.load(fresh := denoiser(), tmp_path)
        assert torch.equal(denoise(fresh), denoise(model))


@pytest.mark.parametrize("save", [autotune.save, lambda model, folder: model.save(str(folder))])
def test_a_saved_sentence_transformer_loads_in_its_library(gpu, convert, save, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    gpu.tune(*LLAMA_SHAPES)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "matrix", "product"]
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
    transformers.BertModel(transformers.BertConfig(vocab_size=8, **sizes)).save_pretrained(tmp_path / "bert")
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(tmp_path / "bert")
    model = SentenceTransformer(str(tmp_path / "bert"), device="cpu").append(Dense(128, 64)).to(BF16)
    convert(model)
    assert isinstance(model[-1].linear, Linear)
    save(model, tmp_path / "saved")
    loaded = SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    assert (
        error(*(each.encode("a matrix product", convert_to_tensor=True) for each in (loaded, model))) < 0.05
    )


@pytest.mark.parametrize("module", ["down_proj", "mlp"])
def test_modules_to_save_are_trained_saved_and_loaded(kind, convert, tmp_path, module):
    model = causal_lm(num_hidden_layers=1)
    plain = copy.deepcopy(model)
    convert(model)
    again = copy.deepcopy(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], modules_to_save=[module]))
    before = logits(model)
    model(IDS, labels=IDS).loss.backward()
    torch.optim.Adam([p for name, p in model.named_parameters() if "modules_to_save" in name], 0.03).step()
    model.save_pretrained(tmp_path)
    for base in (plain, again):
        assert error(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model)) < 0.1
    assert error(before, logits(model)) > 0.25


@pytest.mark.parametrize("build", [causal_lm, moe])
def test_accelerate_saves_a_model_that_plain_layers_load(gpu, kind, convert, tmp_path, build):
    gpu.tune_experts(SHAPE)
    want = copy.deepcopy((model := build()).state_dict())
    convert(model)
    accelerate.Accelerator(cpu=True).save_model(model, tmp_path)
    saved = safetensors.torch.load_file(tmp_path / "model.safetensors")
    assert saved.keys() == want.keys() and all(error(saved[key], want[key]) < 0.04 for key in want)


@pytest.mark.parametrize("build", [causal_lm, moe])
def test_accelerate_saves_and_restores_its_state(gpu, kind, convert, tmp_path, build):
    gpu.tune_experts(SHAPE)
    models = build(), build()
    for model, step in zip(models, ("save_state", "load_state"), strict=True):
        convert(model)
        accelerator = accelerate.Accelerator(cpu=True)
        accelerator.prepare(model)
        getattr(accelerator, step)(tmp_path)
    assert error(*map(logits, models)) < 0.02


@pytest.mark.parametrize(
    "wrap",
    [torch.compile, lambda model: peft.get_peft_model(model, peft.LoraConfig(target_modules=["query"]))],
)
def test_a_wrapped_classifier_keeps_its_head(wrap):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.RobertaForSequenceClassification(transformers.RobertaConfig(vocab_size=96, **sizes))
    autotune.convert(wrap(model.to(BF16)))
    assert converted(model) and not converted(model.classifier)
