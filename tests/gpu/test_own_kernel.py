"""`examples/own_kernel`, installed by pip, on a real GPU."""

import sqlite3
from contextlib import closing

import torch
from click.testing import CliRunner

import autotune
from autotune.cli.main import main
from autotune_db.records import Pick
from autotune_kernels.fingerprint import kernel_hash
from autotune_kernels.legality import legal_configs
from autotune_kernels.plans import compile_plan
from autotune_kernels.problem import Problem
from autotune_kernels.registry import FAMILIES
from lookup.samples import store, winner
from rig import DEVICE, Layer, needs_gpu, randn, worst_row_error

pytestmark = needs_gpu

N, K = 1000, 2048


def test_it_is_searched_and_passes_the_check(example):
    summary = autotune.tune(shapes=f"{N}x{K}", m=[16], trials=24)
    with closing(sqlite3.connect(summary.database)) as database:
        rows = database.execute("SELECT status, detail FROM measurements WHERE kernel = 'example'").fetchall()
    assert {status for status, _ in rows} == {"ok"}, rows


def test_every_config_is_right_and_fits_the_shared_memory_that_it_declares(example):
    problem = Problem(N + 1, K - 8, bias=True)
    for config in (config for config in legal_configs(problem, DEVICE) if config.kernel == "example"):
        used = compile_plan(config, problem, DEVICE).launch.compiled.metadata.shared
        assert used <= FAMILIES["example"].smem_bytes(config.params, problem, DEVICE), config
        layer = Layer(problem, config)
        x = layer.input(200)
        layer.assert_right(layer(x), x)


def test_linear_serves_its_winner_eagerly_and_in_a_graph(example, recwarn):
    best = Pick("example", {"block_m": 64, "block_n": 64, "stages": 4}, kernel_hash("example"), 5.0)
    store(winner(bucket=(1, None), n=N, k=K, device=DEVICE, best=best))
    autotune.reload()
    assert autotune.lookup(16, N, K).kernel == "example"
    linear = torch.nn.Linear(K, N, device="cuda", dtype=torch.bfloat16)
    layer, x = autotune.Linear.from_linear(linear, mode="graph"), randn(33, K)
    first = layer(x)
    assert worst_row_error(first, linear(x)) < 0.1
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = layer(x)
    graph.replay()
    assert torch.equal(captured, first)
    assert torch.equal(layer(x), first)
    assert not [warning for warning in recwarn if warning.category is autotune.AutotuneWarning]


def test_doctor_runs_it(example):
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 0, result.output
    assert "example compiles, runs and gives the right result" in result.stdout
    assert "example is registered by own-kernel 0.1.0" in result.stdout
