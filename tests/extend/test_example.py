"""`examples/own_kernel`, installed by pip. Its numbers are tested in `tests/numbers`."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
from click.testing import CliRunner

import autotune
from autotune.cli.main import main
from autotune.doctor import kernels
from autotune.tuner.worker.process import Worker
from autotune_db.records import Pick
from autotune_db.table import read_table
from autotune_kernels.config import Config
from autotune_kernels.fingerprint import kernel_hash
from autotune_kernels.operations.dense import DENSE
from autotune_kernels.problem import Problem
from autotune_kernels.registry import BUILT_IN
from extend.packages import EXAMPLE
from lookup.samples import H100, store, winner

SIZES = (1024, 2048, 4096)
SHAPES = ",".join(f"{n}x4096" for n in SIZES)


def python(code, **variables):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), **variables}
    return subprocess.check_output([sys.executable, "-W", "error", "-c", code], env=env, text=True).split()


def test_it_is_under_100_lines():
    assert 0 < sum(len(path.read_text().splitlines()) for path in EXAMPLE.glob("own_kernel/**/*.py")) < 100


def test_it_wins_is_exported_and_served_and_costs_one_warning_once_removed(example, tune, tmp_path):
    assert autotune.lookup(16, 4096, 4096, gpu="h100").kernel in BUILT_IN
    assert "example" in tune(SHAPES)

    table = tmp_path / "table.json"
    assert CliRunner().invoke(main, ["export", "--out", str(table)]).exit_code == 0
    winners = read_table(table)
    assert {winner.best.kernel for winner in winners} == {"example"}
    assert all(BUILT_IN[winner.runner_up.kernel].portable for winner in winners)

    code = """if True:
        import sys, autotune
        choice = autotune.lookup(16, 4096, 4096, gpu="h100")
        print(choice.kernel, choice.stale, *{"torch", "triton", "numpy"} & sys.modules.keys())
    """
    assert python(code, AUTOTUNE_TABLE=str(table), XDG_DATA_HOME=str(tmp_path)) == ["example", "False"]

    example.uninstall_all()
    with pytest.warns(autotune.AutotuneWarning, match="example") as caught:
        choices = [
            autotune.lookup(16, n, 4096, gpu="h100", mode=m) for n in SIZES for m in ("graph", "eager")
        ]
    assert all(choice.kernel in BUILT_IN and choice.source == "tuned" for choice in choices)
    assert len(caught) == 1


def test_editing_its_kernel_makes_its_winners_stale(example):
    best = Pick("example", {"block_m": 16, "block_n": 64, "stages": 3}, kernel_hash("example"), 5.0)
    store(winner(n=4096, k=4096, best=best))
    assert not autotune.lookup(16, 4096, 4096, gpu="h100").stale
    kernel = example.folder / "own_kernel/kernel.py"
    kernel.write_text(kernel.read_text().replace("tl.constexpr(128)", "tl.constexpr(64)"))
    example.restart()
    assert autotune.lookup(16, 4096, 4096, gpu="h100").stale


def test_the_real_compile_worker_compiles_it(example, tmp_path):
    config = Config.of("example", block_m=64, block_n=64, stages=3)
    with closing(Worker(kernels.COMPILER, H100, env={"TRITON_CACHE_DIR": str(tmp_path)})) as worker:
        assert worker.call("compile", Problem(1001, 1000, bias=True), 16, config, timeout_s=120) is None
    assert list(tmp_path.glob("*/matmul.cubin"))


def test_layers_share_no_binary_of_it_since_it_compiles_n_in():
    config = Config.of("example", block_m=64, block_n=64, stages=3)
    assert len({DENSE.compile_key(Problem(n, 4096), 16, config) for n in SIZES}) == len(SIZES)


def test_the_entry_points_are_not_scanned_for_our_own_kernels(example):
    code = """if True:
        import sys, autotune, autotune.extend
        from autotune_kernels.fingerprint import kernel_hash
        autotune.lookup(16, 4096, 4096, gpu="h100"), kernel_hash("bf16"), kernel_hash("tiled")
        unwanted = {"torch", "triton", "own_kernel", "autotune_kernels.third_party"}
        print("loaded:", *unwanted & sys.modules.keys())
    """
    assert python(code) == ["loaded:"]
