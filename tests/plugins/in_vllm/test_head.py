"""`AUTOTUNE_FP8_HEAD=1`."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from vllm import ModelRegistry
from vllm.distributed import get_pp_group, get_tp_group
from vllm.lora.layers import LogitsProcessorWithLoRA
from vllm.model_executor.layers import vocab_parallel_embedding
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from autotune.engines.plugins.vllm import compat
from autotune.models.shape_lists import parse_file
from plugins.checkpoints import HIDDEN, WIDTH, Checkpoint
from plugins.heads import SHAPE, VOCABULARY, WithHead, add_head, head_of, lose_copy
from plugins.in_vllm.rig import TinyForCausalLM


class WithHeadForCausalLM(TinyForCausalLM):
    processor = LogitsProcessor

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__(vllm_config=vllm_config)
        config = vllm_config.model_config.hf_config
        add_head(self, config, vllm_config.quant_config, VocabParallelEmbedding, ParallelLMHead)
        self.logits_processor = self.processor(VOCABULARY)

    def compute_logits(self, hidden_states):
        head = head_of(self)
        return self.logits_processor(head, hidden_states, getattr(head, "bias", None))


@pytest.fixture(autouse=True)
def _head_on(rig, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_FP8_HEAD", "1")
    if "WithHeadForCausalLM" not in ModelRegistry.models:
        ModelRegistry.register_model("WithHeadForCausalLM", WithHeadForCausalLM)
    monkeypatch.setattr(vocab_parallel_embedding, "dispatch_unquantized_gemm", lambda *_: stock_gemm)


def stock_gemm(layer, x, weight, bias):
    return torch.nn.functional.linear(x, weight, bias)


def precision(model, checkpoint, m=4):
    x = checkpoint.rows(m)
    return checkpoint.precision(model.compute_logits(x), x)


def worker_for(rig):
    """Enough of one for vLLM's own methods to run on."""
    worker = MagicMock(vllm_config=rig.config, _sleep_saved_buffers={})
    worker.model_runner.extensible_kv_cache = None
    return worker


@pytest.mark.parametrize(
    ("form", "quantization", "options", "layers"),
    [
        ("channel", None, {}, 3),
        ("fp8-block", None, {"dtype": torch.float16, "head_bias": True}, 3),
        (None, None, {}, 1),
        (None, "autotune", {}, 4),
    ],
)
def test_logits_come_from_our_kernels_which_compile_at_the_start(rig, form, quantization, options, layers):
    model = rig.load(checkpoint := WithHead(form, **options), quantization)
    compiled = len(rig.gpu.compiled)
    assert [precision(model, checkpoint, m) for m in (1, 2, 100, 200)] == ["fp8"] * 3 + ["16 bits"]
    assert len(rig.gpu.compiled) == compiled and SHAPE in {
        (h.problem.n, h.problem.k) for h in rig.precompiled
    }
    [line] = rig.lines
    assert f"{layers} linear layers" in line and "1024x1024*1]" in line and "for the head" not in line


def test_without_the_variable_the_head_is_left_alone(rig, monkeypatch):
    monkeypatch.delenv("AUTOTUNE_FP8_HEAD")
    model = rig.load(checkpoint := WithHead())
    assert precision(model, checkpoint) == "16 bits" and "2 linear layers" in rig.lines[0]
    assert not hasattr(model.load_weights, "__wrapped__")


def test_the_head_is_among_the_shapes_to_tune_and_its_winners_decide_each_m(rig):
    rig.gpu.tune(SHAPE, few=90.0)
    model = rig.load(checkpoint := WithHead())
    assert [precision(model, checkpoint, m) for m in (1, 4, 200)] == ["fp8", "16 bits", "fp8"]
    shapes = parse_file(rig.lines[0], "log").shapes
    assert "1 tuned" in rig.lines[0]
    assert [(shape.n, shape.k) for shape in shapes] == [(2 * WIDTH, HIDDEN), (HIDDEN, WIDTH), SHAPE]


@pytest.mark.parametrize("kind", ["own", "weight", "module", "unnamed"])
def test_a_head_follows_a_reload_and_the_16_bit_weights_stay(rig, kind):
    model = rig.load(old := WithHead(head=kind))
    assert precision(model, old) == "fp8" and "3 linear layers" in rig.lines[0]
    rig.reload(model, new := WithHead(head=kind, seed=1))
    assert precision(model, new) == "fp8"
    assert torch.equal(model.embed_tokens.weight[:VOCABULARY], new.embedding)
    assert torch.equal(head_of(model).weight[:VOCABULARY], new.head)


def test_a_trainer_may_call_load_weights_itself(rig):
    model, new = rig.load(WithHead()), WithHead(seed=1)
    model.load_weights([("lm_head.weight", new.head)])
    assert precision(model, new) == "fp8"


@pytest.mark.parametrize("method", ["reload_weights", "finish_weight_update"])
def test_a_finished_update_renews_the_copy_where_a_cuda_graph_reads_it(rig, method):
    model, new = rig.load(WithHead()), WithHead(seed=1)
    values, scales, *_ = model.lm_head.autotune_head.operands()
    model.lm_head.weight.data[:VOCABULARY] = new.head
    getattr(compat.worker_class(), method)(worker_for(rig))
    x = new.rows(4)
    assert new.precision(x.float() @ (values.float() * scales[:, None])[:VOCABULARY].t(), x) == "fp8"


