"""The launch cache, with kernels that work on the CPU's memory through the addresses they are given."""

import ctypes
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from autotune.runtime import launch_cache, runner
from autotune.runtime.launch_cache import LaunchCache
from autotune_kernels import bound_launch, launch_log
from autotune_kernels.bound_launch import BoundLaunch
from autotune_kernels.config import Config
from autotune_kernels.internals import CLauncher
from autotune_kernels.launch_log import Launch, note_launch, scratch
from autotune_kernels.problem import Problem
from autotune_kernels.reference import FP8, Quantized, Weight
from lookup.samples import H100

SIZE = 6


@dataclass
class Descriptor:
    base: object
    shape: tuple = (SIZE,)
    strides: tuple = (1,)
    block_shape: tuple = (SIZE,)


def floats(arg):
    address = arg if isinstance(arg, int) else getattr(arg, "base", arg).data_ptr()
    return torch.frombuffer((ctypes.c_float * SIZE).from_address(address), dtype=torch.float32)


def copy_floats(out, values):
    """Writes as a kernel does, unseen by torch."""
    ctypes.memmove(floats(out).data_ptr(), values.data_ptr(), 4 * SIZE)


class MultiplyAdd:
    """Has the parts of a compiled Triton kernel that the cache uses."""

    def __init__(self):
        self.streams = []

    def launch(self, programs, stream, args):
        assert programs == 7
        self.streams.append(stream)
        self.compute(*args)

    def encode(self, descriptor):
        return [descriptor.base.data_ptr()]

    def __getitem__(self, grid):
        assert grid == (7, 1, 1)
        return self.compute

    def compute(self, out, x, factor, shift):
        floats(out).copy_(floats(x) * factor + (0 if shift is None else floats(shift)))

    def __call__(self, *args):
        self.compute(*args)
        note_launch(self, 7, args)


def c_launcher(kernel, args):
    return CLauncher(kernel.launch, dict.fromkeys(range(len(args)), kernel.encode))


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(launch_cache, "raw_stream", lambda index: "the current stream")
    monkeypatch.setattr(bound_launch, "c_launcher", c_launcher)


class Layer:
    """`6 * x + shift`, in three launches, unless `between` or `finish` changes that."""

    def __init__(self, between=lambda middle: middle, finish=lambda y: y):
        self.kernel, self.slow_calls = MultiplyAdd(), 0
        self._between, self._finish = between, finish
        self.cache = LaunchCache(self._run)

    def _run(self, x, shift):
        self.slow_calls += 1
        first, second = (scratch(x, (SIZE,), x.dtype) for _ in range(2))
        y = x.new_empty(2, SIZE // 2)
        self.kernel(first, Descriptor(x), 2, None)
        self.kernel(second, x, 2, shift)
        self.kernel(Descriptor(y), self._between(first), 2, second)
        return self._finish(y)

    def check(self, x=None, shift=None, key="key", factor=6):
        x, shift = (torch.randn(SIZE) if given is None else given for given in (x, shift))
        y = self.cache(key, x, shift)
        torch.testing.assert_close(y, (factor * x + shift).view(2, -1))
        return x, y


def test_later_calls_run_the_same_launches_on_their_own_tensors():
    layer = Layer()
    kept = [layer.check() for _ in range(300)]
    assert layer.slow_calls == 1 and len({y.data_ptr() for _, y in kept}) == 300
    assert layer.kernel.streams == ["the current stream"] * 3 * 299


def test_without_a_c_launcher_only_a_call_with_no_descriptors_is_replayed(monkeypatch, doubler):
    monkeypatch.setattr(bound_launch, "c_launcher", lambda kernel, args: None)
    layer, (run, calls) = Layer(), doubler
    for _ in range(3):
        layer.check()
        x = torch.randn(SIZE).view(torch.bfloat16).view(-1, 2)
        assert torch.equal(floats(run(x, Weight(torch.empty(1), torch.empty(1)), None)), floats(x) * 2)
    assert (layer.slow_calls, len(calls)) == (3, 1)


def test_each_key_has_an_entry_and_their_number_is_bounded(monkeypatch):
    monkeypatch.setattr(launch_cache, "CAPACITY", 50)
    layer = Layer()
    for key in range(200):
        layer.check(key=key), layer.check(key=key)
    assert layer.slow_calls == 200 and len(layer.cache) == 50


def test_threads_may_evict_each_others_entries(monkeypatch):
    monkeypatch.setattr(launch_cache, "CAPACITY", 2)
    layer = Layer()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: layer.check(key=key), random.Random(0).choices(range(5), k=600)))
    assert len(layer.cache) == 2


