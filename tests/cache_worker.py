"""A worker for an engine, with no GPU. It launches nothing, and fails a config that is not compiled yet."""

import torch
import triton

from autotune.engines.tables.families import ENGINE_FAMILIES
from autotune.engines.tables.installed import installed
from autotune.engines.tables.kernel import EngineKernel, input_operand, weight_operand
from autotune.tuner.backends.base import Outcome
from autotune.tuner.worker.benchmark import BenchmarkWorker
from autotune_kernels.device import SHORT_NAMES
from autotune_kernels.internals import compile_only_for
from autotune_kernels.reference import quantize_input, quantize_weight

H100 = SHORT_NAMES["h100"]


class CacheWorker(BenchmarkWorker):
    def __init__(self, problems_at_once):
        compile_only_for(H100)
        self.hits = []
        triton.knobs.compilation.listener = lambda cache_hit, **others: self.hits.append(cache_hit)

    def describe(self):
        return H100, "torch", triton.__version__, "driver"

    def time(self, problem, m, mode, configs, rounds):
        problem = problem.layer
        x = input_operand(quantize_input(torch.ones(m, problem.k), problem.scaling), problem.k)
        weight = weight_operand(quantize_weight(torch.ones(problem.n, problem.k), problem.recipe), problem.k)
        return {config: self._fetch(config, x, weight) for config in configs}

    def _fetch(self, config, x, weight):
        family = ENGINE_FAMILIES[config.kernel]
        kernel = EngineKernel(installed(family), H100, lambda run, *a, **k: run(*a, **k | {"warmup": True}))
        self.hits.clear()
        kernel(family.row(config.params) or None, x, weight)
        return (
            Outcome("ok", 1.0)
            if self.hits and all(self.hits)
            else Outcome("unavailable", detail="not cached")
        )
