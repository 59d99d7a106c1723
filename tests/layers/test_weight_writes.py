"""A write to the 16-bit weight reaches the FP8 copy beside it."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn

import autotune
from autotune import AutotuneError, Linear, ops
from autotune.layers import weight_copies
from layers.tiny import linear, rows, same_state, stack

WRITES = {
    "copy": lambda layer, new: layer.weight.copy_(new),
    "slices": lambda layer, new: [layer.weight[at].copy_(new[at]) for at in (slice(32), slice(32, 64))],
    "state": lambda layer, new: layer.state_dict()["weight"].copy_(new),
    "data": lambda layer, new: setattr(layer.weight, "data", new.clone()),
    "through data": lambda layer, new: layer.weight.data.copy_(new),
    "swap": lambda layer, new: layer._parameters.update(weight=nn.Parameter(new.clone(), False)),
}


@pytest.fixture(autouse=True)
def _both_copies(gpu):
    gpu.tune((64, 128), few=50.0)


def make():
    return Linear.from_linear(linear(64, 128, bias=False))


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("built_in_inference", [False, True])
@pytest.mark.parametrize("written_in_inference", [False, True])
def test_the_next_call_renews_the_copy_in_place(write, built_in_inference, written_in_inference):
    with torch.inference_mode(built_in_inference):
        layer = make()
    want, x, address = make(), rows(32), layer.weight_fp8.data_ptr()
    for new in (make(), want):
        with torch.inference_mode(written_in_inference):
            write(layer, new.weight)
        assert torch.equal(layer(x), new(x))
    assert layer.weight_fp8.data_ptr() == address


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_bf16_call_gives_torchs_own_result_on_the_new_weight(gpu, write):
    layer, new = make(), make().weight
    layer(rows(8))
    write(layer, new)
    for x in (rows(8), rows(8).view(2, 4, 128), rows(32).view(8, 4, 128)[:, -1:]):
        assert torch.equal(layer(x), nn.functional.linear(x.contiguous(), new))
    assert not gpu.launched


def test_a_bf16_call_gives_an_unfrozen_weight_its_gradient():
    layer, x = make(), rows(8)
    layer.weight.requires_grad_()
    layer(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, x.sum(0).expand(64, -1))


@pytest.mark.parametrize(
    "use",
    [
        lambda layer: (layer(rows(8)), layer)[1],  # in BF16, as the warm-up for a capture may be
        lambda layer: (layer(ops.quantize(rows(8))), layer)[1],
        lambda layer: (layer.load_state_dict({}, strict=False), layer)[1],
        lambda layer: (layer.state_dict(), layer)[1],
        lambda layer: layer.half().bfloat16(),
        lambda layer: pickle.loads(pickle.dumps(layer)),
        copy.deepcopy,
    ],
)
def test_no_other_use_loses_a_write_or_the_next_one(use):
    layer = make()
    for want in (make(), make()):
        layer.weight.copy_(want.weight)
        layer = use(layer)
        assert torch.equal(layer.weight_fp8.float(), want.weight_fp8.float())


def test_a_write_is_saved(tmp_path):
    model, loaded = stack((64, 128)), stack((64, 128))
    autotune.convert(model, memory_budget=2)
    model[0].weight.neg_()
    autotune.save(model, tmp_path)
    autotune.load(loaded, tmp_path)
    assert same_state(loaded, model) and (loaded[0].weight_fp8.float() * loaded[0].weight).min() >= 0


def test_a_write_through_a_tied_weight_is_seen():
    source, x = linear(64, 128), rows(32)
    layer = Linear.from_linear(source)
    source.weight.mul_(3)
    assert torch.equal(layer(x), Linear.from_linear(source)(x))


def test_compiled_code_sees_a_write():
    torch.compiler.reset()
    layer, want, x = make(), make(), rows(32)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    compiled(x)
    layer.weight.copy_(want.weight)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(x), want(x))


def test_nothing_is_quantized_again_without_a_write(monkeypatch):
    layer, state, x = make(), make().state_dict(), rows(32)
    layer.load_state_dict(state)
    want = layer(x)
    monkeypatch.setattr(weight_copies, "quantize_weight", lambda *args: pytest.fail("quantized again"))
    assert torch.equal(copy.deepcopy(layer).half().bfloat16()(x), want)


def test_a_capture_refuses_a_write_that_no_call_has_followed(gpu, monkeypatch):
    monkeypatch.setattr(Linear, "_is_capturing", lambda self: gpu.capturing)
    layer, want, x = make(), make(), rows(32)
    layer.weight.copy_(want.weight)
    gpu.capturing = True
    with pytest.raises(AutotuneError, match="call the layer once before capturing"):
        layer(x)
    gpu.capturing = False
    assert torch.equal(layer(x), want(x))


def test_data_of_another_shape_fails_loudly():
    layer = make()
    layer.weight.data = rows(32)
    with pytest.raises(AutotuneError, match="type, device or shape"):
        layer(rows(32))


def test_the_watch_keeps_nothing_alive():
    layer = make()
    old = weakref.ref(layer.weight)
    layer.weight = make().weight
    assert old() is None
    gone = weakref.ref(layer)
    del layer
    assert gone() is None


def test_compiled_code_sees_a_write_from_quantized_input_and_after_a_copy_is_gone():
    torch.compiler.reset()
    layer, want, x = make(), make(), rows(8)
    compiled = torch.compile(lambda x: layer(ops.quantize(x)), backend="aot_eager", fullgraph=True)
    compiled(x)
    copy.copy(layer)  # which shares the layer's memory
    layer.weight.copy_(want.weight)
    assert torch.equal(compiled(x), want(ops.quantize(x)))


def test_the_buffers_of_a_watched_layer_save_as_plain_tensors(tmp_path):
    layer = make()
    torch.save(dict(layer.named_buffers()), tmp_path / "buffers.pt")
    loaded = torch.load(tmp_path / "buffers.pt", weights_only=True)
    assert torch.equal(loaded["weight_fp8"].float(), layer.weight_fp8.float())
