"""scripts/measure-tables, on a fake GPU."""

import os
import signal
import time
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

import pytest

import autotune
from autotune._lookup import lookup_problem
from autotune._resolve.buckets import buckets
from autotune._resolve.shipped import FOLDER, SWITCH
from autotune.models.workload import workload
from autotune.tuner import scheduling
from autotune.tuner.backends import opening
from autotune.tuner.verify import task_of
from autotune_db.packed import read_packed
from autotune_db.records import slot
from autotune_db.store import Store
from autotune_kernels.device import SHORT_NAMES
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.operations.gated_mlp import GatedMlp
from autotune_kernels.operations.quantized_input import QuantizedInput
from autotune_kernels.problem import Problem
from db.test_versions import thaw
from fake_backend import FakeBackend, plain_cost, run_on, stepped_cost
from lookup.samples import REPLAYED, store, winner

SCRIPT = Path(__file__).parents[2] / "scripts/measure-tables"
SIZES = {"a": [(4096, 4096)], "b": [(4096, 4096), (1024, 4096)]}
A, B = (f"h100.rowwise.{model}.json.gz" for model in SIZES)


def load():
    module = ModuleType("measure_tables")
    SourceFileLoader(module.__name__, str(SCRIPT)).exec_module(module)
    return module


class Rig:
    """The script with two small models of two buckets, writing where lookup reads."""

    def __init__(self, monkeypatch, tmp_path, capsys):
        self.script, self.capsys = load(), capsys
        self.db, self.out = tmp_path / "work.db", Path(os.environ[SWITCH])
        self.backend = FakeBackend(triton=version("triton"))
        self.script.TABLES = [self.script.Table(g, "rowwise", m, "fused") for g in SHORT_NAMES for m in SIZES]
        self.script.workload = lambda model, *rest: workload(shapes=SIZES[model])
        self.script.current_device = lambda: self.backend and self.backend.device
        monkeypatch.setattr(scheduling, "buckets", lambda ms: buckets([1, 16]))
        monkeypatch.setattr(opening, "LocalBackend", lambda: self.backend)

    def __call__(self, flags="", exit_code=0):
        line = ["--db", str(self.db), "--out", str(self.out), "--trials", "9", *flags.split()]
        assert self.script.main(line) == exit_code
        return "".join(self.capsys.readouterr())

    @property
    def files(self):
        return sorted(path.name for path in self.out.iterdir())


@pytest.fixture
def rig(monkeypatch, tmp_path, capsys):
    return Rig(monkeypatch, tmp_path, capsys)


def test_the_real_list_has_every_shipped_file_and_the_experts_of_its_models():
    tables = {table.file: table.tasks for table in load().TABLES}
    assert {path.name for path in FOLDER.glob("*.gz")} == set(tables)
    assert all(len(tasks) >= 3 * len(buckets()) for tasks in tables.values())
    problems = ((file, task.problem) for file, tasks in tables.items() for task in tasks)
    assert {file: problem for file, problem in problems if isinstance(problem, ExpertsProblem)} == {
        "h100.rowwise.deepseek-v2-lite.json.gz": ExpertsProblem(64, 6, 2048, 1408, "rowwise"),
        "h100.blockwise.qwen3-30b-a3b.json.gz": ExpertsProblem(128, 8, 2048, 768, "blockwise"),
        "h100.blockwise.deepseek-v3-tp8.json.gz": ExpertsProblem(256, 8, 7168, 256, "blockwise"),
    }


def test_each_shipped_table_has_every_bucket_that_a_run_would_tune():
    for table in load().TABLES:
        assert set(table.tasks) <= set(map(task_of, read_packed(FOLDER / table.file))), table.file


def test_a_table_holds_experts_which_then_serve(rig):
    rig.script.workload = lambda *model: workload(experts="128x8x2048x768")
    assert "2 winners" in rig("--model a")
    assert autotune.lookup_experts(16, 128, 8, 2048, 768, gpu="h100").source == "shipped"


def test_it_tunes_a_shared_shape_once_and_its_tables_serve(rig):
    assert f"8 winners, from Triton {version('triton')}" in rig()
    assert rig.files == [A, B]
    assert len(rig.backend.measured) == 2 * 2 * 9
    choice = autotune.lookup(16, 1024, 4096, gpu="h100", mode="eager")
    assert (choice.source, choice.stale) == ("shipped", False)
    first = (rig.out / B).read_bytes()
    rig()
    assert (len(rig.backend.measured), (rig.out / B).read_bytes()) == (2 * 2 * 9, first)


