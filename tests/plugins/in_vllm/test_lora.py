"""vLLM's own LoRA layer, over a layer that runs our kernel."""

from types import SimpleNamespace

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.lora.layers import RowParallelLinearWithLoRA

from plugins.checkpoints import HIDDEN, WIDTH, Checkpoint

RANK = 8


def add_lora_linear(y, x, a_stacked, b_stacked, scale, slices):
    """Stands in for vLLM's GPU kernels, which write into the base layer's output."""
    return y.add_(x @ a_stacked[0][0, 0].t() @ b_stacked[0][0, 0].t(), alpha=scale)


@pytest.mark.parametrize("form", ["channel", "static", "fp8-block", None])
def test_an_adapter_is_added_to_our_output(rig, form):
    rig.gpu.tune((HIDDEN, WIDTH))
    base = rig.load(Checkpoint(form, bias=True), None if form else "autotune").down_proj
    x, a, b = (torch.randn(shape).bfloat16() / 4 for shape in ((5, WIDTH), (RANK, WIDTH), (HIDDEN, RANK)))
    layer = RowParallelLinearWithLoRA(base)
    layer.create_lora_weights(1, LoRAConfig(max_lora_rank=RANK, lora_dtype=torch.bfloat16))
    layer.set_mapping(SimpleNamespace(add_lora_linear=add_lora_linear))
    layer.set_lora(0, a, b)
    with torch.no_grad():
        want = base(x)[0] + x @ a.t() @ b.t()
        rig.gpu.launched.clear()
        torch.testing.assert_close(layer(x)[0], want)
    assert [launch[:2] for launch in rig.gpu.launched] == [(HIDDEN, WIDTH)]
