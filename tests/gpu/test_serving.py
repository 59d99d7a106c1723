"""`Linear` under graphs and streams."""

import copy

import pytest
import torch
import triton

import autotune
from autotune.models.traffic import read_traffic
from autotune.runtime import linear as runtime
from autotune.runtime import producers
from autotune.runtime.handle import lookup_handle
from autotune_kernels.problem import Problem
from autotune_kernels.reference import quantize_weight
from rig import Layer, cases, needs_gpu, randn, runnable, worst_row_error

pytestmark = needs_gpu
N, K = 2304, 4096


def make(recipe="rowwise", n=N, **options):
    linear = torch.nn.Linear(K, n, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    return linear, autotune.Linear.from_linear(linear, recipe=recipe, **options)


def capture(function, x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = function(x)
    return graph, y


@pytest.fixture
def compiles(monkeypatch):
    """The kernels that Triton has been asked for since the list was last cleared."""
    names = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **asked: names.append(asked["repr"]))
    return names


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_after_an_eager_warm_up_no_m_compiles_and_untuned_captures_work(recipe, compiles):
    linear, layer = make(recipe)
    x = randn(4096, K)
    for power in range(13):
        layer(x[: 1 << power])
    compiles.clear()
    for m in (1, 3, 16, 17, 100, 256, 1104, 4095):
        graph, y = capture(layer, x[:m])
        graph.replay()
        assert 0.005 < worst_row_error(y, linear(x[:m])) < 0.06  # FP8 ran, and was right
    assert compiles == []


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_after_one_warm_up_an_engine_compiles_nothing_and_holds_no_more_memory(recipe, compiles):
    linear, _ = make(recipe)
    layer = lookup_handle(N, K, recipe=recipe), *quantize_weight(linear.weight, recipe), linear.bias
    runtime.warm_up(*layer)
    compiles.clear()
    joined, gain = randn(8192, 2 * K), torch.ones(K, device="cuda", dtype=torch.bfloat16)
    x = joined[:, :K].contiguous()

    def check(m):
        gate, up = joined[:m].chunk(2, -1)
        normed, total = producers.rms_norm_quantize(x[:m], gain, 1e-6, x[:m], recipe)
        for y, source in [
            (runtime.linear(x[:m], *layer), x[:m]),
            (runtime.quantized_linear(*producers.quantize(x[:m], recipe), *layer), x[:m]),
            (runtime.silu_mul_linear(gate, up, *layer), torch.nn.functional.silu(gate) * up),
            (runtime.quantized_linear(*normed, *layer), torch.nn.functional.rms_norm(total, [K])),
        ]:
            assert 0.005 < worst_row_error(y, linear(source)) < 0.06  # FP8 ran, and was right

    for m in (1, 3, 16, 17, 100, 1104, 8192) * 2:
        check(m)
    before = torch.cuda.memory_allocated()
    for m in range(1, 8193, 3):
        runtime.linear(x[:m], *layer)
    assert compiles == [] and torch.cuda.memory_allocated() <= before


def test_the_compile_counter_counts(compiles):
    problem = Problem(24, 777)
    layer = Layer(problem, runnable(problem)["gemv"])
    layer(layer.input(1))
    assert len(compiles) == 1


@pytest.mark.parametrize(("problem", "config"), cases(N, K, ["rowwise", "blockwise"]))
def test_graphs_and_streams_do_not_disturb_each_other(problem, config):
    layer = Layer(problem, config)
    small, large = layer.input(19), layer.input(40 if config.kernel == "gemv" else 2100)
    want_small, want_large = layer(small), layer(large)
    graph, y = capture(layer, small)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    results = []
    for _ in range(5):
        graph.replay()
        for stream in streams:
            with torch.cuda.stream(stream):
                results.append(layer(large))
    torch.cuda.synchronize()
    assert torch.equal(y, want_small)
    assert all(torch.equal(result, want_large) for result in results)


@pytest.mark.parametrize(("problem", "config"), cases(1024, 1024, ["rowwise", "blockwise"]))
def test_a_chain_of_dependent_launches_reads_finished_inputs(problem, config):
    layer = Layer(problem, config)
    x = layer.input(70)

    def chain(y, between=lambda: None):
        for _ in range(6):
            y = layer(y)
            between()
        return y

    chain(x)
    graph, y = capture(chain, x)
    for _ in range(10):
        x.copy_(layer.input(70))
        graph.replay()
        assert torch.equal(y, chain(x, torch.cuda.synchronize))


def test_a_captured_graph_sees_loaded_weights():
    _, layer = make()
    other, _ = make()
    x = randn(16, K)
    layer(x)
    graph, y = capture(layer, x)
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert worst_row_error(y, other(x)) < 0.06


def test_a_captured_graph_sees_a_write_once_the_layer_has_been_called():
    _, layer = make(n=768)  # so narrow that a large M runs in BF16, and the layer keeps that weight too
    other, _ = make(n=768)
    x = randn(16, K)
    layer(x)
    graph, y = capture(layer, x)
    layer.weight.copy_(other.weight)
    layer.bias.copy_(other.bias)
    layer(x)
    graph.replay()
    assert 0.005 < worst_row_error(y, other(x)) < 0.06  # FP8 ran, and was right


@pytest.mark.filterwarnings("ignore:autotune.record")
def test_a_recording_counts_a_capture_and_no_replay(tmp_path):
    _, layer = make()
    x = randn(16, K)
    with autotune.record(tmp_path / "traffic.json"):
        layer(x)
        graph, _ = capture(layer, x)
        graph.replay()
    assert read_traffic(tmp_path / "traffic.json") == {(N, K): {16: 2}}


def test_copies_and_moves_give_the_same_output():
    _, layer = make(fallback=False)
    x = randn(16, K)
    want = layer(x)
    assert layer.weight is None
    assert torch.equal(copy.deepcopy(layer)(x), want)
    assert torch.equal(layer.cpu().cuda()(x), want)


def test_an_input_gets_its_gradient():
    linear, layer = make(fallback=False)
    x = randn(16, K).requires_grad_()
    upstream = randn(16, N)
    [got], [want] = (torch.autograd.grad(module(x), x, upstream) for module in (layer, linear))
    assert worst_row_error(got, want) < 0.06
