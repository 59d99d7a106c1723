"""Which routed experts a model has, and what one rank holds of them."""

import json
import random

import pytest
import torch
import transformers

from autotune import InputError
from autotune.models.experts import experts_entry
from autotune.models.workload import workload
from autotune_kernels.experts_problem import ExpertsProblem
from models.test_configs import SMALL

QWEN = {**SMALL, "model_type": "qwen3_moe", "moe_intermediate_size": 384}
QWEN |= {"num_experts": 10, "num_experts_per_tok": 3}
LOCAL = {**SMALL, "num_local_experts": 4, "num_experts_per_tok": 2}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}
DBRX = {"model_type": "dbrx", "d_model": 256, "n_heads": 4, "n_layers": 2}
DBRX |= {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2}}
DBRX |= {"ffn_config": {"ffn_hidden_size": 704, "moe_num_experts": 4, "moe_top_k": 2}}


@pytest.fixture
def from_config(tmp_path):
    def load(values, **options):
        (tmp_path / "config.json").write_text(json.dumps(values))
        return workload(tmp_path, **options)

    return load


def counts(work):
    return {shape.label: shape.count for shape in work.experts}


@pytest.mark.parametrize(
    ("model", "options", "expected"),
    [
        ("qwen3-30b-a3b", {}, {"128x8x2048x768": 48}),
        ("qwen3-30b-a3b", {"tp": (1, 4)}, {"128x8x2048x768": 48, "128x8x2048x192": 48}),
        ("qwen3-235b", {"tp": 8, "ep": 8}, {"16x8x4096x1536, EP 8": 94}),
        ("qwen3-235b", {"tp": 8, "ep": 2}, {"64x8x4096x384, EP 2": 94}),
        ("qwen3-235b", {"tp": (1, 2), "ep": 16}, {"8x8x4096x1536, EP 16": 94}),
        ("mixtral-8x7b", {"tp": 2}, {"8x2x4096x7168": 32}),
        ("mixtral-8x7b", {"ep": 3}, {"3x2x4096x14336, EP 3": 32, "2x2x4096x14336, EP 3": 32}),
        ("deepseek-v2-lite", {}, {"64x6x2048x1408": 26}),
        ("deepseek-v3", {"tp": 8}, {"256x8x7168x256": 58}),
        ("llama-8b", {}, {}),
    ],
)
def test_a_rank_holds_its_share_as_engines_deal_it_out(model, options, expected):
    assert counts(workload(model, **options)) == expected


@pytest.mark.parametrize(
    ("model", "billions"), [("mixtral-8x7b", 46.7), ("qwen3-30b-a3b", 30.5), ("qwen3-235b", 235.1)]
)
def test_a_preset_has_its_published_number_of_weights(model, billions):
    work = workload(model, layout="fused")
    vocab, hidden = map(int, work.notes[0].partition("(")[2].partition(")")[0].split("x"))
    dense = sum(shape.n * shape.k * shape.count for shape in work.shapes)
    assert (dense + work.expert_weights + 2 * vocab * hidden) / 1e9 == pytest.approx(billions, abs=0.1)


def test_expert_parallelism_leaves_the_dense_layers_as_they_are():
    assert workload("deepseek-v3", tp=8, ep=8).shapes == workload("deepseek-v3", tp=8).shapes


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (QWEN, {"10x3x256x384": 2}),
        (QWEN | {"mlp_only_layers": [0]}, {"10x3x256x384": 1}),
        (LOCAL | {"model_type": "mixtral"}, {"4x2x256x704": 2}),
        (LOCAL | {"model_type": "llama4_text"}, {"4x2x256x704": 2}),  # transposed
        (LOCAL | {"model_type": "llama4_text", "intermediate_size": 128}, {"4x2x256x128": 2}),
        (DBRX, {"4x2x256x704": 2}),
    ],
)
def test_a_config_gives_its_experts(from_config, config, expected):
    work = from_config(config)
    assert counts(work) == expected
    assert work.expert_weights == sum(shape.weights * shape.count for shape in work.experts)
    notes = [note for note in work.notes if "experts" in note]
    assert len(notes) == (config["model_type"] == "llama4_text") and all("--engine" in note for note in notes)


