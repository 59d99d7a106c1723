"""An engine's own Triton kernel as an operation. Its winners become the rows of that engine's tables.

The baseline is what the engine does with no table.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict
from statistics import geometric_mean
from typing import Any, TypeVar

from autotune._errors import AutotuneError, AutotuneWarning, InputError
from autotune.engines.formats import ENGINES, FORMATS, row_at
from autotune.engines.tables.families import ENGINE_FAMILIES, EngineFamily, EngineProblem, TableProblem
from autotune.engines.tables.installed import installed
from autotune.engines.tables.moe_families import MOE_FAMILIES, MoeProblem
from autotune_kernels.config import Config
from autotune_kernels.device import Device
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.legality import why_illegal
from autotune_kernels.operations import register
from autotune_kernels.operations.dense import DENSE
from autotune_kernels.operations.experts import EXPERTS
from autotune_kernels.operations.selection import MARGIN, Comparison, Selection
from autotune_kernels.operations.spec import Cost, Fields, Hints, Mode, Operation, Seed

_LEADERS = 5
_IMPORTED_SEEDS = 6
_SIMILAR_SEEDS = 3
# A row that is at most this much slower than the engine's own counts as level with it.
_LEVEL = 1.01

P = TypeVar("P", bound=TableProblem)


class EngineOperation(Operation[P]):
    # A table has one row for graphs and eager calls alike, and decoding runs in graphs.
    modes = ("graph",)
    served = False
    config_title = "a row"
    legend = (
        "For an engine's kernel, Choice is its default or a row: tile, warps, stages. Only\n"
        "the product is timed. Speed-ups are over that default, and lookup never uses these."
    )

    def __init__(self, family: EngineFamily[P]) -> None:
        self.name, self.family, self.families = family.name, family, {family.name: family}
        self.baseline, self.baseline_title = family.default, f"{family.format.title}'s default"

    def source_hash(self, kernel: str) -> str | None:
        try:
            return self.family.source_hash()
        except AutotuneError:
            return None

    def seeds(self, problem: P, ms: Sequence[int], device: Device, hints: Hints) -> Iterable[Seed]:
        configs = [
            *filter(None, [hints.incumbent]),
            *self._installed_rows(problem, ms, device).values(),
            *hints.imported[:_IMPORTED_SEEDS],
            *hints.similar[:_SIMILAR_SEEDS],
            *self.family.guesses(problem, ms[0], device),
        ]
        return [Seed(self.family.snapped(config.params)) for config in configs if config != self.baseline]

    def finalists(
        self,
        problem: P,
        ms: Sequence[int],
        device: Device,
        mode: Mode,
        searched: Mapping[Config, float],
    ) -> list[Config]:
        return [*list(searched)[:_LEADERS], *self._installed_rows(problem, ms, device).values()]

    def select(self, problem: P, device: Device, comparison: Comparison) -> Selection:
        """A row serves a whole bucket, and replaces both the engine's default and any table that it has.

        So the row that is best on average wins, among those that lose to neither at any M. If the engine's
        table stays ahead by changing rows within the bucket, the bucket is split.
        """
        default, points = self.baseline, comparison.times_us
        today = self._installed_rows(problem, list(points), device)
        established = {default, comparison.incumbent, *today.values()}

        def lag(config: Config) -> float:
            return max(at[config] / at.get(today[m], at[default]) for m, at in points.items())

        def mean_us(config: Config) -> float:
            # A newcomer must gain more than the noise.
            handicap = 1 if config in established else MARGIN
            return handicap * geometric_mean(at[config] for at in points.values())

        allowed = [
            c for c in (default, *comparison.survivors) if all(at[c] <= at[default] for at in points.values())
        ]
        level = [config for config in allowed if lag(config) <= _LEVEL]
        chosen = min(level, key=mean_us) if level else min(allowed, key=lag)
        # Where the default stays, the best row is stored all the same, to seed other searches.
        best = min(comparison.survivors, key=mean_us, default=None) if chosen == default else chosen
        return Selection(beats_baseline=chosen != default, best=best, split=not level)

    def config_label(self, config: Config) -> str:
        if config == self.baseline:
            return "default"
        p = config.params
        tile = "x".join(str(p.get(f"block_{side}")) for side in "mnk")
        split = f" split {p['split_k']}" if p.get("split_k", 1) > 1 else ""
        return f"{tile} w{p.get('warps')} s{p.get('stages')}{split}{' swap' if p.get('swap') else ''}"

    def recipe(self, key: Fields) -> str:
        return self.family.format.recipe

    def _installed_rows(self, problem: P, ms: Sequence[int], device: Device) -> dict[int, Config]:
        """What the installed engine runs at each M: a sound row of its table, or else its default."""
        rows = installed(self.family).table(self.family.table_name(*problem.sizes, device.name))
        configs = {m: self.family.config(row_at(rows, m)) for m in ms}
        return {
            m: c if c and not why_illegal(c, problem, device) else self.baseline for m, c in configs.items()
        }


class LinearOperation(EngineOperation[EngineProblem]):
    harness = "autotune.engines.tables.harness:EngineHarness"

    def key(self, problem: EngineProblem) -> Fields:
        return {"n": problem.n, "k": problem.k}

    def problem(self, key: Fields) -> EngineProblem:
        return EngineProblem(self.name, **key)

    def cost(self, problem: EngineProblem) -> Cost:
        return DENSE.cost(problem.layer)

    def distance(self, problem: EngineProblem, other: EngineProblem) -> float:
        return DENSE.distance(problem.layer, other.layer)

    def compile_key(self, problem: EngineProblem, m: int, config: Config) -> Hashable | None:
        """The engines let Triton specialize on every size and stride: on its being 1, or a multiple of 16.

        They switch to 64-bit offsets for huge tensors, and split-K's reduction has M * N compiled in.
        """
        if config == self.baseline and not self.family.format.blockwise:
            return None  # CUTLASS
        n, k, split = problem.n, problem.k, config.params.get("split_k", 1)
        huge = tuple((size >= 2**31, size > 2**31) for size in (m * k, n * k, m * n * split))
        return config, k, n == 1, math.gcd(n, 16), m == 1, m % 16 == 0, huge, m * n if split > 1 else None

    def inner_points(self, m_min: int, m: int) -> Iterable[int]:
        """Even steps, because the time jumps wherever the tiles spill into another wave."""
        step = max(m // 16, 8)
        return range(m - step, m_min, -step)

    def size_label(self, key: Fields) -> str:
        return DENSE.size_label(key)


class MoeOperation(EngineOperation[MoeProblem]):
    harness = "autotune.engines.tables.moe_harness:MoeHarness"
    legend = (
        "For an engine's MoE kernel, Choice is its default or a row: tile, warps, stages.\n"
        "Only the two products are timed, half of the calls on uniform routing and half\n"
        "on skewed. Speed-ups are over that default, and lookup never uses these."
    )

    def key(self, problem: MoeProblem) -> Fields:
        return {name: value for name, value in asdict(problem).items() if name != "operation"}

    def problem(self, key: Fields) -> MoeProblem:
        return MoeProblem(self.name, **key)

    def seed_key(self, problem: MoeProblem) -> Fields:
        """A table's name gives no more."""
        return {"experts": problem.experts, "width": problem.width}

    def cost(self, problem: MoeProblem) -> Cost:
        return EXPERTS.cost(problem.layer)

    def distance(self, problem: MoeProblem, other: MoeProblem) -> float:
        return EXPERTS.distance(problem.layer, other.layer)

    def compile_key(self, problem: MoeProblem, m: int, config: Config) -> Hashable | None:
        """Triton specializes on the count of slots, padded and not. The default's row depends on M."""
        if config == self.baseline:
            return config, problem, m
        slots = m * problem.top_k
        counts = slots == 1, slots % 16 == 0, problem.padded_slots(m, config.params["block_m"]) % 16 == 0
        if self.family.format.engine == "vllm":  # it skips the sort for few slots, or on some GPUs one token
            is_sparse = 4 * slots <= problem.experts
            return config, problem, counts, is_sparse, is_sparse and m == 1
        # SGLang starts the next kernel early if a product has few rows.
        return config, problem, counts, m <= 512, slots <= 512

    def inner_points(self, m_min: int, m: int) -> Iterable[int]:
        """Fewer than for a linear layer: the experts' unlike loads smooth the time, and a call is long."""
        step = max(m // 8, 1)
        return range(m - step, m_min, -step)

    def layer_size(self, key: Fields) -> tuple[object, object]:
        return EXPERTS.layer_size(key)

    def size_label(self, key: Fields) -> str:
        return EXPERTS.size_label(key)


OPERATIONS: dict[str, EngineOperation[Any]] = {
    **{name: register(LinearOperation(family)) for name, family in ENGINE_FAMILIES.items()},
    **{name: register(MoeOperation(family)) for name, family in MOE_FAMILIES.items()},
}


def family_for(engine: str, recipe: str, *, moe: bool = False) -> EngineFamily[Any]:
    if engine not in ENGINES:
        raise InputError(f"unknown engine {engine!r}; choose from: {', '.join(ENGINES)}")
    found = (operation.family for operation in OPERATIONS.values())
    families = {f.format.recipe: f for f in found if (f.format.engine, f.format.moe) == (engine, moe)}
    if recipe not in families:
        known, title = " and ".join(families), ENGINES[engine]
        if moe:
            raise InputError(f"{title}'s MoE tables are tuned for {known} experts, not {recipe}")
        raise InputError(f"{title} reads tables for {known} layers, not {recipe}")
    return families[recipe]


def has_dense_tables(engine: str, recipe: str) -> bool:
    return (engine, recipe) in FORMATS


def engine_problems(
    engine: str, sizes: Sequence[tuple[int, int]], recipe: str, precise: bool, static: bool
) -> list[EngineProblem]:
    """The problem for each (N, K) of a run. Raises unless the installed engine would read tables for them."""
    if not sizes:
        return []
    family = family_for(engine, recipe)
    title, problems = family.format.title, [EngineProblem(family.name, n, k) for n, k in sizes]
    if static or (precise and not family.format.blockwise):
        raise InputError(f"{title}'s tables have no {'static' if static else 'precise'} variant")
    for problem in problems:
        if not family.format.blockwise and (problem.n % 16 or problem.k % 16):
            raise InputError(
                f"{title} reads no channelwise table for {problem.n}x{problem.k}: "
                "N and K must be multiples of 16"
            )
    _check_release(family)
    return problems


def engine_experts(
    engine: str, layers: Iterable[ExpertsProblem], *, static: bool = False
) -> list[MoeProblem]:
    """The problem for each layer of experts. Raises unless the installed engine's kernel can be tuned."""
    problems = []
    for layer in layers:
        family = family_for(engine, layer.recipe, moe=True)
        if static:
            raise InputError(f"{family.format.title}'s MoE tables are tuned with no static scales")
        _check_release(family)
        problems.append(
            MoeProblem(family.name, layer.experts, layer.top_k, layer.hidden, layer.width, layer.ep)
        )
    return problems


def _check_release(family: EngineFamily[Any]) -> None:
    if not (source := installed(family)).is_tested:
        warnings.warn(
            f"{family.format.title} {source.version} is not among the releases known to work "
            f"({', '.join(source.entries.versions)}): check in its log that it reads the tables",
            AutotuneWarning,
            stacklevel=1,
        )
