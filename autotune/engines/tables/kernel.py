"""Runs an installed engine's own launcher and kernel under a row of our choosing.

Importing an engine takes many seconds and may open the GPU, in each of a dozen compiling processes. So only
the functions needed are run from its file, and what they ask of the rest of the engine is answered here.
"""

from __future__ import annotations

import ast
import importlib
import logging
import os
import sys
from collections.abc import Callable
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from autotune.engines.formats import USUAL_BLOCK, Row
from autotune.engines.tables.installed import Installed
from autotune_kernels.device import Device
from autotune_kernels.problem import GROUP, Problem, cdiv
from autotune_kernels.reference import FP8, Quantized, Weight


class Operand(NamedTuple):
    """Unpadded `values[rows, K]` and row-major scales, as the engines pass them to their Triton kernels."""

    values: Tensor
    scale: Tensor


def input_operand(x: Quantized, k: int) -> Operand:
    return Operand(_dense(x.values[:, :k]), _dense(x.scale.t() if x.scale.dim() == 2 else x.scale[:, None]))


def weight_operand(weight: Weight, k: int) -> Operand:
    """A copy."""
    scale = weight.scale if weight.scale.dim() == 2 else weight.scale[:, None]
    return Operand(_dense(weight.values[:, :k]), _dense(scale))


def meta_operands(problem: Problem, m: int) -> tuple[Operand, Operand]:
    """An input and a weight that hold no memory, and for which Triton compiles what it does for real ones."""
    groups = cdiv(problem.k, GROUP) if problem.blockwise else 1

    def operand(rows: int, scale_rows: int) -> Operand:
        values = torch.empty(rows, problem.k, dtype=FP8, device="meta")
        return Operand(values, torch.empty(scale_rows, groups, dtype=torch.float32, device="meta"))

    return operand(m, m), operand(problem.n, cdiv(problem.n, GROUP) if problem.blockwise else problem.n)


def _dense(tensor: Tensor) -> Tensor:
    # Not `contiguous`, which leaves a single row any stride, and Triton specializes on strides.
    return tensor.new_empty(tensor.shape).copy_(tensor)


class EngineKernel:
    """For one thread. With `instead`, each launch becomes `instead(run, *arguments, **keywords)`."""

    def __init__(
        self, source: Installed, device: Device, instead: Callable[..., object] | None = None
    ) -> None:
        self._source = source
        self._names = _surroundings(source, device)
        body: list[ast.stmt] = [node for node in source.tree.body if _is_plain_import(node)]
        body += source.functions(source.entries)
        # Under the file's own name and line numbers, from which Triton reads a kernel's source.
        exec(compile(ast.Module(body, []), source.file, "exec", dont_inherit=True), self._names)
        self.loader: Callable[..., Any] = self._names[source.entries.loader]
        for value in self._names.values():
            if instead and isinstance(value, triton.runtime.KernelInterface):
                value.run = partial(instead, value.run)

    def __call__(self, row: Row | None, x: Operand, weight: Operand) -> Tensor:
        """BF16 `y[M, N]`. A `row` of None is the engine's default."""
        launch = self._names[self._source.entries.launcher]
        if self._source.family.format.blockwise:
            self._names[self._source.entries.loader] = lambda *layer: {0: dict(row)} if row else None
            launch = partial(launch, x.values, weight.values, x.scale, weight.scale, list(USUAL_BLOCK))
        elif row is None:
            launch = partial(self.cutlass, x.values, weight.values.t(), x.scale, weight.scale)
        else:
            tile = {field.lower(): value for field, value in row.items()}
            operands = x.values, weight.values.t(), x.scale, weight.scale
            launch = partial(launch, *operands, use_heuristic=False, **tile)
        y: Tensor = launch(torch.bfloat16)
        return y

    @cached_property
    def cutlass(self) -> Any:
        """SGLang's default for channelwise layers. It is compiled code, so the engine is imported for it."""
        # Unless this is set, the import moves Triton's cache away from where the other processes compile.
        os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)
        return importlib.import_module("sglang.kernels.ops.gemm").fp8_scaled_mm


def _is_plain_import(node: ast.stmt) -> bool:
    if isinstance(node, ast.Import):
        modules = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        modules = [node.module]
    else:
        return False
    return all(module.partition(".")[0] in sys.stdlib_module_names for module in modules)


def _surroundings(source: Installed, device: Device) -> dict[str, Any]:
    """An engine on an NVIDIA GPU, with no special mode on."""
    platform = SimpleNamespace(
        is_rocm=lambda: False,
        is_xpu=lambda: False,
        is_cuda=lambda: True,
        get_device_name=lambda: device.name,
        is_sm90=device.capability == 90,
    )
    return {
        "__name__": f"{source.family.format.engine}_kernel",
        "__file__": str(source.file),
        "torch": torch,
        "triton": triton,
        "tl": tl,
        "logger": logging.getLogger(__name__),
        # vLLM
        "current_platform": platform,
        "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        "get_device_name_as_file_name": lambda: source.family.table_name(1, 1, device.name).gpu,
        # SGLang
        "get_platform": lambda: platform,
        "get_context": lambda: SimpleNamespace(is_config_namespace_published=lambda name: False),
        "get_device_name": lambda: device.name,
        "log_info_on_rank0": lambda logger, message: logger.info(message),
        "_is_cuda": True,
        "_is_gfx1250": False,
    }
