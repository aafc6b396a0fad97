"""What Hopper's copy engine is told of a matrix: where it is, its shape, and the box that one copy takes.

Making a launch's descriptors anew is a large part of its time on the host, so they are remembered. They
hold an address and no tensor, so they keep no memory alive. The caller does, until it has launched.
"""

from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor

REMEMBERED = 8192  # A rank of GLM-5.2 has about a thousand for its weights.


class _Memory(NamedTuple):
    """All that Triton asks of a descriptor's tensor."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


class _Layout(gl.NVMMASharedLayout):
    """Every launch puts each of its layouts into words, to look the compiled kernel up."""

    @cached_property
    def _words(self) -> str:
        return repr(gl.NVMMASharedLayout(self.swizzle_byte_width, self.element_bitwidth, self.rank))

    def __repr__(self) -> str:
        return self._words


def for_reading(tensor: Tensor, word: torch.dtype, box: tuple[int, int]) -> TensorDescriptor:
    """The leading axes count as one, and the last is read in such words, with any padding between rows."""
    width = stride = tensor.shape[-1]
    if not tensor.is_contiguous():
        stride = tensor.view(-1, width).stride(0)
    shape = (tensor.numel() // width, stride * tensor.element_size() // word.itemsize)
    return _plain(_Memory(tensor.data_ptr(), word), shape, box)


def for_writing(matrix: Tensor, box: tuple[int, int]) -> TensorDescriptor:
    """It lets a copy stop at the end of an expert's rows."""
    return _ragged(_Memory(matrix.data_ptr(), matrix.dtype), matrix.shape[1], box)


@lru_cache(REMEMBERED)
def _plain(memory: _Memory, shape: tuple[int, int], box: tuple[int, int]) -> TensorDescriptor:
    size = memory.dtype.itemsize
    return TensorDescriptor(memory, shape, (shape[1], 1), list(box), _layout(box[1] * size, size, rank=2))


@lru_cache(REMEMBERED)
def _ragged(memory: _Memory, width: int, box: tuple[int, int]) -> TensorDescriptor:
    like = create_ragged_descriptor(torch.empty(1, width, dtype=memory.dtype, device="meta"), box)
    return TensorDescriptor(memory, like.shape, like.strides, like.block_shape, _layout(128, 2, rank=4))


@cache
def _layout(row_bytes: int, element_bytes: int, rank: int) -> gl.NVMMASharedLayout:
    """Rows of more than 16 bytes are swizzled, which spreads them over the banks of shared memory."""
    return _Layout(min(row_bytes, 128) if row_bytes > 16 else 0, 8 * element_bytes, rank)
