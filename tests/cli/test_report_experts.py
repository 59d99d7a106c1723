"""`report`, `show` and `doctor` on models with routed experts, in their own recipe, and from a table."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from autotune._resolve.buckets import buckets
from autotune._resolve.records import key_of
from autotune.doctor import kernels
from autotune.models.workload import workload
from autotune.report.winners import winners_report
from autotune_db.records import Pick
from autotune_db.table import write_table
from autotune_kernels.experts_problem import ExpertsProblem
from autotune_kernels.operations.experts import EXPERTS, default_experts
from cli.screen import lines, width
from cli.test_report import Page
from lookup.samples import H100, OLD_TRITON, ship, store, winner

MIXTRAL = ExpertsProblem(8, 2, 4096, 14336)
MODEL = "--model mixtral-8x7b --layout fused"


@pytest.fixture(autouse=True)
def _an_h100(monkeypatch):
    monkeypatch.setattr(kernels, "check_gpu_and_kernels", lambda: (H100, []))


def linear(model="mixtral-8x7b", tp=1, **layer):
    """Each takes 20 us, against BF16's 40."""
    shapes = workload(model, None, tp, "fused").shapes
    return [winner(bucket=bucket, n=s.n, k=s.k, **layer) for s in shapes for bucket in buckets()]


def routed(problem=MIXTRAL, time_us=500.0, **changes):
    """Against BF16's 1000 us."""
    config = default_experts(problem, 16, H100)
    best = Pick(config.kernel, dict(config.params), EXPERTS.kernel_hash(config.kernel), time_us)
    fields = {"key": key_of(problem), "best": best, "baseline_us": 1000.0}
    return [winner(bucket=bucket, **fields, **changes) for bucket in buckets()]


def parts(cli, flags):
    return json.loads(cli(f"report --json {flags}").stdout)["parts"]


def findings(cli, flags, exit_code):
    found = json.loads(cli(f"doctor --json {flags}", exit_code).stdout)["findings"]
    return [(f["level"], f["message"], f["next_step"]) for f in found if "experts" in f["message"]]


def test_fast_attention_is_no_yes_for_a_mixture_of_experts(cli):
    store(*linear())
    said = cli(f"report --out r.html {MODEL}").stdout
    assert "Not known yet: there are times for 3% of the weights." in said
    assert "Routed experts hold 97% of the weights." in Page().text
    assert "Copies that win, at most" in Page().in_charts
    (found,) = parts(cli, MODEL)
    assert {total["speed_up"] for total in found["totals"]} == {None}


@pytest.mark.parametrize(("time_us", "answer"), [(500.0, "Yes."), (960.0, "Not for speed.")])
def test_the_experts_weigh_in_the_verdict_by_their_time(cli, time_us, answer):
    store(*linear(), *routed(time_us=time_us))
    (found,) = parts(cli, MODEL)
    assert found["answer"] == answer
    assert {total["mode"] for total in found["totals"]} == {"graph"}
    assert {(t["time_us"], t["bf16_us"]) for t in found["totals"]} == {(32 * (40 + time_us), 32 * 1080)}
    assert f"take {time_us / (40 + time_us):.0%} of the time" in found["reasons"][-1]
    assert found["memory_bytes"]["bf16"] == 2 * 32 * (8 * 3 * 4096 * 14336 + 10240 * 4096)


def test_eager_calls_count_the_experts_graph_winners_once(cli):
    store(*linear(), *linear(mode="eager", time_us=30.0), *routed())
    (found,) = parts(cli, f"{MODEL} --out r.html")
    assert found["answer"] == "Yes."
    assert {t["time_us"] for t in found["totals"] if t["mode"] == "eager"} == {32 * (60 + 500)}
    assert {b["timed_in"] for b in found["layers"][-1]["buckets"]} == {"graph"}
    assert "The experts count at their times in a CUDA graph" in found["reasons"][1]
    assert Page().text.count("1000.0") == len(routed())  # BF16's time, in the list of winners
    assert "Eager calls use the same winners." in lines(cli(f"show {MODEL}").stdout)
    assert findings(cli, MODEL, 0) == [("ok", f"{H100.name}, rowwise, experts: 14 winners for 1 shape", None)]


