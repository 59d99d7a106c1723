"""Tapes, with kernels that work on the CPU's memory through the addresses they are given."""

import ctypes
import gc
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from autotune_kernels import internals, launch_log
from autotune_kernels.launch_log import Taped, note_launch, scratch

SIZE = 6


@dataclass
class Descriptor:
    base: object
    block_shape: tuple = (SIZE,)


def floats(where):
    address = where if isinstance(where, int) else getattr(where, "base", where).data_ptr()
    return torch.frombuffer((ctypes.c_float * SIZE).from_address(address), dtype=torch.float32)


class MultiplyAdd:
    """Has the parts of a compiled Triton kernel that a tape uses."""

    function, packed_metadata, metadata = "function", "metadata", SimpleNamespace()

    def __init__(self):
        self.streams = []

    def run(self, *args):
        assert args[:3] == (7, 1, 1) and args[4:9] == ("function", "metadata", None, None, None)
        self.streams.append(args[3])
        self.compute(*args[9:])

    def compute(self, out, x, factor, shift):
        floats(out).copy_(floats(x) * factor + (0 if shift is None else floats(shift)))

    def __call__(self, *args):
        self.compute(*args)
        note_launch(self, 7, args)


@pytest.fixture(autouse=True)
def _no_gpu(monkeypatch):
    monkeypatch.setattr(launch_log, "raw_stream", lambda index: "the current stream")
    monkeypatch.setattr(internals, "_has_known_launcher", lambda compiled: False)


class Layer:
    """`6 * x + shift`, in three launches, unless `between` or `finish` changes that."""

    def __init__(self, between=lambda middle: middle, finish=lambda y: y):
        self.kernel, self.slow_calls = MultiplyAdd(), 0
        self._between, self._finish = between, finish
        self.taped = Taped(self._run)

    def _run(self, x, shift):
        self.slow_calls += 1
        first, second = (scratch(x, (SIZE,), x.dtype) for _ in range(2))
        y = x.new_empty(2, SIZE // 2)
        self.kernel(first, Descriptor(x), 2, None)
        self.kernel(second, x, 2, shift)
        self.kernel(Descriptor(y), self._between(first), 2, second)
        return self._finish(y)

    def check(self, x=None, shift=None, key="key", factor=6):
        x, shift = (torch.randn(SIZE) if given is None else given for given in (x, shift))
        y = self.taped(key, x, shift)
        torch.testing.assert_close(y, (factor * x + shift).view(2, -1))
        return x, y


def test_later_calls_run_the_same_launches_on_their_own_tensors():
    layer = Layer()
    kept = [layer.check() for _ in range(300)]
    assert layer.slow_calls == 1 and len({y.data_ptr() for _, y in kept}) == 300
    assert layer.kernel.streams == ["the current stream"] * 3 * 299


def test_each_key_has_a_tape_and_their_number_is_bounded():
    layer = Layer()
    for key in (*range(1000), 999):
        layer.check(key=key)
    assert layer.slow_calls == 1000 and len(layer.taped._tapes) <= 256


@pytest.mark.parametrize(
    ("torch_work", "factor"),
    [({"between": lambda middle: middle * 2}, 10), ({"finish": torch.clone}, 6)],
    ids=["between launches", "after them"],
)
def test_a_call_in_which_torch_works_is_never_taped(torch_work, factor):
    layer = Layer(**torch_work)
    for _ in range(3):
        layer.check(factor=factor)
    assert layer.slow_calls == 3


def test_operands_that_were_one_tensor_may_differ_later():
    layer, x = Layer(), torch.randn(SIZE)
    layer.check(x, x)
    layer.check()


def test_a_tape_keeps_no_tensor_alive():
    layer = Layer()
    seen = [weakref.ref(tensor) for _ in range(2) for tensor in layer.check()]
    gc.collect()
    assert not any(reference() is not None for reference in seen)


def test_a_call_that_raises_leaves_no_tape():
    layer = Layer(finish=lambda y: y if layer.slow_calls > 1 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        layer.check()
    layer.check()
    assert layer.slow_calls == 2 and launch_log._notes.get() is None
