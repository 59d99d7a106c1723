"""`autotune doctor`, with stand-ins in its subprocesses."""

import json
import os
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from autotune import AutotuneWarning
from autotune._resolve.buckets import buckets
from autotune.doctor import kernels
from autotune_db.records import Pick
from autotune_db.table import write_table
from autotune_kernels.families.gated import GATED
from autotune_kernels.registry import BUILT_IN, EXPERT_FAMILIES
from lookup.samples import H100, H200, OLD_TRITON, REPLAYED, store, winner

LAYER = "--shapes 4096x14336"
EVERY_FAMILY = [*BUILT_IN, *GATED, *EXPERT_FAMILIES]


@pytest.fixture
def workers(monkeypatch):
    monkeypatch.setattr(kernels, "COMPILER", "doctor_workers:Compiler")
    monkeypatch.setattr(kernels, "BENCHMARK_WORKER", "doctor_workers:BenchmarkWorker")


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(kernels, "check_gpu_and_kernels", lambda: (H100, []))


@pytest.fixture
def doctor(cli):
    """The findings as lines, having checked that the exit code and the next steps go with the problems."""

    def run(flags="", problems=0):
        result = json.loads(cli(f"doctor --json {flags}", exit_code=int(problems > 0)).stdout)
        steps = [f["next_step"] for f in result["findings"] if f["level"] == "problem"]
        assert result["problems"] == len(steps) == problems
        assert all(steps)
        return "\n".join(f"{f['level']}: {f['message']} -> {f['next_step']}" for f in result["findings"])

    return run


def test_with_no_gpu_it_compiles_every_family_and_creates_nothing(cli, workers, tmp_path):
    text = cli("doctor").stdout
    assert "no CUDA GPU" in text
    assert all(f" {name} compiles for an H100; not run" in text for name in EVERY_FAMILY)
    assert text.endswith("No problems found.\n")
    assert not [*tmp_path.iterdir(), *Path(os.environ["XDG_DATA_HOME"]).iterdir()]


def test_a_crash_and_a_wrong_result_are_findings_and_the_rest_is_still_tried(doctor, workers, monkeypatch):
    for name, value in {"FAKE_GPU": "h100", "FAKE_CRASH": "swapped", "FAKE_WRONG": "tiled"}.items():
        monkeypatch.setenv(name, value)
    found = doctor(problems=2)
    assert "swapped does not compile: the process died" in found
    assert "tiled compiles, but fails when it runs: wrong: off by 9%" in found
    assert found.count("gives the right result") == len(EVERY_FAMILY) - 2


@pytest.mark.parametrize(
    ("gpu", "problems", "words"),
    [
        ("l40s", 0, "hopper_precise is not for this GPU"),
        ("a100", 0, "has no FP8 support"),
        ("broken", 1, "libcudart.so is missing"),
    ],
)
def test_other_machines(doctor, workers, monkeypatch, gpu, problems, words):
    monkeypatch.setenv("FAKE_GPU", gpu)
    assert words in doctor(problems=problems)


def test_a_gpu_that_torch_cannot_use_is_a_problem(doctor, workers, monkeypatch):
    monkeypatch.setattr(kernels, "visible_devices", lambda: (H100,))
    assert "but torch cannot use it" in doctor(problems=1)


def test_the_example_is_listed_and_compiled_with_no_gpu(doctor, workers, example):
    found = doctor()
    assert "ok: example is registered by own-kernel 0.1.0" in found
    assert "ok: example compiles for an H100; not run" in found


@pytest.mark.parametrize(("gpu", "platform"), [("h100", "linux"), ("a100", "linux"), ("", "darwin")])
def test_other_packages_families_are_listed_anywhere(
    doctor, workers, site, monkeypatch, recwarn, gpu, platform
):
    site.install("fine", distribution="good")
    site.install(spec="import no_such_library")
    monkeypatch.setenv("FAKE_GPU", gpu)
    monkeypatch.setattr(kernels, "sys", SimpleNamespace(platform=platform))
    found = doctor(problems=1)
    assert "ok: fine is registered by good 1.2" in found
    assert "problem: other from their-kernels 1.2 is broken: ModuleNotFoundError" in found
    assert "pip uninstall their-kernels" in found
    assert not [warning for warning in recwarn if warning.category is AutotuneWarning]


def test_another_packages_kernel_that_fails_is_one_problem_of_that_package(
    doctor, workers, site, monkeypatch
):
    site.install(kernel="import no_such_library")
    site.install("crashing", distribution="more-kernels")
    monkeypatch.setenv("FAKE_CRASH", "crashing")
    found = doctor(problems=2)
    assert "its plan their_kernels.kernel:Plan does not import" in found
    assert "crashing does not compile" in found
    assert "pip uninstall more-kernels" in found


