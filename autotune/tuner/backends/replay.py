"""Answers from a recording of a real GPU's times, for machines with no GPU."""

from __future__ import annotations

import hashlib
import json
import lzma
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from autotune._errors import InputError
from autotune.tuner.backends.base import Outcome, ShouldStop, never
from autotune_db.records import Mode, Provenance
from autotune_kernels.config import BF16, Config, Params
from autotune_kernels.device import Device
from autotune_kernels.legality import why_illegal
from autotune_kernels.operations.spec import AnyProblem
from autotune_kernels.problem import Problem

FOLDER = Path(__file__).parent / "sweeps"
DRAWN = 150
_SUFFIX = ".json.xz"
_NOT_RECORDED = Outcome("unavailable", detail="not in the recording")


@dataclass(frozen=True)
class Sweep:
    """Graphed times of rowwise dense layers. `outcomes` has those of each layer and M, with BF16's."""

    device: Device
    provenance: Provenance
    kernel_hashes: Mapping[str, str]
    outcomes: Mapping[tuple[Any, int], Mapping[Config, Outcome]]


def draw(space: Sequence[Config]) -> list[Config]:
    """DRAWN configs at random, and the whole of any family too small to be sure of a place.

    The order is by hash, so searches that share a config tend to draw it together, and it compiles once.
    """
    drawn = sorted(space, key=lambda config: hashlib.sha256(str(config).encode()).digest())[:DRAWN]
    sizes = Counter(config.kernel for config in space)
    return list(dict.fromkeys(drawn + [config for config in space if sizes[config.kernel] <= 4]))


def write_sweep(sweep: Sweep, path: Path) -> None:
    configs = sorted({config for found in sweep.outcomes.values() for config in found}, key=str)
    number = {config: index for index, config in enumerate(configs)}
    document = {
        "device": asdict(sweep.device),
        "provenance": asdict(sweep.provenance),
        "kernel_hashes": sweep.kernel_hashes,
        "configs": [[config.kernel, config.params] for config in configs],
        "cells": sorted(
            [layer.n, layer.k, m, sorted([number[config], *outcome[:3]] for config, outcome in found.items())]
            for (layer, m), found in sweep.outcomes.items()
        ),
    }
    path.write_bytes(lzma.compress(json.dumps(document).encode()))


def read_sweep(path: Path) -> Sweep:
    document = json.loads(lzma.decompress(path.read_bytes()))
    configs = [Config(kernel, Params(params)) for kernel, params in document["configs"]]
    outcomes = {
        (Problem(n, k), m): {configs[number]: Outcome(*outcome) for number, *outcome in results}
        for n, k, m, results in document["cells"]
    }
    device, provenance = Device(**document["device"]), Provenance(**document["provenance"])
    return Sweep(device, provenance, document["kernel_hashes"], outcomes)


class ReplayBackend:
    """The recording has graphed times at the top of each bucket, so there is no eager winner."""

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

    def require(self, problem: AnyProblem, m: int) -> None:
        """Raises InputError unless this problem and M were recorded."""
        if not isinstance(problem, Problem) or problem != Problem(problem.n, problem.k):
            raise InputError("the recording has only the rowwise recipe, with fast accumulation")
        ms = [recorded for layer, recorded in self._sweep.outcomes if layer == problem]
        if not ms:
            shapes = ", ".join(dict.fromkeys(f"{layer.n}x{layer.k}" for layer, _ in self._sweep.outcomes))
            raise InputError(f"{problem.n}x{problem.k} is not in the recording, which has llama-8b: {shapes}")
        if m not in ms:
            raise InputError(f"M={m} is not in the recording, which has {', '.join(map(str, ms))}")

    def prepare(self, problem: AnyProblem) -> None:
        pass

    def kernel_hash(self, problem: AnyProblem, kernel: str) -> str:
        return self._sweep.kernel_hashes.get(kernel, "")

    def space(self, problem: AnyProblem, m: int) -> list[Config]:
        recorded = self._sweep.outcomes[problem, m]
        return [
            config for config in recorded if config != BF16 and not why_illegal(config, problem, self.device)
        ]

    def measure(
        self, problem: AnyProblem, m: int, configs: Sequence[Config], should_stop: ShouldStop = never
    ) -> Iterator[tuple[Config, Outcome]]:
        recorded = self._sweep.outcomes[problem, m]
        return ((config, recorded[config]) for config in configs)

    def compare(
        self, problem: AnyProblem, m: int, mode: Mode, configs: Sequence[Config]
    ) -> dict[Config, Outcome] | None:
        recorded = self._sweep.outcomes.get((problem, m))
        return (
            None if recorded is None else {config: recorded.get(config, _NOT_RECORDED) for config in configs}
        )

    def other_processes(self) -> int:
        return 0

    def close(self) -> None:
        pass
