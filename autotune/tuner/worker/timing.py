"""How a call is timed on the GPU."""

from __future__ import annotations

import itertools
import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import torch

from autotune_kernels.operations.spec import Cost

Key = TypeVar("Key", bound=Hashable)
Call = Callable[[int], torch.Tensor]
"""Runs the problem on the i-th copy of its weights."""

_MAX_COPIES = 256
# A card meets its power limit some 40 ms into large products, and its clock then falls by up to a fifth.
_HEAT_S = 0.08


def _l2_bytes() -> int:
    return int(torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size)


# The graphs of every problem share the last one's memory pool, which goes when no graph is left in it.
_last_graph: list[torch.cuda.CUDAGraph] = []


def release_memory() -> None:
    """Hands back what no tensor holds, nor any graph that is still in use."""
    _last_graph.clear()
    torch.cuda.empty_cache()


class Timer:
    """Times calls of one size. They rotate among copies of the weights, so that none is found in L2."""

    def __init__(self, cost: Cost) -> None:
        self.copies = min(max(-(-4 * _l2_bytes() // cost.weight_bytes), 2), _MAX_COPIES)
        self._products = cost.products_per_token
        # Copies of a tiny weight fit in L2 all together, so it is emptied before each timed replay.
        fits = self.copies * cost.weight_bytes < 2 * _l2_bytes()
        self._flush = torch.zeros(_l2_bytes() // 2, device="cuda") if fits else None

    def calls(self, m: int) -> int:
        """Enough that the launch of a graph, a few microseconds, hardly shows. Copies are used equally."""
        return self.copies * -(-(8 if m * self._products < 1e11 else 2) // self.copies)

    def capture(self, call: Call, m: int) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
        """A graph of `calls(m)` calls, and the last one's output as a replay of the graph computes it.

        The output is valid until the next capture or replay. Call this on a stream other than the default.
        """
        call(0)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=_last_graph[0].pool() if _last_graph else torch.cuda.graph_pool_handle())
        try:
            for i in range(self.calls(m) - 1):
                call(i % self.copies)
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
        marks: dict[Key, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {key: [] for key in graphs}
        if len(graphs) > 1 and m >= 256 and m * self._products >= 1e10:
            _heat(list(graphs.values()))
        long_calls = m * self._products >= 2e11  # the turn before is still running when the next is queued
        previous = None
        for key in _turns(list(graphs), rounds):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            if previous is None or (key != previous and not long_calls):
                graphs[key].replay()  # untimed: it keeps the card busy while the timed one is queued
            previous = key
            if self._flush is not None:
                self._flush.sum()
            start.record()
            graphs[key].replay()
            end.record()
            marks[key].append((start, end))
        torch.cuda.synchronize()
        per_call = 1e3 / self.calls(m)
        return {key: statistics.median(a.elapsed_time(b) for a, b in marks[key]) * per_call for key in graphs}

    def eager_us(self, calls: Mapping[Key, Call], m: int, rounds: int) -> dict[Key, float]:
        """Median wall time of a call in a stream of them: the longer of the host's and the GPU's."""
        samples: dict[Key, list[float]] = {key: [] for key in calls}
        count = min(max(int(5e11 / (m * self._products)), 4), 16)
        copy = 0
        for key in _turns(list(calls), rounds):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for i in range(copy, copy + count):
                calls[key](i % self.copies)
            torch.cuda.synchronize()
            samples[key].append((time.perf_counter() - start) * 1e6 / count)
            copy += count
        return {key: statistics.median(times) for key, times in samples.items()}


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