def test_attention_that_is_shipped_for_another_model_adds_no_recipe(cli):
    ship(*linear())
    ship(*linear(recipe="tensorwise"))
    assert [found["recipe"] for found in parts(cli, f"{MODEL} --gpu h100")] == ["rowwise"]


def test_the_page_has_the_experts_winners_and_no_floor_for_them(cli):
    store(*routed())
    cli("report --out r.html --experts 8x2x4096x14336")
    for words in ("the routed experts together run at 2.00", "experts_tiled", "Experts have no floor"):
        assert words in Page().text


def test_a_precise_runs_experts_belong_to_it_and_imply_no_other_run(cli):
    store(*linear(precise=True), *routed())
    for flags in (MODEL, f"{MODEL} --precise"):
        assert [(found["precise"], found["answer"]) for found in parts(cli, flags)] == [(True, "Yes.")]
    assert [level for level, *_ in findings(cli, MODEL, 0)] == ["ok"]


def test_recorded_calls_of_experts_and_of_linear_layers_are_totalled_apart():
    traffic = {(4096, 4096): {16: 5}, (8, 2, 4096, 14336, 1): {16: 7}, (4, 2, 64, 64, 1): {16: 2}}
    shown = lines(winners_report([*linear(), *routed(time_us=250.0)], traffic=traffic))
    assert {"graph 2.00x (5 of 5 calls tuned)", "graph 4.00x (7 of 9 calls tuned)"} <= set(shown)


def test_experts_that_a_recipe_cannot_run_still_count_as_weights(cli):
    store(*linear(recipe="tensorwise"))
    (found,) = parts(cli, MODEL)
    assert found["answer"] == "Not known yet: there are times for 3% of the weights."
    assert found["caveats"][0]["label"] == "Experts left out"
    assert "Routed experts are left out" in found["notes"][-1]
    assert [level for level, *_ in findings(cli, MODEL, 0)] == ["note"]


def test_where_ranks_hold_unequal_numbers_of_experts_the_fullest_is_reported(cli):
    store(*linear(), *routed(replace(MIXTRAL, experts=3, ep=3)))
    (found,) = parts(cli, f"{MODEL} --ep 3")
    assert (found["answer"], found["layers"][-1]["key"]["experts"]) == ("Yes.", 3)


def test_a_checkpoint_is_reported_in_its_own_recipe_and_an_untuned_layer_has_no_figure(cli):
    flags = "--model deepseek-v3 --gpu h100"
    ship(*linear("deepseek-v3"))
    assert "the checkpoint's, which is blockwise" in cli(f"report {flags}", exit_code=1).stderr
    ship(*linear("deepseek-v3", recipe="blockwise", precise=True)[:14])
    assert [found["recipe"] for found in parts(cli, f"{flags} --out r.html")] == ["blockwise"]
    assert "1.00" not in Page().text + cli(f"report {flags}").stdout
    (asked,) = parts(cli, f"{flags} --recipe rowwise")
    assert asked["caveats"][0]["text"] == "The checkpoint is blockwise, and these times are for rowwise."
    store(*linear("deepseek-v3")[:1])
    assert [found["recipe"] for found in parts(cli, flags)] == ["blockwise", "rowwise"]


def test_show_says_what_its_mean_leaves_out(cli):
    store(*linear("deepseek-v3")[:14])
    shown = cli("show --model deepseek-v3 --layout fused").stdout
    assert "It covers only 1 of the 8 shapes of linear layers." in lines(shown)
    assert "It leaves out the routed experts, which hold 654 billion weights." in lines(shown)
    assert "It is not for the checkpoint's recipe, which is blockwise." in lines(shown)
    assert "No winner here is for the routed experts 256x8x7168x2048." in lines(shown)
    assert width(shown) <= 80


