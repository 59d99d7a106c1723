"""`AUTOTUNE_FP8_HEAD=1`. With a GPU, only the first test runs, on our real kernels."""

from unittest.mock import MagicMock

import pytest
import torch

from autotune.engines.plugins.sglang import compat, install
from plugins.heads import SHAPE, VOCABULARY, WithHead, add_head, head_of
from plugins.in_sglang.rig import DEVICE, ModelRegistry, Tiny, without_cuda

with without_cuda():
    from sglang.srt.layers import vocab_parallel_embedding
    from sglang.srt.layers.logits_processor import LogitsMetadata, LogitsProcessor
    from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
    from sglang.srt.model_executor.forward_batch_info import ForwardMode
    from sglang.srt.model_executor.model_runner_components.startup_weight_load import StartupWeightLoadState
    from sglang.srt.runtime_context import get_lora

needs_fake_gpu = pytest.mark.skipif(DEVICE != "cpu", reason="needs the fake GPU")


class WithHeadForCausalLM(Tiny):
    processor = LogitsProcessor

    def __init__(self, config, quant_config=None):
        super().__init__(config, quant_config)
        add_head(self, config, quant_config, VocabParallelEmbedding, ParallelLMHead)
        self.logits_processor = self.processor(config)

    @torch.no_grad()
    def logits(self, x):
        return self.logits_processor._get_logits(x, head_of(self), LogitsMetadata(ForwardMode.DECODE))


