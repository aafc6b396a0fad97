"""Host memory that a GPU copies from at the bus's full speed, and that its kernels can read.

torch's own pinning would round each size up to a power of 2, and fault its pages in on one core.
"""

import mmap
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

PORTABLE_AND_MAPPED = 3
SLAB_BYTES = 2**30
ALIGNMENT = 512


def pinned_zeros(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """For `device`, and for as long as the result's memory is in use. A CPU needs no pinning."""
    return _tensor(_pages(shape.numel() * dtype.itemsize, device), shape, dtype)


def pinned_copy(tensor: Tensor) -> Tensor:
    return pinned_zeros(tensor.shape, tensor.dtype, tensor.device).copy_(tensor)


def sent(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy from pageable memory would make the host wait for all the work that the GPU has queued."""
    source = torch.from_numpy(values)
    return source.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else source.to(device)


def parked(tensor: Tensor) -> Tensor:
    """A copy that is short-lived, in memory that stays pinned for the next. The host does not wait for it.

    That memory is used again as soon as the copy is dropped, so all work on it must be on one stream.
    """
    slabs = _slabs.setdefault(tensor.device, [])
    size = -(-max(tensor.nbytes, 1) // ALIGNMENT) * ALIGNMENT
    if not (slab := next((each for each in slabs if each.room >= size), None)):
        slabs[:] = [each for each in slabs if each.parts]  # The empty ones are too small.
        slabs.append(slab := _Slab(_pages(size * max(SLAB_BYTES // size, 1), tensor.device)))
    return _tensor(slab.take(size), tensor.shape, tensor.dtype).copy_(tensor.detach(), non_blocking=True)


class _Slab:
    """It is filled from the front, and again once all its parts have been dropped."""

    def __init__(self, pages: np.ndarray) -> None:
        self._pages, self._end = pages, 0
        self.parts = weakref.WeakValueDictionary[int, np.ndarray]()

    @property
    def room(self) -> int:
        return len(self._pages) - self._end * bool(self.parts)

    def take(self, size: int) -> np.ndarray:
        start = len(self._pages) - self.room
        self._end = start + size
        self.parts[start] = part = self._pages[start : self._end]
        return part


_slabs: dict[torch.device, list[_Slab]] = {}


def _tensor(pages: np.ndarray, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Its storage keeps `pages` alive."""
    return torch.from_numpy(pages).view(dtype)[: shape.numel()].view(shape).detach()


def _pages(size: int, device: torch.device) -> np.ndarray:
    mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    pages = np.frombuffer(mapping, np.uint8)
    if device.type != "cuda":
        return pages
    # A fork would copy pinned pages at once. Huge ones are faster to fault in and to pin.
    for advice in (mmap.MADV_DONTFORK, mmap.MADV_HUGEPAGE):
        with suppress(OSError):
            mapping.madvise(advice)
    torch.from_numpy(pages).zero_()  # On all cores.
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(pages.ctypes.data, size, PORTABLE_AND_MAPPED))

    def unpin(address: int, _: mmap.mmap) -> None:
        torch.cuda.synchronize()
        runtime.cudaHostUnregister(address)

    weakref.finalize(pages, unpin, pages.ctypes.data, mapping).atexit = False
    return pages
