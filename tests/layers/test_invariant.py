"""What `invariant` chooses, refuses and keeps. The kernels' bits are tested in `numbers/test_invariance`."""

import copy
import pickle

import pytest
import torch
from torch import nn

import autotune
from autotune import InputError, Linear, ops
from autotune.runtime.invariance import invariant_table
from autotune_kernels.device import Device
from autotune_kernels.legality import why_illegal
from autotune_kernels.problem import Problem
from kernel_cases import RECIPES
from layers.tiny import Mlp, converted, error, linear, rows, stack
from lookup.samples import H100


def configs_run(gpu, layer):
    for gpu.capturing in (False, True):
        for m in (1, 8, 300):
            gpu.launched.clear()
            layer(x := rows(m)), layer(ops.quantize(x))
            assert gpu.launched == [(64, 128, False), (64, 128, True)]
    return {config for config, _ in gpu.compiled}


def test_one_kernel_runs_at_every_m_in_both_modes_whatever_is_tuned(gpu, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_STRICT", "1")
    untuned = Linear.from_linear(linear(64, 128), invariant=True)
    gpu.tune((64, 128), few=50.0, modes=["graph"])
    tuned = Linear.from_linear(linear(64, 128), invariant=True)
    for layer in (untuned, tuned, pickle.loads(pickle.dumps(tuned)), copy.deepcopy(tuned).half().bfloat16()):
        [config] = configs_run(gpu, layer)
        assert config.kernel == "tiled" and layer.weight is None


@pytest.mark.parametrize("capability", [89, 90, 100, 120])
def test_the_kernel_is_legal_everywhere(capability):
    device = Device("a GPU", capability, 132)
    for recipe in RECIPES.keys() - {"tensorwise"}:
        for n, k in ((1, 1), (130, 1368), (4096, 14336), (8192, 8192), (57344, 8192)):
            problem = Problem(n, k, **RECIPES[recipe])
            [entry] = invariant_table(problem, device).entries
            assert [why_illegal(config, problem, device) for config in entry.configs] == [None]


@pytest.mark.parametrize("cause", ["cpu", "no fp8", "disabled"])
def test_without_fp8_the_library_sees_one_row_at_a_time(gpu, monkeypatch, cause):
    gpu.device = {"cpu": None, "no fp8": Device("A100", 80, 108), "disabled": H100}[cause]
    monkeypatch.setenv("AUTOTUNE_DISABLE", str(int(cause == "disabled")))
    source, x, seen, library = linear(64, 128), rows(6), [], nn.functional.linear
    layer, want = Linear.from_linear(source, invariant=True), source(x)
    monkeypatch.setattr(nn.functional, "linear", lambda x, *rest: seen.append(x.shape) or library(x, *rest))
    y = layer(x.view(2, 3, 128)).flatten(0, 1)
    assert seen == [(128,)] * 6 and not gpu.launched
    assert error(y, want) < 0.01 and torch.equal(layer(x[4]), y[4])


def test_without_fp8_it_compiles_once_and_has_a_gradient():
    torch.compiler.reset()
    source = linear(64, 128)
    layer = Linear.from_linear(source, invariant=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(rows(2).requires_grad_())
    with torch.compiler.set_stance("fail_on_recompile"):
        y = compiled(x := rows(17).requires_grad_())
    [got], [want] = (torch.autograd.grad(out.sum(), x) for out in (y, source(x)))
    assert torch.equal(y, layer(x)) and error(got, want) < 0.01


def test_dynamic_tensorwise_is_refused_before_anything_changes(gpu, tmp_path):
    model, saved = stack((64, 128)), stack((64, 128))
    autotune.convert(saved, recipe="tensorwise")
    autotune.save(saved, tmp_path)
    for call in (
        lambda: Linear.from_linear(model[0], recipe="tensorwise", invariant=True),
        lambda: autotune.convert(model, recipe="tensorwise", invariant=True),
        lambda: autotune.load(model, tmp_path, invariant=True),
    ):
        with pytest.raises(InputError, match="dynamic tensorwise cannot be invariant"):
            call()
    assert converted(model) == []


def test_a_given_choice_is_refused(gpu):
    layer = Linear.from_linear(linear(64, 128), invariant=True)
    with pytest.raises(InputError, match="takes no choice"):
        layer(rows(1), choice=autotune.lookup(1, 64, 128, gpu="h100"))


def test_convert_fuses_nothing_and_names_what_is_not_invariant(gpu):
    model = nn.Sequential(Mlp(), linear(64, 128))
    summary = autotune.convert(model, invariant=True, filter=lambda name, layer: name != "1")
    gpu.launched.clear()
    model(rows(20))
    assert [quantized for _, _, quantized in gpu.launched] == [False] * 3
    assert summary.untuned == () and "Not invariant: 1\n" in str(summary)


@pytest.mark.parametrize(("saved", "asked"), [(True, None), (False, None), (False, True), (True, False)])
def test_a_checkpoint_keeps_it_unless_load_says_otherwise(gpu, tmp_path, saved, asked):
    source, model = stack((64, 128)), stack((64, 128))
    autotune.convert(source, invariant=saved)
    autotune.save(source, tmp_path)
    autotune.load(model, tmp_path, invariant=asked)
    assert ("invariant=True" in repr(model)) == (saved if asked is None else asked)
