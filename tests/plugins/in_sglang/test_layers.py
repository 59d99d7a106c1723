"""FP8 checkpoints, through the entry point. With a GPU, these tests run our real kernels."""

import pytest
import torch

from plugins.checkpoints import FORMATS, HIDDEN, WIDTH, Checkpoint
from plugins.in_sglang.rig import DEVICE, quantize_groups, quantize_statically, without_cuda

SHAPES = {
    **{form: f"{recipe}: 768x256*1, 256x384*1" for form, recipe in FORMATS.items()},
    "channel-static": "rowwise: 768x256*1, 256x384*1",
    "fp8-static": "rowwise: 768x256*1; static tensorwise: 256x384*1",
    "online": "rowwise: 768x256*1, 256x384*1",
}
STATIC, BLOCK = ("static", "fp8-static", "channel-static"), ("block", "fp8-block")
SIZES = 1, 2, 3, 17, 100, 513, 5000


def load(rig, form, **options):
    checkpoint = Checkpoint(None if form == "online" else form, **options)
    for name, tensor in checkpoint.tensors.items():
        if name.endswith("input_scale"):
            tensor *= 8  # so that no value is clipped, even among thousands of rows
    return checkpoint, rig.load(checkpoint, "fp8" if form == "online" else None)


def rows(*sizes, dtype=torch.bfloat16):
    return torch.randn(*sizes, HIDDEN).to(DEVICE, dtype)


def is_right(checkpoint, y, x):
    return y.dtype == x.dtype and y.shape == x.shape and checkpoint.error(y.cpu(), x.cpu()) < 0.1


def fused_static(layer, x):
    return (*quantize_statically(x, layer.input_scale), x.dtype)


def fused_per_token(layer, x):
    return (*quantize_groups(x, x.shape[-1]), x.dtype)


def fused_block(layer, x):
    return quantize_groups(x, 128)


def fused_block_for_deep_gemm(layer, x):
    """Its scales are column-major, with each column padded to a multiple of 16 bytes."""
    values, scale = quantize_groups(x, 128)
    m, groups = scale.shape
    return values, scale.new_empty(groups, m + -m % 4).t()[:m].copy_(scale)


def fused_for(form):
    return fused_static if form in STATIC else fused_block if form in BLOCK else fused_per_token


def update_in_place(rig, model, form):
    """Sends another checkpoint's loaded parameters, as a trainer does. Every scale changes."""
    checkpoint, source = load(rig, form, seed=1)
    tensors = {name: parameter.data for name, parameter in source.named_parameters()}
    tensors |= {name: tensor * 2 for name, tensor in tensors.items() if name.endswith("input_scale")}
    scale = next(name for name in tensors if name.startswith("down_proj.weight_scale"))
    tensors[scale] = tensors[scale] * 3
    checkpoint.layers["down_proj"][0].mul_(3)
    with without_cuda():
        done, message = rig.updater(model).update_weights_from_tensor(list(tensors.items()), "direct")
    assert done, message
    return checkpoint


@pytest.mark.parametrize("form", SHAPES)
def test_each_format_runs_our_kernels_at_any_m_and_compiles_only_at_the_start(rig, form):
    checkpoint, model = load(rig, form)
    rig.compiled.clear()
    for m in SIZES:
        x = rows(m)
        assert is_right(checkpoint, model(x), x), m
        assert is_right(checkpoint, model(x, fused_for(form)), x), m
    assert not rig.compiled and not rig.warnings
    [line] = rig.lines
    assert "2 linear layers: 0 tuned, 0 shipped, 2 default, 0 declined." in line
    assert f"[{SHAPES[form]}]" in line
    assert {(handle.problem.n, handle.mode) for handle in rig.precompiled} == {(768, "graph"), (256, "graph")}


@pytest.mark.parametrize("form", ["channel", "fp8-static", "fp8-block"])
def test_fp16_with_a_bias(rig, form):
    checkpoint, model = load(rig, form, dtype=torch.float16, bias=True)
    rig.compiled.clear()
    for m in SIZES:
        x = rows(m, dtype=torch.float16)
        assert is_right(checkpoint, model(x), x), m
        assert form in BLOCK or is_right(checkpoint, model(x, fused_for(form)), x), m
    assert not rig.compiled


@pytest.mark.parametrize("form", BLOCK)
def test_block_scales_laid_out_for_deep_gemm(rig, form):
    checkpoint, model = load(rig, form)
    for m in SIZES:
        x = rows(m)
        assert is_right(checkpoint, model(x, fused_block_for_deep_gemm), x), m


