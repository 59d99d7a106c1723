"""Tuning what a model really ran."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import autotune
from autotune._resolve.buckets import MAX_M
from autotune.report.winners import winners_report
from autotune.tuner import scheduling
from autotune.tuner.backends import opening
from autotune_kernels.config import BF16
from fake_backend import PROBLEM, FakeBackend


@pytest.fixture
def tune(tmp_path, monkeypatch, db):
    def tune(calls, backend, **options):
        rows = [{"n": PROBLEM.n, "k": PROBLEM.k, "m": m, "calls": count} for m, count in calls.items()]
        path = tmp_path / "traffic.json"
        path.write_text(json.dumps({"format": "fp8-autotune-traffic", "version": 1, "shapes": rows}))
        monkeypatch.setattr(opening, "LocalBackend", lambda: backend)
        return autotune.tune(traffic=path, progress=False, **options)

    return tune


@pytest.mark.parametrize(("calls", "order"), [(30, [64, 2095, 4096]), (1, [2095, 64, 4096])])
def test_every_m_is_covered_and_the_heaviest_goes_first(tune, calls, order):
    backend = FakeBackend()
    backend.concurrency = 1
    tune({64: calls, 2095: 1}, backend, trials=3)
    assert list(dict.fromkeys(m for _, m, _ in backend.measured)) == order
    sources = [autotune.lookup(m, PROBLEM.n, PROBLEM.k, gpu="h100").source for m in (64, 2095, 3000, 65)]
    assert sources == ["tuned"] * 3 + ["default"]


def test_the_summary_is_weighted_by_calls(tune):
    def cost(config, m, mode):
        return (20.0 if config == BF16 else 10.0) if m <= 64 else 100.0

    summary = tune({64: 30, 2095: 1}, FakeBackend(cost), trials=3)
    report = winners_report(summary._winners, traffic=summary._traffic)
    assert f"graph {(30 * 20 + 100) / (30 * 10 + 100):.2f}x (31 of 31 calls tuned)" in report


@pytest.mark.parametrize("other", [{"model": "llama-8b"}, {"m": [1]}, {"tp": 2}, {"layout": "fused"}])
def test_traffic_stands_alone(tune, other):
    with pytest.raises(autotune.InputError, match="its own shapes"):
        tune({1: 1}, FakeBackend(), **other)


@settings(derandomize=True, max_examples=100)
@given(st.dictionaries(st.integers(1, 300) | st.integers(1, MAX_M), st.integers(1, 1000), min_size=1))
def test_any_traffic_is_covered_by_few_buckets(calls):
    weights = scheduling.traffic_weights(PROBLEM, calls)
    assert all(any(task.bucket.covers(m) and weight > 0 for task, weight in weights.items()) for m in calls)
    assert len(weights) <= 2 * min(len(calls), 14)
