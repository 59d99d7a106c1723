"""Which gated MLPs, and which layers with quantized input, a run tunes beside a workload's layers."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from torch import nn

import autotune
from autotune._resolve.buckets import buckets
from autotune.engines.tables import operation
from autotune.models.plugin_log import Tally, format_line
from autotune.models.presets import PRESETS
from autotune.models.workload import workload
from autotune.tuner import tune as tuning
from autotune_kernels.operations.gated_mlp import GatedMlp
from autotune_kernels.operations.quantized_input import QuantizedInput
from autotune_kernels.problem import Problem
from fake_backend import FakeBackend
from models.test_configs import SMALL


@pytest.fixture
def tasks(monkeypatch):
    """Those that `autotune.tune` would work through, in order."""

    class Planned(Exception):
        pass

    def stop(jobs, **options):
        raise Planned([job.task for job in jobs])

    def plan(model=None, **options):
        with pytest.raises(Planned) as caught:
            autotune.tune(model, **options)
        return caught.value.args[0]

    monkeypatch.setattr(tuning, "run_jobs", stop)
    return plan


@pytest.fixture
def fusions(tasks):
    """The gated MLPs as (hidden, width), and the layers with quantized input as (N, K)."""

    def find(model=None, **options):
        found = tasks(model, **options)
        assert len(set(found)) == len(found)
        problems = {task.problem for task in found}
        gated = {(p.hidden, p.width) for p in problems if isinstance(p, GatedMlp)}
        return gated, {(p.n, p.k) for p in problems if isinstance(p, QuantizedInput)}

    return find


@pytest.fixture
def file(tmp_path):
    def write(content, name="config.json"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path / name

    return write


def traffic(*rows):
    shapes = [dict(zip(("n", "k", "m", "calls"), row, strict=True)) for row in rows]
    return {"format": "fp8-autotune-traffic", "version": 1, "shapes": shapes}


@pytest.mark.parametrize("layout", ["fused", "unfused", "both"])
@pytest.mark.parametrize("tp", [1, 2, 8])
def test_llama_has_one_mlp_and_only_its_joined_layers_follow_a_norm(fusions, tp, layout):
    down = (4096, 14336 // tp)
    joined = set() if layout == "unfused" else {(6144 // tp, 4096), (28672 // tp, 4096)}
    assert fusions("llama-8b", tp=tp, layout=layout) == ({down}, {down, *joined})


@pytest.mark.parametrize("model", [name for name, model in PRESETS.items() if not model.experts])
def test_several_tp_sizes_do_not_make_an_mlp_of_each_others_layers(fusions, model):
    down = PRESETS[model].layers[-1]
    gated, _ = fusions(model, tp=[1, 2, 4], layout="both")
    assert gated == {(down.n, down.k // tp) for tp in (1, 2, 4)}


def test_deepseek_has_a_dense_mlp_and_shared_experts(fusions):
    downs = {(2048, 10944), (2048, 2816)}
    assert fusions("deepseek-v2-lite") == (downs, {*downs, (21888, 2048), (5632, 2048)})


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("kind", ["gpt_neox", "bert", "gemma"])
def test_an_mlp_with_gelu_is_not_ours_to_fuse_whether_gated_or_not(fusions, file, kind, tp):
    gated, quantized = fusions(file({"model_type": kind, **SMALL}), tp=tp, layout="both")
    assert not gated
    assert (256, 704 // tp) not in quantized


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_attention_with_an_mlps_sizes_is_no_mlp_and_a_square_mlp_is_one(fusions, file, kind):
    sizes = SMALL | {"num_key_value_heads": 4, "intermediate_size": 512, "pad_token_id": 0}
    config = file({"model_type": kind, **sizes})
    assert {(256, 256), (256, 128)} <= {(shape.n, shape.k) for shape in workload(config, tp=2).shapes}
    assert fusions(config, tp=2)[0] == {(256, 256)}


@pytest.mark.parametrize(
    ("model", "tp"), [("llama-8b", 1), ("llama-8b", 8), ("qwen2.5-7b", 1), ("qwen3-32b", 2)]
)
def test_the_plug_ins_line_gives_what_the_model_does(fusions, file, model, tp):
    shapes = workload(model, None, tp, "fused").shapes
    line = format_line({Tally(Problem(s.n, s.k), "default"): s.count for s in shapes}, 1.0)
    gated, quantized = fusions(shapes=file(line, "server.log"))
    assert (gated, quantized) == fusions(model, tp=tp, layout="fused")
    assert (len(gated), len(quantized)) == (1, 3)


@pytest.mark.parametrize(
    ("shapes", "gated", "quantized"),
    [
        ("1408x256,256x704", {(256, 704)}, {(1408, 256), (256, 704)}),
        ("704x256,256x704", set(), set()),
        ("512x256,256x256", set(), set()),
    ],
)
def test_typed_shapes_are_known_by_their_sizes(fusions, shapes, gated, quantized):
    assert fusions(shapes=shapes) == (gated, quantized)


@pytest.mark.parametrize(("count", "found"), [(4, set()), (8, {(256, 704)}), (12, set())])
def test_a_files_counts_tell_a_gate_and_an_up_from_one_layer_or_three(fusions, file, count, found):
    listed = [{"n": 704, "k": 256, "count": count}, {"n": 256, "k": 704, "count": 4}]
    assert fusions(shapes=file(listed, "shapes.json")) == (found, found)


def test_a_modules_mlps_are_known_by_their_parts_whatever_those_are_called(fusions):
    def block(activation, *sizes):
        return nn.ModuleList([activation, *(nn.Linear(k, n) for n, k in sizes)])

    model = nn.Sequential(
        block(nn.SiLU(), (96, 32), (32, 96), (96, 32)),
        block(nn.SiLU(), (160, 32), (32, 80)),
        block(nn.GELU(), (48, 32), (48, 32), (32, 48)),
        block(nn.SiLU(), (128, 32), (32, 128)),
        block(nn.Dropout(), (16, 32), (16, 32), (16, 32), (32, 16)),
    )
    assert fusions(model) == ({(32, 96), (32, 80)}, {(32, 96), (32, 80), (160, 32)})
    assert fusions(nn.Linear(32, 64)) == (set(), set())


def test_traffic_tells_an_mlp_by_its_calls_and_tunes_it_at_the_m_that_ran(tasks, fusions, file):
    rows = [(704, 256, 16, 20), (704, 256, 512, 2), (256, 704, 16, 10), (256, 704, 512, 1)]
    found = tasks(traffic=file(traffic(*rows)))
    assert {(task.problem, task.bucket.m) for task in found if type(task.problem) is not Problem} == {
        (GatedMlp(256, 704), 16),
        (GatedMlp(256, 704), 512),
        (QuantizedInput(256, 704), 16),
    }
    assert fusions(traffic=file(traffic((704, 256, 16, 10), (256, 704, 16, 10)))) == (set(), set())


def test_quantized_input_stops_at_256_and_a_gated_mlp_does_not(tasks):
    found = tasks("llama-8b", recipe="tensorwise", static=True)
    down = Problem(4096, 14336, "tensorwise", static=True)
    assert {task.bucket for task in found if task.problem == GatedMlp.ending_in(down)} == set(buckets())
    assert sorted(task.bucket.m for task in found if task.problem == QuantizedInput.of(down)) == [
        2**power for power in range(9)
    ]


def test_a_replay_and_an_engines_kernel_have_none(fusions, monkeypatch):
    assert fusions("llama-8b", replay="h100") == (set(), set())
    monkeypatch.setattr(operation, "installed", lambda family: SimpleNamespace(is_tested=True))
    assert fusions("llama-8b", engine="vllm") == (set(), set())


def test_under_a_budget_every_layer_has_a_winner_before_any_fusion(tasks):
    found = tasks("llama-8b", budget="5m")
    first_pass = [task.problem.operation == "dense" for task in found[: len(set(found))]]
    assert first_pass == sorted(first_pass, reverse=True)
    assert not first_pass[-1]
    assert isinstance(found[len(first_pass)].problem, GatedMlp)


def test_a_second_run_finds_them_tuned(db, monkeypatch):
    monkeypatch.setattr(tuning, "open_backends", lambda *options: nullcontext([FakeBackend(space_size=9)]))
    first, second = (autotune.tune(shapes="1408x256,256x704", m=[16], progress=False) for _ in range(2))
    assert (first.tuned, second.tuned, second.already_tuned) == (5, 0, 5)
    assert {(w.key.operation, w.mode) for w in first._winners if not w.key.layer} == {
        ("gated-mlp", "graph"),
        ("quantized-input", "graph"),
    }
