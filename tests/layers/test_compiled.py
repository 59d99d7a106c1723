"""`Linear` and the producers under torch.compile."""

import copy
import pickle

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import autotune
from autotune import ops
from layers.tiny import SCALINGS, Block, Mlp, all_same_bits, causal_lm, error, linear, logits, rows

N, K = 256, 128


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def make(**options):
    return autotune.Linear.from_linear(torch.nn.Linear(K, N, dtype=torch.bfloat16), **options)


def randn(*shape):
    return torch.randn(*shape, K, dtype=torch.bfloat16)


def test_one_graph_serves_every_m_and_equal_layers_with_the_same_choices(gpu):
    gpu.tune((N, K), few=50.0)
    counter = CompileCounterWithBackend("aot_eager")
    run = torch.compile(lambda layer, x: layer(x), backend=counter, fullgraph=True, dynamic=True)
    first = make()
    for layer in (first, make(), copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        for m in (2, 17, 300, 5000):
            x = randn(m)
            gpu.launched.clear()
            y = run(layer, x)
            assert len(gpu.launched) == (m > 16)
            assert torch.equal(y, layer(x))
    assert counter.frame_count == 1


def test_layers_with_other_choices_do_not_share_a_graph(gpu):
    gpu.tune((N, K), few=50.0)
    layers = [make(), make(fallback=False)]
    run, x = torch.compile(lambda layer, x: layer(x), backend="aot_eager", fullgraph=True), randn(2, 4)
    outputs = [run(layer, x) for layer in layers]
    assert gpu.launched == [(N, K, False)]
    assert all(torch.equal(y, layer(x)) for y, layer in zip(outputs, layers, strict=True))


@pytest.mark.parametrize("fallback", [True, False])
def test_the_gradient_is_the_eager_one(gpu, fallback):
    gpu.tune((N, K), few=50.0)
    layer, x = make(fallback=fallback), randn(3, 20).requires_grad_()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    [got], [want] = (torch.autograd.grad(module(x).square().sum(), x) for module in (compiled, layer))
    assert torch.equal(got, want)


def test_empty_input_a_given_choice_and_an_untuned_layer_work(gpu):
    untuned = make()
    gpu.tune((N, K))
    layer, x = make(), randn(4)
    assert torch.compile(layer, backend="aot_eager", fullgraph=True)(randn(0)).shape == (0, N)
    assert torch.equal(torch.compile(untuned, backend="aot_eager", fullgraph=True)(x), untuned(x))
    choice = autotune.lookup(1, N, K, gpu="h100")
    assert torch.equal(torch.compile(layer, backend="aot_eager")(x, choice), layer(x, choice))


def test_a_converted_model_compiles_whole(gpu):
    model = causal_lm()
    gpu.tune(*{tuple(m.weight.shape) for m in model.modules() if isinstance(m, torch.nn.Linear)})
    autotune.convert(model)
    gpu.launched.clear()
    got = logits(torch.compile(model, backend="aot_eager", fullgraph=True))
    assert gpu.launched
    assert error(got, logits(model)) < 0.05


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize(("recipe", "scale"), SCALINGS)
def test_the_producers_compile_once_for_every_m(gpu, backend, recipe, scale):
    block, counter = Block(recipe, scale, fallback=False), CompileCounterWithBackend(backend)
    compiled = torch.compile(block, backend=counter, fullgraph=True, dynamic=True)
    compiled(rows(2, 200), rows(2, 200))
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (2, 17, 300, 5000):
            x, residual = rows(m, 200), rows(m, 200)
            gpu.launched.clear()
            got = compiled(x, residual)
            assert sorted(quantized for _, _, quantized in gpu.launched) == [False] + [True] * 6
            assert all_same_bits(got, block(x, residual))


@pytest.mark.parametrize("shape", [(200,), (1, 200), (2, 3, 200), (0, 200)], ids=str)
@pytest.mark.parametrize("options", [{}, {"fallback": False}, {"invariant": True}], ids=str)
def test_the_producers_compile_for_any_shape_and_kind_of_layer_and_pass_no_gradient(gpu, shape, options):
    block, x = Block("blockwise", **options), torch.randn(shape, dtype=torch.bfloat16, requires_grad=True)
    got = torch.compile(block, backend="aot_eager", fullgraph=True)(x, x * 2)
    assert all_same_bits(got, block(x, x * 2))
    assert not any(y.requires_grad for y in (got[0], *got[2:]))


def test_a_quantized_input_goes_into_and_out_of_compiled_code(gpu):
    gpu.tune((N, K), few=50.0)
    layer = make()
    produce, consume = (
        torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
        for function in (ops.quantize, layer)
    )
    consume(produce(randn(3, 2)))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = produce(plain := randn(2, 4))
        assert (x.shape, x.dtype) == (plain.shape, plain.dtype)
        assert torch.equal(consume(x), layer(ops.quantize(plain)))
    assert set(gpu.launched) == {(N, K, True)}


def test_bad_input_to_a_compiled_producer_is_named(gpu):
    layer = make(fallback=False)
    with pytest.raises(autotune.InputError, match="quantized with recipe='rowwise'"):
        torch.compile(lambda x: layer(ops.quantize(x, recipe="blockwise")), backend="eager")(randn(2))
    static = torch.compile(lambda x, s: ops.quantize(x, recipe="tensorwise", scale=s), backend="eager")
    with pytest.raises(autotune.InputError, match="positive and finite"):
        static(randn(2), torch.tensor(-1.0))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_mlp_is_fused_at_the_same_m_as_an_eager_one(gpu, backend):
    gpu.tune((256, 128))
    gpu.tune((128, 256), few=50.0)
    mlp = Mlp()
    autotune.convert(mlp, memory_budget=2)
    compiled = torch.compile(mlp, backend=backend, fullgraph=True, dynamic=True)
    compiled(rows(2))
    mlp.down.weight.neg_()
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (17, 2, 300, 5000):
            gpu.launched.clear()
            y = compiled(x := rows(m))
            assert gpu.launched[2:] == ([(128, 256, True)] if m > 16 else [])
            assert torch.equal(y, mlp(x))


def test_a_compiled_mlp_takes_the_plain_steps_for_a_gradient_or_a_hook(gpu):
    gpu.tune((256, 128), (128, 256))
    mlp, x, seen = Mlp(), rows(20).requires_grad_(), []
    autotune.convert(mlp)
    compiled = torch.compile(mlp, backend="aot_eager", fullgraph=True)
    [got], [want] = (torch.autograd.grad(module(x).sum(), x) for module in (compiled, mlp))
    assert error(got, want) < 0.01
    mlp.down.register_forward_pre_hook(lambda layer, inputs: seen.append(inputs[0].shape))
    torch.compiler.reset()
    compiled(x.detach())
    assert seen == [(20, 256)]


def test_a_blockwise_layer_that_left_its_gpu_is_right_under_inductor(gpu):
    layer = autotune.Linear.from_linear(linear(200, 200), recipe="blockwise", fallback=False)
    gpu.device = None
    layer, x = layer.half().bfloat16(), rows(5, 200).requires_grad_()
    got, want = torch.compile(layer, fullgraph=True)(x), layer(x)
    assert layer.weight is None and torch.equal(got, want)
    assert error(torch.autograd.grad(got.sum(), x)[0], torch.autograd.grad(want.sum(), x)[0]) < 0.01


def test_layers_whose_parameters_require_gradients_still_compile(gpu):
    gpu.tune((256, 128), (128, 256), few=50.0)
    layer, mlp, x = autotune.Linear.from_linear(linear(N, K)).requires_grad_(True), Mlp(), rows(32)
    y = torch.compile(lambda x: layer(ops.quantize(x)), backend="aot_eager", fullgraph=True)(x)
    assert torch.equal(y, layer(ops.quantize(x))) and not y.requires_grad
    autotune.convert(mlp)
    mlp.down.requires_grad_(True)
    y = torch.compile(mlp, backend="aot_eager", fullgraph=True)(x)
    y.sum().backward()
    assert error(y.detach(), mlp(x).detach()) < 0.05
