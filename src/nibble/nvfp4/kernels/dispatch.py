"""Chooses the kernel for a packed product, from the card and the shapes alone."""

from functools import cache

import torch
import triton
from torch import Tensor

from nibble.nvfp4.format import Packed
from nibble.nvfp4.kernels import few_rows, portable
from nibble.nvfp4.kernels.codec import dequantize

FEW_TOKENS = 16
# The portable fused kernel decodes a weight again for each tile of tokens. Beyond this many tokens an
# expert, it is quicker to decode once into memory.
MOST_TOKENS_TO_FUSE = 128
BUFFER_BYTES = 2**28
# A lone matrix of up to this many values has too few tiles to fill a card, which cuBLAS copes with better.
SMALL_MATRIX = 2**25


def multiply(x: Tensor, packed: Packed, ends: Tensor | None, transpose: bool) -> Tensor:
    """x [tokens, in] times the transposed weight, or x [tokens, out] times the weight."""
    x = x.contiguous()
    if len(x) == 0:
        return x.new_empty(0, packed.shape[-2 if transpose else -1])
    tokens_an_expert = len(x) / packed.tensor_scale.numel()
    if transpose and tokens_an_expert <= FEW_TOKENS and few_rows.suits(x, packed):
        tiling = few_rows.choose(tokens_an_expert, packed)
        return few_rows.multiply(x, [packed], ends, tiling)
    if _is_small(packed):
        return multiply_buffered(x, packed, ends, transpose)
    if suits_hopper(x, packed):
        return _on_hopper(x, packed, ends, transpose, tokens_an_expert)
    if tokens_an_expert <= MOST_TOKENS_TO_FUSE:
        return portable.multiply_packed(x, packed, ends, transpose)
    return multiply_buffered(x, packed, ends, transpose)


def multiply_twins(
    x: Tensor, first: Packed, second: Packed, ends: Tensor | None, transpose: bool
) -> Tensor | None:
    """The products with two weights of one shape, if one launch can give them.

    Transposed, x is [tokens, in], and the result [2, tokens, out]. Otherwise x is [2, tokens, out], and the
    result is the sum of the two products.
    """
    x, tokens = x.contiguous(), x.shape[-2]
    if not tokens or _is_small(first) or not (suits_hopper(x, first) and suits_hopper(x, second)):
        return None
    y = _on_hopper(x.flatten(0, -2), first, ends, transpose, tokens / first.tensor_scale.numel(), second)
    return y.unflatten(0, (2, tokens)) if transpose else y


def _is_small(packed: Packed) -> bool:
    return packed.codes.ndim == 2 and packed.shape.numel() <= SMALL_MATRIX


def _on_hopper(
    x: Tensor,
    packed: Packed,
    ends: Tensor | None,
    transpose: bool,
    tokens_an_expert: float,
    twin: Packed | None = None,
) -> Tensor:
    from nibble.nvfp4.kernels import hopper, tilings

    reorder = transpose and tilings.worth_reordering(tokens_an_expert, packed.shape[-2])
    return hopper.multiply(x, packed, ends, transpose, tilings.choose(tokens_an_expert), reorder, twin)


def multiply_buffered(x: Tensor, packed: Packed, ends: Tensor | None, transpose: bool) -> Tensor:
    """Dequantizes a few experts at a time into one buffer, and multiplies their rows."""
    if ends is None:
        weight = dequantize(packed, x.dtype)
        return x @ (weight.T if transpose else weight)
    experts, out_features, in_features = packed.shape
    step = min(experts, max(1, BUFFER_BYTES // (out_features * in_features * x.element_size())))
    buffer = x.new_empty(step, out_features, in_features)
    y = x.new_empty(len(x), out_features if transpose else in_features)
    for first in range(0, experts, step):
        few = slice(first, first + step)
        part = Packed(packed.codes[few], packed.block_scales[few], packed.tensor_scale[few])
        weight = dequantize(part, out=buffer[: len(part.codes)])
        portable.multiply_dense(x, weight, ends, transpose, y, first)
    return y


def suits_hopper(x: Tensor, packed: Packed) -> bool:
    """Hopper's copy engine needs every row, of scales too, to start at a multiple of 16 bytes."""
    out_features, in_features = packed.shape[-2:]
    return (
        x.dtype == torch.bfloat16
        and in_features % 256 == 0
        and out_features % 8 == 0
        and (x.data_ptr() | packed.codes.data_ptr() | packed.block_scales.data_ptr()) % 16 == 0
        and runs_hopper_kernel(x.device)
    )


@cache
def runs_hopper_kernel(device: torch.device) -> bool:
    # Gluon is experimental and changes between releases, so the kernel runs only where it was checked.
    checked = triton.__version__.startswith("3.6.") and not triton.knobs.runtime.interpret
    return checked and device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
