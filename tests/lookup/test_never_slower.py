"""With a 16-bit weight at hand, lookup gives no config that is likely to lose to it."""

from dataclasses import replace

import pytest

import autotune
from autotune._resolve import precedence
from autotune._resolve.dispatch_table import dispatch_table
from autotune._resolve.records import as_device, bucket_of, config_of, problem_of
from autotune._resolve.shipped import SWITCH, shipped_gpus, shipped_winners
from autotune.report.winners import winners_report
from lookup.samples import MEASURED, K, N, store, winner

KNOWN = replace(MEASURED, triton="3.6.0")


def ask(m=16, n=N, k=K, **options):
    return autotune.lookup(m, n, k, gpu="h100", **options)


@pytest.fixture
def unknown_triton(monkeypatch):
    monkeypatch.setattr(precedence, "installed_triton", lambda: "3.99.0")


@pytest.mark.parametrize(("bucket", "precision"), [((9, 16), "fp8"), ((1025, 2048), "bf16")])
def test_an_ordinary_launch_must_be_hidden_at_the_bottom_of_the_bucket(unknown_triton, bucket, precision):
    stored = winner(58.0, bucket, baseline_us=92.0, mode="eager", provenance=KNOWN)
    store(stored)
    assert ask(bucket[0], mode="eager").precision == precision
    assert f"wins {int(precision == 'fp8')} of 1" in winners_report([stored])


def test_an_untuned_layer_steps_aside_without_the_cheap_launch_too(unknown_triton):
    found = ask(128, 4096, 4096, mode="eager")
    assert (found.precision, found.source) == ("bf16", "default") and "cheap launch" in found.reason
    assert ask(128, 4096, 4096).precision == "fp8"
    assert ask(128, 4096, 4096, mode="eager", fallback=False).precision == "fp8"
    assert ask(4096, 4096, 4096, mode="eager").precision == "fp8"
    assert ask(1, 128256, 4096, mode="eager").precision == "fp8"


def test_a_static_layer_does_not_borrow_a_config_that_lost():
    store(winner(50.0, beats_baseline=False))
    found = ask(recipe="tensorwise", static=True)
    assert (found.precision, found.source) == ("bf16", "default")
    assert "borrows" in ask(recipe="tensorwise", static=True, fallback=False).reason


def test_the_shipped_tables_list_no_loser(monkeypatch):
    monkeypatch.delenv(SWITCH)
    autotune.reload()
    for gpu in shipped_gpus().values():
        for stored in shipped_winners(gpu, pytest.fail):
            table = dispatch_table(problem_of(stored.key), as_device(gpu), stored.mode, True)
            choice, configs, _ = table.at(bucket_of(stored).m)
            if (choice.bf16_us, choice.time_us) == (stored.baseline_us, stored.time_us):  # not a half's
                times = {config_of(p): p.time_us for p in (stored.best, stored.runner_up) if p}
                assert all(times[config] < stored.baseline_us for config in configs)
