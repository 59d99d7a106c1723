"""Every command, on a database that holds a gated MLP and layers with quantized input."""

import json
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path

import pytest

import autotune
from autotune._lookup import lookup_problem
from autotune._resolve.records import ShippedWinner
from autotune.doctor import kernels
from autotune.report.winners import winners_report
from autotune.tuner.backends import local
from autotune.tuner.backends.base import OUT_OF_MEMORY
from autotune_db.location import database_location
from autotune_db.reader import read_winners
from autotune_db.records import slot
from autotune_kernels.families.gated import GATED
from autotune_kernels.operations.gated_mlp import GatedMlp
from autotune_kernels.operations.quantized_input import QuantizedInput
from cli.screen import lines, width
from fake_backend import FakeBackend, plain_cost
from lookup.samples import H100, store
from tuner.test_fusions import traffic

LAYERS = "--shapes 2048x512,512x1024"
RUN = f"run {LAYERS} --m 16 --trials 9"
OTHERS = ["gated-mlp", "quantized-input", "quantized-input"]


def cost(config, m, mode, fused_us=8.0):
    return fused_us if config.kernel in GATED else plain_cost(config, m, mode)


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    backend = FakeBackend(cost, triton=version("triton"))
    monkeypatch.setattr("autotune.tuner.tune.open_backends", lambda *options: nullcontext([backend]))
    monkeypatch.setattr(local, "LocalBackend", lambda: backend)
    return backend


@pytest.fixture
def tuned(cli):
    return json.loads(cli(f"{RUN} --json").stdout)


def operations(entries):
    return sorted(entry["operation"] for entry in entries)


def widths(entries):
    return sorted(entry["layer"]["n"] for entry in entries)


def test_the_lists_of_the_first_release_hold_only_layers(cli, tuned):
    cli("export --out table.json")
    for document in (tuned, json.loads(Path("table.json").read_text())):
        assert widths(document["winners"]) == [512, 512, 2048, 2048]
        assert operations(document["operation_winners"]) == OTHERS
    assert widths(json.loads(cli("show --json").stdout)) == widths(tuned["winners"])
    shown = json.loads(cli("show --json --operations").stdout)
    assert (widths(shown[:4]), operations(shown[4:])) == (widths(tuned["winners"]), OTHERS)


def test_run_and_show_give_each_a_section_within_80_columns(cli):
    for shown in (cli(RUN).stdout, cli(f"show {LAYERS}").stdout):
        expected = [
            f"{H100.name} (132 SMs), rowwise: measured",
            "2048x512",
            "512x1024",
            f"{H100.name} (132 SMs), rowwise, gated MLP: measured",
            "hidden 512, width 1024",
            "graph 2.50x (FP8 wins 1 of 1 bucket)",
            f"{H100.name} (132 SMs), rowwise, quantized input: measured",
            "2048x512",
            "512x1024",
        ]
        assert [line for line in lines(shown) if line in expected] == expected
        assert shown.index("Choice is bf16") < shown.index("A gated MLP is") < shown.index("With quantized")
    assert width(shown) <= 80
    assert "gated MLP" not in cli("show --shapes 2048x512").stdout


def test_a_long_heading_is_broken(cli):
    cli(f"{RUN} --recipe blockwise")
    assert width(winners_report([ShippedWinner(**vars(w)) for w in read_winners(database_location())])) <= 80


def test_a_fusions_traffic_total_counts_only_its_own_calls(cli):
    rows = (2048, 512, 16, 10), (512, 1024, 16, 10), (64, 64, 16, 5)
    Path("traffic.json").write_text(json.dumps(traffic(*rows)))
    totals = [
        line for line in lines(cli("run --traffic traffic.json --trials 9").stdout) if "calls t" in line
    ]
    assert [line.split("(")[1] for line in totals] == [f"{n} of {n} calls tuned)" for n in (25, 25, 10, 20)]