@pytest.fixture
def doubler(monkeypatch):
    """A runner whose kernel doubles SIZE floats of its input, and the list of its plan's calls."""
    kernel, calls = MultiplyAdd(), []
    kernel.compute = lambda y, x, *rest: floats(y).copy_(floats(x) * 2)

    def plan(x, weight, bias, y):
        calls.append(y.shape)
        kernel(y, x.values if isinstance(x, Quantized) else x)

    monkeypatch.setattr(runner, "make_plan", lambda *args: plan)
    return runner.Runner((Config.of("tiled"),), Problem(2, 2), H100, None), calls


def test_inputs_with_the_same_number_of_rows_share_an_entry(doubler):
    run, calls = doubler
    weight = Weight(torch.empty(1), torch.empty(1))
    for shape in ((6, 2), (2, 3, 2), (6, 2), (3, 1, 2, 2)):
        x = torch.randn(SIZE).view(torch.bfloat16).view(shape)
        y = run(x, weight, None)
        assert y.shape == shape and y.is_contiguous() and torch.equal(floats(y), floats(x) * 2)
    assert calls == [(6, 2)]


def test_layers_that_share_a_runner_record_each_of_thousands_of_m_once(monkeypatch):
    kernel, calls = MultiplyAdd(), []
    kernel.compute = lambda *args: None
    monkeypatch.setattr(
        runner, "make_plan", lambda *args: lambda x, w, b, y: (calls.append(len(y)), kernel(y))
    )
    run = runner.Runner((Config.of("tiled"),), Problem(2, 2), H100, None)
    weights = [Weight(torch.empty(1), torch.empty(1)) for _ in range(32)]
    steps = random.Random(0).choices(range(1, 4097), k=5000)
    for m in steps:
        x = torch.empty(m, 2)
        for weight in weights:
            run(x, weight, None)
    assert sorted(calls) == sorted(set(steps)) and len(calls) > 2500


def third_party_runner(monkeypatch, plan):
    monkeypatch.setattr(runner, "make_plan", lambda *args: plan)
    return runner.Runner((Config.of("theirs"),), Problem(2 * SIZE, 2), H100, None)


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda weight: weight, lambda arg: arg.scale),
        (lambda weight: (1, (Descriptor(weight.scale),)), lambda arg: arg[1][0]),
        (lambda weight: weight.scale.data_ptr(), lambda arg: arg),
        (lambda weight: SimpleNamespace(data_ptr=weight.scale.data_ptr), lambda arg: arg),
        (lambda weight: Descriptor(SimpleNamespace(data_ptr=weight.scale.data_ptr)), lambda arg: arg),
    ],
    ids=["named tuple", "nested descriptor", "integer", "wrapper", "descriptor of a wrapper"],
)
def test_each_layer_gets_its_own_weight_however_the_kernel_is_given_it(monkeypatch, wrap, unwrap):
    kernel = MultiplyAdd()
    kernel.compute = lambda y, arg, *rest: copy_floats(y, floats(unwrap(arg)))
    run = third_party_runner(monkeypatch, lambda x, weight, bias, y: kernel(y, wrap(weight)))
    for weight in [Weight(torch.empty(1), torch.randn(SIZE)) for _ in range(3)]:
        assert torch.equal(floats(run(torch.empty(1, 2), weight, None)), weight.scale)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    ("step", "results", "plan_calls"),
    [
        (lambda y, bias: y.view(-1)[:2].reshape(1, 2).detach().contiguous(), [1, 1, 1], 1),
        (lambda y, bias: y.add_(bias), [1, 2, 3], 3),
        (lambda y, bias: torch.add(y, bias, out=y), [1, 2, 3], 3),
        (lambda y, bias: bias[0].item(), [1, 1, 1], 3),
    ],
    ids=["views", "in place", "out", "a read"],
)
def test_a_plan_in_which_torch_touches_values_always_runs(monkeypatch, inference, step, results, plan_calls):
    kernel, calls, ones = MultiplyAdd(), [], torch.ones(2 * SIZE, dtype=torch.bfloat16)
    kernel.compute = lambda y: copy_floats(y, ones)
    run = third_party_runner(monkeypatch, lambda x, w, bias, y: (kernel(y), calls.append(step(y, bias))))
    with torch.inference_mode(inference):
        weight = Weight(torch.empty(1), torch.empty(1))
        assert [run(torch.empty(1, 2), weight, ones * i)[0, 0].item() for i in range(3)] == results
    assert len(calls) == plan_calls


