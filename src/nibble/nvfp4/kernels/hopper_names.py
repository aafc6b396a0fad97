"""What Gluon has renamed since Triton 3.6. tests/ops/test_compiling.py compiles under a later one too."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
gather_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_IS_PUBLIC = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))


@gluon.jit
def reshaped(buffers: gl.shared_memory_descriptor, shape: gl.constexpr) -> gl.shared_memory_descriptor:
    """The same memory, in the same layout."""
    if _IS_PUBLIC:
        return buffers.reinterpret(buffers.dtype, shape, buffers.layout)
    else:
        return buffers._reinterpret(buffers.dtype, shape, buffers.layout)
