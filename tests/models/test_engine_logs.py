"""Routed experts from an engine's log."""

import json

import pytest

from autotune import InputError
from autotune.models.shape_lists import parse_file

BLOCKS = ",dtype=fp8_w8a8,block_shape=[128,128]"


def vllm(model, experts=128, width=768, end=BLOCKS):
    name = f"E={experts},N={width},device_name=NVIDIA_H200{end}.json"
    return (
        f"INFO Initializing a V1 LLM engine (v0.35.0) with config: model='{model}', speculative_config="
        "SpeculativeConfig(model='draft'), tokenizer='words'\n"
        f"WARNING Using default MoE config. Config file not found at /mine/{name}, /vllm/configs/{name}\n"
    )


def sglang(model, experts=128, width=768, end=",dtype=fp8_w8a8,block_shape=[128, 128]"):
    path = f"/sglang/configs/triton_3_6_0/E={experts},N={width},device_name=NVIDIA_H200{end}"
    return f"server_args={{'speculative_draft_model_path': 'draft', 'model_path': '{model}'}}\n" + "".join(
        f"[TP0] Config file not found at {path}{down}.json, you can create them\n" for down in ("", "_down")
    )


@pytest.mark.parametrize(
    ("log", "recipe", "labels"),
    [
        (vllm("qwen3-30b-a3b") * 2, "blockwise", ["128x8x2048x768"]),
        (vllm("qwen3-235b", 16, 1536), "blockwise", ["16x8x4096x1536, EP 8"]),
        (vllm("deepseek-v3", 9, 2048), "blockwise", ["9x8x7168x2048, EP 32"]),  # with 32 redundant experts
        (vllm("mixtral-8x7b", 8, 7168, ",dtype=fp8_w8a8"), "rowwise", ["8x2x4096x7168"]),
        (vllm("qwen3-30b-a3b") + vllm("qwen3-235b"), "blockwise", ["128x8x2048x768", "128x8x4096x768"]),
        (sglang("deepseek-v3", 257, 256), "blockwise", ["257x9x7168x256"]),
        (
            sglang("qwen3-30b-a3b", end=",dtype=fp8_w8a8,per_channel_quant=True"),
            "rowwise",
            ["128x8x2048x768"],
        ),
        (vllm("qwen3-30b\r\n  -a3b").replace("N=7", "N=7\r\n"), "blockwise", ["128x8x2048x768"]),
    ],
)
def test_the_model_gives_what_a_tables_name_lacks(log, recipe, labels):
    found = parse_file(log, "server.log")
    assert (found.shapes, found.recipe, [shape.label for shape in found.experts]) == ((), recipe, labels)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            vllm("qwen3-30b-a3b").splitlines()[1],
            "does not name the model. .*--recipe blockwise --experts 128xTOPKxHIDDENx768 in place of the log",
        ),
        (vllm("/gone/model"), "no file or folder '/gone/model'.*--experts 128x"),
        (vllm("mixtral-8x7b"), "mixtral-8x7b has none .*--experts 128x"),
        (vllm("qwen3-30b-a3b", 0, 0), "has none"),
        (vllm("qwen3-30b-a3b", end=",dtype=fp8_w8a8,block_shape=[32,32]"), r"other formats.*\[32,32\]"),
        (sglang("qwen3-30b-a3b", end=",dtype=fp8_w8a8"), "other formats"),  # one scale for each tensor
        (sglang("qwen3-30b-a3b").replace("].json", "]_down.json"), "no missing table"),
        ("Using MoE kernel config from /configs/E=8,N=8,device_name=H.json.", "no missing table"),
    ],
)
def test_experts_that_cannot_be_told_are_not_guessed(log, cause):
    with pytest.raises(InputError, match=cause):
        parse_file(log, "server.log")


@pytest.mark.parametrize(("experts", "held", "ep"), [(60, 8, 8), (60, 7, 8), (60, 10, 6), (160, 3, 64)])
def test_the_ep_size_is_one_that_gives_a_rank_that_many_experts(tmp_path, experts, held, ep):
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 1, "num_experts": experts}
    (tmp_path / "config.json").write_text(json.dumps(config))
    [shape] = parse_file(vllm(tmp_path, held), "server.log").experts
    assert (shape.experts, shape.ep) == (held, ep)
