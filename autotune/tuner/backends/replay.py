"""Answers from a recording of a real GPU's times, for machines with no GPU."""

from __future__ import annotations

import hashlib
import json
import lzma
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from autotune._errors import InputError
from autotune.tuner.backends.base import Enough, Outcome, never
from autotune_db.records import Mode, Provenance
from autotune_kernels.config import BF16, Config, Params
from autotune_kernels.device import Device
from autotune_kernels.legality import why_illegal
from autotune_kernels.problem import Problem

FOLDER = Path(__file__).parent / "sweeps"
DRAWN = 150


@dataclass(frozen=True)
class Sweep:
    """Rowwise, graphed times. `cells` is keyed by (N, K, M), and each holds BF16 too."""

    device: Device
    provenance: Provenance
    kernel_hashes: Mapping[str, str]
    cells: Mapping[tuple[int, int, int], Mapping[Config, Outcome]]


def draw(space: Sequence[Config]) -> list[Config]:
    """DRAWN configs at random, and the whole of any family too small to be sure of a place.

    The order is by hash, so cells that share a config tend to draw it together, and it compiles once.
    """
    drawn = sorted(space, key=lambda config: hashlib.sha256(str(config).encode()).digest())[:DRAWN]
    sizes = Counter(config.kernel for config in space)
    return list(dict.fromkeys(drawn + [config for config in space if sizes[config.kernel] <= 4]))


def write_sweep(sweep: Sweep, path: Path) -> None:
    configs = sorted({config for cell in sweep.cells.values() for config in cell}, key=str)
    number = {config: index for index, config in enumerate(configs)}
    document = {
        "device": asdict(sweep.device),
        "provenance": asdict(sweep.provenance),
        "kernel_hashes": sweep.kernel_hashes,
        "configs": [[config.kernel, config.params] for config in configs],
        "cells": [
            [*key, sorted([number[config], *outcome] for config, outcome in cell.items())]
            for key, cell in sorted(sweep.cells.items())
        ],
    }
    path.write_bytes(lzma.compress(json.dumps(document).encode()))


def read_sweep(path: Path) -> Sweep:
    document = json.loads(lzma.decompress(path.read_bytes()))
    configs = [Config(kernel, Params(params)) for kernel, params in document["configs"]]
    cells = {
        (n, k, m): {configs[number]: Outcome(*outcome) for number, *outcome in results}
        for n, k, m, results in document["cells"]
    }
    device, provenance = Device(**document["device"]), Provenance(**document["provenance"])
    return Sweep(device, provenance, document["kernel_hashes"], cells)


_SUFFIX = ".json.xz"
_NOT_RECORDED = Outcome("unavailable", detail="not in the recording")


class ReplayBackend:
    """The recording has graphed times at the top of each bucket, so there is no eager verdict."""

    modes: tuple[Mode, ...] = ("graph",)
    concurrency = 1
    name = "the replay"

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self.device = sweep.device
        self.provenance = replace(sweep.provenance, replayed=True)

    @classmethod
    def shipped(cls, name: str) -> ReplayBackend:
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

    def compare(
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
