import json
import sys
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub import errors

from autotune import InputError
from autotune.models import limits
from autotune.models.workload import workload

SMALL = {
    "hidden_size": 256,
    "intermediate_size": 704,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 1000,
}
LLAMA = {"model_type": "llama", **SMALL}
LLAMA_FUSED = {(384, 256): 2, (256, 256): 2, (1408, 256): 2, (256, 704): 2}
FLUX = {
    "_class_name": "FluxTransformer2DModel",
    "num_layers": 1,
    "num_single_layers": 2,
    "num_attention_heads": 2,
}


@pytest.fixture
def save(tmp_path):
    def save(values, name="config.json"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(values))
        return path

    return save


def counts(model, tp=1, layout="fused"):
    return {(shape.n, shape.k): shape.count for shape in workload(model, tp=tp, layout=layout).shapes}


def test_a_file_its_folder_and_a_bom(save):
    path = save(LLAMA)
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert counts(path) == counts(str(path.parent)) == LLAMA_FUSED


@pytest.mark.parametrize(
    ("preset", "config"),
    [
        (
            "llama-8b",
            {
                "model_type": "llama",
                "intermediate_size": 14336,
                "num_key_value_heads": 8,
                "vocab_size": 128256,
            },
        ),
        ("deepseek-v3", {"model_type": "deepseek_v3"}),  # transformers' defaults are the published figures
    ],
)
def test_a_preset_equals_the_built_model(save, preset, config):
    built, listed = (workload(model, tp=(1, 16), layout="both") for model in (save(config), preset))
    assert (built.shapes, built.notes) == (listed.shapes, listed.notes)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        pytest.param(
            LLAMA, {(128, 256): 2, (256, 64): 2, (352, 256): 2, (256, 176): 2}, id="KV heads copied"
        ),
        pytest.param(
            {**SMALL, "model_type": "phi3", "pad_token_id": 0},
            {(128, 256): 2, (256, 64): 2, (352, 256): 2, (256, 176): 2},
            id="held fused",
        ),
        pytest.param(
            {"model_type": "gpt2", "n_embd": 256, "n_head": 8, "n_layer": 1, "n_inner": 640},
            {(192, 256): 1, (256, 64): 1, (160, 256): 1, (256, 160): 1},
            id="transposed weights",
        ),
        pytest.param(
            {**SMALL, "model_type": "falcon", "multi_query": True, "new_decoder_architecture": True}
            | {"num_kv_heads": 8},
            {(192, 256): 2, (256, 64): 2, (256, 256): 4},
            id="a flag that misleads",
        ),
        pytest.param(
            {**SMALL, "model_type": "mixtral"}, {(128, 256): 2, (256, 64): 2}, id="only routed experts"
        ),
        pytest.param(
            {**SMALL, "model_type": "qwen3_next", "num_hidden_layers": 4, "head_dim": 32}
            | {"shared_expert_intermediate_size": 96},
            {(3072, 256): 3, (16, 256): 3, (256, 1024): 3}
            | {(48, 256): 4, (256, 24): 4, (192, 256): 1, (256, 64): 1},
            id="doubled queries and linear attention",
        ),
        pytest.param(
            {**SMALL, "model_type": "gemma4_text", "layer_types": ["sliding_attention", "full_attention"]}
            | {"head_dim": 32, "global_head_dim": 64, "num_global_key_value_heads": 1}
            | {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0},
            {(128, 256): 1, (256, 64): 1, (256, 256): 1, (256, 128): 1, (352, 256): 2, (256, 176): 2},
            id="keys that are the values too",
        ),
        pytest.param(
            {**SMALL, "model_type": "bert", "architectures": ["BertModel"]},
            {(192, 256): 2, (256, 64): 2, (176, 256): 2, (256, 176): 2},
            id="an encoder",
        ),
    ],
)
def test_shards_at_tp_4(save, config, expected):
    assert counts(save(config), tp=4) == expected


def test_cross_attention_fuses_only_keys_and_values(save):
    path = save({"model_type": "whisper", "d_model": 384, "encoder_layers": 1, "decoder_layers": 2})
    found = counts(path)
    assert (found[1152, 384], found[768, 384]) == (3, 2)


