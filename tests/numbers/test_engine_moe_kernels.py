"""The engines' own MoE kernels under the tuner's harness, on a GPU or in the interpreter.

An engine is tested if it is on the path, or where `scripts/test` installs it. It is never imported.
"""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import rig
from autotune.engines.tables.moe_families import MOE_FAMILIES, MoeProblem
from autotune.engines.tables.moe_harness import MoeHarness
from autotune_kernels.config import Config
from stand_in_engine import row

pytestmark = rig.needs_kernels


@pytest.fixture(params=["vllm-0.26.0", "vllm-0.36.0", "sglang-1.0.1"])
def engine(request, monkeypatch):
    name, folder = request.param.partition("-")[0], Path(sys.prefix, "engines", request.param)
    if folder.is_dir():
        monkeypatch.syspath_prepend(folder)
    elif find_spec(name) is None:
        pytest.skip(f"needs {request.param}")
    monkeypatch.setattr(MoeHarness, "where", rig.WHERE)
    return name


def faults(harness, config, m, calls=1):
    call = harness.call(config, m)
    return [harness.fault_in(call(i), config) for i in range(calls)]


@pytest.mark.parametrize(
    ("recipe", "sizes", "m"),
    [
        ("blockwise", (4, 1, 256, 128), 1),  # vLLM skips the sort
        ("blockwise", (1, 2, 128, 128, 2), 3),
        ("rowwise", (2, 2, 48, 16), 17),  # tails everywhere, and an expert with two tiles
    ],
)
def test_the_default_and_a_row_are_right(engine, recipe, sizes, m):
    family = MOE_FAMILIES[f"{engine}-experts-{recipe}"]
    harness = MoeHarness(MoeProblem(family.name, *sizes), rig.DEVICE, 2)
    assert faults(harness, family.default, m) == [None]
    assert faults(harness, family.config(row(block_n=256)), m, calls=2) == [None, None]


def test_a_step_over_two_blocks_of_scales_is_wrong_in_sglang_alone(engine):
    """vLLM's launcher shortens it, and so the audit passes it."""
    family = MOE_FAMILIES[f"{engine}-experts-blockwise"]
    harness = MoeHarness(MoeProblem(family.name, 1, 1, 256, 128), rig.DEVICE, 2)
    deep = Config.of(family.name, **family.config(row(block_n=256, stages=2)).params | {"block_k": 256})
    [fault] = faults(harness, deep, 3)
    assert fault is None if engine == "vllm" else "gate and up projection is off by" in fault


def test_one_bad_value_in_either_product_is_caught(engine):
    family = MOE_FAMILIES[f"{engine}-experts-rowwise"]
    harness = MoeHarness(MoeProblem(family.name, 2, 1, 64, 32), rig.DEVICE, 2)
    y = harness.call(family.default, 3)(0)
    for place, value, name in ((0, 99.0, "gate and up"), (-1, torch.nan, "down")):
        spoilt = y.clone()
        spoilt[place] = value
        assert name in harness.fault_in(spoilt, family.default)
