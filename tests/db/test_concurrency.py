import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing

import pytest

from autotune_db import sqlite_database, sqlite_file
from autotune_db.importing import read_source
from autotune_db.location import database_location
from autotune_db.reader import database_catalog, read_winners
from autotune_db.records import StorageError, slot
from autotune_db.store import Store
from db.processes import kill_a_writer, start
from db.sample_records import H100, KEY, MEASURED, dated, measurement, winner


def test_processes_create_write_and_read_one_database_at_once(new_place, path):
    code = """
        from autotune_db.importing import read_source
        from autotune_db.location import database_location
        from autotune_db.store import Store
        m = int(sys.argv[2])
        print(flush=True)
        for place in map(str.strip, sys.stdin):
            with Store(database_location(place)) as store:
                store.add_winners(store.start_run(H100, MEASURED), [winner(m_min=m, m_max=m), winner()])
                store.merge([dated(m, mode="eager")])
            assert winner(m_min=m, m_max=m) in read_source(place)
            print("done", flush=True)
    """
    expected = [*(winner(m_min=m, m_max=m) for m in range(1, 5)), dated(4, mode="eager"), winner()]
    with ExitStack() as stack:
        children = [stack.enter_context(start(code, path, str(m))) for m in range(1, 5)]
        for child in children:
            child.stdout.readline()
        for _ in range(5):
            place = new_place()
            for child in children:
                print(place, file=child.stdin, flush=True)
            assert [child.stdout.readline() for child in children] == ["done\n"] * 4
            assert sorted(read_source(place), key=slot) == expected


def test_sixteen_readers_meet_a_killed_writers_journal(filled):
    kill_a_writer(filled)
    with ThreadPoolExecutor(16) as pool:
        served = list(pool.map(lambda path: database_catalog(path).winners(H100, KEY), [filled] * 16))
    assert [[each.baseline_us for each in winners] for winners in served] == [[40.25] * 3] * 16


def test_threads_share_one_store(store):
    def work(thread):
        run = store.start_run(H100, MEASURED)
        for index in range(10):
            store.add_measurements(run, [measurement(m=thread + 1, config={"index": index})])
        store.add_winners(run, [winner()])
        return len(store.measurements(H100, KEY, thread + 1, triton="3.6", replayed=False))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [10] * 8
    assert store.winners() == [winner()]


def test_threads_migrate_different_databases(tmp_path):
    def create(index):
        with Store(tmp_path / f"{index}.db") as store:
            return store.merge([winner()])

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(create, range(8))) == [1] * 8


def test_a_killed_run_keeps_every_finished_measurement(new_place, path):
    code = """
        import itertools
        from autotune_db.location import database_location
        from autotune_db.store import Store
        store = Store(database_location(sys.argv[2]))
        run = store.start_run(H100, MEASURED)
        for index in itertools.count():
            store.add_measurements(run, [measurement(config={"index": index})])
            print(index, flush=True)
    """
    place = new_place()
    with start(code, path, place) as child:
        finished = [child.stdout.readline() for _ in range(20)]
        child.kill()
        finished += child.stdout.readlines()
    with Store(database_location(place)) as store:
        kept = store.measurements(H100, KEY, 16, triton="3.6", replayed=False)
    assert [each.config["index"] for each in kept[: len(finished)]] == [int(line) for line in finished]


@pytest.mark.parametrize("read", [read_winners, lambda path: database_catalog(path).winners(H100, KEY)])
def test_the_reader_waits_for_a_brief_lock_and_names_a_long_one(filled, monkeypatch, read):
    with closing(sqlite3.connect(filled, check_same_thread=False)) as other:
        other.execute("BEGIN EXCLUSIVE")
        with monkeypatch.context() as patch, pytest.raises(StorageError, match="locked"):
            patch.setattr(sqlite_file, "READ_WAIT_S", 0.01)
            read(filled)
        release = threading.Timer(0.2, other.rollback)
        release.start()
        assert winner() in read(filled)
        release.join()


def test_a_commit_that_times_out_is_rolled_back(path, monkeypatch):
    monkeypatch.setattr(sqlite_database, "WRITE_WAIT_S", 0.01)
    with Store(path) as store:
        with closing(sqlite3.connect(path)) as other, pytest.raises(StorageError, match="locked"):
            other.executescript("BEGIN; SELECT * FROM gpus")
            store.merge([winner()])
        assert store.winners() == []
        assert store.merge([winner()]) == 1


@pytest.mark.parametrize(
    ("lock", "call"),
    [
        ("BEGIN IMMEDIATE", lambda store: store.merge([winner()])),
        ("BEGIN; SELECT * FROM gpus", lambda store: store.merge([winner()])),
        ("BEGIN EXCLUSIVE", Store.winners),
    ],
    ids=["write", "commit", "read"],
)
def test_a_wait_for_a_lock_can_be_stopped_and_otherwise_outlasts_it(path, lock, call):
    with Store(path) as store, ThreadPoolExecutor(1) as thread, closing(sqlite3.connect(path)) as other:
        other.executescript(lock)
        stopped = thread.submit(call, store)
        while wait([stopped], 0.05).not_done:
            store.stop_waiting()
        assert isinstance(stopped.exception(), InterruptedError)
        patient = thread.submit(call, store)
        assert wait([patient], 0.5).not_done
        other.rollback()
        assert patient.result() in (1, [])  # the stopped write left nothing behind
