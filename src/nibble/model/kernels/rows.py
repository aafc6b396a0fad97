"""Norms and rotations, one program a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.nvfp4.kernels.early import early, take_turn


def add_and_norm(
    x_BD: Tensor, added_BD: Tensor, scale: float, weight_D: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    total_BD, normed_BD, width = torch.empty_like(x_BD), torch.empty_like(x_BD), x_BD.shape[1]
    padded = triton.next_power_of_2(width)
    _add_and_norm[(len(x_BD),)](
        x_BD,
        added_BD,
        weight_D,
        total_BD,
        normed_BD,
        scale,
        eps,
        width,
        padded,
        num_warps=8,
        **early(x_BD.device),
    )
    return total_BD, normed_BD


@triton.jit
def _add_and_norm(
    x: tl.tensor,
    added: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    column = tl.arange(0, PADDED)
    place, inside = tl.program_id(0) * WIDTH + column, column < WIDTH
    gains = tl.load(weight + column, inside).to(tl.float32)
    values = tl.load(x + place, inside, 0.0).to(tl.float32)
    values += scale * tl.load(added + place, inside, 0.0).to(tl.float32)
    values = values.to(total.dtype.element_ty)
    tl.store(total + place, values, inside)
    values = values.to(tl.float32)
    tl.store(normed + place, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains, inside)


def rotate(x_BHR: Tensor, turns: Tensor, interleaved: bool, weight_R: Tensor | None, eps: float) -> Tensor:
    """With a weight, each head passes through an RMS norm first. x may be a slice along its last axis."""
    rows, heads, size = x_BHR.shape
    out_BHR = x_BHR.new_empty(rows, heads, size)
    sizes = (heads, size, triton.next_power_of_2(heads), triton.next_power_of_2(size))
    _rotate[(rows,)](
        x_BHR,
        torch.view_as_real(turns),
        weight_R,
        out_BHR,
        *x_BHR.stride()[:2],
        eps,
        interleaved,
        *sizes,
        **early(x_BHR.device),
    )
    return out_BHR


@triton.jit
def _rotate(
    x: tl.tensor,
    turns: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    eps: tl.tensor,
    INTERLEAVED: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    row, head, pair = (
        tl.program_id(0),
        tl.arange(0, PADDED_HEADS)[:, None],
        tl.arange(0, PADDED // 2)[None, :],
    )
    exists = pair < SIZE // 2
    inside = (head < HEADS) & exists
    first, second = (2 * pair, 2 * pair + 1) if INTERLEAVED else (pair, pair + SIZE // 2)
    x += row * row_stride + head * head_stride
    real, imaginary = (
        tl.load(x + first, inside, 0.0).to(tl.float32),
        tl.load(x + second, inside, 0.0).to(tl.float32),
    )
    cosine, sine = (
        tl.load(turns + row * SIZE + 2 * pair, exists),
        tl.load(turns + row * SIZE + 2 * pair + 1, exists),
    )
    if weight is not None:
        factor = tl.rsqrt(tl.sum(real * real + imaginary * imaginary, 1) / SIZE + eps)[:, None]
        real *= factor * tl.load(weight + first, exists).to(tl.float32)
        imaginary *= factor * tl.load(weight + second, exists).to(tl.float32)
    turned = tl.interleave(real * cosine - imaginary * sine, real * sine + imaginary * cosine)
    column = tl.arange(0, PADDED)
    tl.store(out + (row * HEADS + head) * SIZE + column, turned, (head < HEADS) & (column < SIZE))
