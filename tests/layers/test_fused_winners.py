"""Serving the winners of a gated MLP, and of a layer with quantized input."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch

import autotune
from autotune import ops
from autotune.runtime import gated_mlp
from autotune_kernels.config import Config
from autotune_kernels.operations.gated_mlp import GatedMlp
from autotune_kernels.operations.quantized_input import QuantizedInput
from autotune_kernels.problem import Problem
from fused_winners import fused_winners, winner_of
from kernel_cases import configs_for
from layers.op_checks import OPS, opcheck
from layers.tiny import causal_lm, error, linear, rows

HIDDEN, WIDTH = 128, 256
SHAPES = (WIDTH, HIDDEN), (2 * WIDTH, HIDDEN), (HIDDEN, WIDTH)


def converted_mlp(gpu, kind="llama", recipe="rowwise", times=None, **options):
    """A tuned MLP, and a copy from before it was converted."""
    gpu.tune(*SHAPES, recipe=recipe, **times or {})
    gpu.store(*fused_winners(GatedMlp(HIDDEN, WIDTH, recipe)))
    mlp = causal_lm(kind).model.layers[0].mlp.requires_grad_(False)
    plain = copy.deepcopy(mlp)
    autotune.convert(mlp, recipe=recipe, **options)
    return mlp, plain


def kernels(gpu, call, *arguments):
    """The fused kernels that the call launches."""
    gpu.fused.clear()
    call(*arguments)
    return gpu.fused[:]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_each_m_runs_its_winner_and_nothing_compiles_after_convert(gpu, kind, recipe, compiled):
    mlp, plain = converted_mlp(gpu, kind, recipe)
    count, pipeline = len(gpu.compiled), "gated_hopper_precise" if recipe == "blockwise" else "gated_hopper"
    if compiled:
        torch.compiler.reset()
        mlp = torch.compile(mlp, fullgraph=True, dynamic=True, backend="aot_eager")
    for m, expected in [(1, ["gated_gemv"]), (2, [pipeline]), (1024, [pipeline]), (1025, []), (0, [])]:
        x = rows(m)[None]
        assert kernels(gpu, mlp, x) == expected
        assert mlp(x).shape == x.shape and (not m or 0 < error(mlp(x), plain(x)) < 0.1)
    assert len(gpu.compiled) == count


def test_it_stays_out_where_bf16_wins_a_layer_or_the_whole(gpu):
    mlp, plain = converted_mlp(gpu, times={"many": 50.0}, memory_budget=2)
    assert (
        kernels(gpu, mlp, rows(16)) and not kernels(gpu, mlp, x := rows(17)) and torch.equal(mlp(x), plain(x))
    )
    gpu.forget_winners()
    gpu.tune(*SHAPES)
    [won, *_] = fused_winners(problem := GatedMlp(HIDDEN, WIDTH))
    gpu.store(winner_of(problem, Config.of(won.best.kernel, **won.best.config), (1, 1), beats_bf16=False))
    autotune.convert(plain)
    assert not kernels(gpu, plain, rows(1))


def test_an_eager_call_prepares_a_fused_kernel_that_only_a_graph_runs(gpu):
    gpu.tune(*SHAPES, modes=["eager"], few=50.0)
    mlp, _ = converted_mlp(gpu, times={"modes": ["graph"]}, memory_budget=2, warm_up=False)
    mlp(rows(8))
    count = len(gpu.compiled)
    assert not kernels(gpu, mlp, rows(8))
    gpu.capturing = True
    assert kernels(gpu, mlp, rows(8)) and len(gpu.compiled) == count


@pytest.mark.parametrize("name", ["gate_proj", "up_proj", "down_proj"])
def test_a_hook_on_any_layer_is_still_called(gpu, name):
    mlp, _ = converted_mlp(gpu)
    calls = []
    mlp.get_submodule(name).register_forward_hook(lambda *_: calls.append(name))
    assert not kernels(gpu, mlp, rows(8)) and calls == [name]


def test_a_gradient_autocast_and_a_bias_take_the_separate_layers(gpu):
    mlp, plain = converted_mlp(gpu)
    x = rows(8).requires_grad_()
    assert not kernels(gpu, lambda: mlp(x).sum().backward()) and x.grad.any()
    with torch.autocast("cpu", torch.float16):
        assert not kernels(gpu, mlp, rows(8)) and mlp(rows(8)).dtype is torch.float16
    plain.up_proj.bias = torch.nn.Parameter(torch.ones(WIDTH, dtype=torch.bfloat16), requires_grad=False)
    want = plain(x := rows(8))
    autotune.convert(plain)
    assert not kernels(gpu, plain, x) and error(plain(x), want) < 0.1


def test_a_write_to_a_16_bit_weight_reaches_the_fused_kernel(gpu):
    mlp, _ = converted_mlp(gpu, times={"many": 50.0}, memory_budget=2)
    before = mlp(x := rows(8))
    mlp.up_proj.weight.neg_()
    assert kernels(gpu, mlp, x) and torch.equal(mlp(x), -before)


def test_a_fused_kernel_that_does_not_compile_costs_one_warning(gpu):
    gpu.broken = lambda problem: problem.n == 2 * WIDTH
    mlp, plain = converted_mlp(gpu, warm_up=False)
    with pytest.warns(autotune.AutotuneWarning, match="running the MLP's layers separately") as caught:
        outputs = [mlp(x) for x in [rows(8)] * 2 if (want := plain(x)) is not None]
    assert len(caught) == 1 and all(error(y, want) < 0.1 for y in outputs)


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_the_op_passes_opcheck_and_names_layers_that_do_not_fit(gpu, kind):
    mlp, _ = converted_mlp(gpu, kind)
    *first, down = [
        layer._runtime_arguments() for layer in mlp.modules() if isinstance(layer, autotune.Linear)
    ]
    gate, up = (*first, [None] * 6)[:2]
    for m in (1, 8, 2000):
        opcheck(OPS.gated_mlp, rows(m), None, *gate, *up, *down)
        opcheck(OPS.gated_mlp, *OPS.quantize(rows(m), "rowwise", None), *gate, *up, *down)
    with pytest.raises(autotune.InputError, match="does not fit"):
        gated_mlp.gated_mlp(rows(8), gated_mlp.Layer(*down), None, gated_mlp.Layer(*down))


def test_a_copy_keeps_the_fused_choices_of_its_original_and_reads_no_table(gpu, monkeypatch):
    gpu.tune(*SHAPES)
    before = causal_lm().model.layers[0].mlp.requires_grad_(False)
    autotune.convert(before)
    after, _ = converted_mlp(gpu)
    assert not kernels(gpu, copy.deepcopy(before), rows(8))
    monkeypatch.setenv("AUTOTUNE_TABLE", "missing.json")
    monkeypatch.setenv("AUTOTUNE_STRICT", "1")
    autotune.reload()
    assert kernels(gpu, pickle.loads(pickle.dumps(after)), rows(8)) == ["gated_hopper"]


def test_a_compiled_mlp_runs_winners_that_were_stored_after_another_had_run(gpu):
    gpu.tune(*SHAPES)
    before = causal_lm().model.layers[0].mlp.requires_grad_(False)
    autotune.convert(before)
    torch.compiler.reset()
    assert not kernels(gpu, torch.compile(before, backend="eager"), rows(8))
    assert kernels(gpu, torch.compile(converted_mlp(gpu)[0], backend="eager"), rows(8))


def test_a_saved_program_with_a_fused_mlp_loads_in_a_new_process(gpu, tmp_path):
    mlp, plain = converted_mlp(gpu)
    program = torch.export.export(mlp, (x := rows(8),))
    assert "autotune.gated_mlp" in str(program.graph)
    torch.export.save(program, tmp_path / "mlp.pt2")
    torch.save(x, tmp_path / "x.pt")
    script = """
