import math
from dataclasses import replace

import pytest
import sqlalchemy as sa

from autotune_db import postgres
from autotune_db.records import Key, SeedRow, StorageError, triton_minor
from autotune_db.server import Server
from db.sample_records import H100, KEY, LAYER, MEASURED, REPLAYED, VERSION_1, dated, measurement, winner

OTHER_KEYS = [
    replace(LAYER, **change).key
    for change in ({"n": 1}, {"k": 1}, {"recipe": "blockwise"}, {"precise": True}, {"static": True})
] + [Key("other", KEY.fields), Key("dense", KEY.fields | {"fused": True})]
OTHER_GPUS = [replace(H100, **change) for change in ({"name": "H200"}, {"capability": 89}, {"sm_count": 60})]


def sql(store, statement):
    """Runs it past the store, on a connection of its own."""
    if isinstance(store.location, Server):
        engine = postgres.engine(store.location)
    else:
        engine = sa.create_engine(sa.URL.create("sqlite", database=str(store.location)))
    try:
        with engine.begin() as connection:
            return connection.exec_driver_sql(statement).all()
    finally:
        engine.dispose()


def searched(store, triton="3.6.0", replayed=False):
    return store.measurements(H100, KEY, 16, triton=triton, replayed=replayed)


@pytest.mark.parametrize(("version", "minor"), [("3.6.0+git1", "3.6"), ("3.10rc1", "3.10"), ("none", "none")])
def test_triton_minor(version, minor):
    assert triton_minor(version) == minor


def test_measurements_come_back_oldest_first_across_runs(store):
    made = [measurement(time_us=9.0), measurement(status="crashed", time_us=None, detail="'x' :y\n")]
    made.append(measurement(mode="eager", config={}, time_us=1.0))
    store.add_measurements(store.start_run(H100, MEASURED), iter(made[:2]))
    store.add_measurements(store.start_run(H100, replace(MEASURED, triton="3.6.1+git1")), made[2:])
    assert searched(store, triton="3.6.2") == made


def test_measurements_of_anything_else_are_left_out(store):
    others = [measurement(m=17), measurement(stage="final"), *(measurement(key=x) for x in OTHER_KEYS)]
    store.add_measurements(store.start_run(H100, MEASURED), others)
    runs = [(H100, REPLAYED), (H100, replace(MEASURED, triton="3.60.0"))]
    for gpu, provenance in runs + [(gpu, MEASURED) for gpu in OTHER_GPUS]:
        store.add_measurements(store.start_run(gpu, provenance), [measurement()])
    assert searched(store) == []
    assert searched(store, replayed=True) == [measurement()]


def test_compiler_output_that_is_not_text_is_recorded(store):
    detail = b"bad \xff\0".decode(errors="surrogateescape")
    store.add_measurements(store.start_run(H100, MEASURED), [measurement(detail=detail)])
    assert searched(store)[0].detail == "bad \\udcff\\x00"


def test_nothing_to_add(store):
    run = store.start_run(H100, MEASURED)
    store.add_measurements(run, [])
    store.add_winners(run, [])
    assert (store.merge([]), store.winners(), searched(store)) == (0, [], [])


def test_winners_come_back_whole_and_in_slot_order(store):
    store.add_winners(store.start_run(H100, MEASURED), reversed(VERSION_1))
    assert store.winners() == VERSION_1


@pytest.mark.parametrize("m_max", [16, None])
def test_retuning_a_slot_keeps_its_history_and_every_other_slot(store, m_max, monkeypatch):
    monkeypatch.setattr("autotune_db.store._BATCH", 5)
    old = winner(m_max=m_max)
    changes = [{"m_min": 1}, {"m_max": 32}, {"mode": "eager"}, {"provenance": REPLAYED}]
    changes += [{"key": key} for key in OTHER_KEYS] + [{"gpu": gpu} for gpu in OTHER_GPUS]
    others = [replace(old, **change) for change in changes]
    run = store.start_run(H100, MEASURED)
    store.add_winners(run, [old, *others])
    before = store.winners()
    new = replace(old, baseline_us=2.0)
    store.add_winners(run, [replace(old, baseline_us=1.0), new])
    assert store.winners() == [new if kept == old else kept for kept in before]
    assert len(before) == len(others) + 1
    assert sql(store, "SELECT bf16_us FROM winners WHERE NOT is_current ORDER BY id") == [(40.25,), (1.0,)]


@pytest.mark.parametrize("m_max", [16, None])
def test_the_database_refuses_two_current_winners_in_a_slot(store, m_max):
    store.add_winners(store.start_run(H100, MEASURED), [winner(m_max=m_max)] * 2)
    with pytest.raises(sa.exc.IntegrityError):
        sql(store, "UPDATE winners SET is_current = true")


def test_a_write_that_fails_midway_changes_nothing(store):
    store.merge([winner()])
    with pytest.raises(StorageError):
        store.add_winners(
            404, [winner(baseline_us=1.0)]
        )  # No such run: it fails after retiring the old winner.
    assert store.winners() == [winner()]


def test_merge_keeps_the_later_date_and_on_a_tie_the_incumbent(store):
    assert store.merge([dated(2)]) == 1
    assert store.merge([dated(1), dated(2, baseline_us=1.0)]) == 0
    assert store.winners() == [dated(2)]
    assert store.merge([dated(3), dated(5), dated(5, baseline_us=1.0), dated(4)]) == 1
    assert store.winners() == [dated(5)]


def test_merging_again_adds_no_row(store):
    assert [store.merge(VERSION_1), store.merge(VERSION_1)] == [4, 0]
    assert sql(store, "SELECT count(*) FROM winners") == [(4,)]


def test_a_later_replayed_winner_does_not_displace_a_measured_one(store):
    replayed = winner(provenance=replace(REPLAYED, date="2030-01-01T00:00:00Z"))
    store.merge([winner()])
    store.merge([replayed])
    assert store.winners() == [winner(), replayed]


def test_a_winner_that_could_not_be_exported_stops_the_whole_merge(store):
    with pytest.raises(StorageError, match="bf16_us"):
        store.merge([winner(), winner(m_min=1, baseline_us=math.inf)])
    assert store.winners() == []


def test_seeds_are_kept_once_and_the_last_comes_first(store):
    first, second = (SeedRow(KEY, 16, "row", {"block_m": size}) for size in (16, 32))
    store.add_seeds([first, first, replace(first, m=32), replace(first, key=OTHER_KEYS[-1])])
    store.add_seeds([second, first])
    assert store.seeds(KEY, 16) == [second, first]
