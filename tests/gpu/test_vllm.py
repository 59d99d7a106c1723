"""Whole vLLM engines on seeded models, stock and with the plug-in. They start side by side, in minutes."""

import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import save_file

from autotune_db.table import write_table
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.operations.gated_mlp import GatedMlp
from fused_winners import fused_winners
from plugins.checkpoints import quantization_config, quantized, unstacked
from plugins.experts import winners as experts_winners
from rig import DEVICE, needs_gpu

pytestmark = [
    needs_gpu,
    pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM"),
]

PROCESS = Path(__file__).parents[1] / "plugins/vllm_process.py"
# Qwen2 has biases, and Qwen3 has norms that no linear layer follows.
MODELS = {"channel": "llama", "fp8-static": "qwen2", "fp8-block": "qwen3"}
HIDDEN, WIDTH = 2048, 8192
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 512, "norm_topk_prob": True}
SETTINGS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",  # it would take minutes to compile, and round the weights' scales
}


def save_model(folder, architecture, form, seed=0):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "num_hidden_layers": 2, "vocab_size": 4096}
    sizes |= EXPERTS if architecture.endswith("_moe") else {}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128}
    config = AutoConfig.for_model(architecture, **sizes, **heads, tie_word_embeddings=False, dtype="bfloat16")
    torch.manual_seed(seed)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config)
    tensors = {}
    for name, tensor in (part for item in model.state_dict().items() for part in unstacked(*item)):
        if tensor.dim() == 1:
            tensor += 0.2 * torch.randn_like(tensor)
        if form and name.endswith("_proj.weight"):
            parts = quantized(tensor.float(), form)
            tensors |= {name.removesuffix("weight") + part: value.cpu() for part, value in parts.items()}
        else:
            tensors[name] = tensor.cpu()
    saved = config.to_dict() | {"architectures": [type(model).__name__]}
    folder.mkdir()
    saved |= {"quantization_config": quantization_config(form)} if form else {}
    (folder / "config.json").write_text(json.dumps(saved))
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def save_adapter(folder):
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    layer = "base_model.model.model.layers.0.self_attn.o_proj"
    a, b = (0.1 * torch.randn(shape) for shape in ((8, HIDDEN), (HIDDEN, 8)))
    save_file(
        {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}, folder / "adapter_model.safetensors"
    )
    return str(folder)


class Run(NamedTuple):
    log: str
    found: dict | None

    def __getitem__(self, name):
        assert self.found is not None, self.log[-5000:]
        return self.found[name]


def run_engine(folder, name, job, plugin, cache):
    (folder / f"{name}.job").write_text(json.dumps(job))
    result = folder / f"{name}.json"
    env = (
        os.environ | SETTINGS | {"AUTOTUNE_PLUGIN": str(int(plugin)), "VLLM_CACHE_ROOT": str(folder / cache)}
    )
    env["AUTOTUNE_FP8_HEAD"] = str(int(job.get("fp8_head", False)))
    if plugin and DEVICE.capability == 90:
        mlps = (GatedMlp(HIDDEN, WIDTH, recipe) for recipe in ("rowwise", "blockwise"))
        winners = [winner for mlp in mlps for winner in fused_winners(mlp, DEVICE)]
        # Blockwise experts are left to the defaults.
        winners += experts_winners(ExpertsProblem(16, 4, HIDDEN, 512, "rowwise"), DEVICE)
        write_table(table := folder / f"{name}.table", winners)
        env["AUTOTUNE_TABLE"] = str(table)
    command = [sys.executable, PROCESS, folder / f"{name}.job", result]
    with (folder / f"{name}.log").open("w") as log:
        subprocess.run(command, env=env, stdout=log, stderr=log, check=False, timeout=600)
    found = json.loads(result.read_text()) if result.exists() else None
    return Run((folder / f"{name}.log").read_text(), found)


def run_side_by_side(folder, jobs):
    """Each name's list of (job, whether the plug-in is on) runs in order, with one compile cache."""

    def in_order(name):
        return [
            run_engine(folder, f"{name}-{i}", *job, cache=f"cache-{name}") for i, job in enumerate(jobs[name])
        ]

    with ThreadPoolExecutor(len(jobs)) as threads:
        return dict(zip(jobs, threads.map(in_order, jobs), strict=True))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("engines"), {}
    for form, architecture in MODELS.items():
        plain = {"model": save_model(folder / architecture, architecture, None)}
        fp8 = {"model": save_model(folder / form, architecture, form)}
        jobs |= {f"{form}-bf16": [(plain, False)], f"{form}-stock": [(fp8, False)], form: [(fp8, True)]}
    channel = jobs["channel"][0][0]
    jobs["channel-stock"].append((channel, True))
    jobs["channel"].append((channel, False))
    jobs["online"] = [(jobs["channel-bf16"][0][0] | {"quantization": "autotune"}, True)]
    return run_side_by_side(folder, jobs)


@pytest.fixture(scope="module")
def changes(tmp_path_factory):
    """vLLM cannot reload a model that has LoRA enabled, so each change has its own engines."""
    folder, jobs = tmp_path_factory.mktemp("changes"), {}
    model, other = (save_model(folder / str(seed), "llama", "channel", seed) for seed in (0, 1))
    for name, job in {
        "adapted": {"adapter": save_adapter(folder / "adapter")},
        "reloaded": {"other": other},
    }.items():
        jobs |= {name: [(job | {"model": model}, True)], f"{name}-stock": [(job | {"model": model}, False)]}
    return run_side_by_side(folder, jobs)


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    """The plug-in with its FP8 head, and without."""
    folder = tmp_path_factory.mktemp("heads")
    model, other = (save_model(folder / str(seed), "llama", "channel", seed) for seed in (0, 1))
    job = {"model": model, "other": other}
    return run_side_by_side(
        folder, {name: [(job | {"fp8_head": name == "on"}, True)] for name in ("on", "off")}
    )