def test_gated_linear_attention_joins_its_gate_too(save):
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 16}
    config = SMALL | sizes | {"model_type": "olmo_hybrid", "linear_value_head_dim": 40, "pad_token_id": 0}
    found = counts(save(config | {"layer_types": ["linear_attention", "full_attention"]}))
    assert found[2 * (32 + 80), 256] == found[384, 256] == 1 and (80, 256) not in found


def test_a_model_whose_projections_engines_keep_apart(save):
    found = counts(save({"model_type": "minicpm3", "num_hidden_layers": 1}))
    assert found[768, 2560] == found[288, 2560] == 1


RENAMED = SMALL | {"model_type": "a_new_name", "architectures": ["LlamaForCausalLM"]}


@pytest.mark.parametrize(
    "config",
    [
        RENAMED,
        {"model_type": "llava", "text_config": RENAMED},
        LLAMA | {"architectures": ["LLaMA_ForCausalLM"]},
    ],
)
def test_a_known_model_is_found_under_another_type_or_spelling(save, config):
    assert counts(save(config)) == LLAMA_FUSED


def test_a_config_that_transformers_wrote_with_an_infinity_in_it(tmp_path):
    from transformers import Mamba2Config

    Mamba2Config(num_hidden_layers=1, time_step_limit=(0.0, float("inf"))).save_pretrained(tmp_path)
    assert counts(tmp_path)[4096, 8192] == 1


@pytest.mark.parametrize("multimodal", [False, True])
@pytest.mark.parametrize(
    ("key", "entries", "left"),
    [
        ("modules_to_not_convert", [f"model.layers.{i}.mlp.down_proj" for i in (0, 1)], {(256, 704)}),
        ("modules_to_not_convert", ["model.layers.0.mlp.down_proj", "proj", 7], set()),
        ("ignored_layers", ["self_attn"], {(384, 256), (256, 256)}),
        ("ignored_layers", ["q_proj", "k_proj"], set()),
        ("ignore", ["re:.*(gate|up)_proj$", "re:vision.*", "re:("], {(1408, 256)}),
        ("exclude_modules", ["language_model.model.layers.*.mlp*"], {(1408, 256), (256, 704)}),
    ],
)
def test_shapes_that_a_checkpoint_leaves_in_16_bits_are_listed_and_marked(
    save, multimodal, key, entries, left
):
    config = {"model_type": "llava", "text_config": LLAMA} if multimodal else LLAMA
    path = save(config | {"quantization_config": {"quant_method": "fp8", key: entries}})
    assert counts(path) == LLAMA_FUSED
    assert {(s.n, s.k) for s in workload(path, layout="fused").shapes if not s.quantized} == left


def test_a_multimodal_model_gives_its_language_model(save):
    path = save({"model_type": "llava", "text_config": LLAMA})
    assert counts(path) == LLAMA_FUSED
    assert "vision" in workload(path).notes[0]


def test_a_language_model_that_is_built_only_inside_the_whole(save):
    text = SMALL | {"cross_attention_layers": [], "pad_token_id": 0}
    assert counts(save({"model_type": "mllama", "text_config": text})) == LLAMA_FUSED


def test_an_unknown_split_is_refused_not_guessed(save):
    path = save({"model_type": "mamba", "hidden_size": 64, "num_hidden_layers": 1})
    assert counts(path)[256, 64] == 1
    with pytest.raises(InputError, match=r"split mixer\.in_proj"):
        workload(path, tp=2)