@pytest.mark.parametrize("form", STATIC)
def test_a_static_layer_takes_the_scale_that_comes_with_its_input(rig, form):
    checkpoint, model = load(rig, form)
    x = rows(5)
    assert is_right(checkpoint, model(x, lambda layer, x: quantize_statically(x, layer.input_scale * 2)), x)


@pytest.mark.parametrize("form", ["channel", "static", "fp8-block"])
def test_a_batch_of_sequences_and_an_empty_one(rig, form):
    checkpoint, model = load(rig, form)
    for quantize in (None, fused_for(form)):
        x = rows(3, 5)
        assert is_right(checkpoint, model(x, quantize), x)
        assert model(rows(0), quantize).shape == (0, HIDDEN)


@pytest.mark.parametrize("form", ["channel", "block"])
def test_output_goes_into_the_callers_memory(rig, form):
    layer = load(rig, form)[1].down_proj
    x, output = torch.randn(5, WIDTH).to(DEVICE, torch.bfloat16), rows(5)
    assert layer(x, output_tensor=output)[0] is output
    assert torch.equal(output, layer(x)[0])


@pytest.mark.parametrize("form", SHAPES)
def test_there_is_no_second_copy_of_a_weight(rig, form):
    layer = load(rig, form)[1].down_proj
    tensors = [*layer.parameters(), *vars(layer).values(), *vars(layer.autotune_kernel).values()]
    held = sum(t.untyped_storage().nbytes() for t in tensors if isinstance(t, torch.Tensor))
    assert HIDDEN * WIDTH < held < 1.06 * HIDDEN * WIDTH


@pytest.mark.parametrize("form", SHAPES)
def test_weights_updated_in_place_give_the_new_output(rig, form):
    _, model = load(rig, form)
    x = rows(5)
    model(x), model(x, fused_for(form))
    new = update_in_place(rig, model, form)
    assert is_right(new, model(x), x) and is_right(new, model(x, fused_for(form)), x)


@pytest.mark.parametrize("form", BLOCK)
def test_weights_updated_from_disk_give_the_new_output(rig, form):
    """SGLang itself can do this only for block formats, whose parameters keep their loaders."""
    _, model = load(rig, form)
    x, new = rows(5), Checkpoint(form, seed=1)
    model(x)
    with without_cuda():
        done, message = rig.updater(model).update_weights_from_disk(rig.save(new), "safetensors")
    assert done, message
    assert is_right(new, model(x), x) and len(rig.lines) == 1


@pytest.mark.parametrize("form", ["channel", "static", "fp8-block"])
@pytest.mark.parametrize("backed_up", [False, True])
def test_waking_from_sleep(rig, form, backed_up):
    """The memory saver keeps the weights' addresses and loses their contents, unless it has a backup."""
    checkpoint, model = load(rig, form)
    x, backup = rows(5), {parameter: parameter.data.clone() for parameter in model.parameters()}
    model(x)
    for parameter in backup:
        parameter.data.untyped_storage().fill_(255)
    if backed_up:
        for parameter, saved in backup.items():
            parameter.data.copy_(saved)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
    else:
        checkpoint = update_in_place(rig, model, form)
    assert is_right(checkpoint, model(x), x) and is_right(checkpoint, model(x, fused_for(form)), x)


@pytest.mark.parametrize("form", ["channel", "static", "fp8-block"])
def test_torch_compile_traces_a_layer_to_our_op(rig, form):
    _, model = load(rig, form)
    x, ops = rows(5), []

    def backend(graph, inputs):
        targets = (str(node.target) for node in graph.graph.nodes)
        ops.extend(target for target in targets if target.startswith("autotune."))
        return graph

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for quantize in (None, fused_for(form)):
        assert torch.equal(compiled(x, quantize), model(x, quantize))
    assert ops == ["autotune.linear.default"] * 2 + ["autotune.quantized_linear.default"] * 2


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("form", ["channel", "static", "fp8-static", "fp8-block"])
def test_a_cuda_graph_replays_with_new_input_and_new_weights(rig, form):
    _, model = load(rig, form)
    x, graph = rows(8), torch.cuda.CUDAGraph()
    model(x), model(x, fused_for(form))
    with torch.cuda.graph(graph):
        outputs = model(x), model(x, fused_for(form))
    new = update_in_place(rig, model, form)
    x.copy_(rows(8))
    graph.replay()
    assert all(is_right(new, y, x) for y in outputs)
