"""Real subprocesses that die, hang and raise."""

import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from autotune import AutotuneError
from autotune._resolve.buckets import buckets
from autotune._resolve.records import config_of
from autotune.tuner.backends import local
from autotune.tuner.backends.base import NoGpu, is_lost_compile
from autotune.tuner.backends.compile_pool import CompilePool
from autotune.tuner.budget import Clock
from autotune.tuner.history import TuningHistory
from autotune.tuner.task import TaskTuner, TuningTask
from autotune.tuner.worker.process import Worker, WorkerLost
from autotune_db.store import Store
from autotune_kernels.config import BF16, Config
from autotune_kernels.device import SHORT_NAMES
from autotune_kernels.legality import search_space
from autotune_kernels.operations.dense import default_fp8
from autotune_kernels.operations.gated_mlp import GatedMlp
from fake_backend import PROBLEM, FakeBackend, run_on
from faulty_workers import DIES, HANGS, RAISES, SOUND, await_text

H100 = SHORT_NAMES["h100"]
CONFIGS = {fault: Config.of("tiled", stages=fault) for fault in (DIES, HANGS, RAISES, SOUND)}


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setattr(local.LocalBackend, "compiler", "faulty_workers:SoundCompiler")
    with closing(local.LocalBackend("faulty_workers:BenchmarkWorker", timeout_s=2)) as backend:
        yield backend


def test_a_config_that_dies_hangs_or_faults_is_recorded_and_the_next_one_runs(backend):
    outcomes = dict(backend.measure(PROBLEM, 1, list(CONFIGS.values())))
    assert [outcomes[config].status for config in CONFIGS.values()] == ["crashed", "timeout", "crashed", "ok"]
    assert "last words" in outcomes[CONFIGS[DIES]].detail
    assert "illegal memory access" in outcomes[CONFIGS[RAISES]].detail


def test_a_comparison_blames_only_the_config_that_took_it_down(backend):
    outcomes = backend.compare(PROBLEM, 1, "graph", [BF16, CONFIGS[DIES], CONFIGS[SOUND]])
    assert {config: outcome.status for config, outcome in outcomes.items()} == {
        BF16: "ok",
        CONFIGS[DIES]: "crashed",
        CONFIGS[SOUND]: "ok",
    }


def test_a_compiler_that_dies_or_hangs_is_replaced():
    with closing(CompilePool(H100, "faulty_workers:Compiler", timeout_s=2)) as pool:
        results = [pool.submit(PROBLEM, 1, config).result() for config in CONFIGS.values()]
    assert [result and is_lost_compile(result) for result in results] == [True] * 3 + [None]


