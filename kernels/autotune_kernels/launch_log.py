"""Where kernels note their launches and scratch memory, so that the launch cache can repeat a call."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Nothing here decides a binary or its launch options, so editing it leaves stored times fresh.
AFFECTS_KERNEL_HASH = False


class Launch(NamedTuple):
    compiled: Any
    programs: int
    args: tuple[Any, ...]


@dataclass
class LaunchLog:
    """It keeps every tensor of the call alive, so the allocator cannot give two of them one address."""

    launches: list[Launch] = field(default_factory=list)
    scratch: list[Tensor] = field(default_factory=list)


_log: ContextVar[LaunchLog | None] = ContextVar("launch_log", default=None)


@contextmanager
def logging_launches() -> Iterator[LaunchLog]:
    """Collects what this thread launches and allocates with `scratch` inside the block."""
    token = _log.set(log := LaunchLog())
    try:
        yield log
    finally:
        _log.reset(token)


def scratch(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Uninitialized memory that only this call's kernels touch. It is never shared with another call."""
    tensor = like.new_empty(shape, dtype=dtype)
    if (log := _log.get()) is not None:
        log.scratch.append(tensor)
    return tensor


def note_launch(compiled: Any, programs: int, args: tuple[Any, ...]) -> None:
    if (log := _log.get()) is not None:
        log.launches.append(Launch(compiled, programs, args))
