"""A store of the cache is [slots, width]. Kernels read its address from a tensor, so a graph outlives it."""

import triton
import triton.language as tl


@triton.jit
def open_store(address: tl.tensor, like: tl.tensor, FP8: tl.constexpr = False) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(tl.float8e4nv) if FP8 else like.dtype), 16)


@triton.jit
def put(target: tl.tensor, values: tl.tensor, inside: tl.tensor, LARGEST: tl.constexpr) -> None:
    """LARGEST is that of FP8, or else 0."""
    if LARGEST > 0:
        values = tl.clamp(values.to(tl.float32), -LARGEST, LARGEST, tl.PropagateNan.ALL)
    tl.store(target, values, inside)


def padded_size(size: int) -> int:
    return max(1 << max(size - 1, 0).bit_length(), 16)


def interpreters_limit(longest: int) -> int:
    """The interpreter cannot run `range` of a tensor, so its loops go to this limit. On a GPU it is 0."""
    return longest if triton.knobs.runtime.interpret else 0
