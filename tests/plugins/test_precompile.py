"""Compiling at start-up, with real workers and no GPU."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
from filelock import FileLock

from autotune.engines.plugins import precompile as module
from autotune.engines.plugins.precompile import precompile
from autotune.runtime.handle import Handle, Range
from autotune_kernels.config import Config
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.operations.experts import default_experts
from autotune_kernels.problem import Problem
from autotune_kernels.registry import FAMILIES
from lookup.samples import H100

PROBLEM = Problem(256, 256)


def handle(*families, problem=PROBLEM):
    configs = (Config(name, FAMILIES[name].guess(problem, 1, H100)) for name in families)
    return Handle(problem, gpu=H100, tables=(tuple(Range(None, (config,), False) for config in configs),))


def test_kernels_are_compiled_once_for_both_inputs_and_a_warm_start_has_no_workers(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    # With FP8 input, scaled_mm launches no Triton kernel.
    precompile([handle("gemv", "scaled_mm")], quantized=True)
    assert len(list(tmp_path.glob("*/gemv.cubin"))) == 2
    monkeypatch.setattr(module, "CompilePool", lambda *_, **__: pytest.fail("workers were started"))
    precompile([handle("gemv", "scaled_mm"), handle("gemv", problem=Problem(512, 256))], quantized=True)
    for change in ({"bias": True}, {"dtype": "float16"}, {"k": 512}):
        with pytest.raises(pytest.fail.Exception):
            precompile([handle("gemv", problem=replace(PROBLEM, **change))], quantized=True)


@pytest.mark.parametrize(("other", "waits"), [("gemv", True), ("swapped", False)])
def test_only_an_engine_that_needs_the_same_kernels_waits_for_another(other, waits, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(module, "FileLock", partial(FileLock, blocking=False))
    compiled = []

    def compile_while_another_starts(jobs, *_):
        compiled.extend(config.kernel for _, config in jobs.values())
        if len(compiled) == 1:
            with ThreadPoolExecutor(1) as thread:
                thread.submit(precompile, [handle(other)], quantized=True).result()

    monkeypatch.setattr(module, "_compile", compile_while_another_starts)
    precompile([handle("gemv")], quantized=True)
    assert compiled == (["gemv"] if waits else ["gemv", other])


@pytest.mark.parametrize("quantized", [False, True])
def test_workers_keep_the_engines_priority(quantized, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    priorities = []

    class Pool(module.CompilePool):
        def close(self):
            started = [worker._process.pid for worker in self._workers if worker._process]
            priorities.extend(os.getpriority(os.PRIO_PROCESS, pid) for pid in started)
            super().close()

    monkeypatch.setattr(module, "CompilePool", Pool)
    precompile([handle("scaled_mm")], quantized=quantized)
    assert priorities == [os.nice(0)]


def test_a_cache_that_cannot_be_written_is_left_alone(monkeypatch, tmp_path):
    (cache := tmp_path / "file").write_text("kept")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache))
    precompile([handle("gemv")], quantized=True)
    assert cache.read_text() == "kept"


def test_experts_are_compiled_for_a_model_with_no_linear_layer_of_ours(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    problem = ExpertsProblem(8, 2, 256, 128)
    precompile([], quantized=True, others=[(problem, default_experts(problem, 1, H100))], gpu=H100)
    assert len(list(tmp_path.glob("*/*.cubin"))) == 2
