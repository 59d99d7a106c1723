"""Routed experts, in vLLM's own layer and models."""

import pytest
import torch
import transformers
from vllm import ModelRegistry, envs
from vllm.config import (
    CompilationConfig,
    CompilationMode,
    KernelConfig,
    LoRAConfig,
    ParallelConfig,
    SchedulerConfig,
)
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.fused_moe.experts.triton_deep_gemm_moe import TritonOrDeepGemmExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8 as oracle
from vllm.model_executor.layers.fused_moe.runner import moe_runner

import autotune
from autotune.engines.plugins import stock_calls
from autotune.engines.plugins.entry import VLLM
from autotune.engines.plugins.vllm import compat
from autotune_kernels.device import Device
from plugins.checkpoints import EXPERTS, FP8, HIDDEN, quantization_config, quantized, unstacked
from plugins.experts import SERVED, TOP_K, WIDTH, ExpertsCheckpoint, error, problem_for
from plugins.in_vllm.experts_rig import STOCK
from plugins.in_vllm.test_architectures import HEAD, TOKENS, Attention

UNMEASURED_GPU = Device("NVIDIA L40", 89, 142)
EVERY_FORM = pytest.mark.parametrize("form", [*SERVED, None])


def load(rig, checkpoint, **settings):
    is_quantized = "quantization_config" in checkpoint.config
    return rig.load(checkpoint, None if is_quantized else "autotune", **settings)


def error_at(rig, model, checkpoint, m=5):
    inputs = checkpoint.inputs(m)
    return error(rig.run(model, *inputs)[0], checkpoint.expected(*inputs))


def keeps_stock(rig, model):
    return bool((rig.run(model, torch.ones(1, HIDDEN).bfloat16(), torch.randn(1, EXPERTS))[0] == STOCK).all())


def backend_of(model):
    method = model.experts.routed_experts.quant_method
    return method.fp8_backend.value, type(method.moe_kernel.fused_experts).__name__


@pytest.fixture
def as_rank(monkeypatch):
    """Loads what one of two ranks holds, and leaves its part of the output unreduced."""
    monkeypatch.setattr(moe_runner, "tensor_model_parallel_all_reduce", lambda part: part)
    monkeypatch.setattr(get_tp_group(), "world_size", 2)

    def settings(rank, expert_parallel):
        monkeypatch.setattr(get_tp_group(), "rank_in_group", rank)
        return {"parallel_config": ParallelConfig(enable_expert_parallel=expert_parallel)}

    return settings


@pytest.mark.parametrize(
    ("form", "dtype"),
    [
        ("channel", torch.float16),
        ("block", torch.bfloat16),
        ("fp8-block", torch.bfloat16),
        (None, torch.float16),
    ],
)
def test_tuned_experts_run_on_the_engines_weights_and_compile_only_at_the_start(rig, fake, form, dtype):
    fake.tune(problem := problem_for(form))
    model = load(rig, checkpoint := ExpertsCheckpoint(form, dtype=dtype))
    compiled, layer = len(fake.compiled), model.experts.routed_experts
    fake.launched.clear()
    assert all(error_at(rig, model, checkpoint, m) < 0.1 for m in (1, 2, 17, 600))
    assert len(fake.launched) == 4 and len(fake.compiled) == compiled > 0
    assert {t.data_ptr() for t in fake.launched[0][1]} == {p.data_ptr() for p in layer.parameters()}
    assert layer.w13_weight.dtype == layer.w2_weight.dtype == FP8
    [line] = rig.lines
    assert "1 layers of experts: 1 tuned, 0 shipped, 0 default, 0 declined." in line
    assert line.endswith(f"[{problem.recipe} experts: 8x2x256x256*1].")


@EVERY_FORM
def test_reloaded_weights_serve_from_the_same_memory(rig, fake, form):
    fake.tune(problem_for(form))
    model = load(rig, ExpertsCheckpoint(form))
    addresses = {name: parameter.data_ptr() for name, parameter in model.named_parameters()}
    rig.reload(model, new := ExpertsCheckpoint(form, seed=1))
    assert error_at(rig, model, new) < 0.1 and len(rig.lines) == 1
    assert addresses == {name: parameter.data_ptr() for name, parameter in model.named_parameters()}


def test_a_shared_expert_and_the_scaling_factor_are_each_applied_once(rig, fake):
    fake.tune(problem_for("fp8-block"))
    model = load(rig, checkpoint := ExpertsCheckpoint("fp8-block", shared=True, routed_scaling_factor=2.5))
    assert error_at(rig, model, checkpoint) < 0.1
    assert "2 linear layers: 0 tuned, 0 shipped, 2 default, 0 declined. 1 layers of" in rig.lines[0]


