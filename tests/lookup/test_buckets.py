"""Ranges of M, and the choice among ranges that overlap."""

import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import autotune
from autotune._resolve.buckets import EDGES, MAX_M, Bucket, buckets
from lookup.samples import MEASURED, REPLAYED, K, N, store, winner

seeded = settings(derandomize=True, database=None, deadline=None)
any_m = st.integers(1, 300) | st.integers(1, MAX_M) | st.sampled_from(EDGES)


def test_the_standard_buckets_tile_every_m():
    found = buckets()
    assert [str(bucket) for bucket in (*found[:4], found[-1])] == ["1", "2", "3-4", "5-8", "4097+"]
    assert all(low.m_max + 1 == high.m_min for low, high in pairwise(found))


def test_a_verdict_is_checked_at_both_ends_and_the_open_bucket_at_16384():
    assert (Bucket(9, 16).m, Bucket(9, 16).other_ends) == (16, (9,))
    assert (Bucket(4097, None).m, Bucket(4097, None).other_ends) == (8192, (4097, 16384))
    assert Bucket(1, 1).other_ends == ()


@seeded
@given(any_m)
def test_exactly_one_standard_bucket_covers_any_m(m):
    assert sum(bucket.covers(m) for bucket in buckets()) == 1


@seeded
@given(st.lists(any_m, min_size=1))
def test_a_named_m_gets_the_same_bucket_whatever_else_is_named(ms):
    found = buckets(iter(ms))
    assert [bucket.m for bucket in found] == sorted(set(ms))
    for bucket in found:
        assert [bucket] == buckets([bucket.m])
        assert bucket.covers(bucket.m)
        assert bucket.m_min - 1 in (0, *EDGES)
        assert not any(bucket.m_min <= edge < bucket.m for edge in EDGES)


@pytest.mark.parametrize("ms", [[], [0], [-1], [MAX_M + 1], [1.5], [True], [1, "16"]], ids=str)
def test_a_bad_m_is_refused(ms):
    with pytest.raises(autotune.InputError, match="M"):
        buckets(ms)


@pytest.mark.parametrize("seed", range(10))
def test_lookup_agrees_with_a_plain_search_of_overlapping_buckets(seed, serve_table):
    rng = random.Random(seed)
    table, database = [], []
    # No two have one width, so every M has one right answer.
    for width in rng.sample(range(60), 12):
        start = rng.randint(1, 80)
        entry = winner(1.0 + width, (start, start + width), provenance=rng.choice([MEASURED, REPLAYED]))
        rng.choice([table, database]).append(entry)
    serve_table(*table)
    store(*database)
    for m in range(1, 150):
        covering = [w for w in table + database if w.m_min <= m <= w.m_max]
        best = min(
            covering, key=lambda w: (w.provenance.replayed, w in database, w.m_max - w.m_min), default=None
        )
        assert autotune.lookup(m, N, K, gpu="h100").time_us == (best and best.best.time_us)
