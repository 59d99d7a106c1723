"""Stands in for both `tl` and `gl`. It has what our kernels use, and ignores layouts."""

import builtins
import re

import numpy as np
import triton.language as tl

from simulated import hopper
from simulated.machine import PREVIOUS_KERNEL, current
from simulated.values import Pointer, Tensor, as_tensor, elementwise


def __getattr__(name):
    if name.endswith("Layout"):
        return lambda *arguments, **keywords: None
    if isinstance(getattr(tl, name, None), tl.dtype):
        return getattr(tl, name)
    raise AttributeError(f"the simulator has no stand-in for `{name}`")


load, store, reshape = Pointer.load, Pointer.store, Tensor.reshape
allocate_shared_memory, static_range = hopper.allocate_shared_memory, builtins.range
minimum, maximum, abs = elementwise(np.fmin), elementwise(np.fmax), elementwise(np.abs)
exp2, rsqrt = elementwise(np.exp2), elementwise(lambda x: 1 / np.sqrt(x))
div_rn = elementwise(np.divide)


def range(*bounds):
    return (as_tensor(i) for i in builtins.range(*bounds))


def program_id(axis):
    return as_tensor(current.partition.program.index)


def num_programs(axis):
    return as_tensor(current.partition.program.count)


def num_warps():
    return current.partition.warps


def cdiv(a, b):
    return (a + (b - 1)) // b


def arange(start, end, layout=None):
    return Tensor(np.arange(start, end), tl.int32)


def full(shape, value, dtype, layout=None):
    return Tensor(np.full(shape, as_tensor(value).data), dtype)


def zeros(shape, dtype, layout=None):
    return full(shape, 0, dtype)


def convert_layout(value, layout, assert_trivial=False):
    return value


def where(condition, a, b):
    return elementwise(lambda a, b: np.where(as_tensor(condition).data, a, b))(a, b)


def max(x, axis=None, keep_dims=False):
    return Tensor(np.fmax.reduce(x.data, axis, keepdims=keep_dims), x.dtype)


def sum(x, axis=None, keep_dims=False):
    return Tensor(x.data.sum(axis, keepdims=keep_dims), tl.int32 if x.dtype.is_bool() else x.dtype)


def cumsum(x, axis):
    return Tensor(x.data.cumsum(axis), x.dtype)


def gather(source, index, axis):
    assert (source.data.ndim, axis) == (1, 0)
    return source[index.data]


def histogram(x, bins, mask):
    return Tensor(np.bincount(x.data[mask.data], minlength=bins), tl.int32)


def warp_specialize(functions_and_args, worker_num_warps, worker_num_regs):
    current.partition.program.run_partitions(functions_and_args, [num_warps(), *worker_num_warps])


def _fp8_to_bf16(fp8_bytes):
    """It moves bits as the PTX does, so a NaN comes out as 480."""
    bits = (fp8_bytes.data << 4 & 0x87F0).astype(np.uint32) << 16
    return Tensor(bits.view(np.float32) * np.float32(2**120), tl.bfloat16)


def inline_asm_elementwise(asm, constraints, args, dtype, is_pure, pack):
    if args and (args[0].dtype, dtype) == (tl.int8, tl.bfloat16):
        return _fp8_to_bf16(*args)
    if barrier := re.match(r"bar\.(sync|arrive) (\d+), (\d+);", asm):
        hopper.named_barrier(barrier[1], int(barrier[2]), int(barrier[3]))
    elif asm.startswith("griddepcontrol.wait"):
        current.partition.seen.add(PREVIOUS_KERNEL)
    elif not asm.startswith(("griddepcontrol.launch_dependents", "prefetch.")):
        raise NotImplementedError(f"the simulator has no stand-in for `{asm}`")
    return None
