"""`verify` on a real database, with a GPU whose times can be changed."""

import json

import pytest

from autotune._resolve.records import config_of
from autotune.tuner.backends import local
from autotune.tuner.backends.base import Outcome
from autotune_db.location import database_location
from autotune_db.reader import read_winners
from autotune_kernels.config import BF16
from fake_backend import BackToBackBackend, FakeBackend, plain_cost, run_on, stepped_cost


@pytest.fixture
def winners():
    return run_on(FakeBackend(), database_location(), [1, 16], trials=10)[1]


@pytest.fixture
def gpu(monkeypatch):
    def install(cost=plain_cost, **options):
        backend = FakeBackend(cost, **options)
        monkeypatch.setattr(local, "LocalBackend", lambda: backend)
        return backend

    return install


def scaled(fp8=1.0, bf16=1.0):
    """Changes the times of the bucket 9-16 alone."""
    return lambda c, m, mode: plain_cost(c, m, mode) * (1 if m == 1 else bf16 if c == BF16 else fp8)


@pytest.mark.parametrize(
    ("cost", "result"),
    [
        (scaled(1.05), "holds"),
        (scaled(1.3, 1.3), "holds"),
        (scaled(1, 0.8), "holds"),
        (scaled(0.8), "improved"),
        (scaled(1.3), "regressed"),
        (scaled(1, 0.4), "regressed"),
        (lambda c, m, mode: 1.0 if (c, m) == (BF16, 9) else plain_cost(c, m, mode), "regressed"),
        (
            lambda c, m, mode: Outcome("wrong") if c != BF16 and m == 9 else plain_cost(c, m, mode),
            "regressed",
        ),
        (lambda c, m, mode: Outcome("unavailable") if m == 16 else plain_cost(c, m, mode), "unchecked"),
    ],
)
def test_what_counts_as_a_regression(cli, gpu, winners, cost, result):
    gpu(cost)
    before = database_location().read_bytes()
    printed = json.loads(cli("verify --json", exit_code=int(result in ("regressed", "unchecked"))).stdout)
    assert [finding["result"] for finding in printed["findings"]] == ["holds"] * 2 + [result] * 2
    assert database_location().read_bytes() == before


def test_it_prints_what_moved_and_takes_a_tolerance(cli, gpu, winners):
    gpu(scaled(1.3))
    shown = cli("verify", exit_code=1).stdout
    time_us = winners[-1].best.time_us
    assert "regressed: 4096x4096 at M=9-16 (rowwise, graph): 30% slower" in shown
    assert f"{time_us:.1f} -> {1.3 * time_us:.1f} us" in shown
    assert "4 winners: 2 as stored, 2 regressed." in shown
    assert "at M=1 " not in shown
    cli("verify --tolerance 40")


def test_times_from_another_method_are_not_compared_with_new_ones(cli, gpu):
    run_on(BackToBackBackend(), database_location(), [16], trials=10)
    gpu(scaled(1.3))
    assert "2 as stored" in cli("verify").stdout
    gpu(scaled(3))
    shown = cli("verify", exit_code=1).stdout
    assert "x BF16 at M=" in shown and "->" not in shown


def test_one_slow_comparison_is_no_regression(cli, gpu, winners):
    slow = iter([30.0])
    gpu(lambda c, m, mode: plain_cost(c, m, mode) if c == BF16 else next(slow, plain_cost(c, m, mode)))
    assert "4 as stored" in cli("verify").stdout


def test_retune_mends_only_the_regressions(cli, gpu, winners):
    broken = {config_of(winner.best) for winner in winners[2:]}
    backend = gpu(lambda c, m, mode: Outcome("wrong") if c in broken and m > 1 else plain_cost(c, m, mode))
    assert "Retuned 1 bucket." in cli("verify --retune").stdout
    assert [m for _, m, _ in backend.measured] == [16] * 40
    after = read_winners(database_location())
    assert all(winner in after for winner in winners[:2])
    assert not broken & {config_of(winner.best) for winner in after if winner.m_max == 16}
    cli("verify")


def test_a_bf16_winner_that_fp8_now_beats_is_reported(cli, gpu):
    run_on(FakeBackend(scaled(3)), database_location(), trials=5)
    gpu()
    assert "FP8 now beats BF16" in cli("verify").stdout


def test_stale_winners_that_hold_pass(cli, gpu):
    run_on(FakeBackend(triton="3.0.0"), database_location(), trials=5)
    gpu()
    assert "Stale, but still serving: 2." in cli("verify").stdout


def test_nothing_to_verify_is_a_failure(cli, gpu):
    gpu()
    assert "no winners yet" in cli("verify", exit_code=1).stderr
    run_on(FakeBackend(replayed=True), database_location(), trials=1)
    assert "replayed" in cli("verify", exit_code=1).stderr
    run_on(FakeBackend(gpu="h200"), database_location(), trials=1)
    assert "none of the stored winners was measured on an NVIDIA H100" in cli("verify", exit_code=1).stderr


