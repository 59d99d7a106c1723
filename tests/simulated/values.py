"""Values in registers, and pointers to global memory. Floats of every width are held as rounded FP32."""

import operator
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl

from simulated.machine import PREVIOUS_KERNEL, current, require

TORCH_TYPES = {
    tl.int1: torch.bool,
    tl.int8: torch.int8,
    tl.uint8: torch.uint8,
    tl.int16: torch.int16,
    tl.int32: torch.int32,
    tl.int64: torch.int64,
    tl.float8e4nv: torch.float8_e4m3fn,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float32: torch.float32,
}  # in the order of type promotion
TRITON_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}
RANK = {dtype: rank for rank, dtype in enumerate(TORCH_TYPES)}
FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()


def garbage(dtype):
    return np.nan if dtype.is_floating() else -77777 % -(2 ** (dtype.int_bitwidth - 1))


class Tensor:
    type = SimpleNamespace(layout=None)

    def __init__(self, data, dtype):
        """`data` must already fit `dtype`. `to` rounds."""
        held_as = np.float32 if dtype.is_floating() else bool if dtype.is_bool() else np.int64
        self._data, self.dtype = np.asarray(data, held_as), dtype
        self.shape = self._data.shape

    @property
    def data(self):
        return self._data

    def to(self, dtype, bitcast=False):
        if bitcast:
            bits = torch.tensor(self.data).to(TORCH_TYPES[self.dtype]).view(TORCH_TYPES[dtype])
            return Tensor(bits.float().numpy() if dtype.is_floating() else bits.numpy(), dtype)
        if dtype.is_int() and not dtype.is_bool():
            return checked(self.data, dtype)
        if dtype.is_bool() or dtype in (self.dtype, tl.float32):
            return Tensor(self.data, dtype)
        values = torch.tensor(self.data, dtype=torch.float32)
        values = values.clamp(-448, 448) if dtype.is_fp8() else values  # the GPU's conversion saturates
        return Tensor(values.to(TORCH_TYPES[dtype]).float().numpy(), dtype)

    def reshape(self, *shape):
        return Tensor(self.data.reshape(*shape), self.dtype)

    def expand_dims(self, axis):
        return Tensor(np.expand_dims(self.data, axis), self.dtype)

    def permute(self, *order):
        return Tensor(self.data.transpose(*order), self.dtype)

    def split(self):
        return self[..., 0], self[..., 1]

    def __getitem__(self, index):
        return Tensor(self.data[index], self.dtype)

    def __neg__(self):
        return Tensor(-self.data, self.dtype)

    def __invert__(self):
        return Tensor(~self.data, self.dtype)

    def __index__(self):
        return int(self.data.item())

    def __bool__(self):
        return bool(self.data.item())


def as_tensor(value):
    """What Triton makes of a number that is assigned to a variable. Anything else stays as it is."""
    if type(value) is tuple:
        return tuple(map(as_tensor, value))
    if type(value) is int:
        return Tensor(value, tl.int32 if -(2**31) <= value < 2**31 else tl.int64)
    dtype = {bool: tl.int1, float: tl.float32}.get(type(value))
    return value if dtype is None else Tensor(value, dtype)


def checked(data, dtype):
    """Integers, which must not wrap around."""
    low, high = dtype.get_int_min_value(), dtype.get_int_max_value()
    require(low <= data.min() and data.max() <= high, f"{dtype} overflow")
    return Tensor(data, dtype)


def elementwise(function, result=None):
    def apply(*operands):
        if any(isinstance(operand, Pointer) for operand in operands):
            return NotImplemented
        tensors = as_tensor(operands)
        dtype = max((tensor.dtype for tensor in tensors), key=RANK.get)
        # A literal does not widen a tensor of its own kind.
        typed = [t.dtype for t in operands if isinstance(t, Tensor) and t.dtype.kind() == dtype.kind()]
        dtype = max(typed, key=RANK.get, default=dtype)
        data = function(*(tensor.data for tensor in tensors))
        if result or dtype.is_bool():
            return Tensor(data, result or dtype)
        return Tensor(data, tl.float32).to(dtype) if dtype.is_floating() else checked(data, dtype)

    return apply


def _divide(a, b):
    """Rounds toward zero, unlike Python."""
    require(b.all(), "division by zero")
    return (a - np.fmod(a, b)) // b


_OPERATORS = {"floordiv": elementwise(_divide), "mod": elementwise(lambda a, b: a - _divide(a, b) * b)}
_OPERATORS["truediv"] = elementwise(operator.truediv, tl.float32)
for _name in ("add", "sub", "mul", "and", "or", "xor", "lshift", "rshift"):
    _OPERATORS[_name] = elementwise(getattr(operator, f"__{_name}__"))
for _name, _apply in _OPERATORS.items():
    setattr(Tensor, f"__{_name}__", _apply)
    setattr(Tensor, f"__r{_name}__", lambda a, b, apply=_apply: apply(b, a))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Tensor, f"__{_name}__", elementwise(getattr(operator, _name), tl.int1))


class Memory:
    """The elements from a torch tensor's first to its last."""

    def __init__(self, name, tensor, written):
        """`written` holds the storages that earlier kernels write, by address. It is shared by launches."""
        span = 1 + sum(
            (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        self.flat = tensor.detach().as_strided((span if tensor.numel() else 0,), (1,))
        self.name, self.written, self.dtype = name, written, TRITON_TYPES[tensor.dtype]

    def _check(self, offsets, writing):
        outside = offsets[(offsets < 0) | (offsets >= len(self.flat))]
        require(not outside.size, f"out of bounds: {outside[:1]} of the {len(self.flat)} in {self.name}")
        storage = self.flat.untyped_storage()
        if writing:
            self.written[storage.data_ptr()] = storage
        early = storage.data_ptr() in self.written and PREVIOUS_KERNEL not in current.partition.seen
        require(not early, f"{self.name} is used before the previous kernel has ended")

    def read(self, offsets):
        self._check(offsets, writing=False)
        if self.dtype.is_fp8():
            return FP8_VALUES[self.flat.view(torch.uint8).numpy()[offsets]]
        values = self.flat[torch.from_numpy(offsets)]
        return (values.float() if self.dtype.is_floating() else values).numpy()

    def write(self, offsets, values):
        self._check(offsets, writing=True)
        self.flat[torch.from_numpy(offsets)] = torch.from_numpy(values).to(self.flat.dtype)


class Pointer:
    type = Tensor.type

    def __init__(self, memory, offsets=0):
        self.memory, self.offsets = memory, np.asarray(offsets, np.int64)
        self.shape, self.dtype = self.offsets.shape, SimpleNamespace(element_ty=memory.dtype)

    def __add__(self, offsets):
        return Pointer(self.memory, self.offsets + as_tensor(offsets).data)

    __radd__ = __add__

    def __sub__(self, offsets):
        return self + -offsets

    def __getitem__(self, index):
        return Pointer(self.memory, self.offsets[index])

    def load(self, mask=None, other=None, **cache_hints):
        offsets, mask = np.broadcast_arrays(self.offsets, True if mask is None else as_tensor(mask).data)
        other = garbage(self.memory.dtype) if other is None else as_tensor(other).data
        result = Tensor(np.full(offsets.shape, other), self.memory.dtype)
        result.data[mask] = self.memory.read(offsets[mask])
        return result

    def store(self, value, mask=None, **cache_hints):
        value, mask = as_tensor(value).to(self.memory.dtype), True if mask is None else as_tensor(mask).data
        offsets, values, mask = np.broadcast_arrays(self.offsets, value.data, mask)
        self.memory.write(offsets[mask], values[mask])
