"""One FP8 choice, ready to launch on one GPU."""

from __future__ import annotations

import warnings
from functools import cache
from typing import Any

import torch
from torch import Tensor

from autotune._errors import AutotuneWarning
from autotune_kernels.config import Config
from autotune_kernels.device import Device
from autotune_kernels.launch_log import Taped
from autotune_kernels.plans import Plan, make_plan
from autotune_kernels.problem import Problem
from autotune_kernels.reference import Quantized, Weight


class Runner:
    """Runs the first of `configs` that compiles. Layers of one shape share it, through `runner_for`."""

    def __init__(self, configs: tuple[Config, ...], problem: Problem, device: Device, index: int) -> None:
        self._identity = configs, problem, device, index
        self.problem, self._n = problem, problem.n
        self._dtype = getattr(torch, problem.dtype)
        self._plans: dict[bool, Plan] = {}
        self._taped = Taped(self._on_contiguous)

    def is_ready(self, quantized: bool) -> bool:
        """Whether a call with this kind of input would compile nothing."""
        return quantized in self._plans

    def __reduce__(self) -> tuple[Any, ...]:
        return runner_for, self._identity

    def __call__(self, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        """`y[..., N]` from any view `x[..., K]` on the current device."""
        if not x.is_contiguous() or x.data_ptr() % 16:
            x = x.clone(memory_format=torch.contiguous_format)
        return self._taped(x.shape, x, bias, *weight)

    def on_rows(
        self, x: Tensor | Quantized, weight: Weight, bias: Tensor | None, shape: torch.Size
    ) -> Tensor:
        """`y[..., N]` from the contiguous, 16-byte aligned rows of an input whose shape is `[..., K]`."""
        values = x.values if isinstance(x, Quantized) else x
        y = values.new_empty((*shape[:-1], self._n), dtype=self._dtype)
        plan = self._plans.get(values is not x)
        if plan is None:
            self._plans[values is not x] = self._first_call(x, weight, bias, y.view(-1, self._n))
        else:
            plan(x, weight, bias, y.view(-1, self._n))
        return y

    def _on_contiguous(self, x: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
        return self.on_rows(x.view(-1, x.shape[-1]), Weight(*weight), bias, x.shape)

    def _first_call(self, x: Tensor | Quantized, weight: Weight, bias: Tensor | None, y: Tensor) -> Plan:
        configs, problem, device, _ = self._identity
        remaining = list(dict.fromkeys(configs))
        while True:
            config = remaining.pop(0)
            try:
                plan = make_plan(config, problem, device)
                plan(x, weight, bias, y)
            except Exception as error:  # Triton's compiler raises errors of many kinds
                if not remaining or isinstance(error, torch.OutOfMemoryError):
                    raise
                message = f"the {config.kernel} kernel does not work here ({type(error).__name__})"
                warnings.warn(f"{message}; running a portable runner-up", AutotuneWarning, stacklevel=1)
            else:
                return plan


@cache
def runner_for(configs: tuple[Config, ...], problem: Problem, device: Device, index: int) -> Runner:
    return Runner(configs, problem, device, index)
