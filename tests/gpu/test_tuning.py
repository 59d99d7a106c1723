"""The tuner and `bench` on a real GPU."""

import json
import os
from contextlib import closing

import pytest
import torch
from click.testing import CliRunner

import autotune
from autotune._lookup import lookup_problem
from autotune.cli.main import main
from autotune.runtime import dense_harness
from autotune.tuner import scheduling
from autotune.tuner.backends.local import LocalBackend
from autotune.tuner.tune import run_jobs
from autotune.tuner.worker.benchmark import BenchmarkWorker
from autotune_kernels import reference
from autotune_kernels.config import BF16
from autotune_kernels.operations.dense_check import Expected, random_rows
from autotune_kernels.problem import Problem
from rig import needs_gpu, runnable
from toy_operation import Gate
from tuner.ray_cluster import local_cluster

pytestmark = needs_gpu


def test_a_run_stores_winners_that_lookup_and_bench_then_use():
    summary = autotune.tune(shapes=[(2048, 4096)], m=[16], trials=4, progress=False)
    assert (summary.tuned, summary.measured, summary.failures) == (1, 4, {})
    assert {autotune.lookup(16, 2048, 4096, mode=mode).source for mode in ("graph", "eager")} == {"tuned"}
    result = CliRunner().invoke(main, ["bench", "--shapes", "2048x4096", "--m", "16", "--json"])
    [cell] = json.loads(result.stdout)["cells"]
    assert cell["choice"]["source"] == "tuned"
    assert min(cell["time_us"], cell["rivals_us"]["bf16"], cell["rivals_us"]["scaled_mm"]) > 0


def test_a_ray_worker_measures_on_its_gpu(tmp_path):
    pytest.importorskip("ray")
    with local_cluster(tmp_path, gpus=1) as address:
        summary = autotune.tune(shapes=[(2048, 4096)], m=[16], trials=4, ray=address, progress=False)
    assert (summary.tuned, summary.measured, summary.failures) == (1, 4, {})
    assert autotune.lookup(16, 2048, 4096).source == "tuned"


@pytest.mark.filterwarnings("ignore::autotune.AutotuneWarning")
def test_recorded_traffic_is_tuned(tmp_path):
    layer = torch.nn.Linear(4096, 2048, bias=False, device="cuda", dtype=torch.bfloat16)
    with autotune.record(tmp_path / "traffic.json"):
        layer(layer.weight[:16])
    summary = autotune.tune(traffic=tmp_path / "traffic.json", trials=4, progress=False)
    assert (summary.tuned, summary.measured, summary.failures) == (1, 4, {})
    assert autotune.lookup(16, 2048, 4096).source == "tuned"


@pytest.mark.parametrize("mode", ["graph", "eager"])
def test_a_wrong_output_gets_no_time(mode, monkeypatch):
    problem = Problem(512, 1024)
    sound, broken = runnable(problem)["swapped"], runnable(problem)["tiled"]
    runner_for = dense_harness.runner_for

    def with_a_bad_row(configs, *rest):
        def run(*operands):
            y = runner_for(configs, *rest)(*operands)
            y[-1] *= 1.1 if configs == (broken,) else 1
            return y

        return run

    monkeypatch.setattr(dense_harness, "runner_for", with_a_bad_row)
    with torch.cuda.stream(torch.cuda.current_stream()):
        outcomes = BenchmarkWorker(1).time(problem, 300, mode, [BF16, sound, broken], 3)
    assert [outcomes[config].status for config in (BF16, sound, broken)] == ["ok", "ok", "wrong"]
    assert outcomes[broken].time_us is None


@pytest.mark.parametrize("k", [352, 27648])
def test_the_reference_adds_under_a_thousandth_to_the_error(k):
    x, weight = random_rows(256, k, 1.0), reference.quantize_weight(random_rows(512, k, 0.02), "rowwise")
    expected = Expected(x, weight, Problem(512, k), "token")
    expected._tolerance = 0.001
    assert expected.fault_in(reference.linear(x, weight, None, k, "token")) is None


def test_an_illegal_access_costs_one_config():
    problem = Problem(512, 1024)
    sound, broken = runnable(problem)["swapped"], runnable(problem)["tiled"]
    with closing(LocalBackend("gpu.stray_worker:StrayWorker")) as backend:
        outcomes = backend.compare(problem, 16, "graph", [BF16, broken, sound])
    assert [outcomes[config].status for config in (BF16, broken, sound)] == ["ok", "crashed", "ok"]
    assert "illegal" in outcomes[broken].detail


@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="other tests' processes come and go")
def test_a_second_process_on_the_gpu_is_seen():
    with closing(LocalBackend()) as first:
        before = first.other_processes()
        with closing(LocalBackend(gpu="0")):
            assert first.other_processes() == before + 1


def test_verify_times_what_a_run_stored():
    autotune.tune(shapes=[(2048, 4096)], m=[16], trials=4, gpus=[0], progress=False)
    result = CliRunner().invoke(main, ["verify", "--tolerance", "1000", "--json"])
    findings = json.loads(result.stdout)["findings"]
    assert len(findings) == 2
    assert all(finding["fp8_us"] > 0 and finding["bf16_us"] > 0 for finding in findings)


def test_an_operation_from_another_module_is_tuned():
    problem = Gate(4096, "relu")
    summary = run_jobs(scheduling.by_problem(scheduling.problem_weights(problem, 1, [256]), 4))
    assert (summary.tuned, summary.failures) == (1, {})
    choice = lookup_problem(256, problem, fallback=False)
    assert (choice.kernel, choice.source) == ("fused", "tuned")