def test_a_skipped_bucket_says_which_operation_it_is_of(cli, gpu):
    measure = gpu.measure

    def measure_or_fail(problem, m, configs, stop):
        is_full = problem == QuantizedInput(512, 1024)
        return [(config, OUT_OF_MEMORY) for config in configs] if is_full else measure(problem, m, configs)

    gpu.measure = measure_or_fail
    (skipped,) = json.loads(cli(f"{RUN} --json").stdout)["skipped"]
    assert skipped.startswith("512x1024 at M=9-16 (rowwise, quantized input): ")


def test_they_are_exported_imported_and_served(cli, tuned, monkeypatch):
    assert "upgrade servers first" in cli("export --out table.json").stderr
    assert cli("import table.json --db copy.db").stderr == ""
    ours, copied = (sorted(read_winners(path), key=slot) for path in (database_location(), Path("copy.db")))
    assert (copied, len(copied)) == (ours, 7)
    assert "no winner is for vLLM's kernel" in cli("export --out tables --format vllm", exit_code=1).stderr

    database_location().unlink()
    monkeypatch.setenv("AUTOTUNE_TABLE", "table.json")
    autotune.reload()
    assert lookup_problem(16, GatedMlp(512, 1024), gpu="h100").kernel in GATED
    assert lookup_problem(16, QuantizedInput(2048, 512), gpu="h100").source == "tuned"


def test_verify_lists_them_apart_fails_on_them_and_mends_them(cli, tuned, gpu):
    gpu.cost = lambda *call: cost(*call, fused_us=18.0)
    printed = json.loads(cli("verify --json", exit_code=1).stdout)
    assert widths(f["winner"] for f in printed["findings"] if f["result"] == "holds") == [
        512,
        512,
        2048,
        2048,
    ]
    gated, *rest = printed["operation_findings"]
    assert (gated["result"], gated["best_us"], gated["baseline_us"]) == ("regressed", 18.0, 20.0)
    assert [finding["result"] for finding in rest] == ["holds"] * 2
    assert "hidden 512, width 1024 at M=9-16 (rowwise, gated MLP, graph)" in cli("verify --retune").stdout
    assert "7 winners: 7 as stored." in cli("verify").stdout
    assert "9-16 separate" in " ".join(cli("show").stdout.split())


def with_and_without_them(cli, line, exit_code=0):
    with_them, winners = cli(line, exit_code).stdout, read_winners(database_location())
    database_location().unlink()
    store(*(winner for winner in winners if winner.key.layer))
    return json.loads(with_them), json.loads(cli(line, exit_code).stdout)


def test_a_layers_lookup_answers_as_it_would_without_them(cli, tuned):
    with_them, without = with_and_without_them(cli, "lookup 16 512 1024 --gpu h100 --json")
    assert with_them == without


def test_the_report_names_them_and_adds_none_of_their_times(cli, tuned):
    (with_them,), (without,) = (d["parts"] for d in with_and_without_them(cli, f"report --json {LAYERS}"))
    assert "3 tuned fusions" in with_them["caveats"].pop()["text"]
    assert with_them == without


def test_doctor_counts_them_apart_and_their_absence_is_no_problem(cli, tuned, monkeypatch):
    monkeypatch.setattr(kernels, "check_gpu_and_kernels", lambda: (H100, []))
    with_them, without = with_and_without_them(cli, f"doctor --json {LAYERS}", exit_code=1)
    assert with_them["problems"] == without["problems"] == 1  # the layers are tuned at one M only
    assert "rowwise, gated MLP: 1 winner for 1 shape" in str(with_them)
    assert "rowwise, gated MLP: no winner for hidden 512, width 1024" in str(without)


def test_a_table_for_older_releases_leaves_them_out(cli, tuned):
    cli("export --out all.json")
    assert "version 2" not in cli("export --out linear.json --linear-only").stderr
    whole, linear = (json.loads(Path(name).read_text()) for name in ("all.json", "linear.json"))
    assert (linear["version"], linear["winners"]) == (1, whole["winners"])
    assert "operation_winners" not in linear
