"""Which GPUs, recipes and layouts get a part in the report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from autotune._resolve.buckets import EDGES
from autotune._resolve.precedence import winners_in
from autotune._resolve.records import source_of
from autotune.report.coverage import Coverage, Setting
from autotune.report.estimate import Estimator
from autotune.report.study import Study
from autotune.report.subject import Subject
from autotune_kernels.problem import RECIPES


def studies(
    coverage: Coverage,
    parts: Sequence[Sequence[Subject]],
    estimators: Mapping[Setting, Estimator] | None = None,
    recipe: str | None = None,
    precise: bool = False,
) -> list[Study]:
    """`recipe` is the one that the user asked for, which takes the place of a checkpoint's."""
    found = []
    settings, estimators = [s for s in coverage.settings() if s.precise >= precise], estimators or {}
    for gpu in dict.fromkeys(setting.gpu for setting in settings):
        for subjects in parts:
            each = [
                max((Study(coverage, s, subject, estimators.get(s)) for subject in subjects), key=_rank)
                for s in settings
                if s.gpu == gpu
            ]
            found += _worth_showing(coverage, each, recipe or subjects[0].recipe)
    return found


def _worth_showing(coverage: Coverage, each: Sequence[Study], recipe: str | None) -> list[Study]:
    """Of one subject's studies on one GPU. What the user has tuned is always shown."""
    each = [study for study in each if study.winners or study.estimates]
    tuned = coverage.tuned_by_user({study.setting: [layer.key for layer in study.layers] for study in each})
    own = [study for study in each if study.setting in tuned]
    usual = [study for study in each if study.setting.recipe == (recipe or RECIPES[0])]
    if recipe:
        usual = [study for study in usual if study in own or _is_whole(study)] or usual
        return [*usual, *(study for study in own if study not in usual)]
    whole = [study for study in each if _is_whole(study) and _has_experts_winners(study)]
    shown = [study for study in each if study in own or study in whole or (study in usual and not own)]
    # An answer for all the layers comes before a "not known yet".
    return sorted(shown or each, key=lambda study: not study.whole_totals(study.mode))


def _is_whole(study: Study) -> bool:
    """Whether every linear layer has winners, and not just the few that a shipped model shares with it."""
    linear = [spans for layer, spans in study.spans[study.mode].items() if not layer.is_experts]
    return bool(study.winners) and all(map(winners_in, linear))


def _has_experts_winners(study: Study) -> bool:
    """True of a model with no experts. Mixtral's linear layers alone are shipped with llama-8b's."""
    experts = [spans for layer, spans in study.spans[study.mode].items() if layer.is_experts]
    return not study.left_out_weights and all(map(winners_in, experts))


def _rank(study: Study) -> tuple[float, ...]:
    """Higher for a layout that is better tuned."""
    sources = [source_of(winner) for winner in study.winners]
    if {*sources} <= {"shipped"} and not _is_whole(study):
        return (0,) if study.winners or study.estimates else ()
    points = study.totals[study.mode]
    timed = sum(point.measured_share for point in points if point.m in EDGES)
    timed = round(timed, 9) or max((point.measured_share for point in points), default=0)
    return timed, -sources.count("replayed") / len(sources), sources.count("tuned") / len(sources)
