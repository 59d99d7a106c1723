"""What a replay hands the driver, against what Triton's ordinary launch does for the same tensors.

These need a process of their own. `test_replay.py` starts one, and leaves out `test_every_path`, which takes
minutes. Before listing a new release of Triton as known, run all of them: `pytest THIS_FILE`.
"""

import ctypes
import gc
import itertools
import weakref
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaLauncher
from triton.compiler import CompiledKernel
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune.runtime import launch_cache, producers
from autotune.runtime.experts_runner import ExpertsRunner
from autotune.runtime.gated_runner import GatedRunner
from autotune.runtime.launch_cache import LaunchCache
from autotune.runtime.runner import Runner
from autotune_kernels import bound_launch
from autotune_kernels.experts_plans import Routing
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.experts_reference import ExpertWeights
from autotune_kernels.gpu import public
from autotune_kernels.gpu.launcher import Launcher
from autotune_kernels.launch_log import logging_launches
from autotune_kernels.operations.gated_mlp import GatedMlp
from autotune_kernels.problem import GROUP, Problem, cdiv
from autotune_kernels.reference import FP8, Quantized, Weight
from autotune_kernels.registry import BUILT_IN
from autotune_kernels.triton_releases import has_cheap_launch
from kernel_cases import KERNELS, RECIPES, configs_for, expert_configs_for, gated_configs_for
from launches.stand_in_driver import H100, StandInDriver

N, K = 400, 1000
IS_KNOWN = has_cheap_launch(triton.__version__)
CLUSTER_SIZE, DEPENDENT_LAUNCH = 4, 6  # CUlaunchAttributeID

ENTRIES = ("plain", "quantized", "silu_mul")
# For each family: a recipe, one of KERNELS, and ways into the layer. They compile as few kernels as can be.
QUICK = [
    ("static", "gemv", ["plain"]),
    ("rowwise", "split-k", ["plain"]),
    ("rowwise", "sliced", ["plain", "quantized"]),
    ("rowwise", "tiled-tma", ["plain", "quantized"]),
    ("rowwise", "hopper-side-panel", ENTRIES),
    ("blockwise", "precise-folded", ["plain"]),
    ("rowwise", "scaled_mm", ["plain"]),
]

known_only = pytest.mark.skipif(not IS_KNOWN, reason="this Triton's launcher is unknown")


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return StandInDriver(tmp_path_factory.mktemp("driver"))


@pytest.fixture(autouse=True)
def _clean_slate(driver, monkeypatch):
    monkeypatch.setattr(bound_launch, "_c_launchers", weakref.WeakKeyDictionary())
    monkeypatch.setattr(bound_launch, "_tables", weakref.WeakValueDictionary())
    monkeypatch.setattr(torch, "_scaled_mm", lambda *args, **keywords: None)  # it is no Triton kernel
    driver.take_launches()


class Call(NamedTuple):
    launches: list
    route: str
    """A replay is "cheap" or goes through the "ordinary" launch. Any other call is run in "full"."""


@contextmanager
def counting(owner, name):
    """Gives the list of a method's calls. Unlike a mock, it holds none of their tensors."""
    method, calls = getattr(owner, name), []
    with mock.patch.object(owner, name, lambda *args: calls.append(name) or method(*args)):
        yield calls


@pytest.fixture
def compare(driver, monkeypatch):
    """Makes a call that may be replayed, then again in full on the very same memory, and compares the two."""
    allocated, new_empty = [], launch_cache.new_empty

    def keeping(device):
        return lambda *form: allocated.append(new_empty(device)(*form)) or allocated[-1]

    def compare(function, *operands):
        driver.stream += 0x100
        driver.take_launches()
        kept = len(allocated)
        with counting(Launcher, "__call__") as full, counting(CompiledKernel, "__getitem__") as ordinary:
            y = function(*operands)
        route = "full" if full else "ordinary" if ordinary else "cheap"
        call = Call(driver.take_launches(), route)
        assert call.launches and all(launch["stream"] == driver.stream for launch in call.launches)
        if route != "full":
            want = run_in_full(driver, function, operands, *allocated[kept:])
            assert call.launches == driver.take_launches()
            assert (y.shape, y.stride(), y.dtype) == (want.shape, want.stride(), want.dtype)
        return call

    monkeypatch.setattr(launch_cache, "new_empty", keeping)
    return compare