def test_a_copy_that_sleep_has_lost_is_made_again(rig):
    model = rig.load(checkpoint := WithHead())
    lose_copy(model)
    compat.worker_class().wake_up(worker_for(rig))
    assert precision(model, checkpoint) == "fp8"


def test_an_update_that_fails_leaves_no_stale_copy(rig):
    model, new, worker = rig.load(WithHead()), WithHead(seed=1), worker_for(rig)
    model.lm_head.weight.data[:VOCABULARY] = new.head
    worker.weight_transfer_engine.update_weights.side_effect = ConnectionError
    with pytest.raises(ConnectionError):
        compat.worker_class().update_weights(worker, {})
    assert precision(model, new) == "fp8"


def test_two_tensor_parallel_ranks_each_serve_their_part(rig, monkeypatch):
    checkpoint, parts = WithHead(head_bias=True, width=512), []
    x = checkpoint.rows(4)
    monkeypatch.setattr(get_tp_group(), "world_size", 2)
    monkeypatch.setattr(LogitsProcessor, "_gather_logits", lambda self, part: part)
    for rank in (0, 1):
        monkeypatch.setattr(get_tp_group(), "rank_in_group", rank)
        parts.append(rig.load(checkpoint).compute_logits(x))
        assert "512x1024*1]" in rig.lines[rank]
    assert checkpoint.precision(torch.cat(parts, 1)[:, :VOCABULARY], x) == "fp8"


def test_an_earlier_stage_of_a_pipeline_makes_no_copy(rig, monkeypatch):
    monkeypatch.setattr(type(get_pp_group()), "is_last_rank", False)
    model = rig.load(WithHead(head="unnamed"))
    assert not hasattr(model.embed_tokens, "autotune_head") and "2 linear layers" in rig.lines[0]


def test_lora_adds_its_part_to_our_logits(rig):
    model = rig.load(checkpoint := WithHead())
    x, lora = (
        checkpoint.rows(4),
        MagicMock(base_layer=model.logits_processor, sharded_to_full_mapping_gpu=None),
    )
    lora.punica_wrapper.add_lora_logits.side_effect = lambda logits, *_: logits.add_(1)
    logits = LogitsProcessorWithLoRA._get_logits(lora, x, SimpleNamespace(base_layer=model.lm_head))
    assert torch.equal(logits, model.compute_logits(x) + 1) and precision(model, checkpoint) == "fp8"


def test_a_16_bit_draft_logs_nothing_and_runs_fp8_only_with_the_main_models_head(rig):
    model = rig.load(main := WithHead())
    draft = rig.load(own := WithHead(None, seed=1), runner="draft")
    assert len(rig.lines) == 1 and precision(draft, own) == "16 bits"
    draft.lm_head = model.lm_head
    assert precision(draft, main) == "fp8"


def test_a_head_that_is_fp8_in_the_checkpoint_is_counted_once(rig):
    model = rig.load(checkpoint := WithHead(head="fp8"))
    assert precision(model, checkpoint) == "fp8" and not hasattr(model.lm_head, "autotune_head")
    assert "3 linear layers: 0 tuned, 0 shipped, 3 default, 0 declined" in rig.lines[0]


class OwnProcessor(LogitsProcessor):
    def _get_logits(self, hidden_states, lm_head, *args):
        return hidden_states @ lm_head.weight[:VOCABULARY].t()


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("fp32", "for the head, FP32"),
        ("method", "for the head, the checkpoint has quantized it already"),
        ("processor", "for the head, the model computes logits in its own way"),
        ("slower", "for the head, 16 bits are faster at every M"),
        ("invariant", "for the head, VLLM_BATCH_INVARIANT is set"),
        ("compiler", "our kernel did not run"),
    ],
)
@pytest.mark.filterwarnings("ignore:the .* kernel does not work here")
def test_a_head_that_we_cannot_serve_keeps_the_engines_kernel(rig, monkeypatch, fault, reason):
    if fault == "method":
        method = type("Other", (vocab_parallel_embedding.UnquantizedEmbeddingMethod,), {})
        monkeypatch.setattr(vocab_parallel_embedding, "UnquantizedEmbeddingMethod", method)
    elif fault == "processor":
        monkeypatch.setattr(WithHeadForCausalLM, "processor", OwnProcessor)
    elif fault == "slower":
        rig.gpu.tune(SHAPE, one=90.0, few=90.0, many=90.0)
    elif fault == "invariant":
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    elif fault == "compiler":
        rig.gpu.broken = lambda problem: True
    model = rig.load(
        checkpoint := WithHead(None, config={"head_dtype": "float32"} if fault == "fp32" else {})
    )
    assert precision(model, checkpoint) == "16 bits" and not hasattr(model.lm_head, "autotune_head")
    assert f"1 declined (1 because {reason}" in rig.lines[0]


def test_a_model_with_no_head_says_so(rig):
    rig.load(Checkpoint("channel"))
    assert "1 because for the head, the model has no layer" in rig.lines[0]
