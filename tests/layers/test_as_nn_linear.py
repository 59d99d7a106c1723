"""Whatever code does with an `nn.Linear`, it can do with a converted layer."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional

import autotune
from autotune import AutotuneError, InputError, Linear
from layers.tiny import BF16, error, rows, same_bits, stack, weights

SHAPE = (64, 200)
TIMES = {"fp8": {}, "both": {"few": 50.0}, "bf16": {"one": 50.0, "few": 50.0, "many": 50.0}}


@pytest.fixture(params=TIMES)
def kind(request, gpu):
    gpu.tune(SHAPE, **TIMES[request.param])
    return request.param


def pair(drop_in=True, dtype=BF16):
    """An `nn.Linear`, and the same layer converted."""
    model = stack(SHAPE).to(dtype)
    plain = copy.deepcopy(model[0])
    autotune.convert(model, memory_budget=2, drop_in=drop_in)
    return plain, model[0]


def agree(layer, plain, dtype=BF16):
    return all(error(layer(x), plain(x)) < 0.06 for x in (rows(m, 200).to(dtype) for m in (1, 8, 32)))


def same_outputs(a, b):
    return all(torch.equal(a(x), b(x)) for x in (rows(m, 200) for m in (1, 8, 32)))


def test_it_is_the_default_layer_in_output_and_memory(kind):
    first = stack(SHAPE)
    second = copy.deepcopy(first)
    default, drop_in = (autotune.convert(m, memory_budget=2, drop_in=m is second) for m in (first, second))
    assert weights(default) == weights(drop_in) == [kind] and default.bytes_after == drop_in.bytes_after
    assert same_outputs(first, second) and (first[0].weight is None) == (kind == "fp8")
    assert all(isinstance(model[0], nn.Linear) and isinstance(model[0], Linear) for model in (first, second))


READS = {
    "attribute": lambda layer: layer.weight,
    "parameters": lambda layer: next(layer.parameters()),
    "by name": lambda layer: layer.get_parameter("weight"),
    "state": lambda layer: layer.state_dict()["weight"],
    "data": lambda layer: layer.weight.data,
    "rows": lambda layer: layer.weight[3:9, ::2],
    "transposed": lambda layer: layer.weight.T.contiguous(),
    "reshaped": lambda layer: layer.weight.t().reshape(4, -1),
    "chunks": lambda layer: torch.cat(layer.weight.chunk(2)[::-1]),
    "float": lambda layer: layer.weight.float(),
    "list": lambda layer: torch.tensor(layer.weight.tolist()),
    "product": lambda layer: functional.linear(torch.eye(200, dtype=BF16), layer.weight),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_its_weight_can_be_read_by_any_route(kind, mode):
    plain, layer = pair()
    assert list(layer.state_dict()) == list(plain.state_dict())
    for name, read in READS.items():
        with mode():
            got, want = read(layer), read(plain)
            assert (got.shape, got.dtype, got.device) == (want.shape, want.dtype, want.device), name
            assert error(got, want) < 0.04, name


WRITES = {
    "copy": lambda layer, new: layer.weight.copy_(new),
    "add": lambda layer, new: layer.weight.data.add_(new),
    "rows": lambda layer, new: layer.weight.data.__setitem__(slice(8, 40), new[:32]),
    "transposed": lambda layer, new: layer.weight.T.mul_(2),
    "out": lambda layer, new: torch.mul(new, 2, out=layer.weight.data),
    "several views": lambda layer, new: torch._foreach_neg_(layer.weight.chunk(2)),
    "data": lambda layer, new: setattr(layer.weight, "data", new.clone()),
    "parameter": lambda layer, new: setattr(layer, "weight", nn.Parameter(new.clone())),
    "init": lambda layer, new: nn.init.constant_(layer.weight, 0.5),
    "state": lambda layer, new: layer.load_state_dict({"weight": new}, strict=False),
    "assigned": lambda layer, new: layer.load_state_dict({"weight": new.clone()}, strict=False, assign=True),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_by_any_route_serves_at_every_m(gpu, kind, mode):
    for name, write in WRITES.items():
        (plain, layer), new = pair(), stack(SHAPE)[0].weight
        gpu.launched.clear()
        with mode():
            write(plain, new)
            write(layer, new)
            assert agree(layer, plain), name
        assert bool(gpu.launched) == (kind != "bf16"), name


@pytest.mark.parametrize("given", ["at conversion", "as weight", "as data"])
def test_a_write_to_the_tensor_that_it_was_given_reaches_no_copy(gpu, given):
    gpu.tune(SHAPE, few=50.0)
    model = stack(SHAPE)
    source = model[0].weight
    autotune.convert(model, memory_budget=2, drop_in=True)
    if given == "as weight":
        model[0].weight = source
    elif given == "as data":
        model[0].weight.data = source
    before = copy.deepcopy(model)
    source.neg_()
    assert same_outputs(model, before)


def test_data_that_was_put_aside_can_be_put_back(kind):
    _, layer = pair()
    before, old = copy.deepcopy(layer), layer.weight.data
    layer.weight.data = torch.zeros(SHAPE, dtype=BF16)
    assert torch.equal(layer(rows(32, 200))[0], layer.bias)
    layer.weight.data = old
    assert same_outputs(layer, before)


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
def test_a_change_smaller_than_a_step_of_fp8_is_kept_and_no_change_moves_nothing(gpu, recipe):
    gpu.tune((1100, 200), recipe=recipe)
    model = stack((1100, 200))
    autotune.convert(model, recipe=recipe, drop_in=True)
    weight, values = model[0].weight, model[0].weight_fp8.clone()
    weight.data += 0
    assert same_bits(model[0].weight_fp8, values)
    before = weight.float()
    change = 0.01 * before.std() * torch.randn_like(before)
    weight.data += change
    assert ((weight.float() - before) * change).sum() / change.square().sum() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("recipe", "first"), [("rowwise", 3), ("blockwise", 128), ("blockwise", 3)])
def test_rows_of_a_weight_make_another_layers_weight(gpu, recipe, first):
    gpu.tune((256, 200), SHAPE, recipe=recipe)
    model = stack((256, 200), SHAPE)
    autotune.convert(model, recipe=recipe, drop_in=True)
    model[1].weight = part = model[0].weight[first : first + 64]
    assert error(model[1].weight, part) < 0.04
    if recipe == "rowwise" or first == 128:
        assert same_bits(model[1].weight_fp8, model[0].weight_fp8[first : first + 64])


def test_a_weight_is_not_reshaped_in_place(gpu):
    gpu.tune(SHAPE)
    with pytest.raises(AutotuneError, match="cannot reshape"):
        pair()[1].weight.t_()


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def test_copies_and_states_keep_the_bits(kind):
    _, layer = pair()
    twins = [
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        through_a_file(layer, weights_only=False),
    ]
    for drop_in in (True, False):
        twins.append(pair(drop_in)[1])
        twins[-1].load_state_dict(through_a_file(layer.state_dict()))
    twins.append(pair()[1])
    twins[-1].load_state_dict(twins[-2].state_dict())
    assert all(same_outputs(twin, layer) for twin in twins)
    before = layer(x := rows(32, 200))
    for twin in twins:
        twin.reset_parameters()
    assert torch.equal(layer(x), before) and not any(torch.equal(twin(x), before) for twin in twins)


def test_casts_and_moves_are_those_of_nn_linear(kind):
    plain, layer = pair()
    values = layer.weight_fp8
    assert agree(layer.half(), plain.half(), torch.float16)
    assert kind == "bf16" or same_bits(layer.weight_fp8, values)
    assert agree(layer.float(), plain.float(), torch.float32) and layer.weight_fp8 is None
    assert agree(layer.bfloat16(), plain.bfloat16()) and (layer.weight_fp8 is None) == (kind == "bf16")
    assert layer.to("meta").weight.is_meta
    layer.to_empty(device="cpu").load_state_dict(plain.state_dict())
    assert agree(layer, plain)


def test_parameters_can_be_retyped_through_data(kind):
    plain, layer = pair()
    for parameter in layer.parameters():
        parameter.data = parameter.data.to(torch.float32)
    assert agree(layer, plain.float(), torch.float32)


def test_a_watched_weight_can_be_wrapped_in_a_parameter(gpu):
    gpu.tune(SHAPE, few=50.0)
    plain, layer = pair(drop_in=False)
    assert torch.equal(nn.Parameter(layer.weight), plain.weight)
    assert type(layer.state_dict()["weight"]) is torch.Tensor


@pytest.mark.parametrize("drop_in", [False, True])
@pytest.mark.parametrize("own", [BF16, torch.float16])
def test_autocast_decides_the_type_and_range_at_every_m(gpu, kind, drop_in, own):
    plain, layer = pair(drop_in, own)
    for cast, given in [(cast, given) for cast in (BF16, torch.float16) for given in (torch.float32, own)]:
        gpu.launched.clear()
        for m in (0, 1, 8, 32):
            x = torch.randn(m, 200, dtype=given)
            x[:, 0] = 1e5 if (cast, given) == (BF16, torch.float32) else 1
            with torch.autocast("cpu", cast):
                got, want = layer(x), plain(x)
            assert got.dtype == want.dtype == cast and (not m or error(got, want) < 0.06)
        assert bool(gpu.launched) == (kind != "bf16")


def nested(layout):
    return lambda f, x: torch.cat(f(torch.nested.nested_tensor([x[:5], x[5:]], layout=layout)).unbind())


CALLS = {
    "keyword": lambda f, x: f(input=x),
    "parameter": lambda f, x: f(nn.Parameter(x)),
    "jagged": nested(torch.jagged),
    "nested": nested(torch.strided),
    "sparse": lambda f, x: f(x.to_sparse()),
    "vmap": lambda f, x: torch.vmap(f)(x),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
    "functional": lambda f, x: torch.func.functional_call(f, {"bias": -f.bias}, x),
    "fx": lambda f, x: torch.fx.symbolic_trace(nn.Sequential(f))(x),
    "jit": lambda f, x: torch.jit.trace(f, torch.zeros_like(x), check_trace=False)(x),
    "no rows": lambda f, x: torch.autograd.grad(f((x := x.clone().requires_grad_())[:0]).sum(), x)[0] + 1,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("drop_in", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_it_takes_the_calls_that_nn_linear_takes(kind, drop_in, call):
    (plain, layer), x = pair(drop_in), rows(32, 200)
    assert error(CALLS[call](layer, x), CALLS[call](plain, x)) < 0.06


def test_a_call_with_no_rows_allocates_nothing_of_the_weights_size(kind):
    _, layer = pair()
    host = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=host, profile_memory=True, acc_events=True) as profile:
        assert layer(rows(0, 200)[None]).shape == (1, 0, 64)
    assert all(event.cpu_memory_usage < 64 * 200 for event in profile.events())


def test_input_that_it_cannot_take_is_named(gpu):
    with pytest.raises(InputError, match="takes a tensor, not list"):
        pair()[1]([1.0])
    with pytest.raises(InputError, match="invariant layer takes only dense"):
        torch.vmap(Linear.from_linear(stack(SHAPE)[0], invariant=True))(rows(4, 200))


@pytest.mark.parametrize("drop_in", [False, True])
def test_it_compiles_once_for_every_m_and_sees_a_write(kind, drop_in):
    torch.compiler.reset()
    _, layer = pair(drop_in)
    compiled = torch.compile(lambda x: layer(input=x), backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(rows(2, 200))
    if layer.weight is not None:
        layer.weight.data.neg_()
    with torch.compiler.set_stance("fail_on_recompile"):
        assert all(torch.equal(compiled(x), layer(x)) for x in (rows(8, 200), rows(32, 200)))
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(compiled(x := rows(32, 200)), layer(x))


def test_compiled_code_can_read_the_weight(kind):
    torch.compiler.reset()
    (_, layer), x = pair(), rows(4, 200)

    def run(x):
        return x.to(layer.weight.dtype) @ layer.weight[:8].T

    assert torch.equal(torch.compile(run, backend="aot_eager", fullgraph=True)(x), run(x))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_it_exports_and_loads(kind, tmp_path):
    _, layer = pair()
    program = torch.export.export(layer, (rows(4, 200),), dynamic_shapes=({0: torch.export.Dim("m")},))
    torch.export.save(program, tmp_path / "layer.pt2")
    assert same_outputs(torch.export.load(tmp_path / "layer.pt2").module(), layer)


@pytest.mark.parametrize("drop_in", [False, True])
@pytest.mark.parametrize("m", [1, 8])
def test_an_unfrozen_weight_and_bias_get_their_gradients(kind, drop_in, m):
    (plain, layer), x = pair(drop_in), rows(m, 200)[None]
    for each in (plain, layer):
        each.requires_grad_()(x).square().sum().backward()
    assert error(layer.bias.grad, plain.bias.grad) < 0.06
    assert layer.weight is None or error(layer.weight.grad, plain.weight.grad) < 0.06


@pytest.mark.parametrize("drop_in", [False, True])
def test_an_unfrozen_bias_gets_its_gradient_when_compiled(kind, drop_in):
    layer = pair(drop_in)[1]
    layer.bias.requires_grad_()
    torch.compile(layer, backend="aot_eager", fullgraph=True)(rows(32, 200)).sum().backward()
    assert layer.bias.grad.eq(32).all()


@pytest.mark.parametrize("drop_in", [False, True])
def test_a_weight_given_to_functional_call_is_used_or_refused(kind, drop_in):
    layer, other, x = pair(drop_in)[1], stack(SHAPE)[0], rows(32, 200)
    if kind == "fp8" and not drop_in:
        with pytest.raises(AutotuneError, match="drop_in=True"):
            torch.func.functional_call(layer, other.state_dict(), x)
    else:
        assert error(torch.func.functional_call(layer, other.state_dict(), x), other(x)) < 0.06
    assert error(torch.func.functional_call(layer, dict(layer.named_parameters()), x), layer(x)) == 0


@pytest.mark.parametrize("drop_in", [False, True])
def test_a_parametrization_is_applied_or_refused(kind, drop_in):
    plain, layer = pair(drop_in)
    nn.utils.parametrize.register_parametrization(plain, "weight", nn.ReLU())
    if kind == "fp8" and not drop_in:
        with pytest.raises(AutotuneError, match="drop_in=True"):
            nn.utils.parametrize.register_parametrization(layer, "weight", nn.ReLU())
        return
    with pytest.warns(autotune.AutotuneWarning, match="becomes a plain nn.Linear"):
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.ReLU())
    assert agree(layer, plain) and layer.state_dict().keys() == plain.state_dict().keys()
    nn.utils.parametrize.remove_parametrizations(layer, "weight")
    assert agree(layer, plain)