def test_quantized_input_has_an_entry_for_each_amount_of_memory_behind_it(doubler):
    run, calls = doubler
    weight = Weight(torch.empty(1), torch.empty(1))
    for rows_held in (6, 64, 6, 64):
        values = torch.randn(rows_held, 32).view(FP8)[:6]
        y = run.quantized(Quantized(values, torch.ones(6)), weight, None)
        assert torch.equal(floats(y), floats(values) * 2)
    assert len(calls) == 2


@pytest.fixture
def gemm(monkeypatch):
    monkeypatch.setattr(bound_launch, "_slots", [])
    return Gemm()


class Gemm:
    """A kernel that takes descriptors of its input and its weight, and keeps the last maps it was given."""

    def __init__(self):
        self.encoded = []

    def encode(self, descriptor):
        self.encoded.append(address := descriptor.base.data_ptr())
        return [(address, descriptor.shape), *descriptor.shape, *descriptor.strides]

    def launch(self, programs, stream, args):
        self.x, _, _, self.weight, _, _ = args

    def bound(self, m):
        """As recorded with the input at 16 and the weight at 1000."""
        x, weight = SimpleNamespace(data_ptr=lambda: 16), SimpleNamespace(data_ptr=lambda: 1000)
        return BoundLaunch(Launch(self, 1, (Descriptor(x, (m,)), Descriptor(weight))), {0: 0, 1: 1})


def test_a_weights_tensor_map_is_encoded_once_for_every_m_and_any_number_of_layers(gemm):
    weights, launches = range(1000, 2000), {m: gemm.bound(m) for m in (10, 11, 12)}
    for m, launch in [*launches.items()] * 2:
        for weight in weights:
            launch.run(0, [16, weight])
            assert (gemm.x, gemm.weight) == ((16, (m,)), (weight, (SIZE,)))
    assert sorted(gemm.encoded) == [16, 16, 16, *weights]


def test_tensor_maps_are_bounded_in_all_and_a_cycle_just_too_long_mostly_hits(gemm, monkeypatch):
    monkeypatch.setattr(bound_launch, "MAX_TENSOR_MAPS", 300)
    launches = [gemm.bound(m) for m in range(10, 60)]
    for launch in launches:
        for address in range(100):
            launch.run(0, [address, 16])
    tables = {id(table): table for launch in launches for _, _, table in launch._tensor_maps}
    assert sum(map(len, tables.values())) <= 300
    for _ in range(10):
        gemm.encoded.clear()
        for weight in range(1000, 1320):
            launches[0].run(0, [16, weight])
    assert 0 < len(gemm.encoded) < 100


@pytest.mark.parametrize(
    ("torch_work", "factor"),
    [({"between": lambda middle: middle * 2}, 10), ({"finish": torch.clone}, 6)],
    ids=["between launches", "after them"],
)
def test_a_call_in_which_torch_works_is_never_replayed(torch_work, factor):
    layer = Layer(**torch_work)
    for _ in range(3):
        layer.check(factor=factor)
    assert layer.slow_calls == 3


def test_operands_that_were_one_tensor_may_differ_later():
    layer, x = Layer(), torch.randn(SIZE)
    layer.check(x, x)
    layer.check()


def test_an_entry_keeps_no_tensor_alive():
    layer = Layer()
    seen = [weakref.ref(tensor) for _ in range(2) for tensor in layer.check()]
    gc.collect()
    assert not any(reference() is not None for reference in seen)


def test_a_call_that_raises_leaves_no_entry():
    layer = Layer(finish=lambda y: y if layer.slow_calls > 1 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        layer.check()
    layer.check()
    assert layer.slow_calls == 2 and launch_log._log.get() is None
