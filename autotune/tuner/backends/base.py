"""What the search needs from whatever takes its times: a GPU, a recording, or a test's fake."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from autotune._errors import AutotuneError, AutotuneWarning
from autotune_db.records import Mode, Provenance, Status
from autotune_kernels.config import Config
from autotune_kernels.device import Device
from autotune_kernels.problem import Problem


class BackendLost(AutotuneError):
    """The bench can measure no more, through no fault of a config. Another may take over its work."""


class Outcome(NamedTuple):
    """`time_us` is set only if the config ran and its output was right."""

    status: Status
    time_us: float | None = None
    detail: str = ""


OUT_OF_MEMORY = Outcome("unavailable", detail="out of GPU memory")
POLL_S = 0.1

Enough = Callable[[], bool]


def never() -> bool:
    return False


def times(outcomes: dict[Config, Outcome]) -> dict[Config, float]:
    """The configs that worked, fastest first."""
    worked = {config: outcome.time_us for config, outcome in outcomes.items() if outcome.time_us is not None}
    return dict(sorted(worked.items(), key=lambda item: item[1]))


class BenchmarkBackend(Protocol):
    """Its methods may be called from several threads."""

    device: Device
    name: str
    """Which one this is, for messages."""
    provenance: Provenance
    modes: tuple[Mode, ...]
    concurrency: int
    """Layers to search side by side, so that one is timed while the others compile or think."""

    def kernel_hash(self, kernel: str) -> str:
        """The hash of the source that these times describe."""

    def space(self, problem: Problem, m: int) -> list[Config]:
        """The FP8 configs to search."""

    def measure(
        self, problem: Problem, m: int, configs: Sequence[Config], enough: Enough = never
    ) -> Iterator[tuple[Config, Outcome]]:
        """Checks and times each config alone, in a graph. Results come as they are ready.

        A bench that has to wait for them asks `enough` every POLL_S, and leaves the rest once it is true.
        """

    def compare(
        self, problem: Problem, m: int, mode: Mode, configs: Sequence[Config]
    ) -> dict[Config, Outcome] | None:
        """Checks the configs and times them in turns. None if this M cannot be timed at all."""

    def other_processes(self) -> int:
        """How many other processes are using the GPU, as far as its driver tells."""

    def close(self) -> None:
        """Stops all work. Calls in progress then raise."""


def warn_if_shared(backend: BenchmarkBackend) -> bool:
    if others := backend.other_processes():
        who = "another process is" if others == 1 else f"{others} other processes are"
        warnings.warn(f"{who} using {backend.name}, so timings are unreliable", AutotuneWarning, stacklevel=1)
    return others > 0