@pytest.mark.parametrize(("form", "ep"), [("channel", 1), ("block", 1), ("fp8-block", 2), (None, 2)])
def test_two_ranks_add_up_to_the_whole_layer_before_and_after_a_reload(rig, fake, as_rank, form, ep):
    fake.tune(problem_for(form, tp=2 // ep, ep=ep))
    checkpoints = ExpertsCheckpoint(form), ExpertsCheckpoint(form, seed=1)
    inputs, totals = checkpoints[0].inputs(9), [0, 0]
    for rank in (0, 1):
        model = load(rig, checkpoints[0], **as_rank(rank, ep > 1))
        compiled = len(fake.compiled)
        totals[0] += rig.run(model, *inputs)[0].float()
        rig.reload(model, checkpoints[1])
        totals[1] += rig.run(model, *inputs)[0].float()
        assert len(fake.compiled) == compiled
        assert ("4x2x256x256 EP 2*1" if ep > 1 else "8x2x256x128*1") in rig.lines[rank]
    assert all(error(y, one.expected(*inputs)) < 0.1 for y, one in zip(totals, checkpoints, strict=True))


@pytest.mark.parametrize("fault", ["untuned", "compiler"])
@pytest.mark.filterwarnings("ignore:the .* kernel does not work here")
def test_a_declined_layer_has_the_back_end_and_the_layout_that_vllm_chose(rig, fake, as_rank, fault):
    if fault == "compiler":
        fake.tune(problem_for("fp8-block", ep=2))
        fake.broken = True
    else:
        rig.gpu.device = UNMEASURED_GPU
    model = load(rig, checkpoint := ExpertsCheckpoint("fp8-block"), **as_rank(0, True))
    assert keeps_stock(rig, model) and backend_of(model) == ("FLASHINFER_CUTLASS", "FlashInferExperts")
    first_half = model.experts.routed_experts.w13_weight[0, :WIDTH]
    assert torch.equal(first_half.float(), checkpoint.tensors["experts.0.up_proj.weight"].float())
    reason = "untuned, and no default" if fault == "untuned" else "our kernel did not run: RuntimeError"
    assert f"1 declined (1 because {reason}" in rig.lines[0]
    assert rig.lines[0].endswith("--experts 4x2x256x256 --ep 2")


@pytest.mark.parametrize("form", ["channel", "fp8-block", None])
def test_untuned_experts_run_defaults_that_compile_only_at_the_start(rig, fake, form):
    model = load(rig, checkpoint := ExpertsCheckpoint(form, width=256 if form else 768))
    compiled = len(fake.compiled)
    assert all(error_at(rig, model, checkpoint, m) < 0.1 for m in (1, 2, 17, 100, 600))
    assert len(fake.compiled) == compiled > 0
    assert "1 layers of experts: 0 tuned, 0 shipped, 1 default, 0 declined." in rig.lines[0]


@pytest.mark.parametrize("form", ["fp8-block", None])
@pytest.mark.parametrize("is_partly_tuned", [False, True])
def test_strict_mode_leaves_untuned_experts_as_they_are(rig, fake, monkeypatch, form, is_partly_tuned):
    if is_partly_tuned:
        fake.tune(problem_for(form, width=768), buckets=[(1, 1), (2, 16), (17, 256)])
    monkeypatch.setenv("AUTOTUNE_STRICT", "1")
    autotune.reload()
    sizes = {"max_num_batched_tokens": 256, "max_num_seqs": 8, "max_model_len": 128}
    scheduler = SchedulerConfig(**sizes, is_encoder_decoder=False)
    model = load(rig, ExpertsCheckpoint(form, width=768), scheduler_config=scheduler)
    assert model.experts.routed_experts.w2_weight.dtype is (FP8 if form else torch.bfloat16)
    assert "1 declined (1 because untuned at some M, and AUTOTUNE_STRICT is set" in rig.lines[0]


def test_a_win_at_one_m_does_not_quantize_experts_that_may_lose_at_the_others(rig, fake):
    fake.tune(problem_for(None), buckets=[(1, 1)])
    model = load(rig, ExpertsCheckpoint(None))
    assert model.experts.routed_experts.w2_weight.dtype is torch.bfloat16
    assert "1 declined (1 because untuned, and too small" in rig.lines[0]


def test_an_unmeasured_gpu_needs_winners_up_to_the_largest_batch_and_the_compile_cache_follows(rig, fake):
    rig.gpu.device = UNMEASURED_GPU
    fake.tune(problem_for("channel"), buckets=[(1, 1), (2, 16), (17, 256)])
    keys = []
    for largest in (256, 257):
        sizes = {"max_num_batched_tokens": largest, "max_num_seqs": 8, "max_model_len": 128}
        scheduler = SchedulerConfig(**sizes, is_encoder_decoder=False)
        model = load(rig, ExpertsCheckpoint("channel"), scheduler_config=scheduler)
        assert keeps_stock(rig, model) == (largest > 256)
        keys.append(envs.compile_factors()["AUTOTUNE_PLUGIN"])
    assert keys[0] != keys[1]


DECLINED = {
    "per-tensor": ("fp8-tensor", {}, "their scales are neither per channel nor per 128x128 block"),
    "static": ("static", {}, "their scales are neither per channel nor per 128x128 block"),
    "gelu": ("channel", {"activation": "gelu"}, "their activation is not plain SwiGLU"),
    "clamp": ("block", {"swiglu_limit": 7.0}, "their activation is not plain SwiGLU"),
    "bias": ("fp8-block", {"has_bias": True}, "they have biases"),
    "input": (
        "channel",
        {"apply_router_weight_on_input": True},
        "the router's weight multiplies their input",
    ),
    "runner": ("channel", {"own_runner": True}, "the model runs them in its own way"),
    "lora": ("channel", {}, "LoRA is on"),
    "backend": ("channel", {}, "--moe-backend names another kernel"),
    "invariant": ("channel", {}, "VLLM_BATCH_INVARIANT is set"),
}


@pytest.mark.parametrize("case", DECLINED)
def test_what_we_do_not_cover_keeps_the_engines_kernel(rig, fake, monkeypatch, case):
    form, layer, reason = DECLINED[case]
    fake.tune(problem_for("channel"))
    fake.tune(problem_for("block"))
    settings = {"lora_config": LoRAConfig()} if case == "lora" else {}
    settings |= {"kernel_config": KernelConfig(moe_backend="triton")} if case == "backend" else {}
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(case == "invariant")))
    model = load(rig, ExpertsCheckpoint(form, **layer), **settings)
    assert keeps_stock(rig, model) and not fake.compiled
    assert f"0 default, 1 declined (1 because {reason}" in rig.lines[0]


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("dp_size", 2, "tokens are exchanged between ranks"),
        ("sp_size", 2, "tokens are exchanged between ranks"),
        ("enable_eplb", True, "the engine moves experts between ranks"),
        ("hidden_dim", 2 * HIDDEN, "the engine has padded their weights"),
    ],
)
def test_settings_that_need_a_cluster_to_load_are_declined(rig, fake, name, value, reason):
    layer = load(rig, ExpertsCheckpoint("channel")).experts.routed_experts
    assert compat.why_experts_unservable(layer) is None
    setattr(layer.moe_config if name == "hidden_dim" else layer.moe_config.moe_parallel_config, name, value)
    assert compat.why_experts_unservable(layer) == reason