def test_the_checkpoint_sets_the_recipe(save):
    path = save({**LLAMA, "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}})
    assert (workload(path).recipe, counts(path)) == ("blockwise", LLAMA_FUSED)


def test_modelopt_keeps_its_format_beside_the_config(save):
    save({"quantization": {"quant_algo": "FP8"}}, "hf_quant_config.json")
    found = workload(save(LLAMA))
    assert (found.recipe, found.static) == ("tensorwise", True)


def test_a_checkpoints_own_code_is_never_run(save, tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    assert counts(save(LLAMA | own | {"attn_implementation": "flash_attention_2"})) == LLAMA_FUSED
    with pytest.raises(InputError, match="does not know the architecture 'own'"):
        workload(save(LLAMA | own | {"model_type": "own"}))
    assert not marker.exists()


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ([LLAMA], "no JSON object"),
        (SMALL, "no model_type"),
        (LLAMA | {"architectures": ["LlamaWithExtras"]}, "does not know the architecture 'LlamaWithExtras'"),
        (LLAMA | {"hidden_size": "wide"}, "cannot build the model.*hidden_size"),
        (LLAMA | {"intermediate_size": 1 << 21}, "N and K must be from 1"),
        ({"model_type": "llava", "text_config": LLAMA | {"num_hidden_layers": 10**9}}, "over the limit"),
        (LLAMA | {"num_labels": 10**9}, "num_labels is 1000000000, over the limit"),
        (LLAMA | {"hidden_size": "wide", "unusual": 10**9}, "cannot build the model.*hidden_size"),
    ],
)
def test_a_bad_config_names_its_cause(save, config, cause):
    with pytest.raises(InputError, match=cause):
        workload(save(config))


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only there is a config built apart")


@linux_only
@pytest.mark.parametrize(
    ("config", "field"),
    [
        ({"model_type": "swin", "depths": [10**8, 2, 2, 2]}, "depths, which is 100000000"),
        ({"model_type": "musicgen_decoder", "num_hidden_layers": 1, "num_codebooks": 10**9}, "num_codebooks"),
        (LLAMA | {"quantization_config": {"ignore": ["re:(.*)*!"]}}, "ignore, which has"),
    ],
)
def test_any_field_that_costs_too_much_memory_or_time_is_refused(save, monkeypatch, config, field):
    monkeypatch.setattr(limits, "MAX_GROWTH_BYTES", 64 << 20)
    monkeypatch.setattr(limits, "MAX_CPU_S", 1)
    with pytest.raises(InputError, match=f"takes more than 64 MiB or 1 s; check {field}"):
        workload(save(config))


def test_a_huge_number_that_costs_nothing_changes_nothing(save):
    assert counts(save(LLAMA | {"max_position_embeddings": 10**12, "seed": 10**400})) == LLAMA_FUSED


def test_a_folder_without_a_config(tmp_path):
    with pytest.raises(InputError, match=r"holds no config\.json"):
        workload(tmp_path)


def test_a_diffusers_pipeline_gives_its_denoiser(save, tmp_path):
    pytest.importorskip("diffusers")
    save(FLUX, "transformer/config.json")
    assert counts(tmp_path)[256, 1280] == 2  # each single block projects attention and MLP together
    assert counts(save({"_class_name": "FluxPipeline"}, "model_index.json")) == counts(tmp_path)


def test_a_cached_pipeline_gives_its_denoiser_offline(monkeypatch, tmp_path):
    pytest.importorskip("diffusers")
    cached, commit = tmp_path / "models--owner--pipeline", "a" * 40
    for name, text in {
        "refs/main": commit,
        f"snapshots/{commit}/transformer/config.json": json.dumps(FLUX),
    }.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_text(text)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert counts("owner/pipeline")[256, 1280] == 2
    with pytest.raises(InputError, match=r"did not serve its config\.json"):
        workload("owner/uncached")


def test_without_diffusers_the_extra_is_named(save, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(InputError, match=r"fp8-autotune\[diffusers\]"):
        workload(save(FLUX))


def refusal(kind):
    # Not a real response: which HTTP library makes those depends on the client's release.
    return kind("refused", response=Mock(status_code=404, headers={}))


@pytest.mark.parametrize(
    "absent", [refusal(errors.RemoteEntryNotFoundError), errors.LocalEntryNotFoundError("offline")]
)
def test_a_hub_id_downloads_only_configs(save, monkeypatch, absent):
    asked = []

    def download(hub_id, name):
        asked.append(f"{hub_id}/{name}")
        if name != "config.json":
            raise absent
        return str(save(LLAMA))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert counts("owner/model-1.5") == LLAMA_FUSED
    assert asked == ["owner/model-1.5/config.json", "owner/model-1.5/hf_quant_config.json"]


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (refusal(errors.GatedRepoError), "hf auth login"),
        (refusal(errors.RepositoryNotFoundError), "no such model"),
        (refusal(errors.RemoteEntryNotFoundError), "holds no config"),
        (errors.LocalEntryNotFoundError("no connection"), "no connection"),
    ],
)
def test_a_hub_failure_names_its_cause(monkeypatch, error, cause):
    def download(hub_id, name):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(InputError, match=cause):
        workload("owner/model")


def test_a_model_whose_layers_have_configs_of_their_own(save):
    shapes = workload(save({"model_type": "dots3_note_text"}), layout="unfused").shapes
    assert {(16384, 1024), (5120, 8192)} <= {shape.sizes for shape in shapes}
