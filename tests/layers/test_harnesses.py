"""The tuner's harnesses on a stand-in GPU, with the values of M of several buckets taking turns."""

from functools import partial

import pytest
import torch

from autotune.runtime import dense_harness, gated_harness
from autotune_kernels.config import BF16
from autotune_kernels.operations import harness_of, operation_of
from autotune_kernels.operations.dense_check import random_rows
from autotune_kernels.operations.gated_mlp import GatedMlp
from autotune_kernels.operations.quantized_input import QuantizedInput
from autotune_kernels.problem import Problem


@pytest.mark.parametrize(
    "problem", [Problem(128, 256), QuantizedInput(128, 256), GatedMlp(256, 128)], ids=lambda p: p.operation
)
def test_each_m_keeps_its_input_and_reference_until_it_is_released(gpu, monkeypatch, problem):
    for module in (dense_harness, gated_harness):
        monkeypatch.setattr(module, "random_rows", partial(random_rows, device="cpu"))
    harness = harness_of(problem)(problem, gpu.device, 2)

    def outputs(m):
        configs = (BF16, operation_of(problem).default(problem, m, gpu.device))
        return [(harness.call(config, m)(1), config) for config in configs]

    first = {m: outputs(m) for m in (32, 64)}
    for m in (32, 64, 32):
        for (y, config), (before, _) in zip(outputs(m), first[m], strict=True):
            assert torch.equal(y, before) and harness.fault_in(y, config) is None
            assert harness.fault_in(2 * y, config)
    harness.release()
    assert torch.equal(outputs(64)[0][0], first[64][0][0])
    assert not torch.equal(outputs(32)[0][0], first[32][0][0])
