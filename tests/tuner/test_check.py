"""The check that every candidate's output must pass."""

import pytest
import torch

from autotune_kernels import reference
from autotune_kernels.operations import dense_check
from autotune_kernels.operations.dense_check import Expected
from autotune_kernels.problem import Problem


@pytest.fixture
def case():
    torch.manual_seed(0)
    x = torch.randn(4096, 256).bfloat16()
    weight = reference.quantize_weight(torch.randn(64, 256), "rowwise")
    right = reference.linear(x, weight, None, 256, "token").bfloat16()
    return Expected(x, weight, Problem(64, 256), "token"), right


def test_a_rounded_right_answer_passes(case):
    expected, y = case
    assert expected.fault_in(y) is None


@pytest.mark.parametrize(
    ("where", "factor"),
    [(..., 1.015), (-1, 1.05), ((..., -1), 0.0), ((7, 7), float("nan")), ((7, 7), float("inf"))],
    ids=["a little everywhere", "one row in thousands", "one column", "one NaN", "one infinity"],
)
def test_a_wrong_answer_fails(case, where, factor):
    expected, y = case
    y[where] *= factor
    assert "worst row" in expected.fault_in(y)


def test_making_a_reference_leaves_the_precision_of_other_products_alone(case):
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("scaling", [None, "token", "tensor", "group"])
@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_a_reference_made_in_chunks_is_that_of_the_whole_at_any_size(scaling, size, monkeypatch):
    monkeypatch.setattr(dense_check, "_CHUNK_ELEMENTS", 7 * 256)
    torch.manual_seed(0)
    x = (torch.randn(50, 256) * size).bfloat16()
    weight = reference.quantize_weight(torch.randn(64, 256), "rowwise")
    y = reference.linear(x, weight, None, 256, scaling).bfloat16()
    expected = Expected(x, weight, Problem(64, 256, precise=True), scaling)
    assert expected.fault_in(y) is None
    y[-1] *= 1.02
    assert "worst row" in expected.fault_in(y)
