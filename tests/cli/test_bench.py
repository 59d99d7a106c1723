"""What `bench` makes of the times. The times are a stand-in's, and the choices are lookup's own."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

import autotune
from autotune.benchmark.results import BenchmarkRow
from cli.screen import lines, width
from lookup import fake_nvml
from lookup.samples import H100, K, N, pick, store, winner

BENCH = f"bench --shapes {N}x{K} --m 1,16"
# Ours take 10 us.
BASELINES_US = {
    1: {"bf16": 10.0, "scaled_mm": 20.0, "vllm": 8.0, "deepgemm": None},
    16: {"bf16": 40.0, "scaled_mm": 18.0, "vllm": None, "deepgemm": None},
}


@pytest.fixture
def compare(monkeypatch):
    def rows(shapes, ms, **keywords):
        for shape in shapes:
            for m in ms:
                choice = autotune.lookup(m, shape.n, shape.k, **keywords)
                baselines_us = BASELINES_US.get(m, {"bf16": 5.0, "scaled_mm": None})
                yield BenchmarkRow(shape.name, shape.n, shape.k, m, choice, 10.0, baselines_us)

    compare = Mock(side_effect=rows)
    monkeypatch.setitem(sys.modules, "autotune.benchmark.compare", SimpleNamespace(compare_installed=compare))
    fake_nvml.install(monkeypatch, fake_nvml.card(H100))
    store(winner(bucket=(1, 1), beats_baseline=False), winner())
    return compare


def test_a_row_for_each_cell_then_the_scores(cli, compare):
    shown = cli(BENCH).stdout
    assert [line for line in lines(shown) if line and not line.startswith("Under")] == [
        "NxK M Choice Time us bf16 scaled_mm vllm deepgemm",
        f"{N}x{K} 1 bf16 10.0 1.00x 2.00x 0.80x -",
        f"{N}x{K} 16 {pick().kernel} 10.0 4.00x 1.80x - -",
        "Against Cells Geometric mean Worst Worst cell",
        f"bf16 2 2.00x 1.00x {N}x{K} at M=1",
        f"scaled_mm 2 1.90x 1.80x {N}x{K} at M=16",
        f"vllm 1 0.80x 0.80x {N}x{K} at M=1",
        f"best FP8 baseline 2 1.20x 0.80x {N}x{K} at M=1",
        "Our own kernels are the choice in 1 of 2 cells (50%).",
    ]
    assert width(shown) <= 80


def test_json_has_the_cells_and_the_scores(cli, compare):
    printed = json.loads(cli(f"{BENCH} --json").stdout)
    assert [cell["rivals_us"] for cell in printed["cells"]] == list(BASELINES_US.values())
    assert [cell["choice"]["precision"] for cell in printed["cells"]] == ["bf16", "fp8"]
    worst = {"n": N, "k": K, "m": 1, "speed_up": 0.8}
    assert printed["against"]["best_fp8"] == {
        "cells": 2,
        "geometric_mean": pytest.approx(1.2),
        "worst": worst,
    }
    assert (printed["gpu"], printed["own_kernel_cells"]) == (H100.name, 1)


def test_an_untuned_choice_is_marked_and_no_fp8_baseline_means_no_score_for_one(cli, compare):
    shown = cli("bench --shapes 64x64 --m 64").stdout
    assert "64x64 64 bf16* 10.0 0.50x -" in lines(shown)
    assert "* marks" in shown
    assert "best FP8" not in shown


def test_the_choices_come_from_the_named_database(cli, compare):
    store(winner(7.0), path=Path("other.db"))
    cells = json.loads(cli(f"{BENCH} --db other.db --json").stdout)["cells"]
    assert [cell["choice"]["time_us"] for cell in cells] == [None, 7.0]


def test_each_flag_reaches_the_comparison(cli, compare):
    cli("bench --model llama-8b --tp 4 --layout fused --recipe rowwise --precise --mode eager")
    shapes, ms = compare.call_args.args
    assert (1536, 4096) in [(shape.n, shape.k) for shape in shapes]
    assert ms == (1, 16, 64, 128, 256, 512, 1024, 4096)
    assert compare.call_args.kwargs == {
        "recipe": "rowwise",
        "precise": True,
        "static": False,
        "mode": "eager",
    }


def test_a_static_scale_reaches_the_comparison_and_blockwise_is_called_precise(cli, compare):
    cli(f"{BENCH} --recipe tensorwise --static")
    assert (compare.call_args.kwargs["recipe"], compare.call_args.kwargs["static"]) == ("tensorwise", True)
    assert json.loads(cli(f"{BENCH} --recipe blockwise --json").stdout)["precise"]


def test_with_no_gpu_it_says_so_in_a_line(cli):
    (line,) = cli(BENCH, exit_code=1).output.splitlines()
    assert "no GPU" in line
