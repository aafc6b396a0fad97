"""The last steps of a Hopper tile, which add a low-rank update while the tile is still in registers.

The narrow rows come through the ring of tokens, as one more step. The factor goes straight to registers.
Loading it before the tile's other steps, or bringing it into the cache then, gained nothing on an H100.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from nibble.nvfp4.kernels import hopper_rings as rings
from nibble.nvfp4.kernels.hopper_rings import Work


class Factors(NamedTuple):
    """Of a weight and its twin. Forward each is [experts, columns, rank], and backward the transpose."""

    first: gl.tensor
    twin: gl.tensor
    stride: gl.tensor  # from one expert's to the next
    columns: gl.tensor


@gluon.jit
def of_tile(factors: Factors, expert: gl.tensor, side: gl.tensor) -> Factors:
    """One expert's, with this side's first."""
    offset = expert.to(gl.int64) * factors.stride
    first = gl.where(side == 0, factors.first, factors.twin)
    return Factors(first + offset, factors.twin + offset, factors.stride, factors.columns)


@gluon.jit
def add(
    total: gl.tensor,
    work: Work,
    x: gl.shared_memory_descriptor,
    use: gl.tensor,
    factors: Factors,
    start: gl.tensor,
    FORWARD: gl.constexpr,
    T: gl.constexpr,
) -> gl.tensor:
    """`total` is [columns, tokens], from the column `start` on. `x` is the ring of tokens, by steps."""
    COLUMNS: gl.constexpr = total.shape[0]
    RANK: gl.constexpr = T.padded_rank
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 2)
    row = gl.arange(0, COLUMNS, gl.SliceLayout(1, OPERAND))[:, None]
    rank = gl.arange(0, RANK, gl.SliceLayout(0, OPERAND))[None, :]
    if FORWARD:
        column = start + row
        place = column * T.rank + rank
    else:  # In the order that `unshuffle` undoes.
        word = row % (COLUMNS // 2) // 16 * 8 + row % 8
        column = start + 4 * word + row // (COLUMNS // 2) * 2 + row // 8 % 2
        place = rank * factors.columns + column
    inside = (column < factors.columns) & (rank < T.rank)
    operands = (gl.load(factors.first + place, inside, 0.0).to(gl.bfloat16),)
    if T.summed == 2:
        operands += (gl.load(factors.twin + place, inside, 0.0).to(gl.bfloat16),)  # type: ignore[assignment]
    for term in gl.static_range(len(operands)):
        stage = rings.wait_filled(work.token_ring, use + term)
        narrow = x.index(stage * T.token_steps * (T.tokens // x.shape[1])).slice(0, RANK, dim=1)
        pending = hopper.warpgroup_mma(operands[term], narrow.permute([1, 0]), total, is_async=True)
        total, _ = hopper.warpgroup_mma_wait(0, [pending, operands[term]])
        mbarrier.arrive(work.token_ring.emptied.index(stage))
    return total