def test_a_layer_that_lacks_a_setting_keeps_the_engines_kernel(rig, fake, monkeypatch):
    fake.tune(problem_for("channel"))
    build = compat.RoutedExperts.__init__

    def as_in_another_release(layer, *arguments, **named):
        build(layer, *arguments, **named)
        del layer.swiglu_beta

    monkeypatch.setattr(compat.RoutedExperts, "__init__", as_in_another_release)
    assert keeps_stock(rig, load(rig, ExpertsCheckpoint("channel")))
    assert "1 because they lack a part that the plug-in reads" in rig.lines[0]


def test_another_routers_dtypes_compile_nothing_and_another_top_k_runs_the_engines_kernel(
    rig, fake, monkeypatch
):
    fake.tune(problem_for("channel"))
    layer = load(rig, checkpoint := ExpertsCheckpoint("channel")).experts.routed_experts
    monkeypatch.setattr(stock_calls, "_reported", [])
    monkeypatch.setattr(VLLM.logger, "warning", lambda text, *parts: rig.lines.append(text % parts))
    x, compiled = checkpoint.inputs(3)[0], len(fake.compiled)
    ids, weights = torch.tensor([[4, -1]] * 3), torch.ones(3, TOP_K).bfloat16()
    assert error(layer.forward_modular(x, weights, ids), checkpoint.mlp("experts.4", x)) < 0.1
    assert (layer.forward_modular(x, weights[:, :1], ids[:, :1]) == STOCK).all()
    assert len(fake.compiled) == compiled and "some calls keep the engine's kernel" in rig.lines[1]


