"""The commands on a shared database. They are here, and not with the others, to share its server."""

import json
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from autotune.cli.main import main
from autotune_db.postgres_database import WRITE_LOCK
from autotune_db.table import write_table
from lookup.samples import H200, LATER, K, N, store, winner

ASK = f"lookup 16 {N} {K} --gpu h100 --json"


@pytest.fixture(autouse=True)
def _empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def cli(line, exit_code=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    assert "hunter2" not in result.output
    return result


def test_a_fleets_results_go_in_and_come_out_whole(postgres, monkeypatch):
    url = postgres.url(postgres.new_database())
    assert "no winners yet" in cli(f"show --db {url}").stderr
    store(winner(1.0), winner(2.0, device=H200), path=Path("node.db"))
    write_table(Path("node.json"), [winner(3.0, provenance=LATER)])
    assert "2 added" in cli(f"import node.db node.json --db {url}").stdout
    assert "0 added, 0 replaced" in cli(f"import node.db node.json --db {url}").stdout
    assert "2 added" in cli(f"import {url} --db copy.db").stdout

    assert json.loads(cli(f"{ASK} --db {url}").stdout)["time_us"] == 3.0
    assert json.loads(cli(ASK).stdout)["source"] == "default"
    monkeypatch.setenv("AUTOTUNE_DB", url)
    asked = cli(ASK)
    assert (json.loads(asked.stdout)["time_us"], asked.stderr) == (3.0, "")
    assert cli("show").stdout == cli("show --db copy.db").stdout
    cli("export --out fleet.json")
    cli("export --out copy.json --db copy.db")
    assert Path("fleet.json").read_bytes() == Path("copy.json").read_bytes()


def test_a_run_stores_and_resumes(postgres):
    url = postgres.url(postgres.new_database())
    run = f"run --shapes 4096x4096 --m 16 --trials 5 --replay h100 --db {url} --json"
    first, second = (json.loads(cli(run).stdout) for _ in range(2))
    assert (first["measured"], second["measured"], second["already_tuned"]) == (5, 0, 1)
    assert json.loads(cli(f"show --db {url} --json").stdout) == first["winners"]


@pytest.mark.parametrize(
    ("line", "exit_code"),
    [
        ("show --db", 1),
        ("export --out t.json --db", 1),
        (f"{ASK} --db", 1),
        ("bench --shapes 64x64 --db", 1),
        ("import", 2),
    ],
)
def test_a_wrong_password_is_one_line(postgres, line, exit_code):
    url = postgres.url("postgres", password="hunter2")
    (error,) = cli(f"{line} {url}", exit_code).stderr.splitlines()
    assert "password authentication failed" in error


@pytest.mark.parametrize(
    "lock", [f"SELECT pg_advisory_lock({WRITE_LOCK})", "BEGIN; LOCK measurements IN SHARE MODE"]
)
def test_a_budget_ends_a_wait_for_another_machines_lock(postgres, lock):
    name = postgres.new_database()
    run = f"run --shapes 4096x4096 --trials 2 --replay h100 --db {postgres.url(name)}"
    cli(f"{run} --m 1")
    with postgres.connect(name) as other:
        other.execute(lock)
        assert "the budget ended" in cli(f"{run} --m 16 --budget 2s", exit_code=1).stderr
