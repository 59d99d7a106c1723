"""The answer to a lookup."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Source = Literal["tuned", "shipped", "replayed", "default"]


@dataclass(frozen=True)
class Choice:
    """How to run a layer at some M.

    `kernel` and `config` name a kernel family and its parameters; what they contain may change between
    releases. `stale` means that Triton, the kernel or the timing method has changed since the times were
    taken. The times are for the whole layer at the top of the bucket, and None for a default, which has a
    `reason` instead. So has BF16 where an eager FP8 winner has stepped aside.
    """

    precision: Literal["fp8", "bf16"]
    kernel: str
    config: Mapping[str, int]
    source: Source
    stale: bool = False
    time_us: float | None = None
    bf16_us: float | None = None
    reason: str = ""
