"""What the C allocator does with the memory of freed tensors."""

import ctypes
import sys

M_MMAP_THRESHOLD = -3  # From glibc's malloc.h.
LARGE_BYTES = 4 << 20


def return_large_blocks() -> None:
    """From now on, a large tensor's memory goes back to the system when it is freed, at some cost in time.

    Otherwise glibc keeps blocks of up to 32 MB in its heap, where small ones that live on come between them.
    The process then grows with every layer, though each layer's activations are freed.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, LARGE_BYTES)
