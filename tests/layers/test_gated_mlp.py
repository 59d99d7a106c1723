"""The fused SiLU and quantizer: where it runs, and where it must not."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

import autotune
from layers.tiny import LLAMA_SHAPES, causal_lm, error, linear, logits, rows

UP, DOWN = (256, 128), (128, 256)


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.w2, self.w3 = linear(*UP), linear(*DOWN), linear(*UP)

    def forward(self, hidden):
        return self.w2(self.w3(hidden) * functional.silu(self.w1(hidden)))


def fused(gpu, call):
    gpu.launched.clear()
    call()
    return (*DOWN, True) in gpu.launched


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_it_runs_only_where_the_down_projection_runs_fp8(gpu, kind, recipe):
    gpu.tune(DOWN, many=50.0, recipe=recipe)
    model = causal_lm(kind)
    mlp = model.model.layers[0].mlp
    plain, keys = copy.deepcopy(mlp), set(model.state_dict())
    summary = autotune.convert(model, recipe=recipe, memory_budget=2)
    assert "Fused SiLU and quantizer: model.layers.{0-1}.mlp" in str(summary)
    assert model.model.layers[0].mlp is mlp
    assert {key for key in model.state_dict() if not key.endswith(("_fp8", "_scale"))} == keys
    with torch.no_grad():
        for m, expected in [(1, True), (2, True), (16, True), (17, False)]:
            x = rows(m)[None]
            assert fused(gpu, lambda x=x: mlp(x)) == expected
            assert error(mlp(x), plain(x)) < (1e-9 if m == 17 else 0.05)
        assert mlp(rows(0)).shape == (0, 128)


@pytest.mark.parametrize("fused_mode", ["graph", "eager"])
def test_each_mode_follows_its_own_choice_and_an_eager_call_prepares_both(gpu, fused_mode):
    for mode in ("graph", "eager"):
        gpu.tune(DOWN, modes=[mode], few=20.0 if mode == fused_mode else 50.0)
    mlp, x = Mlp(), rows(8)
    autotune.convert(mlp, memory_budget=2, warm_up=False)
    mlp(hidden=x)
    count = len(gpu.compiled)
    assert fused(gpu, lambda: mlp(x)) == (fused_mode == "eager")
    gpu.capturing = True
    assert fused(gpu, lambda: mlp(x)) == (fused_mode == "graph")
    assert len(gpu.compiled) == count


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: s.w2(functional.gelu(s.w1(x)) * s.w3(x)),
        lambda s, x: s.w2(functional.silu(s.w1(x)) + s.w3(x)),
        lambda s, x: s.w2(functional.silu(s.w1(x).clamp(max=0.1)) * s.w3(x)),
        lambda s, x: s.w2(functional.silu(s.w1(x)) * s.w3(x)) + x,
        lambda s, x: (s.w2(functional.silu(s.w1(x)) * s.w3(x)),)[0] * 2,
        lambda s, x, extra=None: s.w2(functional.silu(s.w1(x)) * s.w3(x)),
        lambda s, x: s.w2(functional.silu(s.w1(x)) * s.w3(x)) if x.sum() > -1e9 else x,
    ],
)
def test_an_mlp_that_computes_anything_else_keeps_its_own_forward(gpu, forward):
    gpu.tune(DOWN)
    mlp, x = type("Other", (Mlp,), {"forward": forward})(), rows(8)
    before = mlp(x)
    autotune.convert(mlp)
    assert "forward" not in vars(mlp) and error(mlp(x), before) < 0.05


def test_a_gradient_or_a_hook_gets_the_plain_path(gpu):
    gpu.tune(DOWN)
    mlp, x = Mlp(), rows(8).requires_grad_()
    (want,) = torch.autograd.grad(mlp(x).sum(), x)
    autotune.convert(mlp)
    assert error(torch.autograd.grad(mlp(x).sum(), x)[0], want) < 0.05
    seen = []
    mlp.w2.register_forward_pre_hook(lambda layer, inputs: seen.append(type(inputs[0])))
    mlp(x.detach())
    assert seen == [torch.Tensor]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_layers(gpu, clone):
    gpu.tune(DOWN)
    mlp, x = Mlp(), rows(8)
    autotune.convert(mlp)
    twin = clone(mlp)
    assert fused(gpu, lambda: twin(x)) and torch.equal(twin(x), mlp(x))
    twin.w2.bias = twin.w2.bias + 1
    assert error(twin(x), mlp(x) + 1) < 0.01


def test_a_deleted_model_is_freed_at_once(gpu):
    gpu.tune(DOWN)
    mlp = Mlp()
    gc.disable()
    try:
        autotune.convert(mlp)
        weight = weakref.ref(mlp.w2.weight_fp8)
        del mlp
        assert weight() is None
    finally:
        gc.enable()


def test_a_fused_model_runs_under_torch_compile(gpu):
    gpu.tune(*LLAMA_SHAPES)
    model = causal_lm(num_hidden_layers=1)
    autotune.convert(model)
    assert error(logits(torch.compile(model, backend="eager")), logits(model)) < 0.05


CHANGES = {
    "hooked": lambda mlp: mlp.act_fn.register_forward_hook(lambda module, inputs, y: -y),
    "replaced": lambda mlp: setattr(mlp, "act_fn", nn.Tanh()),
    "patched": lambda mlp: setattr(mlp.act_fn, "forward", torch.cos),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("clone", [lambda mlp: mlp, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_an_activation_that_is_changed_later_is_called(gpu, change, clone):
    gpu.tune(DOWN)
    mlp, x = causal_lm(num_hidden_layers=1).model.layers[0].mlp.requires_grad_(False), rows(8)
    plain = copy.deepcopy(mlp)
    autotune.convert(mlp)
    mlp = clone(mlp)
    before = mlp(x)
    assert fused(gpu, lambda: mlp(x))
    for each in (mlp, plain):
        CHANGES[change](each)
    assert error(mlp(x), plain(x)) < 0.06 < 0.3 < error(before, plain(x))
    assert error(torch.compile(mlp, backend="eager", fullgraph=True)(x), plain(x)) < 0.06


def test_the_down_projections_bias_can_be_trained_alone(gpu):
    gpu.tune(DOWN)
    autotune.convert(mlp := Mlp())
    mlp.w2.bias.requires_grad_()
    mlp(rows(8)).sum().backward()
    assert mlp.w2.bias.grad.eq(8).all()
