"""Stand-ins for shared memory, the tensor cores and Hopper's asynchronous instructions, under Gluon's names.

An asynchronous instruction moves its data at once, but its access to shared memory stays open until
something awaits it. Two accesses to one element, of which one writes, must be ordered by such a wait.
"""

import traceback
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import triton.language as tl

from simulated.machine import Barrier, current, require
from simulated.values import Pointer, Tensor, as_tensor, garbage


@dataclass(eq=False)
class Access:
    what: str
    elements: np.ndarray
    writes: bool
    async_proxy: bool  # that of TMA and wgmma. `cp.async` is in the generic proxy, with loads and stores.


class SharedMemory:
    """A view of one allocation."""

    def __init__(self, data, dtype, allocation):
        self.data, self.dtype, self.allocation, self.shape = data, dtype, allocation, data.shape

    def _view(self, data):
        return SharedMemory(data, self.dtype, self.allocation)

    def index(self, index):
        require(0 <= int(index) < self.shape[0], f"out of bounds: {int(index)} of {self.allocation.name}")
        return self._view(self.data[int(index)])

    def slice(self, start, length, dim=0):
        require(0 <= start <= self.shape[dim] - length, f"out of bounds: a slice of {self.allocation.name}")
        return self._view(self.data[(slice(None),) * dim + (slice(start, start + length),)])

    def permute(self, order):
        return self._view(self.data.transpose(order))

    def access(self, instruction, new_values=None, async_proxy=False):
        partition, earlier = current.partition, self.allocation.accesses
        what = f"{instruction} of {partition.name}"
        access = Access(what, self.data, new_values is not None, async_proxy)
        for other in earlier - partition.seen:
            if (access.writes or other.writes) and np.shares_memory(self.data, other.elements):
                require(False, f"race in {self.allocation.name}: {what} may overlap {other.what}")
        if async_proxy and not access.writes:
            for other in earlier:
                if other.writes and not other.async_proxy and ("fenced", other) not in partition.seen:
                    fault = f"no proxy fence between {other.what} and {what}"
                    require(not np.shares_memory(self.data, other.elements), fault)
        if access.writes:
            assert (new_values.shape, new_values.dtype) == (self.shape, self.dtype)
            self.data[...] = new_values.data
        earlier.add(access)
        return access

    def load(self, layout):
        current.partition.seen.add(self.access("a load"))
        return Tensor(self.data.copy(), self.dtype)

    def store(self, value):
        current.partition.seen.add(self.access("a store", value))

    def _keep_alive(self):
        pass

    @property
    def barrier(self):
        barrier = self.allocation.barriers.get(self.data.ctypes.data)
        require(barrier, f"an mbarrier in {self.allocation.name} was never initialized")
        return barrier


def allocate_shared_memory(dtype, shape, layout):
    caller = traceback.extract_stack(limit=2)[0]
    allocation = SimpleNamespace(name=f"{caller.name}:{caller.lineno}", accesses=set(), barriers={})
    return SharedMemory(Tensor(np.full(shape, garbage(dtype)), dtype).data, dtype, allocation)


def fence_async_shared():
    seen = current.partition.seen
    seen |= {("fenced", a) for a in seen if isinstance(a, Access) and a.writes and not a.async_proxy}


def _retire(accesses, outstanding):
    while len(accesses) > outstanding:
        current.partition.seen.update(accesses.pop(0))


class mbarrier:
    MBarrierLayout = object

    def init(memory, count):
        barriers = memory.allocation.barriers
        barrier = Barrier(f"mbarrier {len(barriers)} of {memory.allocation.name}", int(count))
        barriers[memory.data.ctypes.data] = barrier
        current.partition.program.mbarriers.append(barrier)

    def expect(memory, size, pred=True):
        if pred:
            memory.barrier.update(current.partition.seen, arrivals=1, expected_bytes=size)
            current.partition.pause()

    def arrive(memory, *, count=1, pred=True):
        if pred:
            memory.barrier.update(current.partition.seen, arrivals=count)
            current.partition.pause()

    def wait(memory, phase, pred=True, deps=()):
        if pred:
            memory.barrier.wait(int(phase))


