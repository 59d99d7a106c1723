"""The names that another package's kernel family is written with. See docs/extending.md.

Importing this loads no torch or Triton. The names for device code do, on first use.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from autotune_kernels.config import Params
from autotune_kernels.device import Device
from autotune_kernels.families.spec import DenseFamily
from autotune_kernels.problem import Problem

# A kernel's hash follows these imports too, so they must agree with `_LAZY`.
if TYPE_CHECKING:
    from autotune_kernels.gpu.public import Launcher, Quantizer
    from autotune_kernels.launch_log import scratch
    from autotune_kernels.reference import Quantized, Weight

__all__ = [
    "DenseFamily",
    "Device",
    "Launcher",
    "Params",
    "Problem",
    "Quantized",
    "Quantizer",
    "Weight",
    "scratch",
]

_LAZY = {
    "Launcher": "autotune_kernels.gpu.public",
    "Quantized": "autotune_kernels.reference",
    "Quantizer": "autotune_kernels.gpu.public",
    "Weight": "autotune_kernels.reference",
    "scratch": "autotune_kernels.launch_log",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'autotune.extend' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)
