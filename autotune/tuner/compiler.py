"""Runs in a worker process: compiles configs into Triton's cache on disk, without opening the GPU."""

from __future__ import annotations

import os

from autotune.tuner.bench import Outcome
from autotune.tuner.worker import describe
from autotune_kernels.config import Config
from autotune_kernels.device import Device
from autotune_kernels.gpu.target import compile_only_for
from autotune_kernels.plans import compile_plan
from autotune_kernels.problem import Problem


class Compiler:
    def __init__(self, device: Device) -> None:
        os.nice(10)  # the process that takes the times comes first
        self._device = device
        compile_only_for(device)

    def compile(self, problem: Problem, config: Config) -> Outcome | None:
        """None if it compiled."""
        try:
            compile_plan(config, problem, self._device)
        except Exception as error:  # Triton's compiler raises errors of many kinds
            return Outcome("compile_error", detail=describe(error))
        return None
