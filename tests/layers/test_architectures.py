"""A few of the architectures that `scripts/measure-architectures` covers, each for what is unusual in it."""

import pytest

from layers import architectures


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("phi3", id="joined projections"),
        pytest.param("gpt_neox", id="a renamed head"),
        pytest.param("falcon_mamba", id="weights that the model reads"),
        pytest.param("qwen3_moe", id="routed experts"),
        pytest.param("sarvam_moe", id="weights that are joined on saving"),
        pytest.param("llama4_text", id="experts that compressed-tensors splits"),
    ],
)
def test_it_converts_runs_saves_and_reloads(gpu, tmp_path, kind):
    if kind not in architectures.KINDS:
        pytest.skip("this transformers does not have it")
    result = architectures.check(architectures.reference(kind, tmp_path), gpu, tmp_path)
    assert result.layers and 0 < (result.pinned or result.error) < 0.15
    assert (result.wrong, result.stock_error) == ([], None)