def run_in_full(driver, function, operands, result, scratch=None):
    """Runs with no launch cache. The result goes where the replay's went, and scratch into its block."""
    made, new_empty, used = [], torch.Tensor.new_empty, 0

    def noting(*args, **keywords):
        made.append(new_empty(*args, **keywords))
        return made[-1]

    def at_same_place(tensor):
        nonlocal used
        address = result.data_ptr()
        if tensor.data_ptr() != y.data_ptr():
            address = scratch.data_ptr() + used
            used += cdiv(tensor.nbytes, 512) * 512
            assert used <= scratch.nbytes
        memory = (ctypes.c_char * tensor.nbytes).from_address(address)
        return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)

    with mock.patch.object(LaunchCache, "__call__", lambda self, key, *given: self._function(*given)):
        with mock.patch.object(torch.Tensor, "new_empty", noting):
            y = function(*operands)
        driver.take_launches()
        with mock.patch.object(torch.Tensor, "new_empty", side_effect=map(at_same_place, made)):
            return function(*operands)


def rows(m, k=K):
    return torch.empty(m, k, dtype=torch.bfloat16)


def weight_and_bias(problem):
    scales = (cdiv(problem.n, GROUP), problem.padded_k // GROUP) if problem.blockwise else (problem.n,)
    values = torch.empty(problem.n, problem.padded_k, dtype=FP8)
    weight = Weight(values, torch.empty(scales), torch.empty(1) if problem.static else None)
    return weight, rows(1, problem.n)[0] if problem.bias else None


def ways_in(runner, problem):
    """Each way into a layer, and what makes its input for M tokens."""

    def quantized(m):
        scales = (problem.padded_k // GROUP, m) if problem.blockwise else (m,)
        return [Quantized(torch.empty(m + 20, problem.padded_k, dtype=FP8)[:m], torch.empty(scales))]

    return {
        "plain": (runner, lambda m: [rows(m)]),
        "quantized": (runner.quantized, quantized),
        "silu_mul": (runner.silu_mul, lambda m: rows(m, 2 * K).chunk(2, -1)),
    }


def layer(recipe, name, pdl=True):
    problem = Problem(N, K, **RECIPES[recipe], bias=pdl)
    return Runner((configs_for(problem, H100, pdl)[name],), problem, H100, None), problem


def has_tensor_maps(launches):
    return any(len(bytes.fromhex(param)) == 128 for launch in launches for param in launch["params"])


def best_route(launches):
    return "cheap" if IS_KNOWN else "full" if has_tensor_maps(launches) else "ordinary"


def check_layer(compare, recipe, name, entries, pdl):
    runner, problem = layer(recipe, name, pdl)
    config = runner.configs[0]
    for entry in entries:
        run, make_input = ways_in(runner, problem)[entry]
        calls = [[*make_input(m), *weight_and_bias(problem)] for m in (38, 1, 300) for _ in range(2)]
        for operands in calls[::2]:
            assert compare(run, *operands).route == "full"
        # Torch does the product in one, and zeroes the counters in the other.
        needs_torch = config.kernel == "scaled_mm" or (
            entry != "plain" and config.params.get("split_k", 1) > 1
        )
        for operands in [*calls[::-1], *calls]:
            launches, route = compare(run, *operands)
            assert route == ("full" if needs_torch else best_route(launches)), entry
            if config.kernel != "scaled_mm":
                assert launches[-1]["kernel"] == config.kernel
                assert launches[-1]["attributes"] == [[DEPENDENT_LAUNCH, 1, 0, 0]] * pdl
        if config.kernel == "scaled_mm":
            return  # given FP8 input, it launches nothing of Triton's


def test_the_quick_cases_have_every_family():
    assert {KERNELS[name][0] for _, name, _ in QUICK} == set(BUILT_IN)


@pytest.mark.parametrize(("recipe", "name", "entries"), QUICK, ids=[name for _, name, _ in QUICK])
def test_a_family(compare, recipe, name, entries):
    check_layer(compare, recipe, name, entries, pdl=True)


@pytest.mark.parametrize(
    ("recipe", "name", "pdl"),
    [
        (recipe, name, pdl)
        for recipe, pdl in [("rowwise", True), ("static", False), ("blockwise", True)]
        for name in configs_for(Problem(N, K, **RECIPES[recipe], bias=pdl), H100, pdl)
    ],
)
def test_every_path(compare, recipe, name, pdl):
    check_layer(compare, recipe, name, ENTRIES, pdl)


@pytest.mark.parametrize("joined", [False, True])
def test_a_gated_mlp_whose_first_kernel_writes_only_scratch(compare, joined):
    mlp = GatedMlp(K, 384, "blockwise")
    down = Runner((configs_for(mlp.down, H100, True)["precise"],), mlp.down, H100, None)
    run = GatedRunner(gated_configs_for(mlp, H100, True)["precise-wide"], mlp.gate_up, H100, down)
    half = Problem(mlp.width, K, "blockwise")
    for _ in range(3):
        gate, up = (
            (weight_and_bias(mlp.gate_up)[0], None) if joined else (weight_and_bias(half)[0] for _ in "gu")
        )
        launches, route = compare(run, rows(38), gate, up, *weight_and_bias(mlp.down))
    assert route == best_route(launches) and len(launches) == 3


def check_experts(compare, name, fp8=True, mapped=False):
    problem = ExpertsProblem(4, 2, 128, 128, "blockwise")
    run = ExpertsRunner((expert_configs_for(problem, H100, True)[name],), problem, H100, fp8)

    def operands(m):
        ids = torch.empty(m, 2, dtype=torch.int64 if mapped else torch.int32)
        routing = Routing(ids, torch.empty(m, 2), torch.empty(8, dtype=torch.int32) if mapped else None)
        stacks = (torch.empty(4, n, 128, dtype=FP8 if fp8 else torch.bfloat16) for n in (256, 128))
        scales = map(torch.empty, problem.scale_shapes() if fp8 else ())
        return rows(m, 128), routing, ExpertWeights(*stacks, *scales)

    for m in (1, 300):
        assert compare(run, *operands(m)).route == "full"
    for m in (300, 1):
        launches, route = compare(run, *operands(m))
        assert route == best_route(launches) and len(launches) == (2 if name == "gemv" else 4)
        assert all(launch["attributes"] == [[DEPENDENT_LAUNCH, 1, 0, 0]] for launch in launches)


def test_experts_with_a_map(compare):
    check_experts(compare, "gemv", mapped=True)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(
    ("name", "fp8"), [*itertools.product(["gemv", "swapped"], [False, True]), ("hopper-overlapped", True)]
)
def test_every_path_of_the_experts(compare, name, fp8, mapped):
    check_experts(compare, name, fp8, mapped)


def check_function(compare, function, make_operands):
    """The last of some replays of `function` on new operands."""
    cache = LaunchCache(function)
    for operands in [make_operands() for _ in range(3)]:
        call = compare(cache, "key", *operands)
    return call


def test_the_norm_with_its_float_and_two_results(compare):
    def norm(x, gain, residual):
        return producers.rms_norm_quantize(x, gain, 1e-5, residual, "blockwise")[1]

    call = check_function(compare, norm, lambda: (rows(38), rows(1)[0], rows(38)))
    assert call.route == best_route(call.launches)
    assert bytes(ctypes.c_float(1e-5)).hex() in call.launches[0]["params"]


@known_only
def test_a_tensor_map_is_encoded_only_for_an_address_that_is_new(driver, monkeypatch):
    memory = {torch.bfloat16: rows(38, N), torch.uint8: torch.empty(1 << 20, dtype=torch.uint8)}
    monkeypatch.setattr(launch_cache, "new_empty", lambda device: lambda sizes, strides, dtype: memory[dtype])
    run, problem = layer("rowwise", "hopper-side-panel")
    first, second = weight_and_bias(problem), weight_and_bias(problem)
    counts = []
    for operands in (first, first, first, second, first, second):
        run(rows(38), *operands)
        counts.append(driver.tensor_maps_encoded)
    # The scratch and the result; then the second weight, once for each of its two panels.
    assert [after - before for before, after in itertools.pairwise(counts)] == [2, 0, 2, 0, 0]


@known_only
def test_replays_stay_right_while_tensor_maps_are_evicted(compare, monkeypatch):
    monkeypatch.setattr(bound_launch, "MAX_TENSOR_MAPS", 3)
    monkeypatch.setattr(bound_launch, "_slots", [])
    run, problem = layer("rowwise", "hopper-side-panel")
    calls = [
        compare(run, rows(38), *operands) for operands in [weight_and_bias(problem) for _ in range(4)] * 4
    ]
    assert {call.route for call in calls[1:]} == {"cheap"}


def test_a_recording_keeps_no_tensor_alive(compare):
    run, problem = layer("rowwise", "hopper-side-panel")
    weight, bias = weight_and_bias(problem)
    tensors = [weakref.ref(tensor) for tensor in (run(rows(38), weight, bias), *weight[:2], bias)]
    del weight, bias
    gc.collect()
    assert [tensor() for tensor in tensors] == [None] * 4


# Kernels of other packages, with arguments and options that ours do not have


@triton.jit
def assorted(y_ptr, BLOCK: tl.constexpr, x_desc, pair, wide, flag, factor, nothing):
    x = x_desc.load([pair[0], pair[1]])
    at = tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(y_ptr + wide + at, x * factor, flag)


@triton.jit
def copy(y_ptr, x_ptr):
    tl.store(y_ptr + tl.arange(0, 1024), tl.load(x_ptr + tl.arange(0, 1024)))


@triton.jit
def copy_by_own_descriptor(y_ptr, x_ptr):
    x = tl.make_tensor_descriptor(x_ptr, [1024], [1], [256]).load([0])
    tl.store(y_ptr + tl.arange(0, 256), x)


def launching(kernel, arguments=lambda x: [x], **options):
    launch = public.Launcher(kernel, **options)

    def function(x):
        launch(5, y := x.new_empty(x.shape), *arguments(x))
        return y

    return function


def test_descriptors_that_differ_in_any_field_get_maps_of_their_own(compare):
    variants = [{}, {"padding": "nan"}]
    if hasattr(TensorDescriptor, "round_f32_to_tf32"):
        variants.append({"round_f32_to_tf32": True})
    fields = {}

    def arguments(x):
        return 32, TensorDescriptor.from_tensor(x, [32, 32], **fields), (3, 1), 1 << 40, True, 0.3, None

    cache, x, maps = LaunchCache(launching(assorted, arguments)), torch.empty(64, 64), set()
    for key, fields in enumerate(variants):  # noqa: B007 - `arguments` reads it
        compare(cache, key, torch.empty(64, 64))
        call = compare(cache, key, x)
        assert call.route == best_route(call.launches)
        maps.add(call.launches[0]["params"][1])
    assert len(maps) == len(variants)


def test_a_cluster_and_a_cooperative_grid(compare):
    function = launching(copy, num_ctas=2, launch_cooperative_grid=True)
    (launch,), route = check_function(compare, function, lambda: [torch.empty(1024)])
    assert route == best_route([launch]) and launch["grid"] == [10, 1, 1]
    assert [CLUSTER_SIZE, 2, 1, 1] in launch["attributes"] and len(launch["attributes"]) == 3


def test_a_kernel_that_needs_tritons_scratch_gets_the_ordinary_launch(compare):
    memory = torch.empty(1 << 16, dtype=torch.uint8)
    triton.set_allocator(lambda size, alignment, stream: memory)
    call = check_function(compare, launching(copy_by_own_descriptor), lambda: [torch.empty(1024)])
    assert call.route == "ordinary"
    assert bytes(ctypes.c_uint64(memory.data_ptr())).hex() in call.launches[0]["params"]


# Tritons that we do not know. Each function makes this one look like such, given a kernel's launcher.


def a_later_release(monkeypatch, launcher):
    monkeypatch.setattr(triton, "__version__", "99.0.0")


def a_subclass(monkeypatch, launcher):
    monkeypatch.setattr(launcher, "__class__", type("Profiled", (CudaLauncher,), {}))


def a_wrapper(monkeypatch, launcher):
    launch = launcher.launch
    monkeypatch.setattr(launcher, "launch", lambda *args: launch(*args))


def a_wrapper_like_tritons(monkeypatch, launcher):
    def wrap(launcher):
        return lambda programs, *args: launcher(programs + 1, *args)

    monkeypatch.setattr(launcher, "launch", wrap(launcher.launch))


def another_grid(monkeypatch, launcher):
    call = CudaLauncher.__call__
    monkeypatch.setattr(CudaLauncher, "__call__", lambda self, x, *args: call(self, 2 * x, *args))


def a_way_round_the_spy(monkeypatch, launcher):
    call = CudaLauncher.__call__
    monkeypatch.setattr(launcher, "original", launcher, raising=False)
    monkeypatch.setattr(
        CudaLauncher, "__call__", lambda self, *args: call(getattr(self, "original", self), *args)
    )


@pytest.mark.parametrize(
    "change",
    [a_later_release, a_subclass, a_wrapper, a_wrapper_like_tritons, another_grid, a_way_round_the_spy],
)
@pytest.mark.parametrize(
    ("recipe", "name", "route"), [("static", "gemv", "ordinary"), ("rowwise", "tiled-tma", "full")]
)
def test_an_unknown_launcher_is_not_called_directly(compare, monkeypatch, change, recipe, name, route):
    run, problem = layer(recipe, name)
    weight, bias = weight_and_bias(problem)
    with logging_launches() as log:
        run._plain(rows(38), bias, *weight)
    change(monkeypatch, log.launches[-1].compiled.run)
    calls = [compare(run, rows(38), *weight_and_bias(problem)) for _ in range(2)]
    assert calls[1].route == route
    assert [len(call.launches) for call in calls] == [len(log.launches)] * 2  # the check launched nothing
