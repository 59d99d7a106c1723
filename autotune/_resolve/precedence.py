"""Which stored winner serves each M. Lookup, the reports and the exports all ask here, so they agree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from autotune._choice import Source
from autotune._resolve.buckets import Bucket
from autotune._resolve.records import (
    as_device,
    bucket_of,
    config_of,
    installed_triton,
    is_stale,
    operation_for,
    problem_of,
    source_of,
)
from autotune_db.merging import USUAL_TRIALS, better_founded
from autotune_db.records import Pick, Winner
from autotune_kernels.legality import why_illegal
from autotune_kernels.operations.selection import MARGIN
from autotune_kernels.triton_releases import has_cheap_launch

ORIGINS: tuple[Source, ...] = ("tuned", "shipped", "replayed")

# Through Triton's ordinary launch a layer costs the host about 40 us, and twice that on a slow CPU.
ORDINARY_LAUNCHES_US = 80


class Span(NamedTuple):
    """A range of M, and the winner that serves it, if any."""

    bucket: Bucket
    winner: Winner | None


def best_first(sources: Iterable[Iterable[Winner]]) -> list[Winner]:
    """Tuned before shipped before replayed; then the earlier source; then the narrowest bucket.

    But the winner of a short search comes after every better-founded one that it overlaps.
    """
    ranked = [(rank, winner) for rank, source in enumerate(sources) for winner in source]
    ranked.sort(key=lambda r: (ORIGINS.index(source_of(r[1])), r[0], bucket_of(r[1]).precedence))
    return _short_searches_later([winner for _, winner in ranked])


def _short_searches_later(ranked: list[Winner]) -> list[Winner]:
    if not (short := [winner for winner in ranked if source_of(winner) == "tuned" and _is_short(winner)]):
        return ranked
    groups = _by_work(winner for winner in ranked if not winner.provenance.replayed)
    places: dict[int, tuple[int, ...]] = {id(winner): (place,) for place, winner in enumerate(ranked)}
    # The longest search first, so that a winner's rivals have moved before it does.
    for winner in sorted(short, key=lambda winner: -(winner.trials or 0)):
        bucket, group = bucket_of(winner), groups[_work(winner)]
        # The tuner gives a half fewer trials, and makes it because the whole bucket's winner is slow there.
        wholes = [w for w in group if source_of(w) == "tuned" and bucket in [*bucket_of(w).parts()][1:]]
        if all(map(_is_short, wholes)):
            rivals = (w for w in group if w not in wholes and bucket.overlaps(bucket_of(w)))
            better = [places[id(rival)] for rival in rivals if better_founded(rival, winner, is_stale)]
            own = places[id(winner)]
            places[id(winner)] = max([own, *(place + own for place in better)])
    return sorted(ranked, key=lambda winner: places[id(winner)])


def _is_short(winner: Winner) -> bool:
    return winner.trials is not None and winner.trials < USUAL_TRIALS


def _work(winner: Winner) -> tuple[object, ...]:
    return winner.gpu, winner.key, winner.mode


def _by_work(winners: Iterable[Winner]) -> dict[tuple[object, ...], list[Winner]]:
    groups = defaultdict(list)
    for winner in winners:
        groups[_work(winner)].append(winner)
    return groups


def spans(ranked: Iterable[Winner], cuts: Collection[int] = ()) -> list[Span]:
    """Every M from 1 up, each served by the first of `ranked` that covers it.

    The winners are those of one GPU, key and mode, in the order of `best_first`. A span ends where the
    winner changes, and at each of `cuts`.
    """
    buckets = [(bucket_of(winner), winner) for winner in ranked]
    edges = sorted(
        {*cuts, *(end for bucket, _ in buckets for end in (bucket.m_min - 1, bucket.m_max) if end)}
    )
    found: list[Span] = []
    for below, m_max in zip([0, *edges], [*edges, None], strict=True):
        winner = next((winner for bucket, winner in buckets if bucket.covers(below + 1)), None)
        continues = found and below not in cuts and found[-1].winner is winner
        found.append(Span(Bucket(found.pop().bucket.m_min if continues else below + 1, m_max), winner))
    return found


def winner_at(found: Sequence[Span], m: int) -> Winner | None:
    return next(span.winner for span in found if span.bucket.covers(m))


def joined(found: Iterable[Span]) -> list[Span]:
    """With neighbours that have the same winner, or none, made into one span."""
    merged: list[Span] = []
    for bucket, winner in found:
        if merged and merged[-1].winner is winner and merged[-1].bucket.m_max == bucket.m_min - 1:
            bucket = Bucket(merged.pop().bucket.m_min, bucket.m_max)
        merged.append(Span(bucket, winner))
    return merged


def gaps(found: Iterable[Span]) -> list[Bucket]:
    return [span.bucket for span in joined(found) if span.winner is None]


def winners_in(found: Iterable[Span]) -> list[Winner]:
    """Each winner once, even if a narrower one cuts its range in two."""
    return list({id(span.winner): span.winner for span in found if span.winner}.values())


def illegal_picks(winner: Winner) -> Iterator[tuple[Pick, str]]:
    """Each of its configs that this release cannot run, with the reason."""
    for pick in filter(None, (winner.best, winner.runner_up)):
        try:
            problem = problem_of(winner.key)
        except ValueError as error:
            yield pick, str(error)
        else:
            if reason := why_illegal(config_of(pick), problem, as_device(winner.gpu)):
                yield pick, reason


def as_it_runs(winner: Winner) -> Winner | None:
    """The winner with its first legal config as the best, and the baseline chosen if that is now faster.

    None if it needs a config and has none.
    """
    illegal = [pick for pick, _ in illegal_picks(winner)]
    if illegal or (winner.runner_up and not winner.best):
        legal = next((pick for pick in (winner.best, winner.runner_up) if pick and pick not in illegal), None)
        if legal is None and winner.beats_baseline:
            return None
        still_wins = winner.beats_baseline and (legal is winner.best or runner_up_wins(winner))
        winner = replace(winner, beats_baseline=still_wins, best=legal, runner_up=None)
    return as_on_this_host(winner)


def as_on_this_host(winner: Winner) -> Winner:
    return replace(winner, beats_baseline=False) if why_steps_aside(winner) else winner


def runner_up_wins(winner: Winner) -> bool:
    """Earlier releases stored a runner-up even if it was slower than the baseline."""
    return winner.runner_up is not None and winner.runner_up.time_us * MARGIN <= winner.baseline_us


def why_steps_aside(winner: Winner) -> str:
    """Why the baseline serves although it lost an eager comparison. Empty if the winner stands."""
    if winner.mode != "eager" or not winner.beats_baseline or not operation_for(winner.key).served:
        return ""
    share_at_bottom = bucket_of(winner).share_at(winner.m_min)
    if launch_outlasts(winner.baseline_us * share_at_bottom) and has_cheap_launch(winner.provenance.triton):
        return "FP8 won only with a cheap launch, which this release of Triton does not allow"
    return ""


def launch_outlasts(baseline_us: float) -> bool:
    """Whether the installed Triton has no cheap launch, and its ordinary one may take longer than this."""
    installed = installed_triton()
    return baseline_us < ORDINARY_LAUNCHES_US and installed is not None and not has_cheap_launch(installed)


def without_split_buckets(winners: Sequence[Winner]) -> list[Winner]:
    """Leaves out a bucket if both its halves have winners. All must be of one GPU and origin."""
    stored = {(w.key, w.mode, bucket_of(w)) for w in winners}

    def is_split(winner: Winner) -> bool:
        halves = bucket_of(winner).halves
        return bool(halves) and all((winner.key, winner.mode, half) in stored for half in halves)

    return [winner for winner in winners if not is_split(winner)]


def with_shipped(own: Sequence[Winner], shipped: Sequence[Winner]) -> list[Winner]:
    """Both, for one table. A short search's winner is left out if shipped ones serve in its place."""
    groups = _by_work(best_first([own, shipped])) if shipped else {}

    def is_replaced(winner: Winner) -> bool:
        if not groups or winner.provenance.replayed or not _is_short(winner):
            return False
        there = (span for span in spans(groups[_work(winner)]) if span.bucket.overlaps(bucket_of(winner)))
        return all(source_of(serving) == "shipped" for serving in winners_in(there))

    kept = [winner for winner in own if not is_replaced(winner)]
    return kept + _fit_beside(shipped, kept)


def _fit_beside(shipped: Iterable[Winner], own: Iterable[Winner]) -> list[Winner]:
    """The shipped winners that can be put in one table with the user's own.

    In a table they count as tuned, and the narrower bucket serves. So a shipped winner is left out if it
    would then take any M from a winner that the user has measured.
    """
    measured = _by_work(winner for winner in own if not winner.provenance.replayed)

    def displaces(winner: Winner) -> bool:
        bucket, others = bucket_of(winner), map(bucket_of, measured[_work(winner)])
        return any(bucket.overlaps(other) and bucket.precedence <= other.precedence for other in others)

    return [winner for winner in shipped if not displaces(winner)]
