"""Sorting a decoding step's choices by expert, and summing the experts' results, each in one early launch."""

import triton
import triton.language as tl
from torch import Tensor

from nibble.nvfp4.kernels.early import early, take_turn

COLUMNS_A_PROGRAM = 512


def sort(chosen_BK: Tensor, held: range) -> tuple[Tensor, ...]:
    """The order and the ends, and the zeros that `few_rows.Down` needs, which would cost a launch."""
    pairs = chosen_BK.numel()
    results = tuple(chosen_BK.new_empty(size) for size in (pairs, len(held), pairs))
    sizes = pairs, held.start, len(held), triton.next_power_of_2(pairs)
    _sort[(len(held) + 1,)](chosen_BK, *results, *sizes, **early(chosen_BK.device))
    return results


@triton.jit(do_not_specialize=["pairs", "first"])
def _sort(
    chosen: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    zeros: tl.tensor,
    pairs: tl.tensor,
    first: tl.tensor,
    EXPERTS: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Each program places one expert's choices. The last places those that are not this rank's."""
    take_turn(EARLY)
    expert, pair = tl.program_id(0), tl.arange(0, PADDED)
    owner = tl.load(chosen + pair, pair < pairs, -1) - first
    owner = tl.where((owner < 0) | (owner >= EXPERTS), EXPERTS, owner)
    mine = (owner == expert) & (pair < pairs)
    start = tl.sum((owner < expert).to(tl.int32))
    tl.store(order + start + tl.cumsum(mine.to(tl.int32)) - 1, pair, mine)
    tl.store(zeros + pair, 0, mine)
    tl.store(ends + expert, start + tl.sum(mine.to(tl.int32)), expert < EXPERTS)


def combine(y_PD: Tensor, chosen_BK: Tensor, mixing_BK: Tensor, held: range) -> Tensor:
    (rows, topk), width = chosen_BK.shape, y_PD.shape[1]
    out_BD = y_PD.new_empty(rows, width)
    grid = (rows, triton.cdiv(width, COLUMNS_A_PROGRAM))
    _combine[grid](
        y_PD,
        chosen_BK,
        mixing_BK,
        out_BD,
        held.start,
        held.stop,
        width,
        topk,
        COLUMNS_A_PROGRAM,
        **early(y_PD.device),
    )
    return out_BD


@triton.jit(do_not_specialize=["first", "stop"])
def _combine(
    y: tl.tensor,
    chosen: tl.tensor,
    mixing: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    WIDTH: tl.constexpr,
    TOPK: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    row, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for place in tl.static_range(TOPK):
        pair = row * TOPK + place
        expert, values = (
            tl.load(chosen + pair),
            tl.load(y + pair * WIDTH + column, column < WIDTH).to(tl.float32),
        )
        # The rows of other ranks' experts were never written, and may hold anything.
        total += tl.where((first <= expert) & (expert < stop), values * tl.load(mixing + pair), 0.0)
    tl.store(out + row * WIDTH + column, total, column < WIDTH)
