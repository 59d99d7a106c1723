"""What the timer decides before it touches the GPU."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from autotune.tuner.worker import benchmark, timing
from autotune_kernels.device import SHORT_NAMES
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.operations import operation_of
from autotune_kernels.operations.gated_mlp import GatedMlp
from autotune_kernels.operations.quantized_input import QuantizedInput
from autotune_kernels.problem import Problem


@pytest.mark.parametrize(
    ("problem", "flushed_at"),
    [
        (Problem(128, 128), [1, 2, 4, 8192]),
        (Problem(4096, 4096), []),
        (ExpertsProblem(128, 8, 2048, 768), []),
        (ExpertsProblem(16, 8, 2048, 768, ep=8), [1, 2]),
    ],
)
def test_l2_is_flushed_where_it_would_hold_the_weights_that_a_graph_reads(problem, flushed_at, monkeypatch):
    monkeypatch.setattr(timing, "_l2_bytes", lambda: 50 << 20)
    monkeypatch.setattr(torch, "zeros", lambda size, device: torch.empty(size, device="meta"))
    timer = timing.Timer(operation_of(problem).cost(problem))
    assert [m for m in (1, 2, 4, 8192) if timer.fits_in_l2(m)] == flushed_at


@pytest.mark.parametrize(
    ("problem", "before_each"),
    [(Problem(4096, 4096), ["spacer"]), (QuantizedInput(4096, 4096), []), (GatedMlp(4096, 14336), [])],
)
def test_a_spacer_precedes_each_timed_call_unless_a_producer_does(problem, before_each, monkeypatch):
    log = []

    class Graph:
        def capture_begin(self, pool):
            log.clear()

        capture_end = replay = lambda self: None

    monkeypatch.setattr(timing, "_l2_bytes", lambda: 50 << 20)
    monkeypatch.setattr(timing, "_spacer", lambda: lambda: log.append("spacer"))
    monkeypatch.setattr(timing, "_last_graph", [])
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", tuple)
    monkeypatch.setattr(benchmark, "harness_of", lambda problem: lambda *arguments: None)
    worker = benchmark.BenchmarkWorker.__new__(benchmark.BenchmarkWorker)
    worker._device = SHORT_NAMES["h100"]
    _, timer = worker._new_harness(problem)
    timer.capture(lambda copy: log.append("call") or torch.zeros(1), 16)
    assert log == [*before_each, "call"] * timer.calls(16)


@pytest.mark.parametrize(("m", "untimed"), [(16, 6), (512, 6), (1024, 1), (16384, 1)])
def test_only_a_short_graph_is_replayed_before_each_of_its_timed_turns(m, untimed, monkeypatch):
    replays = []
    graphs = {key: SimpleNamespace(replay=partial(replays.append, key)) for key in "ab"}
    monkeypatch.setattr(timing, "_l2_bytes", lambda: 50 << 20)
    monkeypatch.setattr(timing, "_turns", lambda keys, rounds: keys * rounds)
    monkeypatch.setattr(timing, "_heat", lambda graphs: None)
    monkeypatch.setattr(timing, "_timed_replay", lambda graph: None)
    monkeypatch.setattr(timing, "_median_us", len)
    problem = Problem(4096, 4096)
    timer = timing.Timer(operation_of(problem).cost(problem), spaced=False)
    timer.graph_us(graphs, m, rounds=3)
    assert len(replays) == untimed