def test_a_table_holds_the_fusions_that_a_run_would_tune_and_waits_for_them(rig):
    work = workload(shapes="2048x512,512x1024")
    rig.script.workload = lambda *model: work
    run_on(rig.backend, rig.db, (1, 16), 9, [Problem(shape.n, shape.k) for shape in work.shapes])
    assert "4 of 10 buckets" in rig("--write-only --model a", exit_code=1)
    rig("--model a")
    assert len(rig.backend.measured) == 10 * 9
    run = autotune.tune(shapes="2048x512,512x1024", trials=9, db=rig.db, progress=False)
    assert (run.tuned, run.already_tuned) == (0, 10)
    assert sorted(read_packed(rig.out / A), key=slot) == sorted(run._winners, key=slot)
    for problem in (GatedMlp(512, 1024), QuantizedInput(512, 1024)):
        assert lookup_problem(16, problem, gpu="h100").source == "shipped"


def test_a_subset_is_measured_and_then_written_with_no_gpu(rig):
    rig("--model a --recipe rowwise")
    assert rig.files == [A]
    (rig.out / A).unlink()
    store(winner(bucket=(9, 12), k=4096), winner(k=4096, provenance=REPLAYED), path=rig.db)
    rig.backend, before = None, rig.db.read_bytes()
    assert f"Not written: {B}: 2 of 4 buckets" in rig("--write-only", exit_code=1)
    assert (rig.files, rig.db.read_bytes()) == ([A], before)
    assert [(w.m_max, w.provenance.replayed) for w in read_packed(rig.out / A)] == [
        (m, False) for m in (1, 1, 16, 16)
    ]


def test_writing_leaves_an_older_database_as_it_is(rig):
    before = thaw("database_v1.sql", rig.db).read_bytes()
    assert "Not written" in rig("--write-only", exit_code=1)
    assert rig.db.read_bytes() == before


@pytest.mark.parametrize("limit", ["--limit 1s", ""])
def test_a_limit_or_sigterm_stops_it_and_the_next_call_resumes(rig, limit):
    closed = []
    if limit:  # Gets the first bucket done, however slow the machine is.
        run_on(rig.backend, rig.db, ms=(1,), trials=9)

    def hangs_in_the_second_bucket(config, m, mode):
        if m == 16:
            if not limit:
                os.kill(os.getpid(), signal.SIGTERM)
            while not closed:
                time.sleep(0.01)
            raise ConnectionError
        return plain_cost(config, m, mode)

    rig.backend.cost, rig.backend.close = hangs_in_the_second_bucket, lambda: closed.append(True)
    assert "Stopped." in rig(f"--model a {limit}", exit_code=1)
    assert rig.files == []
    rig.backend.cost = plain_cost
    rig("--model a")
    assert (rig.files, len(rig.backend.measured)) == ([A], 2 * 9)


def test_a_halved_bucket_is_written_only_with_both_halves(rig, monkeypatch):
    def dies_in_the_lower_half(config, m, mode):
        if m == 768:
            raise KeyboardInterrupt
        return stepped_cost(config, m, mode)

    monkeypatch.setattr(scheduling, "buckets", lambda ms: buckets([1024]))
    rig.backend.cost = dies_in_the_lower_half
    assert "0 of 1 buckets" in rig("--model a", exit_code=1)
    rig.backend.cost = stepped_cost
    rig("--model a")
    assert {(513, 768), (769, 1024)} <= {(w.m_min, w.m_max) for w in read_packed(rig.out / A)}


def test_winners_of_a_shallow_search_are_not_written(rig):
    run_on(rig.backend, rig.db, ms=(1, 16), trials=3)
    assert "0 of 2 buckets" in rig("--write-only --model a", exit_code=1)
    assert rig.files == []


@pytest.mark.parametrize("change", ["triton", "kernel"])
def test_stale_winners_are_not_written_and_the_earlier_file_stays(rig, change):
    rig("--model a")
    before = (rig.out / A).read_bytes()
    if change == "triton":
        rig.script.installed_triton = lambda: "99.0.0"
    else:
        rig.script.NoGpu.kernel_hash = staticmethod(lambda problem, kernel: "changed")
    said = rig("--write-only --model a", exit_code=1)
    assert "4 stale winners" in said
    assert "the earlier file is left" in said
    assert (rig.out / A).read_bytes() == before


def test_an_illegal_runner_up_is_not_written(rig):
    rig("--model a")
    with Store(rig.db) as database:
        first = database.winners()[0]
        run = database.start_run(first.gpu, first.provenance)
        database.add_winners(run, [replace(first, runner_up=replace(first.best, kernel="retired"))])
    assert "is illegal" in rig("--write-only --model a", exit_code=1)


def test_mistakes_get_one_line_and_create_nothing(rig):
    assert "does not exist" in rig("--write-only", exit_code=2)
    assert "'soon'" in rig("--limit soon", exit_code=2)
    assert "no table for h100 has" in rig("--recipe blockwise", exit_code=2)
    rig.backend.device = replace(rig.backend.device, sm_count=114)
    assert "no table is shipped for" in rig(exit_code=1)
    rig.backend = None
    assert "--write-only needs none" in rig(exit_code=1)
    assert (rig.files, rig.db.exists()) == ([], False)
