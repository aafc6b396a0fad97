"""A head's norm and its rotation, in one pass each way. Pairs come out as neighbours, as from `rotate`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.model.fused.kernels.norm import through_norm

VALUES_A_PROGRAM = 2048


class NormAndRotate(torch.autograd.Function):
    """The dimensions from `start` on turn, as far as `turns` covers them. Without gains there is no norm."""

    @staticmethod
    def forward(
        ctx: Any,
        x_THK: Tensor,
        turns: Tensor,
        gains_K: Tensor | None,
        eps: float,
        interleaved: bool,
        start: int,
    ) -> Tensor:
        turns = torch.view_as_real(turns)
        ctx.save_for_backward(None if gains_K is None else x_THK, turns, gains_K)
        ctx.options = eps, interleaved, start
        return _launch(x_THK, None, turns, gains_K, *ctx.options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_THK, turns, gains_K = ctx.saved_tensors
        grad = grad.contiguous()
        return _launch(grad if x_THK is None else x_THK, grad, turns, gains_K, *ctx.options), *[None] * 5


def _launch(
    x_THK: Tensor,
    grad: Tensor | None,
    turns_T1F2: Tensor,
    gains_K: Tensor | None,
    eps: float,
    interleaved: bool,
    start: int,
) -> Tensor:
    (tokens, heads, size), out = x_THK.shape, x_THK.new_empty(x_THK.shape)
    padded = triton.next_power_of_2(size)
    rows = max(VALUES_A_PROGRAM // padded, 1)
    sizes = (*x_THK.stride()[:2], heads, size, start, 2 * turns_T1F2.shape[2], padded, rows)
    _rotate[(triton.cdiv(tokens * heads, rows),)](
        x_THK, grad, turns_T1F2, gains_K, out, tokens * heads, eps, interleaved, *sizes, num_warps=8
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _rotate(
    x: tl.tensor,
    grad: tl.tensor,
    turns: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    INTERLEAVED: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    START: tl.constexpr,
    TURNING: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Forward, or with `grad` backward. A row is one head of one token, and `column` counts the result's."""
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    token, inside = (row // HEADS).to(tl.int64), (row < count) & (column < SIZE)
    turning = (column >= START) & (column < START + TURNING)
    pair, is_second = (column - START) >> 1, (column - START) & 1
    neighbour = tl.where(turning, column + 1 - 2 * is_second, column)
    source, partner = column, neighbour
    if not INTERLEAVED:
        source = tl.where(turning, START + pair + is_second * (TURNING // 2), column)
        partner = tl.where(turning, START + pair + (1 - is_second) * (TURNING // 2), column)
    cosine = tl.load(turns + token * TURNING + 2 * pair, inside & turning, 1.0)
    sine = tl.load(turns + token * TURNING + 2 * pair + 1, inside & turning, 0.0) * (2 * is_second - 1)
    x += token * TOKEN_STRIDE + row % HEADS * HEAD_STRIDE
    start = row.to(tl.int64) * SIZE
    if grad is None:
        own = tl.load(x + source, inside, 0.0).to(tl.float32)
        other = tl.load(x + partner, inside, 0.0).to(tl.float32)
        if gains is not None:
            factor = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + eps)
            own *= factor * tl.load(gains + source, column < SIZE, 0.0).to(tl.float32)
            other *= factor * tl.load(gains + partner, column < SIZE, 0.0).to(tl.float32)
        tl.store(out + start + column, own * cosine + other * sine, inside)
    else:
        grads = tl.load(grad + start + column, inside, 0.0).to(tl.float32) * cosine
        grads -= tl.load(grad + start + neighbour, inside, 0.0).to(tl.float32) * sine
        if gains is not None:
            grads *= tl.load(gains + source, column < SIZE, 0.0).to(tl.float32)
            grads = through_norm(grads, tl.load(x + source, inside, 0.0).to(tl.float32), eps, SIZE)
        tl.store(out + start + source, grads, inside)
