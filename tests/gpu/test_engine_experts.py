"""A MoE table for an installed engine, tuned on the GPU and then run again. It needs the engine's wheel."""

import math
import runpy
from importlib.util import find_spec
from pathlib import Path

import pytest

import autotune
import rig
from autotune.engines.audit.run import audit_tables
from autotune.engines.tables.export import tables_of, write_tables

pytestmark = rig.needs_gpu


@pytest.mark.parametrize("recipe", ["blockwise", "rowwise"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_tuned_table_gives_right_output_at_every_m(engine, recipe, tmp_path):
    if find_spec(engine) is None:
        pytest.skip(f"needs {engine}")
    summary = autotune.tune(
        experts="48x4x2048x512", engine=engine, recipe=recipe, m=[1, 32, 512], trials=9, progress=False
    )
    assert (summary.skipped, summary.failures.keys() - {"compile_error"}) == ((), set())
    assert summary.tuned == 3
    [path] = write_tables(tmp_path / "tables", tables_of(summary._winners, engine))
    assert not audit_tables([path], engine).count("fault")
    compare = runpy.run_path(str(Path(__file__).parents[2] / "scripts/compare-table"))["compare"]
    assert compare(path, top_k=4, hidden=2048, slowest=math.inf)
