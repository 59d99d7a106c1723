"""What is tuned, stale or missing."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autotune._resolve.buckets import buckets, standard_bucket
from autotune._resolve.precedence import Span, gaps, winners_in
from autotune._resolve.records import WHY_STALE, as_gpu, bucket_of, is_stale, size_label, source_of
from autotune.doctor.findings import Finding
from autotune.models.workload import Shape, Workload
from autotune.report.coverage import Coverage, Setting, size_of
from autotune.report.words import counted, tritons_of
from autotune_db.records import Gpu, Winner
from autotune_kernels.device import Device
from autotune_kernels.problem import Problem

_NAMES_SHOWN = 6


class Question(NamedTuple):
    """What the user asked about, with the flags that say so, to repeat in a next step."""

    workload: Workload | None
    layer_flags: Sequence[str]
    db_flags: Sequence[str]
    is_elsewhere: bool
    """Whether the winners are for a GPU that this machine does not have."""
    fused: Workload | None
    """The model as an engine runs it, if no layout was named."""
    table: Sequence[Winner]
    """The winners in AUTOTUNE_TABLE, which a run does not replace."""

    def step(self, setting: Setting, winners: Sequence[Winner] = (), *more: str) -> str:
        return ("on that GPU: " if self.is_elsewhere else "") + self.command(setting, winners, *more)

    def command(self, setting: Setting | None = None, winners: Sequence[Winner] = (), *more: str) -> str:
        """Tunes the layers that were asked about, or else those of `winners`, if they are few."""
        sizes = sorted({size_label(winner.key) for winner in winners})
        few = 0 < len(sizes) <= _NAMES_SHOWN
        layers = self.layer_flags or (["--shapes", ",".join(sizes)] if few else ["--model", "MODEL"])
        numerics = setting.flags if setting else []
        if setting and setting.recipe == "rowwise" and self.workload and self.workload.recipe:
            numerics = ["--recipe", "rowwise", *numerics]  # or else the run would take the checkpoint's
        return shlex.join(["autotune", "run", *layers, *numerics, *more, *self.db_flags])


def _m_flags(winners: Sequence[Winner]) -> list[str]:
    """A run leaves alone a bucket that --m or traffic made, unless --m names it again."""
    stored = {bucket_of(winner) for winner in winners}
    usual = {standard_bucket(bucket.m) for bucket in stored}
    odd = stored - {part for bucket in usual for part in bucket.parts()}
    return ["--m", ",".join(map(str, sorted({bucket.m for bucket in odd | usual})))] if odd else []


def check_winners(coverage: Coverage, device: Device | None, asked: Question) -> Iterator[Finding]:
    """For this GPU; with none, for each that has winners."""
    if device and not device.has_fp8:
        yield Finding("winners", "ok", "there is nothing to tune without FP8")
        return
    here = as_gpu(device) if device else None
    sizes = {(s.n, s.k) for s in asked.workload.shapes} if asked.workload else None
    stored = [s for s in coverage.settings() if sizes is None or sizes & coverage.sizes(s)]
    settings = [setting for setting in stored if here in (None, setting.gpu)]
    if others := sorted({setting.gpu.name for setting in stored if setting not in settings}):
        yield Finding("winners", "note", f"winners for {', '.join(others)} do not serve this GPU")
    # A recipe that is only shipped says nothing of what the user runs, so its gaps are no problem.
    in_use = [setting for setting in settings if _has_own_winners(coverage, setting, sizes)]
    if asked.workload and (asked.workload.recipe or not in_use):
        for gpu in [here] if here else dict.fromkeys(setting.gpu for setting in settings):
            default = _default_setting(gpu, asked.workload)
            if default not in in_use and default._replace(precise=True) not in in_use:
                in_use.append(default)
    settings += [setting for setting in in_use if setting not in settings]
    if not settings:
        place = f"on {'that' if here else 'a'} GPU: " if asked.is_elsewhere else ""
        step = place + asked.command()
        yield Finding("winners", "problem" if asked.workload else "note", "nothing is tuned yet", step)
        if here is None:
            replay = shlex.join(
                ["autotune", "run", "--model", "llama-8b", "--replay", "h100", *asked.db_flags]
            )
            yield Finding("winners", "note", "a replay tries the tuner with no GPU", replay)
    for setting in settings:
        yield from _check_setting(coverage, setting, asked, setting in in_use)
    if unusable := [
        w for w in coverage.unusable if here in (None, w.gpu) and (not sizes or size_of(w) in sizes)
    ]:
        message = f"lookup passes over {counted(len(unusable), 'winner')} that this release cannot run"
        retune = asked.step(Setting.of(unusable[0]), unusable)
        step = f"upgrade fp8-autotune if a newer one wrote them, or: {retune}"
        yield Finding("winners", "problem", message, step)


def _has_own_winners(coverage: Coverage, setting: Setting, sizes: set[tuple[int, int]] | None) -> bool:
    own = coverage.own_sizes(setting)
    return bool(own if sizes is None else own & sizes)


def _default_setting(gpu: Gpu, workload: Workload) -> Setting:
    layer = Problem(1, 1, workload.recipe or "rowwise", static=workload.static)
    return Setting(gpu, layer.recipe, layer.precise, layer.static)


def _check_setting(coverage: Coverage, setting: Setting, asked: Question, in_use: bool) -> Iterator[Finding]:
    title = f"{setting.gpu.name}, {setting.label}"
    shapes = (
        asked.workload.shapes
        if asked.workload
        else [Shape(f"{n}x{k}", n, k) for n, k in sorted(coverage.sizes(setting))]
    )
    graph = {shape: coverage.spans(setting, shape.n, shape.k, "graph") for shape in shapes}
    eager = {shape: coverage.spans(setting, shape.n, shape.k, "eager") for shape in shapes}
    serving = {shape: winners_in(graph[shape] + eager[shape]) for shape in shapes}
    winners = [winner for found in serving.values() for winner in found]
    shipped = [winner for winner in winners if source_of(winner) == "shipped"]
    if winners:
        tuned = counted(len({winner.key for winner in winners}), "shape")
        share = "all" if len(shipped) == len(winners) else len(shipped)
        message = f"{title}: {counted(len(winners), 'winner')} for {tuned}"
        yield Finding("winners", "ok", f"{message}, {share} shipped" if shipped else message)
    if replayed := sum(winner.provenance.replayed for winner in winners):
        message = f"{title}: {counted(replayed, 'winner')} replayed, not measured"
        yield Finding("winners", "note", message, asked.step(setting, winners))
    if old := [winner for winner in winners if is_stale(winner) and source_of(winner) == "tuned"]:
        message = f"{title}: {counted(len(old), 'winner')} stale: {WHY_STALE}"
        step = asked.step(setting, old, *_m_flags(old))
        if not set(map(id, old)).isdisjoint(map(id, asked.table)):
            step = f"unset AUTOTUNE_TABLE, or export it again after: {step}"
        yield Finding("winners", "problem", message, step)
    if old := [winner for winner in shipped if is_stale(winner)]:
        message = (
            f"{title}: {counted(len(old), 'shipped winner')} stale: measured with {tritons_of(old)}, "
            f"and {WHY_STALE}"
        )
        yield Finding("winners", "note", message, f"to measure your own: {asked.step(setting, old)}")
    if in_use and (missing := {shape: line for shape in shapes if (line := _missing(shape, graph[shape]))}):
        lines = list(missing.values())
        more = f" and {len(lines) - _NAMES_SHOWN} more" if len(lines) > _NAMES_SHOWN else ""
        message = f"{title}: untuned: {'; '.join(lines[:_NAMES_SHOWN])}{more}"
        step = asked.step(setting, [winner for shape in missing for winner in serving[shape]])
        if asked.fused and {(s.n, s.k) for s in asked.fused.shapes}.isdisjoint((s.n, s.k) for s in missing):
            message += ". The fused layers are tuned: if you run only those, check with --layout fused"
        # Unless the layers were asked about, the user may have tuned just the M that they run.
        yield Finding("winners", "problem" if asked.workload else "note", message, step)


def _missing(shape: Shape, spans: Sequence[Span]) -> str | None:
    """A shapes file may ask for only some values of M."""
    wanted = buckets(shape.ms or None)
    found = [gap for gap in gaps(spans) if any(map(gap.overlaps, wanted))]
    if not found:
        return None
    return f"{shape.label} at M = {', '.join(map(str, found))}" if winners_in(spans) else shape.label