@pytest.fixture(autouse=True)
def _head_on(rig, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_FP8_HEAD", "1")
    monkeypatch.setitem(ModelRegistry.models, "WithHeadForCausalLM", WithHeadForCausalLM)


def precision(model, checkpoint, m=4):
    x = checkpoint.rows(m, DEVICE)
    return checkpoint.precision(model.logits(x), x)


def update(rig, model, name, tensor):
    with without_cuda():
        done, message = rig.updater(model).update_weights_from_tensor([(name, tensor.to(DEVICE))])
    assert done, message


def test_an_fp8_head_compiles_at_the_start_and_follows_an_update_even_in_a_cuda_graph(rig):
    model = rig.load(old := WithHead())
    rig.compiled.clear()
    assert [precision(model, old, m) for m in (1, 2, 17, 100, 200)] == ["fp8"] * 4 + ["16 bits"]
    assert not rig.compiled and not rig.warnings
    [line] = rig.lines
    assert "3 linear layers" in line and "0 declined" in line and "1024x1024*1]" in line
    x, new = old.rows(8, DEVICE), WithHead(seed=1)
    if DEVICE == "cuda":
        model.logits(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = model.logits(x)
    update(rig, model, "lm_head.weight", new.head)
    if DEVICE == "cuda":
        x.copy_(new.rows(8, DEVICE))
        graph.replay()
        assert new.precision(replayed, x) == "fp8"
    assert precision(model, new) == "fp8"


@needs_fake_gpu
@pytest.mark.parametrize(("form", "dtype"), [(None, torch.bfloat16), ("fp8-block", torch.float16)])
def test_the_head_is_rowwise_and_its_winners_decide_each_m(rig, form, dtype):
    rig.gpu.tune(SHAPE, few=90.0)
    model = rig.load(checkpoint := WithHead(form, dtype=dtype))
    assert [precision(model, checkpoint, m) for m in (1, 4, 200)] == ["fp8", "16 bits", "fp8"]
    assert "1 tuned" in rig.lines[0] and "rowwise: 1024x1024*1]" in rig.lines[0]


@needs_fake_gpu
def test_without_the_variable_the_head_is_neither_hooked_nor_taken(rig, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_FP8_HEAD")
    model = rig.load(checkpoint := WithHead())
    assert precision(model, checkpoint) == "16 bits" and "2 linear layers" in rig.lines[0]
    hooked = []
    monkeypatch.setattr(compat, "wrap", lambda function, hook: hooked.append(function))
    install.install.__wrapped__()
    assert compat.LOAD in hooked and not {compat.COMPUTE_HEAD, compat.LATE_LOAD} & set(hooked)


@needs_fake_gpu
@pytest.mark.parametrize("kind", ["weight", "module", "unnamed"])
def test_a_tied_head_follows_the_embedding_which_stays_in_16_bits(rig, kind):
    model = rig.load(old := WithHead(head=kind))
    assert precision(model, old) == "fp8" and "3 linear layers" in rig.lines[0]
    update(rig, model, "embed_tokens.weight", (new := WithHead(head=kind, seed=1)).embedding)
    assert precision(model, new) == "fp8" and torch.equal(
        model.embed_tokens.weight[:VOCABULARY], new.embedding
    )


@needs_fake_gpu
def test_a_bias_is_treated_as_sglang_treats_it(rig, monkeypatch):
    checkpoint, found = WithHead(head_bias=True), []
    x = checkpoint.rows(4)
    for switch in "10":
        monkeypatch.setenv("AUTOTUNE_FP8_HEAD", switch)
        model = rig.load(checkpoint)
        found.append(model.logits_processor._compute_lm_head(x, model.lm_head, model.lm_head.bias).float())
    assert 0 < (found[0] - found[1]).norm() < 0.06 * found[1].norm()


@needs_fake_gpu
def test_weights_that_arrive_after_graphs_are_captured_reach_the_copy(rig):
    model, new, manager = rig.load(WithHead()), WithHead(seed=1), MagicMock()
    model.lm_head.weight.data[:VOCABULARY] = new.head
    manager._state = StartupWeightLoadState.READY
    compat.StartupWeightLoadManager.finalize(manager)
    assert precision(model, new) == "fp8"


@needs_fake_gpu
def test_a_16_bit_draft_logs_nothing_and_runs_fp8_only_with_the_main_models_weight(rig):
    model = rig.load(main := WithHead())
    draft = rig.load(own := WithHead(None, seed=1), draft=True)
    assert len(rig.lines) == 1 and precision(draft, own) == "16 bits"
    draft.lm_head.weight = model.lm_head.weight
    assert precision(draft, main) == "fp8"
    update(rig, draft, "lm_head.weight", own.head)
    assert precision(model, own) == "fp8"


@needs_fake_gpu
def test_loras_wrapper_runs_its_own_code(rig):
    model = rig.load(checkpoint := WithHead())
    wrapper = MagicMock(weight=model.lm_head.weight, return_value="adapted")
    assert model.logits_processor._compute_lm_head(checkpoint.rows(4), wrapper) == "adapted"


@needs_fake_gpu
def test_a_head_that_is_fp8_in_the_checkpoint_is_counted_once(rig):
    model = rig.load(WithHead(head="fp8"))
    assert "3 linear layers" in rig.lines[0] and not hasattr(model.lm_head, "autotune_head")


class OwnProcessor(LogitsProcessor):
    def _compute_lm_head(self, hidden_states, lm_head, *args, **kwargs):
        return hidden_states @ lm_head.weight.t()


@needs_fake_gpu
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("fp32", "FP32"),
        ("method", "the checkpoint has quantized it already"),
        ("processor", "the model computes logits in its own way"),
        ("lora", "LoRA is on"),
        ("deterministic", "deterministic inference is on"),
    ],
)
def test_a_head_that_we_cannot_serve_keeps_the_engines_kernel(rig, monkeypatch, fault, reason):
    if fault == "fp32":
        rig.set("features", enable_fp32_lm_head=True)
    elif fault == "method":
        method = type("Other", (vocab_parallel_embedding.UnquantizedEmbeddingMethod,), {})
        monkeypatch.setattr(vocab_parallel_embedding, "UnquantizedEmbeddingMethod", method)
    elif fault == "processor":
        monkeypatch.setattr(WithHeadForCausalLM, "processor", OwnProcessor)
    elif fault == "deterministic":
        rig.set("deterministic", enable_deterministic_inference=True)
    with get_lora().override(enable_lora=fault == "lora"):
        model = rig.load(checkpoint := WithHead(None))
    assert precision(model, checkpoint) == "16 bits" and not hasattr(model.lm_head, "autotune_head")
    assert f"1 declined (1 because for the head, {reason}" in rig.lines[0]


@needs_fake_gpu
def test_lora_that_leaves_out_the_head_does_not_stop_it(rig):
    with get_lora().override(enable_lora=True, lora_target_modules={"down_proj"}):
        model = rig.load(checkpoint := WithHead())
    assert precision(model, checkpoint) == "fp8"


@needs_fake_gpu
def test_torch_compile_traces_the_head_to_our_op(rig):
    model = rig.load(checkpoint := WithHead())
    x = checkpoint.rows(4)
    torch.compiler.reset()
    compute = torch.compile(model.logits_processor._compute_lm_head, backend="eager", fullgraph=True)
    assert checkpoint.precision(compute(x, model.lm_head)[:, :VOCABULARY], x) == "fp8"
