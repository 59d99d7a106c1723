"""The report's estimates of untuned layers: their error, their labels, and where they must not go."""

import json
import random
import runpy
from itertools import product
from pathlib import Path

import pytest

import autotune
from autotune._resolve.buckets import EDGES, buckets
from autotune._resolve.shipped import SWITCH, shipped_gpus, shipped_winners
from autotune.report.estimate import estimators
from autotune_db.table import read_table
from autotune_kernels.problem import cdiv
from cli.test_report import Page
from lookup.samples import ship, store, winner

ROOT = Path(__file__).parents[2]
SIZES = [(1024, 4096), (4096, 4096), (6144, 2048), (8192, 8192), (2048, 8192), (4096, 14336)]
NEW = "--gpu h100 --shapes 5120x5120"


def times_us(n, k, m):
    """BF16's and FP8's, on a GPU that keeps to the estimate's own formula."""
    work = n * k * max(m, 256) / 4e8
    return 3 + work, 1 + work / 2 + k * m / 1e6


def table(sizes=SIZES, times=times_us, **layer):
    return [
        winner(fp8_us, bucket, n=n, k=k, baseline_us=bf16_us, **layer)
        for n, k in sizes
        for bucket in buckets()
        for bf16_us, fp8_us in [times(n, k, bucket.m)]
    ]


def part(cli, flags):
    (found,) = json.loads(cli(f"report --json {flags}").stdout)["parts"]
    return found


def test_a_shipped_model_that_is_left_out_is_estimated_as_well_as_the_docs_say(monkeypatch):
    monkeypatch.delenv(SWITCH)
    script = runpy.run_path(str(ROOT / "scripts/measure-estimates"))
    found = list(script["left_out_errors"]())
    assert len({errors.table for errors in found}) >= 5
    assert len({errors.table for errors in found if errors.estimated == errors.shapes}) >= 4
    beyond_a_tenth = [errors.table for errors in found if max(errors.bf16, errors.fp8) > 0.1]
    assert beyond_a_tenth == ["h100, blockwise, deepseek-v3-tp8", "h100, blockwise, qwen3-30b-a3b"]
    assert script["text"]() in (ROOT / "docs/report.md").read_text("utf-8")


def test_an_estimate_recovers_the_times_and_is_labelled_everywhere(cli):
    ship(*table())
    found = part(cli, f"{NEW} --out r.html")
    assert (found["verdict"], found["answer"], found["estimated"]) == ("yes", "Estimated: yes.", True)
    for total, bucket in zip(found["totals"], found["layers"][0]["buckets"], strict=True):
        assert (total["bf16_us"], total["time_us"]) == pytest.approx(times_us(5120, 5120, total["m"]))
        assert (total["estimated"], total["estimated_share"], bucket["source"]) == (True, 1, "estimated")
    page = Page()
    cells = [text for text in page.in_charts if text.strip("~").replace(".", "", 1).isdigit() and "." in text]
    assert len(cells) >= len(EDGES)
    assert all(cell.startswith("~") for cell in cells)
    assert page.text.count("FP8, estimated") == len(EDGES)
    assert "These were not measured: 5120x5120 at every M" in cli(f"report {NEW}").stdout


def test_a_measured_time_is_never_replaced_and_the_users_times_are_not_fitted_to(cli):
    ship(*table())
    store(winner(7.0, n=5120, k=5120), *table([(3072, 3072)], lambda n, k, m: (900.0, 800.0)))
    totals = {total["m"]: total for total in part(cli, NEW)["totals"]}
    assert (totals[16]["time_us"], totals[16]["estimated"]) == (7.0, False)
    assert totals[32]["time_us"] == pytest.approx(times_us(5120, 5120, 32)[1])


def test_an_estimate_falls_back_where_fp8_would_lose(cli):
    ship(*table(times=lambda n, k, m: (40.0, 20.0 if m < 512 else 50.0)))
    found = part(cli, NEW)
    assert found["answer"] == "Estimated: only at M = 1 to 256."
    assert found["layers"][0]["buckets"][-1]["choice"] == "bf16"


def test_an_estimate_says_where_its_error_could_change_the_verdict(cli):
    def times(n, k, m):
        scatter = 1.05 if n == 4096 else 0.95
        return 40.0, scatter * (20.0 if m < 2048 else 36.0)

    ship(*table(times=times))
    (caveat,) = part(cli, NEW)["caveats"]
    assert "At M = 2048 to 8192, the total is too close to the 1.10" in caveat["text"]
    assert "With so few to fit to" in caveat["text"]


@pytest.mark.parametrize(
    "size", ["256x4096", "4096x512", "32768x4096", "4096x65536", "16384x28672", "4100x4096"]
)
def test_a_layer_unlike_the_measured_ones_is_unknown(cli, size):
    ship(*table())
    found = part(cli, f"{NEW},{size}")
    assert found["verdict"] == "unknown"
    assert {total["speed_up"] for total in found["totals"]} == {None}
    assert [bucket["source"] for bucket in found["layers"][1]["buckets"]] == ["unknown"]


