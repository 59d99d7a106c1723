"""The interface between an operation and the search, the workers, the store, lookup and the reports.

An operation is plain Python. The part that needs torch is its `Harness`, which only workers import.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from autotune_kernels.config import BF16, Config
from autotune_kernels.device import Device
from autotune_kernels.families.spec import Family
from autotune_kernels.operations.selection import Comparison, Selection, best_of_each, select_fastest
from autotune_kernels.timing_method import stamp

if TYPE_CHECKING:
    from torch import Tensor

Mode = Literal["graph", "eager"]
Fields = Mapping[str, Any]
"""What identifies a problem in storage: names, each with an integer, a flag or a text."""


class AnyProblem(Hashable, Protocol):
    """One instance of an operation, without M: usually a frozen dataclass."""

    @property
    def operation(self) -> str:
        """The name that its operation is registered under."""


P = TypeVar("P", bound=AnyProblem)
P_contra = TypeVar("P_contra", bound=AnyProblem, contravariant=True)


class Cost(NamedTuple):
    """A problem's size, from which the tuner orders its work and sets timeouts and repeat counts."""

    weight_bytes: int
    products_per_token: int


class Hints(NamedTuple):
    """What the database knows that may help a search. Each list has the most promising config first."""

    incumbent: Config | None
    """The config that is stored for this problem and bucket."""
    imported: Sequence[Config]
    """Untimed configs from other people's tables."""
    similar: Sequence[Config]
    """The winners of other buckets, problems and GPUs."""


class Seed(NamedTuple):
    """A config for the search to start from. The nearest one that the search space has is measured."""

    config: Config
    every_variant: bool = False
    """Whether to start every variant of the family from it, and not only the config's own."""


class Harness(Protocol[P_contra]):
    """Runs one problem on random data, in a worker process, and checks the output against a reference."""

    def __init__(self, problem: P_contra, device: Device, copies: int) -> None:
        """Makes `copies` copies of the weights. Calls rotate among them, so that none is found in L2."""

    @staticmethod
    def compile(problem: P_contra, m: int, config: Config, device: Device) -> None:
        """Fills Triton's cache, in a process that cannot open the GPU. Raises if the config cannot run."""

    @staticmethod
    def check_setup(problem: P_contra, device: Device) -> None:
        """Raises AutotuneError if no config at all could run here, before any is recorded as failed."""

    def call(self, config: Config, m: int) -> Callable[[int], Tensor]:
        """A function that runs the config, or the baseline, on M tokens and the i-th copy of the weights."""

    def fault_in(self, y: Tensor, config: Config) -> str | None:
        """What is wrong with the output of the latest `call`'s M; None if it is right."""

    def release(self) -> None:
        """Called after a comparison: it may free the inputs and the reference."""


