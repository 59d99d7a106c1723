"""`run` with the real tuner, on a machine with no GPU."""

import json

import pytest

from autotune._resolve.records import installed_triton
from autotune_db.location import database_location
from cli.screen import lines

REPLAY = "run --shapes 4096x4096 --m 1,16 --replay h100"


def test_with_no_gpu_one_line_names_the_replay(cli):
    result = cli("run --model llama-8b", exit_code=1)
    (line,) = result.output.splitlines()
    assert "--replay h100" in line
    assert not database_location().exists()


def test_a_replay_stores_winners_that_lookup_and_show_call_replayed(cli):
    shown = cli(REPLAY).stdout
    assert "This is a replay" in shown
    assert "Tuned 2 buckets" in shown
    assert lines(shown)[-1] == f"Saved in {database_location()}"
    choice = json.loads(cli("lookup 16 4096 4096 --gpu h100 --json").stdout)
    assert (choice["source"], choice["precision"]) == ("replayed", "fp8")
    assert any(line.startswith(f"9-16 {choice['kernel']} {choice['time_us']:.1f} ") for line in lines(shown))
    assert "replayed, not measured here" in cli("show").stdout


def test_a_second_replay_has_nothing_left_to_do(cli):
    first = json.loads(cli(f"{REPLAY} --trials 10 --db my.db --json").stdout)
    second = json.loads(cli(f"{REPLAY} --trials 10 --db my.db --json").stdout)
    assert (first["tuned"], first["already_tuned"], first["replayed"]) == (2, 0, True)
    assert (second["tuned"], second["already_tuned"], second["measured"]) == (0, 2, 0)
    assert second["winners"] == first["winners"]
    assert not database_location().exists()


@pytest.mark.parametrize("triton", [installed_triton(), "99.0.0"])
def test_a_replay_is_never_stale_since_replaying_again_would_not_mend_that(cli, monkeypatch, triton):
    monkeypatch.setattr("autotune._resolve.records.installed_triton", lambda: triton)
    for command in (f"{REPLAY} --trials 12", "show", "lookup 16 4096 4096 --gpu h100"):
        shown = cli(command).stdout.replace(str(database_location()), "")
        assert "replayed" in shown
        assert "stale" not in shown and "tune it again" not in shown
    assert [entry["stale"] for entry in json.loads(cli("show --json").stdout)] == [False, False]
