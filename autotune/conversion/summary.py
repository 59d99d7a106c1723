"""What `convert` or `load` did, as values and as text."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from torch import nn

from autotune._choice import Choice
from autotune._resolve.buckets import Bucket
from autotune._sizes import memory_size
from autotune.conversion import sites
from autotune.conversion.plan import DEFAULT_MEMORY_BUDGET, MAX_LOSS, Plan, RangeChoices, Weights
from autotune.layers.fp8_tensor import Fp8Tensor
from autotune.layers.linear import Linear
from autotune.models.shape import join_names

_WINNER_FAILED = "the FP8 kernel that beats BF16 at some M does not compile here"


@dataclass(frozen=True)
class LayerSummary:
    """One linear layer.

    `weights` says which copies a `Linear` keeps, and is None for a layer that was left alone. `reason` is for
    people to read. `error` is None unless samples reached the layer.
    """

    name: str
    n: int
    k: int
    weights: Weights | None
    reason: str
    error: float | None
    _ranges: Sequence[RangeChoices] = field(default=(), repr=False)
    _invariant: bool = field(default=False, repr=False)

    def _choice(self, span: RangeChoices) -> Choice:
        return span.fp8 if self.weights == "fp8" else span.best


@dataclass(frozen=True)
class ExpertsSummary:
    """One layer of routed experts. `shape` is experts, top-k, hidden and width, if its weights tell those."""

    name: str
    shape: tuple[int, int, int, int] | None
    weights: Weights | None
    reason: str
    error: float | None
    _ranges: Sequence[RangeChoices] = field(default=(), repr=False)

    def _choice(self, span: RangeChoices) -> Choice:
        return span.fp8 if self.weights == "fp8" else span.best


Row = LayerSummary | ExpertsSummary


@dataclass(frozen=True, repr=False)
class Summary:
    """`bytes_before` and `bytes_after` count the whole model's parameters and buffers."""

    layers: tuple[LayerSummary, ...]
    bytes_before: int
    bytes_after: int
    _notes: tuple[str, ...]
    experts: tuple[ExpertsSummary, ...] = ()

    @property
    def untuned(self) -> tuple[tuple[int, int], ...]:
        """The (N, K) that run an untuned default at some M, as `tune(shapes=...)` takes them."""
        untuned = (
            (layer.n, layer.k)
            for layer in self.layers
            if not layer._invariant and any(layer._choice(span).source == "default" for span in layer._ranges)
        )
        return tuple(dict.fromkeys(untuned))

    def __repr__(self) -> str:
        return "\n".join(_lines(self))


