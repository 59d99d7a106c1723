"""Compiles a model's kernels on every core, into Triton's cache on disk, before the engine runs them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from autotune._errors import AutotuneError
from autotune.runtime.dispatch import for_quantized_input
from autotune.runtime.handle import Handle
from autotune.tuner.backends.base import Outcome
from autotune.tuner.backends.compile_pool import CompilePool
from autotune.tuner.worker.compiler import Compiler
from autotune_kernels.config import Config
from autotune_kernels.device import Device
from autotune_kernels.operations import operation_of
from autotune_kernels.operations.gated_mlp import GatedMlp
from autotune_kernels.operations.spec import AnyProblem
from autotune_kernels.plans import compile_plan
from autotune_kernels.problem import Problem


class BothInputsCompiler(Compiler):
    """It also compiles each config for input that a producer has quantized."""

    def compile(self, problem: AnyProblem, m: int, config: Config) -> Outcome | None:
        failure = super().compile(problem, m, config)
        if failure is None and isinstance(problem, Problem):
            compile_plan(config, problem, self._device, quantized=True)
        return failure


def precompile(
    handles: Iterable[Handle],
    *,
    quantized: bool,
    joins_mlps: bool = False,
    others: Iterable[tuple[AnyProblem, Config]] = (),
    gpu: Device | None = None,
) -> None:
    """Takes pinned handles of one GPU. It only saves time: a kernel that it misses compiles when it is run.

    `others` are the configs of layers that have no handle, and `gpu` is theirs.
    Starting the workers takes seconds, so an empty file in the cache marks each config that is there already.
    """
    import triton

    folder = Path(triton.knobs.cache.dir) / "fp8-autotune"
    wanted = list(others)
    for handle in handles:
        gpu, tables = handle.gpu, (*handle.tables, *(for_quantized_input(handle) if quantized else ()))
        wanted += [(handle.problem, span.configs[0]) for table in tables for span in table if span.configs]
        if joins_mlps:
            wanted += [(GatedMlp.ending_in(handle.problem), c) for span in handle.fused for c in span.configs]
    jobs = {folder / _marker(*job, gpu, quantized): job for job in dict.fromkeys(wanted)}
    with suppress(OSError, AutotuneError):
        if gpu is None or all(marker.exists() for marker in jobs):
            return
        folder.mkdir(parents=True, exist_ok=True)
        # Tensor-parallel ranks need the same kernels. The first compiles them, and the others find them done.
        # Another model's engine has another lock, and does not wait.
        with FileLock(folder / f"{_digest(sorted(marker.name for marker in jobs))}.lock"):
            _compile({marker: job for marker, job in jobs.items() if not marker.exists()}, gpu, quantized)


def _marker(problem: AnyProblem, config: Config, gpu: Device | None, quantized: bool) -> str:
    operation = operation_of(problem)
    key = operation.compile_key(problem, 1, config)
    return _digest((key, operation.source_hash(config.kernel), version("triton"), gpu, quantized))


def _digest(identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def _compile(jobs: dict[Path, tuple[AnyProblem, Config]], gpu: Device, quantized: bool) -> None:
    if not jobs:
        return
    compiler = BothInputsCompiler if quantized else Compiler
    with closing(CompilePool(gpu, f"{compiler.__module__}:{compiler.__name__}", niceness=0)) as pool:
        results = {marker: pool.submit(problem, 1, config) for marker, (problem, config) in jobs.items()}
        for marker, result in results.items():
            if result.result() is None:
                marker.touch()