@pytest.mark.parametrize(
    ("times_us", "budget", "reason"),
    [
        (None, None, "untuned, and too small"),
        ((90.0, 90.0, 90.0), 0.6, "16 bits are faster at every M"),
        ((20.0, 90.0, 20.0), None, "FP8 would be slower than 16 bits at some M"),
        ((20.0, 90.0, 20.0), 0.6, None),
        ((20.0, 41.0, 20.0), None, None),
    ],
)
def test_16_bit_experts_are_quantized_only_where_we_serve_them(rig, fake, times_us, budget, reason):
    if times_us:
        fake.tune(problem_for(None), times_us=times_us)
    extra = {} if budget is None else {"autotune_memory_budget": budget}
    model = load(rig, checkpoint := ExpertsCheckpoint(None), additional_config=extra)
    if reason:
        layer = model.experts.routed_experts
        assert type(layer.quant_method).__name__ == "UnquantizedFusedMoEMethod"
        assert layer.w2_weight.dtype == torch.bfloat16 and f"1 declined (1 because {reason}" in rig.lines[0]
    else:
        assert error_at(rig, model, checkpoint) < 0.1 and "0 declined" in rig.lines[0]


def test_16_bit_experts_stay_so_if_vllm_has_no_back_end_for_them_in_fp8(rig, fake, monkeypatch):
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "1")
    monkeypatch.setattr(oracle, "backend_to_kernel_cls", lambda backend: [TritonOrDeepGemmExperts])
    fake.tune(problem_for(None))
    assert load(rig, ExpertsCheckpoint(None)).experts.routed_experts.w2_weight.dtype == torch.bfloat16
    assert "1 declined (1 because vLLM's settings rule out" in rig.lines[0]


def test_random_16_bit_experts_are_quantized(rig, fake):
    fake.tune(problem_for(None))
    layer = load(rig, ExpertsCheckpoint(None), load_format="dummy").experts.routed_experts
    assert layer.w2_weight.dtype == FP8 and layer.w2_weight.float().any() and "1 tuned" in rig.lines[0]


class Pretrained:
    """A one-layer model from transformers, as `Rig.load` takes it."""

    dtype = torch.bfloat16

    def __init__(self, model_type, form):
        sizes = {"hidden_size": HIDDEN, "head_dim": HEAD, "vocab_size": TOKENS, "num_hidden_layers": 1}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": TOP_K}
        sizes |= {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH}
        sizes |= {"shared_expert_intermediate_size": WIDTH} if model_type == "qwen2_moe" else {}
        config = transformers.AutoConfig.for_model(
            model_type, norm_topk_prob=True, initializer_range=0.08, **sizes
        )
        self.model, self.tensors = transformers.AutoModelForCausalLM.from_config(config), {}
        # With no attention, rounding before the router cannot change which experts it picks.
        self.model.model.layers[0].self_attn.o_proj.weight.data.mul_(1e-5)
        for name, tensor in self.model.bfloat16().float().state_dict().items():
            for part, matrix in unstacked(name, tensor):
                parts = quantized(matrix, form) if form and part.endswith("_proj.weight") else {}
                named = {part.removesuffix("weight") + kind: value for kind, value in parts.items()}
                self.tensors |= named or {part: matrix.to(self.dtype)}
        self.config = config.to_dict() | {"architectures": [type(self.model).__name__]}
        self.config |= {"quantization_config": quantization_config(form)} if form else {}


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    ("model_type", "form", "compiled"), [("qwen3_moe", "fp8-block", True), ("qwen2_moe", None, False)]
)
def test_a_model_computes_what_transformers_does(rig, fake, monkeypatch, model_type, form, compiled):
    fake.tune(problem_for(form))
    checkpoint = Pretrained(model_type, form)
    [name] = checkpoint.config["architectures"]
    monkeypatch.setitem(ModelRegistry.models, name, ModelRegistry.models[name])  # to be put back
    ModelRegistry.register_model(name, model_class := ModelRegistry.models[name].load_model_cls())
    # 0.35 runs Qwen2-MoE from transformers' code.
    module = "transformers.base" if model_class.__name__.startswith("Transformers") else model_type
    monkeypatch.setattr(f"vllm.model_executor.models.{module}.Attention", Attention)
    eager = CompilationConfig(mode=CompilationMode.NONE, custom_ops=["none"])
    model = load(rig, checkpoint, **{"compiled": True} if compiled else {"compilation_config": eager})
    fake.launched.clear()
    tokens = torch.randint(1, TOKENS, (20,))
    got, _ = rig.run(model, tokens, torch.arange(len(tokens)))
    want = checkpoint.model.model(tokens[None]).last_hidden_state[0].detach()
    assert len(fake.launched) == 1 and error(got, want) < 0.12
