"""The parts of Gluon that are private, or that differ between Triton releases."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

# Renamed in Triton 3.9.
async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.jit
def keep_alive(buffer: gl.shared_memory_descriptor) -> None:
    """Stops Triton from reusing a shared-memory buffer before this point. It emits no instruction."""
    buffer._keep_alive()
