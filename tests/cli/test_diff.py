import json
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from autotune._resolve.records import bucket_of, key_of
from autotune.report.differences import pairs
from autotune_db.records import Key
from autotune_db.table import write_table
from autotune_kernels.experts_problem import ExpertsProblem
from db.processes import kill_a_writer
from lookup.samples import H200, REPLAYED, pick, store, winner


@pytest.fixture
def diff(cli):
    """Gives each difference's range and result, and the text."""

    def run(a, b, exit_code=0, flags=""):
        write_table(Path("a.json"), a)
        write_table(Path("b.json"), b)
        line = f"diff a.json b.json {flags}"
        found = json.loads(cli(f"{line} --json", exit_code).stdout)["differences"]
        return [(d["m_min"], d["m_max"], d["result"]) for d in found], cli(line, exit_code).output

    return run


@pytest.mark.parametrize(
    "key", [winner().key, key_of(ExpertsProblem(8, 2, 4096, 1408)), Key("from the future", {"x": 1})]
)
@pytest.mark.parametrize(
    ("time_us", "flags", "results"),
    [
        (21.0, "", []),
        (21.1, "", ["slower"]),
        (18.0, "", ["faster"]),
        (22.0, "--threshold 10%", []),
        (20.1, "--threshold 0", ["slower"]),
    ],
)
def test_only_a_time_over_the_threshold_fails(diff, key, time_us, flags, results):
    found, _ = diff([winner(20.0, key=key)], [winner(time_us, key=key)], results.count("slower"), flags)
    assert found == [(9, 16, result) for result in results]


def test_a_changed_choice_is_listed_and_judged_by_the_time_of_what_runs(diff):
    found, text = diff([winner()], [winner(beats_baseline=False)], 1)
    assert found == [(9, 16, "slower")] and "-> bf16" in text.lower() and "+100.0%" in text
    found, text = diff([winner()], [winner(best=replace(pick(), config={"block_m": 1}))])
    assert found == [(9, 16, "same")] and "(new config)" in text and "1 choice changed" in text


@pytest.mark.parametrize("change", [{"device": H200}, {"mode": "eager"}, {"n": 64}, {"bucket": (17, None)}])
def test_a_lost_bucket_fails_and_a_gained_one_does_not(diff, change):
    both = [winner(), winner(**change)]
    assert [result for *_, result in diff(both, both[:1], 1)[0]] == ["lost"]
    assert [result for *_, result in diff(both[:1], both)[0]] == ["gained"]


def test_buckets_that_are_split_differently(diff):
    whole, lower, upper = winner(20.0, (129, 256)), winner(12.0, (129, 192)), winner(30.0, (193, 256))
    found, text = diff([whole], [whole, lower, upper], 1)
    assert found == [(129, 192, "not_compared"), (193, 256, "slower")]
    assert "Could not compare 1 time: timed at different values of M" in text
    assert diff([whole, lower, upper], [lower, upper])[0] == []
    assert diff([whole], [lower], 1)[0] == [(129, 192, "not_compared"), (193, 256, "lost")]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"best": replace(pick(99.0), kernel_hash="0f3a")}, "same method"),
        ({"provenance": REPLAYED}, "replayed"),
    ],
)
def test_times_that_cannot_be_compared_are_counted_and_fail_nothing(diff, change, reason):
    found, text = diff([winner()], [winner(99.0, **change)])
    assert found == [(9, 16, "not_compared")]
    assert reason in text and "no times could be compared" in text


def test_a_range_whose_kernels_have_all_stopped_working_is_lost(diff):
    broken = winner(best=None, beats_baseline=False)
    assert diff([winner()], [broken], 1)[0] == [(9, 16, "lost")]
    for a, b in ((winner(beats_baseline=False), broken), (broken, winner())):
        found, text = diff([a], [b])
        assert found == [(9, 16, "not_compared")] and "same method" in text


def test_a_replayed_winner_behind_a_measured_one_is_no_difference(diff):
    assert diff([winner()], [winner(), winner(99.0, provenance=REPLAYED)])[0] == []


def test_each_m_is_paired_with_the_narrowest_bucket_of_each_side():
    draw = random.Random(0)

    def side():
        ends = {tuple(sorted(draw.sample(range(1, 20), 2))) for _ in range(draw.randrange(5))}
        return [replace(sample, m_min=low, m_max=high if high < 19 else None) for low, high in ends]

    def serving(winners, m):
        covering = (w for w in winners if bucket_of(w).covers(m))
        return min(covering, key=lambda w: bucket_of(w).precedence, default=None)

    sample = winner()
    for _ in range(100):
        a, b = side(), side()
        found = list(pairs(a, b))
        for m in range(1, 22):
            expected = serving(a, m), serving(b, m)
            assert [p[1:] for p in found if p.bucket.covers(m)] == ([expected] if any(expected) else [])


@pytest.mark.parametrize(
    "arguments",
    ["a.json missing.db", "notes a.json", "a.json .", "a.json ''", "a.json", "a.json a.json --threshold nan"],
)
def test_bad_input_has_a_status_of_its_own(cli, arguments):
    write_table(Path("a.json"), [winner()])
    Path("notes").write_text("my notes")
    assert not cli(f"diff {arguments}", exit_code=2).stdout
    assert sorted(path.name for path in Path().iterdir()) == ["a.json", "notes"]


def test_it_writes_nothing_and_loads_nothing_heavy():
    write_table(Path("a.json"), [winner()])
    kill_a_writer(store(winner(), path=Path("b.db")))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    code = """
import sys
from autotune.cli.main import main
main(["diff", "a.json", "b.db"], standalone_mode=False)
assert not {"torch", "triton", "sqlalchemy", "optuna"} & set(sys.modules)
"""
    assert b"1 within 5%" in subprocess.check_output([sys.executable, "-c", code])
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
