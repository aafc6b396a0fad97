"""The first half of a LoRA, x times A, for few rows an expert. The packed product adds the second."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.nvfp4.factors import Factors
from nibble.nvfp4.kernels.early import early, take_turn
from nibble.nvfp4.kernels.portable import dot
from nibble.nvfp4.kernels.schedule import group_end

RANKS_A_PROGRAM = 16
DEPTH = 256
LONE_DEPTH = 512  # With few programs, each must have more on its way.
STAGES = 3


def shrink(
    x: Tensor, loras: Sequence[Factors], ends: Tensor | None, order: Tensor | None, gather: int, tokens: int
) -> Tensor:
    """[one or two LoRAs of one shape, rows, rank], scaled. The rows are as in `few_rows.multiply`."""
    a, rows = loras[0].a, len(x if order is None else order)
    rank, width = a.shape[-2:]
    shrunk = x.new_empty(len(loras), rows, rank)
    tokens, depth = (16, LONE_DEPTH) if ends is None else (max(tokens, 16), DEPTH)
    grid = (
        triton.cdiv(rank, RANKS_A_PROGRAM),
        len(loras),
        triton.cdiv(rows, tokens) if ends is None else len(ends),
    )
    with torch.cuda.device_of(x):
        _shrink[grid](
            x,
            a,
            loras[-1].a,
            shrunk,
            ends,
            order,
            rows,
            loras[0].scale,
            STRIDE=0 if ends is None else a.stride(0),
            RANK=rank,
            WIDTH=width,
            GATHER=gather,
            TOKENS=tokens,
            RANKS=RANKS_A_PROGRAM,
            DEPTH=depth,
            num_stages=STAGES,
            num_warps=2,
            **early(x.device),
        )
    return shrunk


@triton.jit(do_not_specialize=["rows"])
def _shrink(
    x: tl.tensor,
    first_a: tl.tensor,
    second_a: tl.tensor,
    shrunk: tl.tensor,
    ends: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    GATHER: tl.constexpr,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)  # The packed product may start now. It waits for this kernel only at its end.
    ranks, which, expert = tl.program_id(0) * RANKS + tl.arange(0, RANKS), tl.program_id(1), tl.program_id(2)
    a = first_a
    if which == 1:
        a = second_a
    a += expert.to(tl.int64) * STRIDE
    if ends is None:  # Then the programs share out the rows.
        start, end = expert * TOKENS, tl.minimum(expert * TOKENS + TOKENS, rows)
    else:
        start, end = 0, group_end(ends, expert, rows)
        if expert > 0:
            start = group_end(ends, expert - 1, rows)
    while start < end:
        row = start + tl.arange(0, TOKENS)
        source = row
        if GATHER:
            source = tl.load(order + row, row < end, 0) // GATHER
        total = tl.zeros((TOKENS, RANKS), tl.float32)
        for along in range(0, WIDTH, DEPTH):
            inner = along + tl.arange(0, DEPTH)
            inputs = tl.load(x + source[:, None] * WIDTH + inner, (row < end)[:, None] & (inner < WIDTH), 0.0)
            values = tl.load(
                a + ranks[:, None] * WIDTH + inner, (ranks < RANK)[:, None] & (inner < WIDTH), 0.0
            )
            total = dot(inputs, values.T, total)
        place = (which * rows + row)[:, None] * RANK + ranks
        tl.store(shrunk + place, total * scale, (row < end)[:, None] & (ranks < RANK))
        start += TOKENS
