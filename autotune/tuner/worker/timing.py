"""How a call is timed on the GPU.

In a model, another kernel runs before each layer. So a spacer, an ordinary kernel on one element, runs before
each timed call, and its own time is taken off again. Without it, a dependent launch would overlap with the
call before, and our kernels would look about 2 us faster than they are in service.

An operation that is served behind one of our producers gets no spacer. In a model that producer follows one
of our GEMMs, as it then does here.
"""

from __future__ import annotations

import itertools
import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from typing import NamedTuple, TypeVar

import torch

from autotune_kernels.operations.spec import Cost

Key = TypeVar("Key", bound=Hashable)
Call = Callable[[int], torch.Tensor]
"""Runs the problem on the i-th copy of its weights."""

_MAX_COPIES = 256
# A card meets its power limit some 40 ms into large products, and its clock then falls by up to a fifth.
_HEAT_S = 0.08
# The products of a graph that lasts at least 0.2 ms. It is still running when the next turn is queued.
_LONG_GRAPH = 2e11
_SPACERS_TIMED = 256
# What is left of a call that is lost in the spacer's noise.
_LEAST_US = 0.1


class EagerTime(NamedTuple):
    time_us: float
    host_us: float
    """The part of it in which the host works. It grows on a slower CPU, and the rest does not."""


def _l2_bytes() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size)


@cache
def _spacer_on(device: int) -> Callable[[], object]:
    return torch.zeros(1, device=torch.device("cuda", device)).neg_


def _spacer() -> Callable[[], object]:
    return _spacer_on(torch.cuda.current_device())


@cache
def _spacer_us(device: int) -> float:
    """Its time in a graph. Call this on a stream other than the default."""
    graph, spacer = torch.cuda.CUDAGraph(), _spacer_on(device)
    spacer()
    graph.capture_begin()
    for _ in range(_SPACERS_TIMED):
        spacer()
    graph.capture_end()
    graph.replay()
    marks = [_timed_replay(graph) for _ in range(9)]
    return _median_us(marks) / _SPACERS_TIMED


def _timed_replay(graph: torch.cuda.CUDAGraph) -> tuple[torch.cuda.Event, torch.cuda.Event]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    graph.replay()
    end.record()
    return start, end


def _median_us(marks: list[tuple[torch.cuda.Event, torch.cuda.Event]]) -> float:
    torch.cuda.synchronize()
    return 1e3 * float(statistics.median(start.elapsed_time(end) for start, end in marks))


# The graphs of every problem share the last one's memory pool, which goes when no graph is left in it.
_last_graph: list[torch.cuda.CUDAGraph] = []


def release_memory() -> None:
    """Hands back what no tensor holds, nor any graph that is still in use."""
    _last_graph.clear()
    torch.cuda.empty_cache()


