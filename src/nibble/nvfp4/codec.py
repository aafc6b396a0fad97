"""Quantizing and dequantizing, by Triton's kernels on a GPU and by the reference elsewhere."""

from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from nibble.errors import Refusal
from nibble.nvfp4.format import BLOCK, Packed, dequantize_reference, quantize_reference


def quantize(weight: Tensor, amax: Tensor | float | None = None) -> Packed:
    """Packs a finite `weight` [..., out, in], rounding to nearest with ties to even.

    `amax` [...] is the magnitude that sets the tensor scale, by default each matrix's largest. Matrices
    given the same `amax` get the same tensor scale.
    """
    if weight.ndim < 2 or weight.shape[-1] % BLOCK:
        raise Refusal(f"NVFP4 needs a matrix whose width {BLOCK} divides, not shape {list(weight.shape)}")
    if weight.is_cuda and _has_triton():
        from nibble.nvfp4 import kernels

        if amax is not None:
            amax = torch.as_tensor(amax, dtype=torch.float32, device=weight.device)
        return kernels.quantize(weight, amax)
    return quantize_reference(weight, amax)


def dequantize(packed: Packed, dtype: torch.dtype = torch.bfloat16, out: Tensor | None = None) -> Tensor:
    """The values, multiplied in fp32 and rounded once to `dtype`, or into `out`, which is contiguous."""
    if packed.codes.is_cuda and _has_triton():
        from nibble.nvfp4 import kernels

        return kernels.dequantize(packed, dtype, out)
    return dequantize_reference(packed, dtype, out)


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None