def named_barrier(instruction, number, threads):
    """PTX's `bar.sync` and `bar.arrive`."""
    partition = current.partition
    barrier = partition.program.named_barriers.setdefault(number, Barrier(f"barrier {number}", threads))
    parity = barrier.phase % 2
    barrier.update(partition.seen, arrivals=32 * partition.warps)
    if instruction == "sync":
        barrier.wait(parity)


class Descriptor:
    def __init__(self, memory, host):
        self.memory, self.dtype, self.layout = memory, memory.dtype, None
        self.shape, self.strides = host.shape, host.strides
        self.item_bytes = self.dtype.primitive_bitwidth // 8
        size = int(np.prod(host.block_shape)) * self.item_bytes
        self.block_type = SimpleNamespace(shape=tuple(host.block_shape), nbytes=size)

    def box(self, corner):
        """Pointers to a block, and which of them are inside the tensor."""
        corner = [int(as_tensor(start).to(tl.int32)) for start in corner]
        require(corner[-1] * self.item_bytes % 16 == 0, f"a misaligned TMA block of {self.memory.name}")
        axes = np.ix_(*(c + np.arange(n) for c, n in zip(corner, self.block_type.shape, strict=True)))
        offsets, inside = 0, True
        for axis, size, stride in zip(axes, self.shape, self.strides, strict=True):
            offsets, inside = offsets + axis * stride, inside & (axis >= 0) & (axis < size)
        return Pointer(self.memory, offsets), Tensor(inside, tl.int1)


class tma:
    def async_copy_global_to_shared(descriptor, corner, barrier, result, pred=True):
        if pred:
            pointers, inside = descriptor.box(corner)
            access = result.access("a TMA load", pointers.load(inside, 0), async_proxy=True)
            size, barrier = descriptor.block_type.nbytes, barrier.barrier
            current.partition.program.in_flight.append(lambda: barrier.update({access}, expected_bytes=-size))
            current.partition.pause()

    def async_copy_shared_to_global(descriptor, corner, source):
        current.partition.tma_stores.append({source.access("a TMA store", async_proxy=True)})
        pointers, inside = descriptor.box(corner)
        pointers.store(Tensor(source.data, source.dtype), inside)

    def store_wait(pendings):
        _retire(current.partition.tma_stores, pendings)

    async_load, async_store = async_copy_global_to_shared, async_copy_shared_to_global


class async_copy:
    def async_copy_global_to_shared(result, pointers, mask=None, **cache_hints):
        current.partition.copies.add(result.access("a cp.async", pointers.load(mask, 0)))

    def mbarrier_arrive(memory, increment_count=True):
        """Every thread arrives when its copies have landed. `increment_count` adds an arrival first."""
        partition, barrier = current.partition, memory.barrier
        threads, copies = 32 * partition.warps, set(partition.copies)
        if increment_count:
            barrier.update(arrivals=-threads)
        partition.program.in_flight.append(lambda: barrier.update(copies, arrivals=threads))
        partition.pause()

    async_load = async_copy_global_to_shared


def mma_v2(a, b, acc):
    """PTX's `mma.sync`, on registers. Tensors of three dimensions are batches of matrices."""
    assert a.dtype == b.dtype and a.shape[:-2] == b.shape[:-2] and acc.shape == (*a.shape[:-1], b.shape[-1])
    return Tensor(a.data @ b.data + acc.data, tl.float32)


class Accumulator(Tensor):
    """A wgmma's result. Until that is awaited, only another wgmma may use it."""

    def __init__(self, data, accesses):
        super().__init__(data, tl.float32)
        self.accesses = accesses

    @property
    def data(self):
        require(self.accesses <= current.partition.seen, "an accumulator is read before its wgmma has ended")
        return self._data


def warpgroup_mma(a, b, acc, *, use_acc=True, is_async=False):
    accesses = {operand.access("a wgmma", async_proxy=True) for operand in (a, b)}
    current.partition.wgmmas.append(accesses)
    if not is_async:
        _retire(current.partition.wgmmas, 0)
    return Accumulator(a.data @ b.data + (acc._data if use_acc else 0), accesses)


def warpgroup_mma_wait(num_outstanding, deps):
    _retire(current.partition.wgmmas, num_outstanding)
    return deps[0] if len(deps) == 1 else tuple(deps)
