"""Which configs a run measures."""

import pytest

from autotune.tuner.backends.base import Outcome
from autotune.tuner.search import point_of, variant_of
from autotune_kernels.config import BF16
from autotune_kernels.legality import search_space, why_illegal
from autotune_kernels.operations.dense import default_fp8
from fake_backend import PROBLEM, FakeBackend, run_on, scattered


def configs(backend, m):
    return [config for _, at, config in backend.measured if at == m]


@pytest.mark.parametrize(("space_size", "expected"), [(None, 60), (12, 12)])
def test_a_budget_counts_distinct_legal_configs(space_size, expected, db):
    backend = FakeBackend(space_size=space_size)
    run_on(backend, db, trials=60)
    measured = configs(backend, 16)
    assert len(measured) == len(set(measured)) == expected
    assert not any(why_illegal(config, PROBLEM, backend.device) for config in measured)


def test_it_starts_from_the_default_and_from_every_variant_of_kernel(db):
    backend = FakeBackend()
    run_on(backend, db, trials=9)
    measured = configs(backend, 16)
    space = search_space(PROBLEM, 16, backend.device)
    assert measured[0] == default_fp8(PROBLEM, 16, backend.device)
    assert {variant_of(c, PROBLEM) for c in measured} == {variant_of(c, PROBLEM) for c in space}


def test_a_bucket_is_seeded_with_its_neighbours_winner(db):
    backend = FakeBackend()
    both = set(search_space(PROBLEM, 16, backend.device)) & set(search_space(PROBLEM, 8, backend.device))
    backend.space = lambda problem, m: sorted(both, key=str)
    _, [winner, _] = run_on(backend, db, ms=[8], trials=60)
    run_on(backend, db, ms=[16], trials=10)
    assert (winner.best.kernel, winner.best.config) in [(c.kernel, c.params) for c in configs(backend, 16)]


@pytest.mark.parametrize("pick", range(3))
def test_it_beats_random_search_on_a_smooth_landscape(pick, db):
    space = sorted(search_space(PROBLEM, 16, FakeBackend().device), key=scattered)
    target = [config for config in space if config.kernel == "swapped"][-1 - pick]

    def cost(config, m, mode):
        if config.kernel != target.kernel:
            return 100.0 if config == BF16 else 30.0
        return 10.0 + sum(
            abs(place - point_of(target, PROBLEM)[name]) for name, place in point_of(config, PROBLEM).items()
        )

    _, winners = run_on(FakeBackend(cost), db, trials=60)
    assert winners[0].best.time_us < min(cost(config, 16, "graph") for config in space[:60])


def test_failures_are_counted_by_cause_and_the_run_goes_on(db):
    causes = ("wrong", "compile_error", "crashed", "timeout", "unavailable")

    def cost(config, m, mode):
        lot = int(scattered(config) * 7)
        return 20.0 if config == BF16 else Outcome(causes[lot], detail="why") if lot < 5 else 10.0

    run, winners = run_on(FakeBackend(cost), db, trials=60)
    assert set(run.statuses) == {"ok", *causes}
    assert run.statuses.total() == 60
    assert [winner.beats_baseline for winner in winners] == [True, True]
