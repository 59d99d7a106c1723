"""Routed experts, in SGLang's own layer. These tests use the fake GPU."""

import copy

import pytest
import torch

import autotune
from autotune.engines.plugins.sglang import compat
from autotune_kernels.device import Device
from plugins.checkpoints import EXPERTS, HIDDEN
from plugins.experts import SERVED, TOP_K, ExpertsCheckpoint, FakeExperts, error, problem_for
from plugins.in_sglang.experts_rig import STOCK, with_experts
from plugins.in_sglang.rig import DEVICE, without_cuda

with without_cuda():
    from sglang.srt.layers.moe.utils import MoeA2ABackend
    from sglang.srt.runtime_context import get_lora, get_parallel, get_schedule

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="needs the fake GPU")


@pytest.fixture
def fake(rig, monkeypatch):
    with_experts(monkeypatch)
    return FakeExperts(rig.gpu, monkeypatch)


def error_at(model, checkpoint, m=5):
    inputs = checkpoint.inputs(m)
    return error(model(*inputs), checkpoint.expected(*inputs))


def keeps_stock(model):
    return bool((model(torch.ones(1, HIDDEN).bfloat16(), torch.randn(1, EXPERTS)) == STOCK).all())


@pytest.mark.parametrize("form", SERVED)
def test_tuned_experts_run_on_the_engines_weights_and_compile_only_at_the_start(rig, fake, form):
    fake.tune(problem := problem_for(form))
    dtype = torch.float16 if form == "block" else torch.bfloat16
    model = rig.load(checkpoint := ExpertsCheckpoint(form, dtype=dtype))
    compiled = len(fake.compiled)
    fake.launched.clear()
    assert all(error_at(model, checkpoint, m) < 0.1 for m in (1, 2, 17, 600))
    assert model(*checkpoint.inputs(0)).shape == (0, HIDDEN)
    assert len(fake.launched) == 4 and len(fake.compiled) == compiled > 0
    assert {t.data_ptr() for t in fake.launched[0][1]} == {p.data_ptr() for p in model.parameters()}
    [line] = rig.lines
    assert "1 layers of experts: 1 tuned, 0 shipped, 0 default, 0 declined." in line
    assert line.endswith(f"[{problem.recipe} experts: 8x2x256x256*1].")


@pytest.mark.parametrize("symmetric_memory", [False, True])
def test_a_stacked_shared_expert_and_the_scaling_factor_are_applied_and_the_input_is_kept(
    rig, fake, symmetric_memory
):
    rig.set("comm", enable_symm_mem=symmetric_memory)
    fake.tune(problem_for("fp8-block", experts=EXPERTS + 1, top_k=TOP_K + 1))
    model = rig.load(checkpoint := ExpertsCheckpoint("fp8-block", shared=True, routed_scaling_factor=2.5))
    x, logits = checkpoint.inputs(5)
    before = x.clone()
    assert error(model(x, logits), checkpoint.expected(before, logits)) < 0.1 and torch.equal(x, before)


@pytest.mark.parametrize("form", ["channel", "fp8-block"])
def test_new_weights_are_served(rig, fake, form):
    fake.tune(problem_for(form))
    model, new = rig.load(ExpertsCheckpoint(form)), ExpertsCheckpoint(form, seed=1)
    for parameter in model.parameters():  # as after sleep
        parameter.data.untyped_storage().fill_(255)
    with without_cuda():
        done, message = rig.updater(model).update_weights_from_disk(rig.save(new), "safetensors")
    assert done, message
    assert error_at(model, new) < 0.1 and len(rig.lines) == 1


