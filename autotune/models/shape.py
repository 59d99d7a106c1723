"""What is to be tuned, and how large it may be."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from autotune._errors import InputError
from autotune_kernels.experts_problem import EXPERT_RECIPES, ExpertsProblem
from autotune_kernels.problem import GROUP

# Llama 3.1 405B's largest layer is 106496x16384, so what passes these is almost surely a typing error.
MAX_SIDE = 1 << 20
MAX_WEIGHTS = 1 << 32
MAX_SHAPES = 1000  # a day of tuning, at about a minute each
MAX_EXPERTS = 2048
MAX_EXPERT_WEIGHTS = 1 << 36  # in one layer: six times DeepSeek-V3's

EXPERTS_FIELDS = ("experts", "top_k", "hidden", "width", "ep")

_NAMES_SHOWN = 4


@dataclass(frozen=True)
class Shape:
    """The layers whose weight is `[n, k]`."""

    name: str
    n: int
    k: int
    count: int = 1  # how many one GPU runs; of several layouts or TP sizes, in the one that has most
    ms: tuple[int, ...] = ()  # the values of M that a shapes file named
    quantized: bool = True  # false if an FP8 checkpoint leaves all of these layers in 16 bits

    @property
    def sizes(self) -> tuple[int, int]:
        return self.n, self.k

    @property
    def label(self) -> str:
        size = f"{self.n}x{self.k}"
        return size if self.name == size else f"{self.name} ({size})"


@dataclass(frozen=True)
class ExpertsShape:
    """The layers of routed experts that have these sizes on one rank."""

    experts: int
    top_k: int
    hidden: int
    width: int
    ep: int = 1
    name: str = ""
    count: int = 1
    ms: tuple[int, ...] = ()
    required: bool = False  # the user named these sizes, so it is an error if they cannot be tuned
    engine_only: bool = False  # in this model, only the engines' own kernels run them

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        return self.experts, self.top_k, self.hidden, self.width, self.ep

    @property
    def fields(self) -> dict[str, int]:
        return dict(zip(EXPERTS_FIELDS, self.sizes, strict=True))

    @property
    def label(self) -> str:
        size = "x".join(map(str, self.sizes[:4]))
        return size if self.ep == 1 else f"{size}, EP {self.ep}"

    @property
    def weights(self) -> int:
        """Of one layer."""
        return 3 * self.experts * self.hidden * self.width

    def why_not(self, recipe: str) -> str | None:
        """Why our operation cannot run them with this recipe."""
        if recipe not in EXPERT_RECIPES:
            return f"they take the rowwise or the blockwise recipe, not {recipe}"
        if recipe == "blockwise" and self.width % GROUP:
            return (
                f"blockwise needs a width that is a multiple of {GROUP}, and one GPU holds {self.width}; "
                "expert parallelism keeps experts whole"
            )
        return None

    def problem(self, recipe: str) -> ExpertsProblem:
        return ExpertsProblem(self.experts, self.top_k, self.hidden, self.width, recipe, self.ep)


class ExpertsProblems(NamedTuple):
    problems: dict[ExpertsProblem, ExpertsShape]
    notes: tuple[str, ...]  # why the others are left out


@dataclass(frozen=True)
class Workload:
    shapes: tuple[Shape, ...]  # each (n, k) once
    recipe: str | None = None  # with `static`, the default that a checkpoint or an engine log implies
    static: bool = False
    notes: tuple[str, ...] = ()  # sentences for the user, such as what was left out
    mlps: tuple[Shape, ...] | None = None  # each gated SiLU MLP's down projection; None in a mere list
    experts: tuple[ExpertsShape, ...] = ()  # each size once, without those that no recipe of ours can run
    expert_weights: int = 0  # of all a model's routed experts on one GPU, whether in `experts` or not

    def numerics(self, recipe: str | None, static: bool | None) -> tuple[str, bool]:
        """The two with their defaults filled in. A checkpoint's static scales belong to its own recipe."""
        if static is None:
            static = self.static and recipe in (None, self.recipe)
        return (self.recipe or "rowwise") if recipe is None else recipe, static

    def experts_problems(self, recipe: str | None = None) -> ExpertsProblems:
        """The experts that can be tuned with this recipe, which is by default the workload's own."""
        recipe = self.numerics(recipe, None)[0]
        problems, reasons = {}, []
        for shape in self.experts:
            if (reason := shape.why_not(recipe)) is None:
                problems[shape.problem(recipe)] = shape
            elif shape.required:
                raise InputError(f"the experts {shape.label} cannot be tuned: {reason}")
            else:
                reasons.append(reason)
        return ExpertsProblems(problems, tuple(left_out(r, bool(problems)) for r in dict.fromkeys(reasons)))


def left_out(reason: str, some: bool = False) -> str:
    return f"{'Some routed' if some else 'Routed'} experts are left out: {reason}."


def check_size(n: int, k: int, where: str) -> None:
    if not (1 <= n <= MAX_SIDE and 1 <= k <= MAX_SIDE):
        raise InputError(f"{where}: N and K must be from 1 to {MAX_SIDE}, not {n}x{k}")
    if n * k > MAX_WEIGHTS:
        raise InputError(f"{where}: {n}x{k} is over the limit of {MAX_WEIGHTS} weights in a layer")


def check_experts(shape: ExpertsShape, where: str) -> ExpertsShape:
    limits = {"experts": MAX_EXPERTS, "ep": MAX_EXPERTS, "hidden": MAX_SIDE, "width": MAX_SIDE}
    # Where EP does not divide the experts, other ranks hold one more than this one.
    limits["top_k"] = min((shape.experts + 1) * shape.ep - 1, MAX_EXPERTS)
    for name, most in limits.items():
        if not 1 <= getattr(shape, name) <= most:
            raise InputError(f"{where}: {name} must be from 1 to {most}, not {getattr(shape, name)}")
    if shape.weights > MAX_EXPERT_WEIGHTS:
        raise InputError(
            f"{where}: it is over the limit of {MAX_EXPERT_WEIGHTS} weights in a layer of experts"
        )
    return shape


def merge(alternatives: Iterable[Iterable[Shape]]) -> tuple[Shape, ...]:
    """Each (n, k) once, in order of appearance. One with no name is called NxK.

    Layers within an alternative run together, so their counts add up. The alternatives are the same layers
    run in different ways, so between them the largest count stands.
    """
    names: dict[tuple[int, int], dict[str, None]] = {}
    ms: dict[tuple[int, int], set[int]] = {}
    counts: Counter[tuple[int, int]] = Counter()
    quantized = set()
    for shapes in alternatives:
        together: Counter[tuple[int, int]] = Counter()
        for shape in shapes:
            size = shape.n, shape.k
            check_size(*size, shape.name or "a layer")
            together[size] += shape.count
            names.setdefault(size, {})[shape.name] = None
            ms.setdefault(size, set()).update(shape.ms)
            if shape.quantized:
                quantized.add(size)
            if len(names) > MAX_SHAPES:
                raise InputError(f"there are more than {MAX_SHAPES} different shapes: tune them in parts")
        counts |= together
    return tuple(
        Shape(
            join_names(named) or f"{n}x{k}", n, k, counts[n, k], tuple(sorted(ms[n, k])), (n, k) in quantized
        )
        for (n, k), named in names.items()
    )


def join_names(names: Iterable[str]) -> str:
    """Short enough for a table's cell."""
    named = [name for name in dict.fromkeys(names) if name]
    more = len(named) - _NAMES_SHOWN
    return ", ".join(named[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