class Timer:
    """Times calls of one size. They rotate among copies of the weights, so that none is found in L2."""

    def __init__(self, cost: Cost, spaced: bool = True) -> None:
        self._spaced = spaced
        self.copies = min(max(-(-4 * _l2_bytes() // cost.weight_bytes), 2), _MAX_COPIES)
        self._weight_bytes, self._products = cost
        self._flush = torch.zeros(_l2_bytes() // 2, device="cuda") if self.fits_in_l2(1) else None

    def fits_in_l2(self, m: int) -> bool:
        """Whether a graph reads so few weights that L2 must be emptied before each timed replay.

        That is so for the copies of a tiny weight, and for the few experts that a few tokens pick.
        """
        return min(self.copies * self._weight_bytes, self.calls(m) * m * self._products) < 2 * _l2_bytes()

    def calls(self, m: int) -> int:
        """Enough that the launch of a graph, a few microseconds, hardly shows. Copies are used equally."""
        return self.copies * -(-(8 if m * self._products < 1e11 else 2) // self.copies)

    def capture(self, call: Call, m: int) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
        """A graph of `calls(m)` calls, and the last one's output as a replay of the graph computes it.

        The output is valid until the next capture or replay. Call this on a stream other than the default.
        """
        spacer = _spacer() if self._spaced else lambda: None
        spacer()
        call(0)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=_last_graph[0].pool() if _last_graph else torch.cuda.graph_pool_handle())
        try:
            for i in range(self.calls(m) - 1):
                spacer()
                call(i % self.copies)
            spacer()
            y = call((self.calls(m) - 1) % self.copies)
        finally:
            graph.capture_end()
        _last_graph[:] = [graph]
        # This memory may hold the last candidate's right answer.
        y.fill_(float("nan"))
        graph.replay()
        return graph, y

    def graph_us(self, graphs: Mapping[Key, torch.cuda.CUDAGraph], m: int, rounds: int) -> dict[Key, float]:
        """Median GPU time of a call. Shuffled turns share the card's power throttling among everyone."""
        spacer_us = _spacer_us(torch.cuda.current_device()) if graphs and self._spaced else 0.0
        marks: dict[Key, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {key: [] for key in graphs}
        if len(graphs) > 1 and m >= 256 and m * self._products >= 1e10:
            _heat(list(graphs.values()))
        is_long = self.calls(m) * m * self._products >= _LONG_GRAPH
        previous = None
        for key in _turns(list(graphs), rounds):
            if previous is None or (key != previous and not is_long):
                graphs[key].replay()  # untimed: it keeps the card busy while the timed one is queued
            previous = key
            if self._flush is not None and self.fits_in_l2(m):
                self._flush.sum()
            marks[key].append(_timed_replay(graphs[key]))
        return {key: max(_median_us(marks[key]) / self.calls(m) - spacer_us, _LEAST_US) for key in graphs}

    def eager_us(self, calls: Mapping[Key, Call], m: int, rounds: int) -> dict[Key, EagerTime]:
        """Median wall time of a call in a stream of kernels: the longer of the host's and the GPU's."""
        samples: dict[Key, list[EagerTime]] = {key: [] for key in calls}
        count = min(max(int(5e11 / (m * self._products)), 4), 16)
        for turn, key in enumerate(_turns(list(calls), rounds)):
            copies = [i % self.copies for i in range(turn * count, (turn + 1) * count)]
            samples[key].append(_run_eagerly(calls[key], copies))
        return {key: EagerTime(*map(statistics.median, zip(*samples[key], strict=True))) for key in calls}


def _run_eagerly(call: Call, copies: list[int]) -> EagerTime:
    spacer, host_s = _spacer(), 0.0
    spacer_us = _spacer_us(torch.cuda.current_device())
    torch.cuda.synchronize()
    began = time.perf_counter()
    for copy in copies:
        spacer()
        start = time.perf_counter()
        call(copy)
        end = time.perf_counter()
        host_s += end - start
    torch.cuda.synchronize()
    spans_s = host_s, end - began - host_s, time.perf_counter() - end
    host_us, spacer_host_us, waited_us = (seconds * 1e6 / len(copies) for seconds in spans_s)
    # If the host had to wait for the GPU, the GPU was at work on our calls while the host launched spacers.
    hidden_us = min(max(spacer_host_us - spacer_us, 0.0), waited_us)
    return EagerTime(host_us + hidden_us + waited_us, host_us)


def _heat(graphs: list[torch.cuda.CUDAGraph]) -> None:
    """Brings the card to the clock of a sustained load, so that it does not fall during a comparison."""
    until = time.perf_counter() + _HEAT_S
    for graph in itertools.cycle(graphs):
        graph.replay()
        torch.cuda.synchronize()
        if time.perf_counter() >= until:
            return


def _turns(keys: list[Key], rounds: int) -> list[Key]:
    order = random.Random(0)
    return [key for _ in range(rounds) for key in order.sample(keys, len(keys))]
