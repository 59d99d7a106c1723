"""The runtime as an engine uses it: its own tensors, a handle, and no `Linear`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from autotune import AutotuneError, AutotuneWarning, InputError, Linear, ops
from autotune.runtime import linear as runtime
from autotune.runtime import producers, runner
from autotune.runtime.handle import Handle, Range, lookup_handle, parse_handle
from autotune_kernels import reference
from autotune_kernels.config import Config
from autotune_kernels.device import Device
from autotune_kernels.problem import Problem
from layers.op_checks import check_ops
from layers.tiny import error, linear, rows
from lookup.samples import H200, pick, store, winner

N, K = 64, 200
RECIPES = {"rowwise": None, "blockwise": None, "tensorwise": 0.01}


def engine_layer(recipe="rowwise", high_precision=False):
    """The runtime's arguments that follow the input, and the `nn.Linear` they come from."""
    source, scale = linear(N, K), RECIPES[recipe] and torch.tensor([RECIPES[recipe]])
    handle = lookup_handle(N, K, recipe=recipe, static=scale is not None)
    weight = reference.quantize_weight(source.weight, recipe, scale)
    return (handle, *weight, source.bias, source.weight if high_precision else None), source


def handle_of(layer):
    return layer._dispatch.handle


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_gives_what_linear_gives_from_each_kind_of_input(gpu, recipe):
    scale = RECIPES[recipe]
    gpu.tune((N, K), few=50.0, recipe=recipe, static=scale is not None)
    arguments, source = engine_layer(recipe, high_precision=True)
    layer = Linear.from_linear(source, recipe=recipe, input_scale=scale)
    for x in (rows(1, K)[0], rows(8, K), rows(40, K).view(2, 20, K).transpose(0, 1), rows(0, K)):
        assert torch.equal(runtime.linear(x, *arguments), layer(x))
        want = layer(ops.quantize(x, recipe=recipe, scale=scale))
        assert torch.equal(runtime.quantized_linear(*producers.quantize(x, recipe, scale), *arguments), want)
        fused = ops.silu_mul_quantize(x, x, recipe=recipe, scale=scale)
        want = layer(functional.silu(x) * x if len(x) == 8 else fused)
        assert torch.equal(runtime.silu_mul_linear(x, x, *arguments), want)


def test_bf16_runs_only_if_the_caller_has_that_weight(gpu):
    gpu.tune((N, K), few=50.0)
    arguments, source = engine_layer(high_precision=True)
    x = rows(8, K)
    for handle in (arguments[0], handle_of(Linear.from_linear(source))):
        assert torch.equal(runtime.linear(x, handle, *arguments[1:]), source(x))
        assert 0 < error(runtime.linear(x, handle, *arguments[1:-1]), source(x)) < 0.05
    assert len(gpu.launched) == 2


def test_an_engines_own_layouts_of_scales_are_taken(gpu):
    x = rows(5, K)
    for recipe, relaid in [
        ("rowwise", lambda scale: scale[:, None]),
        ("tensorwise", lambda scale: scale[0]),
        ("blockwise", lambda scale: scale.t().contiguous().t()),
    ]:
        arguments, _ = engine_layer(recipe)
        values, scale = producers.quantize(x, recipe, RECIPES[recipe])
        want = runtime.quantized_linear(values, scale, *arguments)
        assert torch.equal(runtime.quantized_linear(values, relaid(scale), *arguments), want)


def test_the_input_gets_its_gradient(gpu):
    (arguments, source), x = engine_layer(), rows(32, K).requires_grad_()
    for ours, plain in [
        (runtime.linear(x, *arguments), source(x)),
        (runtime.silu_mul_linear(x, x, *arguments), source(functional.silu(x) * x)),
    ]:
        assert error(torch.autograd.grad(ours.sum(), x)[0], torch.autograd.grad(plain.sum(), x)[0]) < 0.05


@pytest.mark.parametrize("high_precision", [False, True])
def test_after_one_warm_up_nothing_compiles(gpu, high_precision):
    gpu.tune((N, K), modes=["graph"])
    gpu.tune((N, K), one=50.0, few=50.0, modes=["eager"])
    arguments, _ = engine_layer(high_precision=high_precision)
    runtime.warm_up(*arguments)
    gpu.broken = lambda problem: pytest.fail("it compiled")
    for gpu.capturing in (True, False):
        for x in (rows(m, K) for m in (1, 3, 17, 9000)):
            runtime.linear(x, *arguments)
            runtime.silu_mul_linear(x, x, *arguments)
            runtime.quantized_linear(*producers.quantize(x, "rowwise"), *arguments)


