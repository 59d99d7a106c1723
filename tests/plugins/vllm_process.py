"""Runs one real vLLM engine on the GPU. Usage: vllm_process.py JOB.json RESULT.json"""

import json
import random
import sys
from pathlib import Path

import torch
import triton
from vllm import LLM, SamplingParams, TokensPrompt
from vllm.lora.request import LoRARequest

LENGTHS = (2, 3, 8, 16, 30, 64, 200, 700)


def prompt(length):
    return random.Random(length).choices(range(4096), k=length)


def generate(llm, tokens, lora=None, **options):
    params = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options)
    return llm.generate(TokensPrompt(prompt_token_ids=tokens), params, lora_request=lora, use_tqdm=False)[0]


def score(llm, tokens, lora=None):
    found = generate(llm, tokens, lora, max_tokens=1, prompt_logprobs=0).prompt_logprobs
    return [at[token].logprob for at, token in zip(found[1:], tokens[1:], strict=True)]


def scores(llm, lora=None):
    return [value for length in LENGTHS for value in score(llm, prompt(length), lora)]


def decoded(llm):
    """The log-probabilities of some tokens as they were decoded, and as a prompt."""
    output = generate(llm, prompt(8), max_tokens=32, logprobs=0).outputs[0]
    steps = [at[token].logprob for at, token in zip(output.logprobs, output.token_ids, strict=True)]
    return steps, score(llm, [*prompt(8), *output.token_ids])[-32:]


def reload(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})


@torch.inference_mode()
def head_errors(model):
    """How far a Llama's logits are from the product with its 16-bit head, as that is now."""
    weight, errors = model.lm_head.weight, []
    for m in (1, 8, 700):
        x = torch.randn(m, weight.shape[1], dtype=weight.dtype, device=weight.device)
        want = x.float() @ weight.float().t()
        errors.append(float((model.compute_logits(x).float() - want).norm() / want.norm()))
    return errors


def serve(llm):
    compiled = []
    triton.knobs.runtime.jit_cache_hook = lambda *, fn, **_: compiled.append(f"{fn.module}.{fn.name}")
    result = {"scores": scores(llm), "decoded": decoded(llm)}
    before = torch.cuda.memory_allocated()
    for length in range(1, 1000, 13):
        generate(llm, prompt(length), max_tokens=1)
    result["grown_bytes"] = torch.cuda.memory_allocated() - before
    with torch.profiler.profile() as profiler:
        generate(llm, prompt(700), max_tokens=1)
    return result | {"compiled": compiled, "kernels": [event.key for event in profiler.key_averages()]}


def change_weights(llm, job):
    llm.sleep(1)
    llm.wake_up()
    result = {"woken": scores(llm)}
    reload(llm, job["other"])
    result["reloaded"] = scores(llm)
    if "fp8_head" in job:
        [result["head_errors"]] = llm.apply_model(head_errors)
    llm.sleep(2)
    llm.wake_up()
    reload(llm, job["model"])
    return result | {"restored": scores(llm)}


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    llm = LLM(
        job["model"],
        quantization=job.get("quantization"),
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=1024,
        max_num_batched_tokens=1024,
        max_num_seqs=16,
        kv_cache_memory_bytes=1 << 27,
        gpu_memory_utilization=0.03,
        enable_lora="adapter" in job,
        enable_sleep_mode="other" in job,
    )
    found = serve(llm)
    if "adapter" in job:
        found["adapted"] = scores(llm, LoRARequest("adapter", 1, job["adapter"]))
    if "other" in job:
        found |= change_weights(llm, job)
    Path(sys.argv[2]).write_text(json.dumps(found))