def model_bytes(model: nn.Module, in_16_bits: bool = False) -> int:
    """With `in_16_bits`, an `Fp8Tensor` counts as the tensor that it stands for."""
    tensors = {sites.memory_of(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    return sum(
        t.stored_bytes if isinstance(t, Fp8Tensor) and not in_16_bits else t.numel() * t.element_size()
        for t in tensors.values()
    )


def summarize(
    model: nn.Module,
    plans: Mapping[str, Plan],
    left: Mapping[str, str],
    fused: Sequence[str],
    bytes_before: int,
    memory_budget: float | None,
    experts: tuple[ExpertsSummary, ...],
    errors: Mapping[str, float] | None = None,
) -> Summary:
    """`plans` has the layers that were replaced, and `left` says why each of the others was not."""
    layers = []
    for path, *_ in sites.linear_sites(model):
        layer, error = model.get_submodule(path), (errors or {}).get(path)
        weights = _weights(layer) if isinstance(layer, Linear) else None
        reason = reason_for(weights, plans[path]) if path in plans else left[path]
        if errors is not None and error is None and path in plans:
            reason += "; no sample reached it"
        ranges = plans[path].ranges if path in plans else ()
        invariant = isinstance(layer, Linear) and layer._invariant
        layers.append(LayerSummary(path, *sites.shape_of(layer), weights, reason, error, ranges, invariant))

    notes = [f"Fused SiLU and quantizer: {_names(group)}" for group in _by_pattern(fused)]
    others = [layer.name for layer in layers if not layer._invariant] + [row.name for row in experts]
    if others and any(plan.invariant for plan in plans.values()):
        notes.append(f"Not invariant: {join_names(map(_names, _by_pattern(others)))}")
    in_fp8 = {s.name: plans[s.name] for s in layers if s._ranges and s.weights != "bf16"}
    if in_fp8 := {path: plan for path, plan in in_fp8.items() if plan.has_fp8}:
        in_bf16 = sum(plan.high_precision_bytes for plan in in_fp8.values())
        both = {layer.name for layer in layers if layer.weights == "both"}
        used = sum(plan.fp8_bytes for plan in in_fp8.values())
        used += sum(plan.high_precision_bytes for path, plan in in_fp8.items() if path in both)
        budget = DEFAULT_MEMORY_BUDGET if memory_budget is None else memory_budget
        notes.append(
            f"The FP8 layers take {memory_size(used)}, {used / in_bf16:.0%} of their {memory_size(in_bf16)} "
            f"in BF16; memory_budget is {budget:.0%}."
        )
    return Summary(tuple(layers), bytes_before, model_bytes(model), tuple(notes), experts)


def _weights(layer: Linear) -> Weights:
    return "fp8" if layer._high_precision_copy() is None else "bf16" if layer.weight_fp8 is None else "both"


def reason_for(weights: Weights | None, plan: Plan) -> str:
    if not plan.has_fp8:
        reason = plan.ranges[0].fp8.reason
        return f"{reason}; invariant, so a row at a time" if plan.invariant else reason
    if plan.invariant:
        return "invariant, so one kernel at every M"
    if plan.winner_failed:
        return _WINNER_FAILED
    if weights == "fp8":
        return "no room for a second copy" if plan.gain else "BF16 would gain nothing"
    if not plan.ever_runs_fp8:
        return "BF16 is the choice at every M"
    if weights == "both":
        return "each is faster at some M"
    if not plan.wins_in_fp8:
        return "BF16 is the choice at every M that it runs"
    reason = f"FP8 alone would lose over {MAX_LOSS:.0%}, and there is no room for both"
    if (
        plan.mode is None
        and (graphed := replace(plan, mode="graph")).wins_in_fp8
        and not graphed.needs_16_bits
    ):
        return f'{reason}; with mode="graph" it would be FP8'
    return reason


def _lines(summary: Summary) -> Iterator[str]:
    yield f"Linear layers: {_counts(summary.layers)}"
    if summary.experts:
        yield f"Layers of experts: {_counts(summary.experts)}"
    before, after = memory_size(summary.bytes_before), memory_size(summary.bytes_after)
    yield f"Model memory: {before} before, {after} after."
    yield from summary._notes
    has_fp8 = any(span.fp8.precision == "fp8" for layer in summary.layers for span in layer._ranges)
    if has_fp8 and (shapes := ", ".join(f"{n}x{k}" for n, k in summary.untuned)):
        yield f"Untuned at some M: {shapes}. Tune them, and then build the layers again."
    if shapes := ", ".join(dict.fromkeys(_size(row) for row in summary.experts if _is_untuned(row))):
        yield f"Experts untuned at some M: {shapes}. Tune them, and then build the layers again."
    alike = defaultdict(list)
    rows: tuple[Row, ...] = (*summary.layers, *summary.experts)
    for layer in rows:
        details = tuple(_details(layer))
        alike[_pattern(layer.name), _size(layer), layer.weights, layer.reason, details].append(layer)
    for (_, size, weights, reason, details), group in alike.items():
        yield ""
        yield f"{_names([layer.name for layer in group])}  {size}  {weights or 'left alone'}: {reason}"
        if measured := [(layer.error, layer.name) for layer in group if layer.error is not None]:
            (least, _), (most, worst) = min(measured), max(measured)
            spread = f" to {most:.2%}, worst in {worst}" if len(measured) > 1 else ""
            yield f"  error: {least:.2%}{spread}"
        yield from details


def _counts(rows: Sequence[Row]) -> str:
    kinds = [row.weights for row in rows]
    return (
        f"{kinds.count('fp8')} in FP8, {kinds.count('both')} in FP8 and BF16, "
        f"{kinds.count('bf16')} in BF16, {kinds.count(None)} left alone."
    )


def _size(row: Row) -> str:
    if isinstance(row, LayerSummary):
        return f"{row.n}x{row.k}"
    return "experts" if row.shape is None else "x".join(map(str, row.shape))


def _is_untuned(row: ExpertsSummary) -> bool:
    return any(span.fp8.precision == "fp8" and row._choice(span).source == "default" for span in row._ranges)


def _details(layer: Row) -> Iterator[str]:
    if layer.reason.startswith(_WINNER_FAILED):
        return  # the ranges name kernels that do not run
    if not any(span.fp8.precision == "fp8" for span in layer._ranges):
        return
    if layer.weights == "bf16" and any(span.best.precision == "fp8" for span in layer._ranges):
        for mode, found in groupby(layer._ranges, lambda span: span.mode):
            spans = groupby(found, lambda span: span.best.precision)
            if wins := ", ".join(f"M={_extent(run)}" for precision, run in spans if precision == "fp8"):
                yield f"  {mode}: FP8 would win at {wins}"
        return
    for mode, found in groupby(layer._ranges, lambda span: span.mode):
        ranges = list(found)
        stretches = []
        for why, stretch in groupby(ranges, lambda span: _why(layer._choice(span))):
            runs = groupby(stretch, lambda span: layer._choice(span).kernel)
            stretches.append(", ".join(f"{kernel} at M={_extent(run)}" for kernel, run in runs) + f" ({why})")
        yield f"  {mode}: {'; '.join(stretches)}"
        losses = [list(run) for loses, run in groupby(ranges, lambda span: span.loss_us > 0) if loses]
        if layer.weights == "fp8" and losses:
            yield f"    slower than BF16 at {', '.join(f'M={_extent(run)} ({_loss(run)})' for run in losses)}"


def _why(choice: Choice) -> str:
    why = choice.reason or choice.source
    return f"{why}, stale" if choice.stale else why


def _loss(ranges: Sequence[RangeChoices]) -> str:
    timed = [(span.fp8.time_us or 0.0, span.best.time_us or math.inf, span.loss_us) for span in ranges]
    if (worst := max(fp8_us / bf16_us for fp8_us, bf16_us, _ in timed) - 1) <= 0:
        return "expected, not timed"
    is_all = all(lost_us <= fp8_us - bf16_us for fp8_us, bf16_us, lost_us in timed)
    return f"by up to {worst:.0%}" if is_all else f"by up to {worst:.0%} where it was timed"


def _extent(ranges: Iterable[RangeChoices]) -> str:
    buckets = [span.bucket for span in ranges]
    return str(Bucket(buckets[0].m_min, buckets[-1].m_max))


def _pattern(name: str) -> tuple[str, str]:
    """The text before and after the first index in a name: "layers." and ".mlp" for "layers.3.mlp"."""
    found = re.search(r"(?<![^.])\d+(?![^.])", name)
    return (name[: found.start()], name[found.end() :]) if found else (name, "#")


def _by_pattern(names: Iterable[str]) -> Iterable[list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[_pattern(name)].append(name)
    return groups.values()


def _names(names: Sequence[str]) -> str:
    """`layers.{0-2,5}.mlp`, for names of one pattern."""
    if len(names) == 1:
        return names[0] or "the model itself"
    before, after = _pattern(names[0])
    indices = sorted(int(name.removeprefix(before).removesuffix(after)) for name in names)
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda p: p[1] - p[0])]
    spans = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{before}{{{spans}}}{after}"