@pytest.mark.parametrize(
    ("config", "tp", "reason", "weights"),
    [
        (LOCAL | {"model_type": "gpt_oss"}, 1, "biases", 2 * 4 * 3 * 256 * 704),
        (QWEN | {"hidden_act": "gelu"}, 1, "not plain SwiGLU", 2 * 10 * 3 * 256 * 384),
        (QWEN | {"moe_intermediate_size": 6}, 4, "cannot split their width of 6", 2 * 10 * 3 * 256 * 6 // 4),
        (QWEN | {"num_experts_per_tok": 11}, 1, "top_k must be from 1 to 10", 2 * 10 * 3 * 256 * 384),
    ],
)
def test_experts_that_we_cannot_run_are_left_out_but_counted(from_config, config, tp, reason, weights):
    work = from_config(config, tp=tp)
    assert work.shapes and not work.experts
    assert work.expert_weights == weights
    assert any(note.startswith("Routed experts are left out") and reason in note for note in work.notes)


def test_a_module_has_its_experts_unless_their_activation_is_clamped():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**QWEN))
    assert counts(workload(model)) == {"10x3x256x384": 2}
    experts = model.model.layers[0].mlp.experts
    plain = experts._apply_gate
    experts._apply_gate = lambda gate_up: plain(gate_up.clamp(max=10))
    work = workload(model)
    assert counts(work) == {"10x3x256x384": 1}
    assert "Some routed experts are left out: they are not plain SwiGLU." in work.notes


@pytest.mark.parametrize(
    ("ignored", "count"),
    [
        (["model.layers.0.mlp.gate", "re:.*gate", "lm_head"], 2),
        (["model.layers.0.mlp.experts"], 1),
        ([f"model.layers.1.mlp.experts.0.{name}_proj" for name in ("gate", "up", "down")], 1),
        (["re:.*block_sparse_moe.experts.*"], 0),
        (["*.experts.*"], 0),
    ],
)
def test_experts_that_the_checkpoint_does_not_quantize_are_left_out(from_config, ignored, count):
    work = from_config(QWEN | {"quantization_config": BLOCKS | {"ignored_layers": ignored}})
    assert sum(counts(work).values()) == count
    assert any("does not quantize" in note for note in work.notes) == (count < 2)


def test_the_recipe_decides_which_experts_become_problems(from_config):
    work = from_config(QWEN | {"quantization_config": BLOCKS}, tp=(1, 2))
    problems, (note,) = work.experts_problems()
    assert list(problems) == [ExpertsProblem(10, 3, 256, 384, "blockwise")]
    assert "one GPU holds 192" in note
    assert len(work.experts_problems("rowwise").problems) == 2
    problems, (note,) = work.experts_problems("tensorwise")
    assert not problems and "not tensorwise" in note


def test_listed_experts_that_cannot_be_tuned_are_an_error():
    with pytest.raises(InputError, match="8x2x256x96 cannot be tuned: blockwise"):
        workload(experts="8x2x256x96").experts_problems("blockwise")


def test_listed_experts_read_the_same_typed_as_numbers_and_from_json(tmp_path):
    rng = random.Random(0)
    for _ in range(30):
        sizes = [(rng.randint(8, 512), rng.randint(1, 8), *rng.sample(range(1, 4096), 2)) for _ in range(3)]
        times, comma, ep = (
            rng.choice(["x", "X", " x ", "*"]),
            rng.choice([",", ", ", "\n"]),
            rng.randint(1, 4),
        )
        work = workload(experts=comma.join(times.join(map(str, four)) for four in sizes), ep=ep)
        assert [shape.sizes for shape in work.experts] == [(*four, ep) for four in sizes]
        assert workload(experts=sizes, ep=ep) == work
        (tmp_path / "shapes.json").write_text(json.dumps([*map(experts_entry, work.experts)]))
        assert workload(shapes=tmp_path / "shapes.json") == work


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"experts": "128x8x2048"}, "write ExTOPKxHIDDENxWIDTH"),
        ({"experts": "8x2x64x64,8xtwox64x64"}, "item 2: top_k must be a whole number"),
        ({"experts": (8, 2, 64, 64)}, "is not a layer of experts"),
        ({"experts": " "}, "empty"),
        ({"experts": 8}, "not int"),
        ({"experts": "2x8x64x64"}, "top_k must be from 1 to 2"),
        ({"experts": "0x1x64x64"}, "experts must be from 1"),
        ({"experts": "2048x8x65536x65536"}, "over the limit"),
        ({"experts": "8x2x64x64", "tp": 2}, "apply to a model"),
        ({"model": "mixtral-8x7b", "ep": 16}, "only 8 experts"),
        ({"model": "mixtral-8x7b", "tp": 8, "ep": 3}, "does not divide TP 8"),
        ({"model": "mixtral-8x7b", "ep": 0}, "EP size"),
        ({"model": "llama-8b", "ep": 2}, "a model with routed experts"),
        ({"shapes": "64x64", "ep": 2}, "a model with routed experts"),
    ],
)
def test_a_mistake_names_its_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        workload(**options)