def test_a_warm_up_can_leave_out_kinds_of_input(gpu):
    arguments, _ = engine_layer()
    runtime.warm_up(*arguments, inputs=["plain"])
    assert {quantized for _, _, quantized in gpu.launched} == {False}
    with pytest.raises(InputError, match="inputs takes a list of plain"):
        runtime.warm_up(*arguments, inputs=["fp8"])


def test_a_lookup_handle_follows_retuning_in_a_compiled_graph_and_a_linear_does_not(gpu):
    torch.compiler.reset()
    gpu.tune((N, K), few=50.0)
    (arguments, source), x = engine_layer(high_precision=True), rows(8, K)
    layer = Linear.from_linear(source)
    run = torch.compile(lambda x: (runtime.linear(x, *arguments), layer(x)), backend="eager", fullgraph=True)
    assert [torch.equal(y, source(x)) for y in run(x)] == [True, True]
    gpu.forget_winners()
    gpu.tune((N, K))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert [torch.equal(y, source(x)) for y in run(x)] == [False, True]
    assert lookup_handle(N, K) == arguments[0] and handle_of(Linear.from_linear(source)) != handle_of(layer)


def test_strict_mode_refuses_an_untuned_lookup_handle(gpu, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_STRICT", "1")
    with pytest.raises(AutotuneError, match="not tuned at every M"):
        runtime.warm_up(*engine_layer()[0])


@pytest.mark.parametrize("elsewhere", [H200, Device("A100", 80, 108), None], ids=["h200", "no fp8", "cpu"])
def test_choices_pinned_for_another_gpu_give_way_to_lookup(gpu, elsewhere):
    (looked_up, *tensors), source = engine_layer()
    odd = Config.of("gemv", block_n=8, block_k=512, warps=4, pdl=0)
    pinned = str(Handle(Problem(N, K), gpu=gpu.device, tables=((Range(None, (odd,)),),)))
    gpu.device, x = elsewhere, rows(300, K)
    y = runtime.linear(x, pinned, *tensors)
    assert torch.equal(y, runtime.linear(x, looked_up, *tensors)) and error(y, source(x)) < 0.05
    assert len(gpu.compiled) == (elsewhere is H200) and odd not in dict(gpu.compiled)


@pytest.mark.parametrize("has_runner_up", [True, False])
def test_a_family_that_is_gone_costs_one_warning(gpu, has_runner_up):
    (_, *tensors), source = engine_layer()
    handle = parse_handle(handle_of(Linear.from_linear(source, fallback=False)))
    runner_up = handle.tables[0][0].configs[:1] if has_runner_up else ()
    pinned = str(replace(handle, tables=((Range(None, (Config.of("gone", a=1), *runner_up)),),)))
    x = rows(300, K)
    with pytest.warns(AutotuneWarning, match="cannot run.*'gone'") as warned:
        assert all(error(runtime.linear(x, pinned, *tensors), source(x)) < 0.05 for _ in range(2))
    [(config, _)] = gpu.compiled
    assert len(warned) == 1 and (config.kernel == "gemv") == has_runner_up


@pytest.mark.parametrize("has_16_bits", [True, False])
@pytest.mark.parametrize("runner_up_us", [30.0, 88.0, None])
def test_if_the_winner_does_not_compile_the_faster_of_the_rest_serves(
    gpu, monkeypatch, runner_up_us, has_16_bits
):
    def without_gluon(config, *layer):
        if config.kernel == "hopper":
            raise RuntimeError("Gluon has changed")
        return gpu.make_plan(config, *layer)

    monkeypatch.setattr(runner, "make_plan", without_gluon)
    runner_up = runner_up_us and pick(runner_up_us, problem=Problem(N, K), portable=True)
    store(winner(n=N, k=K, mode="eager", runner_up=runner_up))
    (handle, *tensors), source = engine_layer(high_precision=has_16_bits)
    handle, x = f"{handle};mode=eager", rows(16, K)
    with pytest.warns(AutotuneWarning, match="hopper kernel does not work"):
        runtime.warm_up(handle, *tensors, inputs=["plain"])
    gpu.launched.clear()
    assert error(runtime.linear(x, handle, *tensors), source(x)) < 0.05
    assert bool(gpu.launched) == (runner_up_us == 30.0 or not has_16_bits)


def test_in_strict_mode_a_winner_that_does_not_compile_still_has_a_way_out(gpu, monkeypatch):
    def without_gluon(config, *layer):
        if config.kernel == "hopper":
            raise RuntimeError("Gluon has changed")
        return gpu.make_plan(config, *layer)

    monkeypatch.setattr(runner, "make_plan", without_gluon)
    monkeypatch.setenv("AUTOTUNE_STRICT", "1")
    lost = winner(bucket=(1, 1), n=N, k=K, beats_baseline=False, best=replace(pick(), kernel="gone"))
    store(lost, winner(bucket=(2, None), n=N, k=K))
    source, x = linear(N, K), rows(16, K)
    layer = Linear.from_linear(source, mode="graph")
    with pytest.warns(AutotuneWarning, match="hopper kernel does not work"):
        layer(x)
    assert torch.equal(layer(x), source(x))


def test_handles_are_the_same_text_in_every_release():
    assert lookup_handle(4096, 14336) == "v1;4096x14336;rowwise;bfloat16"
    text = (
        "v1;8x16;tensorwise;float16;precise;static;gpu=NVIDIA+H200,90,132;kernel=gemv:a,b:512,8:1024,4"
        ";kernel=a%3Bb::;ranges=1:0/16:1,bf16,0/max:bf16,2;ranges=max:bf16"
    )
    first, second = Config.of("gemv", a=512, b=8), Config.of("gemv", b=4, a=1024)
    graph = (
        Range(1, (first,)),
        Range(16, (second, first), behind=1),
        Range(None, (Config.of("a;b"),), 1),
    )
    problem = Problem(8, 16, "tensorwise", True, True, "float16")
    assert parse_handle(text) == Handle(problem, gpu=H200, tables=(graph, (Range(None, ()),)))


PINNED = "v1;64x200;rowwise;bfloat16;gpu=X,90,132;kernel=gemv:a:1"


@pytest.mark.parametrize(
    ("handle", "message"),
    [
        ("", "not a valid handle"),
        ("4096x4096-0", "not a valid handle"),
        ("__import__('os').getcwd()", "not a valid handle"),
        ("v2;whatever follows", "needs a newer fp8-autotune"),
        ("v1;0x200;rowwise;bfloat16", "at least 1"),
        ("v1;64x200;rows;bfloat16", "unknown recipe"),
        ("v1;64x200;rowwise;float32", "not a valid handle"),
        ("v1;64x200;rowwise;bfloat16;mode=fast", "mode must be"),
        ("v1;64x200;tensorwise;bfloat16;invariant", "cannot be invariant"),
        (PINNED, "not a valid handle"),
        (PINNED + ";ranges=max:1", "not a valid handle"),
        (PINNED + ";ranges=max:-1", "not a valid handle"),
        (PINNED + ",2;ranges=max:0", "not a valid handle"),
        (PINNED + ";ranges=16:0", "must rise"),
        (PINNED + ";ranges=16:0/4:0/max:0", "must rise"),
        (PINNED.replace("X,90,132", "none") + ";ranges=max:0", "no GPU"),
        (None, "a handle is a string"),
    ],
)
def test_a_malformed_handle_is_named(handle, message):
    with pytest.raises(InputError, match=message):
        runtime.linear(rows(1, K), handle, *engine_layer()[0][1:])


@pytest.mark.parametrize(
    ("position", "spoil", "message"),
    [
        (0, lambda x: x.half(), r"x must be \[..., 200\], torch.bfloat16"),
        (0, lambda x: x[:, 1:], r"x must be \[..., 200\]"),
        (2, lambda weight: weight[:, :K], r"weight must be \[64, 256\]"),
        (2, lambda weight: weight.t().contiguous().t(), "weight must be contiguous"),
        (3, lambda scale: scale.bfloat16(), "weight_scale must be .*float32"),
        (4, lambda _: torch.ones(1), "if the handle is static"),
        (5, lambda bias: bias.repeat(2)[1 : N + 1], "bias must be contiguous and 16-byte aligned"),
        (5, lambda bias: bias.to("meta"), "bias must be .* on cpu"),
        (6, lambda weight: weight.t(), r"high_precision must be \[64, 200\]"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named_and_reaches_no_kernel(gpu, position, spoil, message):
    arguments = [rows(32, K), *engine_layer(high_precision=True)[0]]
    arguments[position] = spoil(arguments[position])
    with pytest.raises(InputError, match=message):
        runtime.linear(*arguments)
    assert not gpu.launched


def test_quantized_input_and_halves_that_do_not_fit_are_named(gpu):
    (arguments, _), x = engine_layer(), rows(5, K)
    values, scale = producers.quantize(x, "blockwise")
    with pytest.raises(InputError, match=r"x_scale must be \[5\]"):
        runtime.quantized_linear(values, scale, *arguments)
    with pytest.raises(InputError, match=r"up must be \[5, 200\]"):
        runtime.silu_mul_linear(x, x[:4], *arguments)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("lead", [(1,), (3, 5), (0,)], ids=str)
def test_every_op_passes_opcheck(gpu, recipe, lead):
    gpu.tune((N, K), few=50.0)
    check_ops(engine_layer(recipe, high_precision=True)[0], recipe, rows(15, 2 * K), lead)


def test_the_row_by_row_op_passes_opcheck():
    source = linear(N, K)
    torch.library.opcheck(
        torch.ops.autotune.linear_by_rows, (rows(3, K).requires_grad_(), *source.parameters())
    )


def test_a_handle_takes_numpy_integers():
    assert lookup_handle(np.int64(N), np.int32(K)) == lookup_handle(N, K)


def test_whatever_is_not_a_tensor_is_named(gpu):
    (handle, weight, scale, *_), _ = engine_layer()
    x = rows(4, K)
    wrapped, (values, x_scale) = ops.quantize(x), producers.quantize(x, "rowwise")
    layer = handle, weight, scale
    for name, function, *arguments in [
        ("x", runtime.linear, wrapped, *layer),
        ("weight", runtime.linear, x, handle, None, scale),
        ("weight_scale", runtime.linear, x, handle, weight, None),
        ("bias", runtime.linear, x, *layer, None, 0.5),
        ("x", runtime.quantized_linear, wrapped, x_scale, *layer),
        ("x_scale", runtime.quantized_linear, values, 0.5, *layer),
        ("gate", runtime.silu_mul_linear, wrapped, x, *layer),
        ("up", runtime.silu_mul_linear, x, None, *layer),
        ("the input", producers.quantize, wrapped, "rowwise"),
        ("weight", producers.rms_norm_quantize, x, None, 1e-6, None, "rowwise"),
    ]:
        with pytest.raises(InputError, match=f"^{name} must be a tensor"):
            function(*arguments)


def test_a_warm_up_refuses_tensorwise_scales_that_differ(gpu):
    arguments, _ = engine_layer("tensorwise")
    runtime.warm_up(*arguments)
    arguments[2][N // 2 :] *= 10
    with pytest.raises(InputError, match="recipe='rowwise'"):
        runtime.warm_up(*arguments)


def test_a_producers_blockwise_scale_is_passed_transposed(gpu):
    arguments, _ = engine_layer("blockwise")
    x = rows(2, K) * torch.tensor([[1], [100]])  # as many rows as groups
    q = ops.quantize(x, recipe="blockwise")
    want = runtime.quantized_linear(*producers.quantize(x, "blockwise"), *arguments)
    assert torch.equal(runtime.quantized_linear(q._padded, q.scale.flatten(0, -2).t(), *arguments), want)


def test_another_packages_kernel_is_warmed_at_each_m_that_triton_specializes(gpu, site, monkeypatch):
    site.install()
    ran = set()
    plan = lambda x, weight, bias, y: ran.add((len(y), isinstance(x, reference.Quantized)))  # noqa: E731
    monkeypatch.setattr(runner, "make_plan", lambda *args: plan)
    table = (Range(None, (Config.of("other", block_m=16, stages=2),)),)
    handle = str(Handle(Problem(N, K), gpu=gpu.device, tables=(table,)))
    (_, *tensors), _ = engine_layer()
    runtime.linear(rows(1, K), handle, *tensors)
    runtime.warm_up(handle, *tensors)
    assert ran == {(m, quantized) for m in (1, 16, 17) for quantized in (False, True)}