@pytest.mark.parametrize("flags", ["--recipe blockwise", "--recipe tensorwise", "--precise", "--gpu h200"])
def test_nothing_is_estimated_from_another_recipe_or_gpu_or_from_few_layers(cli, flags):
    ship(*table())
    ship(*table(SIZES[:5], recipe="tensorwise"))
    assert "nothing to report" in cli(f"report {NEW} {flags}", exit_code=1).stderr


def test_whatever_was_measured_an_estimate_is_positive():
    rng = random.Random(0)
    (estimator,) = estimators(table(times=lambda *_: (rng.uniform(1, 999), rng.uniform(1, 999)))).values()
    for size in ((1024, 1024), (8192, 16384)):
        assert min(min(estimator.estimates(*size)[m]) for m in EDGES) > 0


@pytest.mark.parametrize(("gpu", "bytes_a_us"), [("h100", 3.35e6), ("h200", 4.8e6)])
def test_no_large_layer_is_estimated_faster_than_its_weight_can_be_read(monkeypatch, gpu, bytes_a_us):
    monkeypatch.delenv(SWITCH)
    for estimator in estimators(shipped_winners(shipped_gpus()[gpu], pytest.fail)).values():
        for n, k in [(8192, 28672), (57344, 8192), (10240, 8192), (5120, 25600), (51200, 5120)]:
            bf16_us, fp8_us = map(min, zip(*estimator.estimates(n, k).values(), strict=True))
            assert min(bf16_us / 2, fp8_us) > n * k / bytes_a_us


@pytest.mark.parametrize("larger", [(2, 1), (1, 2)], ids=["n", "k"])
def test_an_estimate_from_the_shipped_tables_grows_with_the_layer(monkeypatch, larger):
    monkeypatch.delenv(SWITCH)
    for estimator in estimators(shipped_winners(shipped_gpus()["h100"], pytest.fail)).values():
        for n, k in product((2048, 4096, 7168), repeat=2):
            small, large = estimator.estimates(n, k), estimator.estimates(n * larger[0], k * larger[1])
            assert all(a < b for m in EDGES for a, b in zip(small[m], large[m], strict=True))


def test_layers_of_like_size_count_most():
    def times(n, k, m):
        """Large layers get less out of the GPU, which the formula has no term for."""
        return (3 + (n * k / 2**22) ** 1.3,) * 2

    sizes = [(side, side) for side in (1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384)]
    (estimator,) = estimators(table(sizes, times)).values()
    assert estimator.estimates(14336, 14336)[1] == pytest.approx(times(14336, 14336, 1), rel=0.1)


def rowwise_estimate(shipped, size, m):
    return next(e for s, e in estimators(shipped).items() if s.recipe == "rowwise").estimates(*size)[m]


def test_another_recipe_shows_where_a_size_is_slow():
    alone = rowwise_estimate(table(), (5120, 5120), 16)
    slow = table([(5120, 5120)], lambda *_: (30.0, 15.0), recipe="tensorwise")
    beside = rowwise_estimate(table() + slow, (5120, 5120), 16)
    assert alone.baseline_us * 1.05 < beside.baseline_us < 30 and alone.fp8_us * 1.05 < beside.fp8_us < 15


def test_a_recipe_keeps_its_own_level_beside_many_layers_of_a_slower_one():
    def slower(n, k, m):
        bf16_us, fp8_us = times_us(n, k, m)
        return bf16_us, 1.2 * fp8_us

    others = table(list(product((1536, 3072, 5120, 7168, 12288), repeat=2)), slower, recipe="tensorwise")
    found = rowwise_estimate(table() + others, (5120, 4096), 16)
    assert found == pytest.approx(times_us(5120, 4096, 16), rel=0.06)


def test_a_part_filled_wave_of_tiles_is_estimated_to_take_a_whole_one_s_time():
    def times(n, k, m):
        return (2 + cdiv(cdiv(m, 128) * cdiv(n, 128), 132) * k / 200,) * 2

    shipped = table(list(product((1024, 3072, 4096, 6144), (2048, 4096, 8192))), times)
    for n in (2048, 2176):  # 128 tiles and 136
        assert rowwise_estimate(shipped, (n, 4096), 1024) == pytest.approx(times(n, 4096, 1024))


def test_an_estimate_reaches_neither_lookup_nor_an_export(cli):
    shipped = table()
    ship(*shipped)
    assert part(cli, NEW)["estimated"]
    choice = autotune.lookup(16, 5120, 5120, gpu="h100")
    assert (choice.source, choice.time_us) == ("default", None)
    assert json.loads(cli(f"show --json {NEW}").stdout) == []
    cli(f"export --out t.json {NEW}", exit_code=1)
    cli("export --out t.json --gpu h100")
    assert sorted(w.time_us for w in read_table(Path("t.json"))) == sorted(w.time_us for w in shipped)
