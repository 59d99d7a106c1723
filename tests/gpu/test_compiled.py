"""`Linear` and the producers under Inductor and `torch.export`."""

import subprocess
import sys

import pytest
import torch

import autotune
from layers.op_checks import check_ops
from layers.tiny import SCALINGS, Block, all_same_bits
from rig import needs_gpu, randn

pytestmark = needs_gpu


def test_a_compiled_layer_gives_the_same_bits_eagerly_and_in_a_graph():
    linear = torch.nn.Linear(4096, 2304, device="cuda", dtype=torch.bfloat16)
    layer = autotune.Linear.from_linear(linear, fallback=False)
    compiled = torch.compile(lambda x: layer(x + x), fullgraph=True, dynamic=True)
    compiled(randn(2, 4096))
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (2, 17, 300, 5000):
            x = randn(m, 4096)
            assert torch.equal(compiled(x), layer(x + x))
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = compiled(x)
            graph.replay()
            assert torch.equal(y, layer(x + x))


@pytest.mark.parametrize(("recipe", "scale"), SCALINGS[:3])
def test_compiled_producers_give_the_same_bits_eagerly_and_in_a_graph(recipe, scale):
    torch.compiler.reset()
    block = Block(recipe, scale, k=1000, width=512, device="cuda", fallback=False)
    compiled = torch.compile(block, fullgraph=True, dynamic=True)
    compiled(randn(2, 1000), randn(2, 1000))
    with torch.compiler.set_stance("fail_on_recompile"):
        for m in (2, 17, 300, 5000):
            x, residual = randn(m, 1000), randn(m, 1000)
            want = block(x, residual)
            assert all_same_bits(compiled(x, residual), want)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                got = compiled(x, residual)
            graph.replay()
            assert all_same_bits(got, want)


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_every_op_passes_opcheck_on_the_real_kernels(recipe):
    linear = torch.nn.Linear(1000, 512, device="cuda", dtype=torch.bfloat16)
    layer = autotune.Linear.from_linear(linear, recipe=recipe, fallback=False)
    check_ops(layer._runtime_arguments(), recipe, randn(15, 2000), (3, 5))


def test_a_saved_program_gives_the_same_bits_in_a_new_process(tmp_path):
    block = Block("rowwise", k=1000, width=512, device="cuda", fallback=False)
    x = randn(17, 1000), randn(17, 1000)
    torch.export.save(torch.export.export(block, x), tmp_path / "block.pt2")
    torch.save(x, tmp_path / "x.pt")
    code = """
import sys, torch, autotune.ops
run = torch.export.load(sys.argv[1] + "/block.pt2").module()
torch.save(run(*torch.load(sys.argv[1] + "/x.pt")), sys.argv[1] + "/y.pt")
"""
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert all_same_bits(torch.load(tmp_path / "y.pt"), block(*x))
