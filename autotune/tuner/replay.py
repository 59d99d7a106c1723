"""A bench that answers from a recorded sweep, for machines with no GPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from autotune._errors import InputError
from autotune.tuner.bench import Enough, Outcome, never
from autotune.tuner.sweep import FOLDER, Sweep, read_sweep
from autotune_db.records import Mode
from autotune_kernels.config import BF16, Config
from autotune_kernels.legality import why_illegal
from autotune_kernels.problem import Problem

_SUFFIX = ".json.xz"
_NOT_RECORDED = Outcome("unavailable", detail="not in the recording")


class ReplayBench:
    """The recording has graphed times at the top of each bucket, so there is no eager verdict."""

    modes: tuple[Mode, ...] = ("graph",)
    lanes = 1
    name = "the replay"

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self.device = sweep.device
        self.provenance = replace(sweep.provenance, replayed=True)

    @classmethod
    def shipped(cls, name: str) -> ReplayBench:
        paths = {path.name.removesuffix(_SUFFIX): path for path in sorted(FOLDER.glob(f"*{_SUFFIX}"))}
        if name.lower() not in paths:
            raise InputError(f"there is no recording named {name!r}; choose from: {', '.join(paths)}")
        return cls(read_sweep(paths[name.lower()]))

    def require(self, problem: Problem, m: int) -> None:
        """Raises InputError unless this cell was recorded."""
        if problem != Problem(problem.n, problem.k):
            raise InputError("the recording has only the rowwise recipe, with fast accumulation")
        ms = [recorded for n, k, recorded in self._sweep.cells if (n, k) == (problem.n, problem.k)]
        if not ms:
            shapes = ", ".join(dict.fromkeys(f"{n}x{k}" for n, k, _ in self._sweep.cells))
            raise InputError(f"{problem.n}x{problem.k} is not in the recording, which has llama-8b: {shapes}")
        if m not in ms:
            raise InputError(f"M={m} is not in the recording, which has {', '.join(map(str, ms))}")

    def kernel_hash(self, kernel: str) -> str:
        return self._sweep.kernel_hashes.get(kernel, "")

    def space(self, problem: Problem, m: int) -> list[Config]:
        recorded = self._sweep.cells[problem.n, problem.k, m]
        return [
            config for config in recorded if config != BF16 and not why_illegal(config, problem, self.device)
        ]

    def measure(
        self, problem: Problem, m: int, configs: Sequence[Config], enough: Enough = never
    ) -> Iterator[tuple[Config, Outcome]]:
        recorded = self._sweep.cells[problem.n, problem.k, m]
        return ((config, recorded[config]) for config in configs)

    def race(
        self, problem: Problem, m: int, mode: Mode, configs: Sequence[Config]
    ) -> dict[Config, Outcome] | None:
        recorded = self._sweep.cells.get((problem.n, problem.k, m))
        return (
            None if recorded is None else {config: recorded.get(config, _NOT_RECORDED) for config in configs}
        )

    def other_processes(self) -> int:
        return 0

    def close(self) -> None:
        pass