import torch, autotune.ops
torch.save(torch.export.load("mlp.pt2").module()(torch.load("x.pt")), "y.pt")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert error(torch.load(tmp_path / "y.pt"), plain(x)) < 0.1


def test_a_saved_fused_kernel_that_cannot_run_leaves_the_separate_layers(gpu):
    mlp, plain = converted_mlp(gpu)
    gate, up, down = (
        gated_mlp.Layer(*layer._runtime_arguments()) for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    )
    down = down._replace(handle=down.handle.replace("gated_hopper", "gated_gone"))
    with pytest.warns(autotune.AutotuneWarning, match="unknown kernel 'gated_gone'"):
        y = gated_mlp.gated_mlp(x := rows(8), gate, up, down)
    assert error(y, plain(x)) < 0.1 and not kernels(gpu, gated_mlp.gated_mlp, x, gate, up, down)
    assert kernels(gpu, gated_mlp.gated_mlp, rows(1), gate, up, down) == ["gated_gemv"]


@pytest.mark.parametrize("static", [False, True])
def test_quantized_input_runs_its_own_winner_which_a_static_layer_borrows(gpu, static):
    problem = Problem(WIDTH, HIDDEN)
    own = configs_for(problem, gpu.device, pdl=True)["tiled"]
    gpu.tune((WIDTH, HIDDEN))
    gpu.store(winner_of(QuantizedInput.of(problem), own, (5, 8)))
    numerics = {"recipe": "tensorwise", "input_scale": 0.1} if static else {"recipe": "rowwise"}
    layer = autotune.Linear.from_linear(linear(WIDTH, HIDDEN), fallback=False, **numerics)

    def ran(x):
        gpu.configs.clear()
        layer(x)
        return gpu.configs[-1]

    def quantized(m):
        return ops.quantize(rows(m), recipe=numerics["recipe"], scale=layer.input_scale)

    assert ran(quantized(8)) != own  # an eager call: the winner was timed in a graph
    gpu.capturing = True
    assert [ran(quantized(m)) == own for m in (4, 5, 8, 9)] == [False, True, True, False]
    assert ran(rows(8)) != own


@pytest.mark.parametrize("name", ["gate_proj", "up_proj", "down_proj"])
@pytest.mark.parametrize("m", [1, 8])
def test_any_one_weight_can_be_trained_alone(gpu, name, m):
    x = rows(m)
    mlp, plain = converted_mlp(gpu, times={"many": 50.0}, memory_budget=2)
    for each in (mlp, plain):
        getattr(each, name).weight.requires_grad_()
        each(x).square().sum().backward()
    assert error(getattr(mlp, name).weight.grad, getattr(plain, name).weight.grad) < 0.15
    with torch.no_grad():
        assert kernels(gpu, mlp, x)


def test_under_vmap_it_runs_in_16_bits(gpu):
    mlp, plain = converted_mlp(gpu)
    x = rows(8).view(2, 4, HIDDEN)
    gpu.launched.clear()
    assert error(torch.vmap(mlp)(x), plain(x)) < 0.06 and not gpu.launched
