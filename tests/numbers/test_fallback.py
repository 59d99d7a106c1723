"""A winner that this Triton cannot build steps aside."""

import sys

import pytest

from autotune import AutotuneWarning
from autotune.runtime.runner import Runner
from autotune_kernels.device import SHORT_NAMES
from autotune_kernels.problem import Problem
from kernel_cases import configs_for
from rig import DEVICE, Layer, needs_kernels, runnable

pytestmark = needs_kernels


def test_where_gluon_does_not_import_the_runner_up_runs_after_one_warning(monkeypatch):
    for name in list(sys.modules):
        if name.startswith(("autotune_kernels.gpu.hopper", "autotune_kernels.gpu.pipeline")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "autotune_kernels.gpu.versions", None)
    problem = Problem(144, 512)
    layer = Layer(problem, runnable(problem)["tiled"])
    winner = configs_for(problem, SHORT_NAMES["h100"], pdl=False)["hopper"]
    runner = Runner((winner, layer.config), problem, DEVICE, 0)
    x = layer.input(16)
    with pytest.warns(AutotuneWarning, match="hopper kernel does not work here") as warned:
        outputs = [runner(x, layer.weight, None) for _ in range(2)]
    assert len([warning for warning in warned if warning.category is AutotuneWarning]) == 1
    for y in outputs:
        layer.assert_right(y, x)
