"""What a reader must know to trust a verdict: where its times come from, and what it leaves out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from autotune._resolve.buckets import Bucket, buckets
from autotune._resolve.precedence import Span, gaps
from autotune._resolve.records import is_stale, source_of
from autotune.report.layers import ModelLayer
from autotune.report.study import Study
from autotune.report.units import percent, ratio
from autotune.report.verdict import WORTH_IT, close_calls
from autotune.report.words import counted, tritons_of

_NAMES_SHOWN = 8
_FEW_SHAPES = 10  # no more than one model has


class Caveat(NamedTuple):
    label: str
    text: str


def caveats(study: Study) -> Iterator[Caveat]:
    yield from _recipe(study)
    yield from _estimated(study)
    yield from _origins(study)
    yield from _untuned(study)
    if study.left_out_weights:
        yield Caveat(
            "Experts left out",
            f"{percent(study.left_out_weights / study.weights).capitalize()} of the weights are in routed "
            "experts that fp8-autotune cannot tune here, and no time or memory figure includes them.",
        )
    if study.fusions:
        yield Caveat(
            "Fusions left out",
            f"These layers have {counted(len(study.fusions), 'tuned fusion')} as well: gated MLPs, or layers "
            "behind a fused norm or activation. The times here are of each layer alone, which is slower "
            "wherever a fusion serves. The show command lists their times.",
        )
    if not study.subject.workload:
        yield Caveat(
            "No model",
            "Each stored shape counts once, which is no model's mix. Give --model for a model's verdict.",
        )


def _recipe(study: Study) -> Iterator[Caveat]:
    workload, setting = study.subject.workload, study.setting
    if (
        workload
        and workload.recipe
        and (workload.recipe, workload.static) != (setting.recipe, setting.static)
    ):
        own = f"{workload.recipe}, static" if workload.static else workload.recipe
        yield Caveat("Another recipe", f"The checkpoint is {own}, and these times are for {setting.label}.")
    if workload and (kept := [shape.label for shape in workload.shapes if not shape.quantized]):
        yield Caveat(
            "16-bit layers",
            f"The checkpoint leaves {'; '.join(kept)} in 16 bits. The times here are of quantizing those "
            "too, so as it is published the checkpoint gains less.",
        )


def _estimated(study: Study) -> Iterator[Caveat]:
    if not study.estimates:
        return
    ranges = {layer: buckets(ms) for layer, ms in study.estimates.items()}
    measured = study.estimator.measured
    winners = [winner for found in measured.values() for winner in found]
    stale = ""
    if count := sum(map(is_stale, winners)):
        stale = ", stale" if count == len(winners) else ", in part stale"
    text = (
        f"These were not measured: {_listed(study, ranges)}. They are fitted to the layers that are shipped "
        f"for this GPU, {len(measured)} of them in this recipe ({tritons_of(winners)}{stale}). "
        f"When each of those is left out of the fit, nine times in ten its estimate is within "
        f"{percent(study.estimator.layer_error)}. "
    )
    if len(measured) <= _FEW_SHAPES:
        text += "With so few to fit to, the error for another model can be larger. "
    if close := close_calls(study):
        text += f"At M = {close}, the total is too close to the {ratio(WORTH_IT)} of a yes to be sure. "
    yield Caveat("Estimated", f"{text}An estimate is of a tuned layer; until you tune it, it may be slower.")


def _origins(study: Study) -> Iterator[Caveat]:
    def share(count: int) -> str:
        if count < len(study.winners):
            return f"{count} of {len(study.winners)} winners"
        return "The measured times" if study.estimates else "All these times"

    if shipped := [winner for winner in study.winners if source_of(winner) == "shipped"]:
        yield Caveat(
            "Shipped",
            f"{share(len(shipped))} come with fp8-autotune. They were measured on another GPU of this kind, "
            f"with {tritons_of(shipped)}. To measure your own, tune on the GPU.",
        )
    if replayed := sum(winner.provenance.replayed for winner in study.winners):
        yield Caveat(
            "Replayed",
            f"{share(replayed)} come from a recording made on this kind of GPU; no kernel ran to tune them. "
            "To measure your own, tune on the GPU.",
        )
    if stale := sum(map(is_stale, study.winners)):
        yield Caveat(
            "Stale",
            f"{share(stale)} were taken with another Triton, kernel or timing method than today's, so may no "
            "longer hold. Tune them again.",
        )


def _untuned(study: Study) -> Iterator[Caveat]:
    """The ranges with neither a winner nor an estimate, grouped by why they have no estimate."""
    by_reason: dict[str, dict[ModelLayer, list[Bucket]]] = {}
    for layer, spans in study.spans[study.mode].items():
        if layer not in study.estimates and (unknown := gaps(spans)):
            by_reason.setdefault(_why_no_estimate(study, layer), {})[layer] = unknown
    if by_reason:
        parts = "; ".join(_listed(study, ranges) + reason for reason, ranges in by_reason.items())
        step = "To measure them, tune on the GPU."
        yield Caveat("Untuned", f"These times are unknown, and are in no total: {parts}. {step}")


def _why_no_estimate(study: Study, layer: ModelLayer) -> str:
    """Empty where nothing could have been estimated."""
    if not (study.estimator.measured and study.subject.workload and study.mode == "graph"):
        return ""
    size = layer.key.layer
    reason = study.estimator.why_unknown(size.n, size.k) if size else "experts are not estimated"
    return f" ({reason})"


def _listed(study: Study, ranges: dict[ModelLayer, list[Bucket]]) -> str:
    by_range: dict[tuple[Bucket, ...], list[ModelLayer]] = {}
    for layer, found in ranges.items():
        by_range.setdefault(tuple(gaps(Span(bucket, None) for bucket in found)), []).append(layer)
    parts = []
    for joined, layers in list(by_range.items())[:_NAMES_SHOWN]:
        names = "; ".join(layer.label for layer in layers[:_NAMES_SHOWN])
        if len(layers) == len(study.layers) > 1:
            names = "all layers"
        elif layers[_NAMES_SHOWN:]:
            names += f" and {len(layers) - _NAMES_SHOWN} more"
        where = "every M" if joined == (Bucket(1, None),) else f"M = {', '.join(map(str, joined))}"
        parts.append(f"{names} at {where}")
    if len(by_range) > _NAMES_SHOWN:
        parts.append("and others")
    return "; ".join(parts)