def test_show_and_export_select_a_models_experts_and_json_lists_them_only_if_asked(cli):
    store(*linear(), *routed(), *routed(replace(MIXTRAL, width=7168)), *routed(replace(MIXTRAL, ep=2)))

    def listed(flags):
        return len(json.loads(cli(f"show --json {flags}").stdout)) // 14

    assert (listed(MODEL), listed(f"{MODEL} --operations"), listed("--experts 8x2x4096x7168")) == (2, 3, 1)
    assert "--operations for 14 more winners" in cli(f"show --json {MODEL}").stderr
    assert "8x2x4096x7168" in lines(cli("show --model mixtral-8x7b --tp 2").stdout)
    cli(f"export --out t.json {MODEL}")
    assert listed("--db t.json --operations") == 3


def test_doctor_gives_the_command_that_tunes_the_experts(cli):
    store(*linear())
    title = f"{H100.name}, rowwise, experts"
    untuned = f"{title}: untuned: experts (8x2x4096x14336)"
    assert findings(cli, MODEL, 1) == [("problem", untuned, f"autotune run {MODEL}")]
    store(*routed())
    assert findings(cli, MODEL, 0) == [("ok", f"{title}: 14 winners for 1 shape", None)]
    store(*routed(replace(MIXTRAL, experts=4, ep=2, recipe="blockwise"), provenance=OLD_TRITON))
    level, message, step = findings(cli, "", 1)[-1]
    assert (level, step) == ("problem", "autotune run --experts 4x2x4096x14336 --ep 2 --recipe blockwise")
    assert "14 winners stale" in message


@pytest.mark.parametrize("gpu", ["NVIDIA H100 PCIe", "NVIDIA H100 NVL", "L40S", "B200"])
def test_a_well_known_gpu_with_no_winners_gets_no_other_gpus_times(cli, gpu):
    ship(*linear())
    flags, why = f'{MODEL} --gpu "{gpu}"', f"nothing is tuned or shipped for {gpu}"
    assert why in cli(f"report {flags}", exit_code=1).stderr
    assert json.loads(cli(f"show --json {flags}").stdout) == []
    assert findings(cli, flags, 1)[0][2] == f"on that GPU: autotune run {MODEL}"


def test_a_gpu_without_fp8_is_told_so(cli):
    assert "A100 has no FP8 support" in cli(f"report {MODEL} --gpu A100", exit_code=1).stderr


@pytest.mark.parametrize("command", ["show", "show --json --operations", "report", "report --json"])
def test_a_table_reads_as_its_database_does(cli, command):
    store(*linear(), *routed(), path=Path("w.db"))
    cli("export --db w.db --out t.json")
    assert cli(f"{command} {MODEL} --db t.json").stdout == cli(f"{command} {MODEL} --db w.db").stdout


def test_impossible_values_in_a_table_are_flagged_and_stop_no_command(cli, monkeypatch):
    write_table(Path("t.json"), [winner(), winner(1e308, (1, 1)), winner(n=2**31 - 1, k=2**31 - 1)])
    assert "no kernel takes" in cli("show --db t.json").stderr
    assert "too large to be real" in cli("report --db t.json --json --out r.html").stderr
    monkeypatch.setenv("AUTOTUNE_TABLE", "t.json")
    assert "no kernel takes" in cli("doctor", exit_code=1).stdout


def test_experts_that_only_the_engine_can_run_are_no_part_of_the_verdict(cli):
    Path("config.json").write_text(json.dumps({"model_type": "llama4_text", "num_hidden_layers": 4}))
    [experts] = workload("config.json").experts
    store(*linear("config.json"), *routed(experts.problem("rowwise")))
    text = " ".join(cli("report --model config.json --layout fused").output.split())
    assert "Experts left out" in text and "--engine" in text and "routed experts together" not in text