@pytest.fixture(scope="module")
def mixtures(tmp_path_factory):
    """A small Qwen3-MoE in 16 bits, and in each format with and without the plug-in."""
    folder = tmp_path_factory.mktemp("mixtures")
    plain = {"model": save_model(folder / "plain", "qwen3_moe", None)}
    jobs = {"bf16": [(plain, False)], "online": [(plain | {"quantization": "autotune"}, True)]}
    for form in ("channel", "fp8-block"):
        fp8 = {"model": save_model(folder / form, "qwen3_moe", form)}
        jobs |= {f"{form}-stock": [(fp8, False)], form: [(fp8, True)]}
    return run_side_by_side(folder, jobs)


def distance(first, second):
    return float((torch.tensor(first) - torch.tensor(second)).square().mean().sqrt())


def fused(run):
    """On Hopper the MLP has fused winners, so SiLU needs no kernel of its own."""
    kernels = set(run["kernels"])
    return "rms_norm_quantize" in kernels and ("silu_mul_quantize" in kernels) == (DEVICE.capability != 90)


@pytest.mark.parametrize("name", [*MODELS, "online"])
def test_log_probabilities_are_as_close_to_bf16s_as_stock_fp8s_are(runs, name):
    form = "channel" if name == "online" else name
    ours, stock, bf16 = (runs[key][0] for key in (name, f"{form}-stock", f"{form}-bf16"))
    stock_error, our_error = (distance(run["scores"], bf16["scores"]) for run in (stock, ours))
    print(f"{name}: ours {our_error:.4f}, stock {stock_error:.4f}")
    assert 0 < our_error < 1.1 * stock_error < 0.3
    assert distance(*ours["decoded"]) < 2 * stock_error
    assert ours.log.count("fp8-autotune: 8 linear layers") == 1 and "fp8-autotune" not in stock.log


@pytest.mark.parametrize("name", MODELS)
def test_norms_and_silu_are_fused(runs, name):
    assert fused(runs[name][0]) and "0 declined" in runs[name][0].log


@pytest.mark.parametrize("name", [*MODELS, "online"])
def test_nothing_compiles_or_grows_after_start_up(runs, name):
    [run, *_] = runs[name]
    assert not [kernel for kernel in run["compiled"] if kernel.startswith("autotune")]
    assert run["grown_bytes"] < 1 << 20


@pytest.mark.skipif(DEVICE is None or DEVICE.capability != 90, reason="the winners are stored only on Hopper")
@pytest.mark.parametrize("name", ["channel", "fp8-block", "online"])
def test_routed_experts_run_our_kernels_and_are_as_close_to_bf16_as_stock_fp8_is(mixtures, name):
    form = "channel" if name == "online" else name
    [ours], [stock], [bf16] = (mixtures[key] for key in (name, f"{form}-stock", "bf16"))
    stock_error, our_error = (distance(run["scores"], bf16["scores"]) for run in (stock, ours))
    print(f"{name}: ours {our_error:.4f}, stock {stock_error:.4f}")
    # Rounding changes which experts some tokens get, so the errors vary more than a dense model's.
    assert 0 < our_error < 1.25 * stock_error and distance(*ours["decoded"]) < 2 * stock_error
    tally = "0 tuned, 0 shipped, 2 default" if name == "fp8-block" else "2 tuned"
    assert f"2 layers of experts: {tally}" in ours.log and "fused_moe_kernel" not in ours["kernels"]
    assert not [kernel for kernel in ours["compiled"] if kernel.startswith("autotune")]
    assert ours["grown_bytes"] < 1 << 20


def test_a_warm_compile_cache_runs_what_was_asked_for(runs):
    assert [fused(run) for run in runs["channel"]] == [True, False]
    assert [fused(run) for run in runs["channel-stock"]] == [False, True]


@pytest.mark.parametrize("change", ["adapted", "reloaded"])
def test_an_adapter_and_new_weights_change_the_output_as_in_stock(changes, change):
    [ours], [stock] = changes[change], changes[f"{change}-stock"]
    assert "0 declined" in ours.log
    assert distance(ours[change], stock[change]) < 0.3 * distance(stock[change], stock["scores"])


@pytest.mark.parametrize("change", ["woken", "restored"])
def test_both_levels_of_sleep_leave_the_output_as_it_was(changes, change):
    [ours] = changes["reloaded"]
    assert ours[change] == ours["scores"]


def test_an_fp8_head_is_close_to_the_16_bit_one_and_follows_sleep_and_reloads(heads):
    [on], [off] = heads["on"], heads["off"]
    errors = on["head_errors"], off["head_errors"]
    apart = [distance(on[name], off[name]) for name in ("scores", "reloaded")]
    print(f"the logits' errors, on and off: {errors}; log-probabilities are apart by {apart}")
    assert "fp8-autotune: 9 linear layers" in on.log and "0 declined" in on.log and "4096x2048*1]" in on.log
    assert "fp8-autotune: 8 linear layers" in off.log
    # Rounding to 16 bits gives an error of 0.002, and to FP8 of 0.02 to 0.04. A stale copy gives 1.4.
    assert all(0.008 < error < 0.06 for error in errors[0]) and max(errors[1]) < 0.008
    assert max(apart) < 0.3 * distance(off["reloaded"], off["scores"])
    assert on["woken"] == on["scores"] and on["restored"] == on["scores"]
    assert not [kernel for kernel in on["compiled"] if kernel.startswith("autotune")]