class Operation(ABC, Generic[P]):
    """Something to tune. A subclass must set the first four attributes and define `cost`."""

    name: str
    """Stored with every result, so it must never change."""

    problem_type: Callable[..., P]
    """A frozen dataclass. Its fields are the key under which results are stored."""

    families: Mapping[str, Family[P]]

    harness: str
    """Its `Harness`, as `module:Class`."""

    baseline: Config = BF16
    """What a config must beat, and what runs where none does."""

    modes: tuple[Mode, ...] = ("graph", "eager")

    served: bool = True
    """Whether lookup serves its winners. If not, they are only exported, and `verify` leaves them alone."""

    follows_producer: bool = False
    """Whether its harness starts each call with one of our producers, in place of an ordinary kernel."""

    baseline_title: str = "BF16"
    config_title: str = "FP8"
    """What reports call the baseline, and any of the configs that compete with it."""

    legend: str = "Choice is the baseline or a kernel, timed in a CUDA graph at the top of its bucket."

    @property
    def search_mode(self) -> Mode:
        """How a search times configs: in a graph, which leaves out the host's noise, if it runs in one."""
        return "graph" if "graph" in self.modes else "eager"

    def timed_in(self, mode: str) -> Mode:
        """The mode whose winners serve such a call. If it is tuned in only one, those serve both kinds."""
        return next((own for own in self.modes if own == mode), self.search_mode)

    # The key

    def key(self, problem: P) -> Fields:
        return {field.name: getattr(problem, field.name) for field in fields(problem)}  # type: ignore[arg-type]

    def problem(self, key: Fields) -> P:
        """The reverse of `key`. Raises ValueError or TypeError for one that this release cannot run."""
        return self.problem_type(**key)

    def seed_key(self, problem: P) -> Fields:
        """The fields under which other people's configs are imported for it."""
        return self.key(problem)

    @abstractmethod
    def cost(self, problem: P) -> Cost: ...

    def distance(self, problem: P, other: P) -> float:
        """How unlike two problems are, in doublings of a size. Infinity if one's winners are no hint."""
        total = 0.0
        for ours, theirs in zip(self.key(problem).values(), self.key(other).values(), strict=True):
            if ours != theirs:
                are_sizes = type(ours) is type(theirs) is int and min(ours, theirs) > 0
                total += abs(math.log2(ours / theirs)) if are_sizes else 1
        return total

    # Its kernels

    def source_hash(self, kernel: str) -> str | None:
        """Changes with the family's compiled code. None if that cannot be told here."""
        family = self.families.get(kernel)
        return "" if family is None else family.source_hash()

    def kernel_hash(self, kernel: str) -> str | None:
        """What is stored with a time: it changes with the code, and with the way that times are taken."""
        source_hash = self.source_hash(kernel)
        return None if source_hash is None else stamp(source_hash)

    def compile_key(self, problem: P, m: int, config: Config) -> Hashable | None:
        """Equal for calls that run the same binaries, which are then compiled once. None if it needs none."""
        return None if config == self.baseline else (problem, config)

    def default(self, problem: P, m: int, device: Device, *, portable: bool = False) -> Config | None:
        """A legal config to run where nothing is tuned; None to run the baseline."""
        return None

    def closest(self, problem: P) -> P | None:
        """A problem so like this one that its winners are a better guess than `default`, if there is one."""
        return None

    def why_baseline(self, problem: P, m: int, device: Device) -> str | None:
        """Why the baseline is a safer choice than `default` where nothing is tuned, if it is."""
        return None

    # The search

    def seeds(self, problem: P, ms: Sequence[int], device: Device, hints: Hints) -> Iterable[Seed]:
        """Where to start, in order. The search is at `ms[0]`, and the finalists are timed at all of `ms`."""
        yield from map(Seed, filter(None, (hints.incumbent, self.default(problem, ms[0], device))))
        for name, family in self.families.items():
            for params in family.seeds(problem, ms[0], device):
                yield Seed(Config(name, params), every_variant=True)
        yield from map(Seed, (*hints.imported, *hints.similar))

    # Picking a winner

    def inner_points(self, m_min: int, m: int) -> Iterable[int]:
        """The values of M between a bucket's two ends at which the finalists are timed as well."""
        return ()

    def finalists(
        self, problem: P, ms: Sequence[int], device: Device, mode: Mode, searched: Mapping[Config, float]
    ) -> list[Config]:
        """The configs to time again, beside the baseline and the incumbent. `searched` is fastest first."""
        leaders = [*list(searched)[:4], *best_of_each(searched, lambda config: config.kernel)]
        return list(dict.fromkeys(leaders))

    def select(self, problem: P, device: Device, comparison: Comparison) -> Selection:
        return select_fastest(comparison, self.is_portable)

    def is_portable(self, config: Config) -> bool:
        return self.families[config.kernel].portable

    # Words for reports. These take a key and not a problem, so that an unknown recipe can be shown.

    def size_label(self, key: Fields) -> str:
        """Tells a problem from the others that share its `setting_label`, as in "4096x4096"."""
        return fields_label(key)

    def layer_size(self, key: Fields) -> tuple[object, object]:
        """The N and K of the layer that selects it, and whose calls in recorded traffic are its own."""
        return key.get("n"), key.get("k")

    def setting_label(self, key: Fields) -> str:
        """The heading under which it is listed, as in "rowwise, precise"."""
        return self.name

    def config_label(self, config: Config) -> str:
        return config.kernel

    def recipe(self, key: Fields) -> object:
        """The `--recipe` that selects it, if any."""
        return key.get("recipe")


def fields_label(key: Fields) -> str:
    return " ".join(f"{name}={value}" for name, value in sorted(key.items()))