@pytest.mark.parametrize(("form", "ep"), [("channel", 1), ("fp8-block", 1), ("block", 2)])
def test_two_ranks_add_up_to_the_whole_layer(rig, fake, form, ep):
    fake.tune(problem_for(form, tp=2 // ep, ep=ep))
    inputs, total = (checkpoint := ExpertsCheckpoint(form)).inputs(9), 0
    kind, pair = "ep" if ep > 1 else "tp", copy.copy(get_parallel().tp_group)
    pair.world_size = 2
    for rank in (0, 1):
        sizes = {"tp_size": 2, "attn_tp_size": 2, f"moe_{kind}_size": 2}
        groups = {name.replace("size", "group"): pair for name in sizes}
        with get_parallel().override(**sizes, **groups, **{f"moe_{kind}_rank": rank}):
            total += rig.load(checkpoint)(*inputs).float()
        assert ("4x2x256x256 EP 2*1" if ep > 1 else "8x2x256x128*1") in rig.lines[rank]
    assert error(total, checkpoint.expected(*inputs)) < 0.1


def test_sglangs_qwen3_block_runs_our_kernel_after_its_own_router(rig, fake):
    fake.tune(problem_for("fp8-block"))
    checkpoint = ExpertsCheckpoint("fp8-block")
    checkpoint.config |= {
        "architectures": ["Qwen3Block"],
        "num_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
    }
    checkpoint.config["moe_intermediate_size"] = checkpoint.config["intermediate_size"]
    model, x = rig.load(checkpoint), checkpoint.inputs(9)[0]
    logits, _ = model.gate(x)
    assert error(model(x), checkpoint.expected(x, logits.float())) < 0.1


def test_torch_compile_traces_a_layer_to_our_op(rig, fake):
    fake.tune(problem_for("channel"))
    model, ops = rig.load(checkpoint := ExpertsCheckpoint("channel", routed_scaling_factor=2.5)), []

    def backend(graph, inputs):
        ops.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    assert error_at(torch.compile(model, backend=backend, fullgraph=True), checkpoint) < 0.1
    assert ops.count("autotune.routed_experts.default") == 1


@pytest.mark.parametrize(("chunk", "served"), [(256, True), (512, False), (-1, False)])
def test_an_unmeasured_gpu_needs_winners_up_to_the_largest_batch(rig, fake, chunk, served):
    rig.gpu.device = Device("NVIDIA L40", 89, 142)
    fake.tune(problem_for("channel"), buckets=[(1, 1), (2, 16), (17, 256)])
    with get_schedule().override(chunked_prefill_size=chunk):
        assert keeps_stock(rig.load(ExpertsCheckpoint("channel"))) != served


def test_without_cuda_graphs_defaults_serve_and_then_the_same_winners(rig, fake):
    rig.use_graphs(False)
    assert error_at(rig.load(checkpoint := ExpertsCheckpoint("channel")), checkpoint) < 0.1
    assert "1 default, 0 declined" in rig.lines[0]
    assert rig.lines[0].endswith("autotune run --recipe rowwise --experts 8x2x256x256")
    fake.tune(problem_for("channel"))
    assert error_at(rig.load(checkpoint), checkpoint) < 0.1 and "1 tuned" in rig.lines[1]


DECLINED = {
    "per-tensor": ("fp8-tensor", {}, "their scales are neither per channel nor per 128x128 block"),
    "static": ("fp8-static", {}, "their scales are neither per channel nor per 128x128 block"),
    "gelu": ("channel", {"activation": "gelu"}, "their activation is not plain SwiGLU"),
    "clamp": ("block", {"swiglu_limit": 10}, "their activation is not plain SwiGLU"),
    "bias": ("fp8-block", {"with_bias": True}, "they have biases"),
    "input": (
        "channel",
        {"apply_router_weight_on_input": True},
        "the router's weight multiplies their input",
    ),
    "no sum": ("channel", {"no_combine": True, "inplace": False}, "the model adds up their outputs itself"),
    "lora": ("channel", {}, "LoRA is on"),
    "all-to-all": ("channel", {}, "tokens are exchanged between ranks"),
    "balancing": ("channel", {}, "the engine moves experts between ranks"),
    "deterministic": ("channel", {}, "deterministic inference is on"),
    "damaged": ("channel", {}, "damaged.db"),
    "compiler": ("channel", {}, "our kernel did not run: RuntimeError: the compiler failed"),
}


@pytest.mark.parametrize("case", DECLINED)
@pytest.mark.filterwarnings("ignore:the .* kernel does not work here")
def test_what_we_do_not_cover_keeps_the_engines_kernel(rig, fake, monkeypatch, tmp_path, case):
    form, layer, reason = DECLINED[case]
    fake.tune(problem_for("channel"))
    fake.tune(problem_for("block"))
    fake.broken = case == "compiler"
    rig.set("deterministic", enable_deterministic_inference=case == "deterministic")
    if case == "damaged":
        (tmp_path / "damaged.db").write_bytes(b"SQLite format 3\0" + b"\xff" * 4096)
        monkeypatch.setenv("AUTOTUNE_DB", str(tmp_path / "damaged.db"))
        autotune.reload()
    rig.set("moe", enable_eplb=case == "balancing")
    if case == "all-to-all":  # SGLang's own dispatchers for it need a cluster
        monkeypatch.setattr(compat, "get_moe_a2a_backend", lambda: MoeA2ABackend.DEEPEP)
    with get_lora().override(enable_lora=case == "lora"):
        model = rig.load(ExpertsCheckpoint(form, **layer))
    assert keeps_stock(model) and not fake.compiled
    assert reason in rig.lines[0].partition("0 default, 1 declined (1 because ")[2]