def test_a_missing_or_damaged_database_is_one_problem_and_is_left_alone(doctor, h100):
    Path("bad.db").write_text("not a database")
    assert "damaged" in doctor(f"--db bad.db {LAYER}", problems=1)
    assert "typo.db does not exist" in doctor("--db new/typo.db", problems=1)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"bad.db": "not a database"}


def test_tuned_stale_and_missing_each_get_their_command(doctor, h100):
    assert f"untuned: 4096x14336 -> autotune run {LAYER}" in doctor(LAYER, problems=1)
    store(*(winner(bucket=bucket, provenance=REPLAYED) for bucket in buckets()), winner(device=H200))
    found = doctor(LAYER)
    assert "14 winners replayed" in found
    assert "NVIDIA H200 do not serve this GPU" in found
    store(winner(recipe="tensorwise", provenance=OLD_TRITON))
    found = doctor(LAYER, problems=2)
    assert "1 winner stale" in found
    assert f"at M = 1-8, 17+ -> autotune run {LAYER} --recipe tensorwise" in found


def test_a_stopped_runs_gaps_are_noted_with_no_layers_named(doctor, h100):
    store(winner(), *(winner(bucket=bucket, n=512) for bucket in buckets()))
    assert f"untuned: 4096x14336 at M = 1-8, 17+ -> autotune run {LAYER}" in doctor()


def test_the_step_for_a_stale_bucket_that_m_made_names_it_again(doctor, h100):
    store(winner(bucket=(513, 768), provenance=OLD_TRITON))
    assert f"has changed -> autotune run {LAYER}\n" in doctor(problems=1)
    store(winner(bucket=(65, 100), provenance=OLD_TRITON))
    assert f"has changed -> autotune run {LAYER} --m 100,128,1024\n" in doctor(problems=1)


def test_a_checkpoints_own_recipe_is_checked_whatever_else_is_tuned(doctor, h100):
    store(winner(n=7168, k=16384))
    found = doctor("--model deepseek-v3", problems=4).splitlines()
    first, second = (line for line in found if "untuned" in line and ", experts:" not in line)
    assert first.endswith("--model deepseek-v3 --recipe rowwise")
    assert second.endswith("--model deepseek-v3 --recipe blockwise")


def test_a_table_counts_and_a_shapes_file_asks_only_for_its_m(doctor, h100, monkeypatch):
    write_table(Path("t.json"), [winner()])
    Path("shapes.csv").write_text("n,k,m\n4096,14336,16\n")
    monkeypatch.setenv("AUTOTUNE_TABLE", "t.json")
    assert "1 winner for 1 shape" in doctor("--shapes shapes.csv")


def test_a_winner_that_cannot_run_is_a_problem(doctor, h100):
    store(winner(best=Pick("future", {}, "0" * 16, 8.0)))
    found = doctor(problems=1)
    assert "1 winner that this release cannot run" in found
    assert f"wrote them, or: autotune run {LAYER}" in found


def test_a_stale_table_must_be_exported_again(doctor, h100, monkeypatch):
    write_table(Path("t.json"), [winner(provenance=OLD_TRITON)])
    monkeypatch.setenv("AUTOTUNE_TABLE", "t.json")
    assert f"-> unset AUTOTUNE_TABLE, or export it again after: autotune run {LAYER}" in doctor(problems=1)


def test_settings(doctor, h100, monkeypatch):
    for name in ("AUTOTUNE_DISABLE", "AUTOTUNE_STRICT", "AUTOTUNE_TABEL"):
        monkeypatch.setenv(name, "1")
    found = doctor()
    assert "every choice is BF16" in found
    assert "did you mean AUTOTUNE_TABLE?" in found


@pytest.mark.parametrize("scheme", ["postgresql://", "mysql://", ""])
def test_no_password_is_printed(cli, h100, monkeypatch, scheme):
    write_table(Path("t.json"), [winner()])
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        url = f"{scheme}ann:hunter2@127.0.0.1:{refusing.getsockname()[1]}/tuning"
        monkeypatch.setenv("AUTOTUNE_TABLE", "t.json")
        output = cli(f"doctor --db {url} {LAYER}", exit_code=1).output
        assert f"autotune run {LAYER} --db URL" in output
        for name in ("AUTOTUNE_DB", "AUTOTUNE_TABLE", "AUTOTUNE_URL", "AUTOTUNE_STRICT"):
            monkeypatch.setenv(name, url)
        output += cli("doctor", exit_code=1).output + cli("doctor --json", exit_code=1).output
    assert "hunter2" not in output


def test_a_family_for_other_shapes_is_not_blamed_on_the_gpu(doctor, workers, site):
    site.install(change="def why_illegal(self, p, problem, device): return 'only N=7168'")
    assert "note: other was not tried: it refuses the 2048x2048 trial layer (only N=7168)" in doctor()