def test_the_real_compiler_fills_the_cache_and_explains_a_failure(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with closing(CompilePool(H100)) as pool:
        assert pool.submit(PROBLEM, 1, default_fp8(PROBLEM, 1, H100)).result() is None
        assert "takes the parameters" in pool.submit(PROBLEM, 1, CONFIGS[SOUND]).result().detail
    assert list(tmp_path.glob("*/gemv.cubin"))


def test_closing_ends_a_call_in_progress_and_leaves_no_process():
    worker = Worker("faulty_workers:BenchmarkWorker")
    pid = worker.call("pid", timeout_s=60)
    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(worker.call, "time", PROBLEM, 1, "graph", [CONFIGS[HANGS]], 1, timeout_s=600)
        worker.close()
        with pytest.raises(AutotuneError, match="stopped"):
            call.result()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_the_next_call_reaches_the_subprocess_while_it_works(tmp_path):
    started = tmp_path / "started"
    with ThreadPoolExecutor(1) as thread, closing(Worker("faulty_workers:EchoWorker")) as worker:
        first = thread.submit(worker.call, "sees_next_request", started, timeout_s=60)
        await_text(started)
        assert worker.call("echo", CONFIGS[SOUND], timeout_s=60) == CONFIGS[SOUND]
        assert first.result() is True


def test_of_calls_side_by_side_each_gets_its_own_answer_and_only_the_faulty_ones_fail():
    faults = [DIES, RAISES] * 3 + [HANGS] + [SOUND] * 200
    random.Random(0).shuffle(faults)
    configs = [Config.of("tiled", stages=fault, warps=number) for number, fault in enumerate(faults)]
    with ThreadPoolExecutor(6) as threads, closing(Worker("faulty_workers:EchoWorker")) as worker:
        calls = [threads.submit(worker.call, "echo", config, timeout_s=3) for config in configs]
        for fault, config, call in zip(faults, configs, calls, strict=True):
            if fault == SOUND:
                assert call.result() == config
            else:
                with pytest.raises(WorkerLost) as lost:
                    call.result()
                assert lost.value.status == ("timeout" if fault == HANGS else "crashed")


def test_the_gpu_warms_up_once_while_the_first_configs_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("AWAITED", str(tmp_path / "timed"))
    monkeypatch.setattr(local.LocalBackend, "compiler", "faulty_workers:WaitingCompiler")
    with closing(local.LocalBackend("faulty_workers:NotingWorker")) as backend:
        for m in (1, 2):
            assert list(dict(backend.measure(PROBLEM, m, [CONFIGS[SOUND]]))) == [CONFIGS[SOUND]]
    assert (tmp_path / "timed").read_text().split() == ["bf16", "tiled", "tiled"]


def test_no_config_is_timed_before_the_kernels_that_they_share_are_compiled(tmp_path, monkeypatch):
    monkeypatch.setenv("AWAITED", str(tmp_path / "notes"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(3))
    monkeypatch.setattr(local.LocalBackend, "compiler", "faulty_workers:SlowBaselineCompiler")
    with closing(local.LocalBackend("faulty_workers:NotingWorker")) as backend:
        assert list(dict(backend.measure(GatedMlp(256, 512), 1, [CONFIGS[SOUND]]))) == [CONFIGS[SOUND]]
    assert [word for word in (tmp_path / "notes").read_text().split() if word != "bf16"] == [
        "shared",
        "tiled",
    ]


def test_a_search_whose_time_is_up_warms_nothing_up(tmp_path, monkeypatch):
    monkeypatch.setenv("AWAITED", str(tmp_path / "timed"))
    monkeypatch.setattr(local.LocalBackend, "compiler", "faulty_workers:SoundCompiler")
    with closing(local.LocalBackend("faulty_workers:NotingWorker")) as backend:
        assert list(backend.measure(PROBLEM, 1, [CONFIGS[SOUND]], lambda: True)) == []
    assert not (tmp_path / "timed").exists()


def test_the_baseline_is_timed_even_if_its_compile_job_is_lost(monkeypatch):
    monkeypatch.setattr(local.LocalBackend, "compiler", "faulty_workers:DiesOnBaselineCompiler")
    with closing(local.LocalBackend("faulty_workers:BenchmarkWorker")) as backend:
        outcomes = backend.compare(GatedMlp(256, 512), 1, "graph", [BF16, CONFIGS[SOUND]])
    assert [outcome.status for outcome in outcomes.values()] == ["ok", "ok"]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_worker_dies_with_a_killed_parent():
    program = """
from autotune.tuner.worker.process import Worker
from autotune_kernels.config import Config
worker = Worker("faulty_workers:BenchmarkWorker")
print(worker.call("pid", timeout_s=60), flush=True)
worker.call("time", None, 1, "graph", [Config.of("tiled", stages=5)], 1, timeout_s=600)
"""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, env=env) as parent:
        pid = int(parent.stdout.readline())
        assert is_running(pid)
        parent.kill()
    deadline = time.monotonic() + 30
    while is_running(pid):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("ahead", [False, True])
def test_a_worker_that_cannot_start_says_why(ahead):
    with closing(Worker("no_such_module:Thing")) as worker:
        if ahead:
            worker.import_ahead()
        with pytest.raises(AutotuneError, match="No module named 'no_such_module'"):
            worker.call("anything", timeout_s=60)


@pytest.fixture
def compiler_pid(tmp_path, monkeypatch):
    """The file in which the compiler's module leaves its process's id. The GPU's worker waits for it."""
    (tmp_path / "marking.py").write_text(f"""
import os, pathlib
from autotune.tuner.backends.base import Outcome

pathlib.Path({str(tmp_path / "pid")!r}).write_text(str(os.getpid()))

class Compiler:
    def __init__(self, device):
        self.device = device

    def compile(self, problem, m, config):
        return Outcome("compile_error", detail=f"{{os.getpid()}} {{self.device.name}}")
""")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("AWAITED", str(tmp_path / "pid"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(2))
    monkeypatch.setattr(local.LocalBackend, "compiler", "marking:Compiler")
    return tmp_path / "pid"


def test_compilers_start_before_the_gpu_is_known_and_then_compile_for_it(compiler_pid):
    with closing(local.LocalBackend("faulty_workers:WaitingWorker")) as backend:
        early = compiler_pid.read_text()
        ((_, outcome),) = backend.measure(PROBLEM, 1, [CONFIGS[SOUND]])
    assert outcome.detail == f"{early} {H100.name}"


def test_a_compiler_that_is_killed_before_its_first_job_is_replaced(compiler_pid):
    with closing(local.LocalBackend("faulty_workers:WaitingWorker")) as backend:
        pid = int(compiler_pid.read_text())
        assert os.getpriority(os.PRIO_PROCESS, pid) == min(os.nice(0) + 10, 19)
        os.kill(pid, signal.SIGKILL)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        ((_, outcome),) = backend.measure(PROBLEM, 1, [CONFIGS[SOUND]])
    assert outcome.detail == f"{compiler_pid.read_text()} {H100.name}"


def test_a_backend_that_finds_no_gpu_leaves_no_compiler(compiler_pid):
    with pytest.raises(NoGpu):
        local.LocalBackend("faulty_workers:WaitingWorkerWithNoGpu")
    assert not is_running(int(compiler_pid.read_text()))


def test_an_unusable_compile_cache_ends_the_run_and_blames_no_config(db, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with (
        closing(local.LocalBackend("faulty_workers:BenchmarkWorker")) as backend,
        pytest.raises(AutotuneError, match=r"Not a directory.*TRITON_CACHE_DIR"),
    ):
        run_on(backend, db, [1], trials=1)
    assert run_on(FakeBackend(), db, [1], trials=1)[0].statuses == {"ok": 1}


def test_a_budget_decides_among_what_it_has_and_leaves_a_slow_compile(db, monkeypatch):
    monkeypatch.setattr(local.LocalBackend, "compiler", "faulty_workers:Compiler")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(3))
    default = default_fp8(PROBLEM, 1, H100)
    space = [default, next(c for c in search_space(PROBLEM, 1, H100) if c.params.get("stages") == HANGS)]
    with closing(local.LocalBackend("faulty_workers:BenchmarkWorker")) as backend, Store(db) as store:
        backend.space = lambda *_: space
        outcomes = []
        clock = Clock(100, now=lambda: 95 * len(outcomes))
        TaskTuner(backend, TuningHistory(store, backend), clock, outcomes.append).tune(
            TuningTask(PROBLEM, *buckets([1])), 2
        )
        assert [outcome.status for outcome in outcomes] == ["ok"]
        assert {config_of(winner.best) for winner in store.winners()} == {default}
