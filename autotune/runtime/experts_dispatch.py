"""From a layer of experts to the kernels that serve each M on one device."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

import torch

from autotune._errors import AutotuneError
from autotune._resolve.buckets import EDGES
from autotune._resolve.dispatch_table import DispatchTable, dispatch_table
from autotune._resolve.records import key_of, size_label
from autotune._resolve.sources import sources
from autotune.runtime.dispatch import spans
from autotune.runtime.experts_runner import ExpertsRunner, Signature, experts_runner_for
from autotune.runtime.producers import gpu_of
from autotune_kernels.device import Device
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.operations.experts import default_experts

# Triton has no BF16 on older GPUs.
_OLDEST_CAPABILITY = 80


def look_up(problem: ExpertsProblem, gpu: Device | None, fallback: bool) -> DispatchTable:
    """What lookup now says of the layer. Without `fallback`, it has FP8 even where BF16 is faster."""
    return dispatch_table(replace(problem, dtype="bfloat16"), gpu, "graph", fallback)


def allowed_table(problem: ExpertsProblem, gpu: Device | None, fallback: bool) -> DispatchTable:
    """`look_up`, which in strict mode refuses a layer that is not tuned at every M."""
    table = look_up(problem, gpu, fallback)
    if gpu is not None and not all(entry.allowed for entry in table.entries):
        label = size_label(key_of(problem))
        raise AutotuneError(f"AUTOTUNE_STRICT is set, and the experts {label} are not tuned at every M")
    return table


class ExpertsDispatch:
    """The runner for each M, in a CUDA graph and outside one. None means plain torch."""

    def __init__(
        self,
        problem: ExpertsProblem,
        signature: Signature,
        device: torch.device,
        has_fp8: bool,
        has_16_bits: bool,
    ) -> None:
        self.looked_up_in, gpu = sources(), gpu_of(device)
        table = allowed_table(problem, gpu, has_16_bits) if has_fp8 else None

        def runner(m: int) -> ExpertsRunner | None:
            if gpu is None or gpu.capability < _OLDEST_CAPABILITY:
                return None
            configs = () if table is None else table.at(m).configs
            # It runs the 16-bit weights, and the FP8 ones if no other config compiles.
            default = default_experts(problem, m, gpu, portable=True)
            if not configs and not (has_16_bits and default):
                return None
            in_order = tuple(dict.fromkeys(filter(None, (*configs, default))))
            return experts_runner_for(in_order, problem, gpu, bool(configs), signature, device.index)

        ranges = spans([*EDGES, *(() if table is None else table.edges)])
        self._edges = [m_max for _, m_max in ranges if m_max]
        self._runners = [runner(m_max or m_min) for m_min, m_max in ranges]

    def at(self, m: int) -> ExpertsRunner | None:
        return self._runners[bisect_left(self._edges, m)]

    def unready(self) -> Iterator[ExpertsRunner]:
        """Each runner that has yet to compile its kernels."""
        return (runner for runner in self._runners if runner and not runner.is_ready())


_dispatches: dict[tuple[object, ...], ExpertsDispatch] = {}


def dispatch_for(
    problem: ExpertsProblem, signature: Signature, device: torch.device, has_fp8: bool, has_16_bits: bool
) -> ExpertsDispatch:
    """A memoized `ExpertsDispatch`, which is made again after `autotune.reload()`."""
    key = problem, signature, device, has_fp8, has_16_bits
    found = _dispatches.get(key)
    if found is None or found.looked_up_in is not sources():
        found = _dispatches[key] = ExpertsDispatch(*key)
    return found
