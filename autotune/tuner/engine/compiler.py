"""Runs in a worker process: compiles an engine's kernel into Triton's cache, without opening the GPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from autotune.engines.tables.families import ENGINE_FAMILIES
from autotune.engines.tables.installed import installed
from autotune.engines.tables.kernel import EngineKernel, meta_operands
from autotune.tuner.backends.base import Outcome
from autotune.tuner.worker.compiler import Compiler, failure_of
from autotune_kernels.config import Config
from autotune_kernels.device import Device
from autotune_kernels.problem import Problem


class EngineCompiler(Compiler):
    def compile_at(self, problem: Problem, m: int, config: Config) -> Outcome | None:
        """None if it compiled. The engine's launcher builds the arguments, so they are those of a launch."""
        row = ENGINE_FAMILIES[config.kernel].row(config.params) or None
        if row is None and not problem.blockwise:
            return None  # CUTLASS
        try:
            _compiling(config.kernel, self._device)(row, *meta_operands(problem, m))
        except Exception as error:  # Triton's compiler raises errors of many kinds
            return failure_of(error)
        return None


@cache
def _compiling(family: str, device: Device) -> EngineKernel:
    def compile_only(run: Callable[..., Any], *arguments: object, **keywords: object) -> None:
        smem_bytes = run(*arguments, **keywords | {"warmup": True}).metadata.shared
        if smem_bytes > device.smem_bytes:
            raise RuntimeError(f"needs {smem_bytes} bytes of shared memory, of {device.smem_bytes}")

    return EngineKernel(installed(ENGINE_FAMILIES[family]), device, compile_only)