def test_retune_mends_two_buckets_that_end_at_one_m(cli, gpu):
    run_on(FakeBackend(stepped_cost), database_location(), [896, 1024], trials=10)
    sharing = [winner for winner in read_winners(database_location()) if winner.m_max == 896]
    assert len({winner.m_min for winner in sharing}) > 1
    broken = {config_of(winner.best) for winner in sharing}
    gpu(lambda c, m, mode: Outcome("wrong") if c in broken and m == 896 else stepped_cost(c, m, mode))
    cli("verify --retune")
    cli("verify")


@pytest.mark.parametrize(("host_us", "result"), [(16.0, "holds"), (8.0, "improved")])
def test_fp8_does_not_now_beat_bf16_if_it_would_lose_on_a_slower_host(cli, gpu, host_us, result):
    def with_host(ours_us):
        def cost(config, m, mode):
            time_us, on_host_us = (20.0, 10.0) if config == BF16 else (16.0, ours_us)
            return Outcome("ok", time_us, host_us=on_host_us if mode == "eager" else None)

        return cost

    run_on(FakeBackend(with_host(16.0)), database_location(), trials=5)
    gpu(with_host(host_us))
    findings = json.loads(cli("verify --json").stdout)["findings"]
    assert {f["winner"]["mode"]: f["result"] for f in findings} == {"graph": "holds", "eager": result}


def with_kernel(kernel_us):
    """On this host BF16's launch takes longer than its kernel, and than FP8's."""

    def cost(config, m, mode):
        gpu_us, host_us = (10.0, 20.0) if config == BF16 else (kernel_us, 8.0)
        return Outcome("ok", max(gpu_us, host_us), host_us=host_us) if mode == "eager" else gpu_us

    return cost


def eager_result(cli, exit_code=0):
    findings = json.loads(cli("verify --json", exit_code=exit_code).stdout)["findings"]
    return next(finding["result"] for finding in findings if finding["winner"]["mode"] == "eager")


@pytest.mark.parametrize(("kernel_us", "result"), [(15.0, "holds"), (9.0, "improved")])
def test_fp8_does_not_now_beat_bf16_if_it_would_lose_on_a_faster_host(cli, gpu, kernel_us, result):
    run_on(FakeBackend(with_kernel(15.0)), database_location(), trials=5)
    gpu(with_kernel(kernel_us))
    assert eager_result(cli) == result


@pytest.mark.parametrize(("kernel_us", "result"), [(15.0, "regressed"), (9.0, "holds")])
def test_an_earlier_releases_eager_winner_must_hold_on_a_faster_host(cli, gpu, kernel_us, result):
    earlier = BackToBackBackend(lambda config, m, mode: 20.0 if config == BF16 else 9.0)
    run_on(earlier, database_location(), trials=5)
    gpu(with_kernel(kernel_us))
    assert eager_result(cli, exit_code=int(result == "regressed")) == result


def test_a_failed_graph_does_not_show_that_fp8_now_wins(cli, gpu):
    cost = with_kernel(15.0)
    run_on(FakeBackend(cost), database_location(), trials=5)
    gpu(lambda c, m, mode: Outcome("unavailable") if mode == "graph" and c == BF16 else cost(c, m, mode))
    findings = json.loads(cli("verify --json", exit_code=1).stdout)["findings"]
    assert {f["winner"]["mode"]: f["result"] for f in findings} == {"graph": "unchecked", "eager": "holds"}


@pytest.mark.parametrize(("kernel_us", "result"), [(15.0, "regressed"), (9.0, "holds")])
def test_so_must_an_earlier_releases_runner_up(cli, gpu, kernel_us, result):
    earlier = BackToBackBackend(lambda c, m, mode: {"bf16": 20.0, "hopper": 8.0}.get(c.kernel, 9.0))
    run_on(earlier, database_location(), trials=20)
    gpu(lambda c, m, mode: with_kernel(8.0 if c.kernel == "hopper" else kernel_us)(c, m, mode))
    assert eager_result(cli, exit_code=int(result == "regressed")) == result


@pytest.mark.parametrize("loses_at", [16, 9])
def test_a_runner_up_that_would_serve_and_now_loses_to_bf16_is_a_regression(cli, gpu, loses_at):
    def cost(config, m, mode):
        return 20.0 if config == BF16 else 10.0 if config.kernel == "hopper" else 15.0

    run_on(FakeBackend(cost), database_location(), trials=20)
    gpu(lambda c, m, mode: 25.0 if cost(c, m, mode) == 15.0 and m == loses_at else cost(c, m, mode))
    assert f"its runner-up is 0.80x BF16 at M={loses_at}" in cli("verify", exit_code=1).stdout
    cli("verify --retune")
    cli("verify")


@pytest.mark.parametrize(("host_us", "result"), [(19.5, "regressed"), (8.0, "holds")])
def test_an_earlier_releases_eager_winner_must_hold_on_a_slower_host(cli, gpu, host_us, result):
    def cost(config, m, mode):
        time_us, on_host_us = (21.8, 21.0) if config == BF16 else (20.0, host_us)
        return Outcome("ok", time_us, host_us=on_host_us if mode == "eager" else None)

    run_on(BackToBackBackend(lambda c, m, mode: cost(c, m, mode).time_us), database_location(), trials=5)
    gpu(cost)
    findings = json.loads(cli("verify --json", exit_code=int(result == "regressed")).stdout)["findings"]
    assert {f["winner"]["mode"]: f["result"] for f in findings} == {"graph": "holds", "eager": result}
