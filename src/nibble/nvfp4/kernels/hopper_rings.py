"""The part of the Hopper kernel that finds its tiles and copies their operands into shared memory.

In these functions T is the `Tiling`, and SLOTS is the number of experts, rounded up to a power of two.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from nibble.nvfp4.kernels.hopper_decode import STEP
from nibble.nvfp4.kernels.hopper_names import async_load
from nibble.nvfp4.kernels.schedule import group_end


class Ring(NamedTuple):
    """The barriers of a ring of buffers. Its n-th use is of stage `n % stages`."""

    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


class Work(NamedTuple):
    """All that the warps of a program share."""

    ends: gl.tensor
    experts: gl.tensor
    tokens: gl.tensor
    out_features: gl.tensor
    column_tiles: gl.tensor
    slabs: gl.tensor  # stages that one tile takes of one weight
    codes: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    pieces: gl.shared_memory_descriptor  # of x
    weight_ring: Ring
    token_ring: Ring


@gluon.jit
def make_buffers(source: tma.tensor_descriptor, count: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [count] + source.block_shape, source.layout)  # noqa: RUF005


@gluon.jit
def make_ring(stages: gl.constexpr, readers: gl.constexpr, writers: gl.constexpr = 1) -> Ring:
    filled = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(stages):
        mbarrier.init(filled.index(stage), count=writers)
        mbarrier.init(emptied.index(stage), count=readers)
    return Ring(filled, emptied)


@gluon.jit
def wait_filled(ring: Ring, use: gl.tensor) -> gl.tensor:
    return _wait(ring.filled, use, 0)


@gluon.jit
def wait_emptied(ring: Ring, use: gl.tensor) -> gl.tensor:
    """Waits for the readers of the lap before. On the first lap it returns at once."""
    return _wait(ring.emptied, use, 1)


@gluon.jit
def _wait(barriers: gl.shared_memory_descriptor, use: gl.tensor, LAPS_BACK: gl.constexpr) -> gl.tensor:
    """Returns the stage. A barrier tells laps apart only by their parity."""
    stage = (use % barriers.shape[0]).to(gl.int32)
    mbarrier.wait(barriers.index(stage), ((use // barriers.shape[0] + LAPS_BACK) % 2).to(gl.int32))
    return stage


@gluon.jit
def count_tiles(work: Work, SLOTS: gl.constexpr, T: gl.constexpr) -> gl.tensor:
    """For each expert, how many tiles it and those before it have. Every warp holds the whole list."""
    expert = gl.arange(0, SLOTS, gl.BlockedLayout([SLOTS // 32], [32], [gl.num_warps()], [0]))
    start, end = _rows(work, gl.minimum(expert, work.experts - 1))
    tiles = gl.where(expert < work.experts, gl.cdiv(gl.maximum(end - start, 0), T.tokens), 0)
    return gl.associative_scan(tiles * work.column_tiles, 0, _add)


@gluon.jit
def locate(work: Work, tile_ends: gl.tensor, number: gl.tensor, T: gl.constexpr) -> tuple[gl.tensor, ...]:
    """A tile's expert, its first row, where the expert's rows end, its first column, and 1 for the twin's."""
    passed = tile_ends <= number
    expert = gl.sum(passed.to(gl.int32), 0)
    start, end = _rows(work, expert)
    tile = number - gl.max(gl.where(passed, tile_ends, 0), 0)
    first, across = start + tile // work.column_tiles * T.tokens, tile % work.column_tiles
    return expert, first, end, across // T.apart * T.columns, across % T.apart


@gluon.jit
def _rows(work: Work, expert: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    before = group_end(work.ends, gl.maximum(expert - 1, 0), work.tokens)
    return gl.where(expert > 0, before, 0), group_end(work.ends, expert, work.tokens)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def copy_weights(
    work: Work,
    codes: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    twin_codes: tma.tensor_descriptor,
    twin_scales: tma.tensor_descriptor,
    FORWARD: gl.constexpr,
    SLOTS: gl.constexpr,
    T: gl.constexpr,
) -> None:
    tile_ends, use = count_tiles(work, SLOTS, T), gl.to_tensor(0).to(gl.uint32)
    for number in range(gl.program_id(0), gl.max(tile_ends, 0), gl.num_programs(0)):
        expert, _first, _end, across, side = locate(work, tile_ends, number, T)
        for term in range(T.summed):
            if twin_codes is None or side + term == 0:
                _copy_slabs(work, codes, scales, use, expert, across, FORWARD, T)
            else:
                _copy_slabs(work, twin_codes, twin_scales, use, expert, across, FORWARD, T)
            use += work.slabs


@gluon.jit
def _copy_slabs(
    work: Work,
    codes: tma.tensor_descriptor,
    scales: tma.tensor_descriptor,
    use: gl.tensor,
    expert: gl.tensor,
    across: gl.tensor,
    FORWARD: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """A slab may run into the next expert's rows. Those meet zeros in x, or columns that are not stored."""
    for slab in range(work.slabs):
        along = slab * T.weight_steps * STEP
        row = expert * work.out_features + (across if FORWARD else along)
        column = along if FORWARD else across
        stage = wait_emptied(work.weight_ring, use + slab)
        filled = work.weight_ring.filled.index(stage)
        mbarrier.expect(filled, codes.block_type.nbytes + scales.block_type.nbytes)
        word = column // (codes.dtype.primitive_bitwidth // 4)
        async_load(codes, [row, word], filled, work.codes.index(stage))
        # The narrowest copy is four words, the scales of 256 columns.
        word = column // 256 * 4
        async_load(scales, [row, word], filled, work.scales.index(stage))


@gluon.jit
def copy_tokens(
    work: Work,
    x: tma.tensor_descriptor,
    narrow: tma.tensor_descriptor,
    twin_narrow: tma.tensor_descriptor,
    SLOTS: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """Copies only the pieces that hold the expert's rows. What the others give is never stored."""
    tile_ends, use = count_tiles(work, SLOTS, T), gl.to_tensor(0).to(gl.uint32)
    for number in range(gl.program_id(0), gl.max(tile_ends, 0), gl.num_programs(0)):
        _expert, first, end, _column, side = locate(work, tile_ends, number, T)
        pieces = gl.minimum(gl.cdiv(end - first, T.piece), T.tokens // T.piece)
        for term in range(T.summed):
            for step in range(0, work.slabs * T.weight_steps, T.token_steps):
                _copy_pieces(work, x, use, term * work.tokens + first, pieces, step, T.token_steps, T)
                use += 1
        if narrow is not None:
            for term in range(T.summed):
                if twin_narrow is None or side + term == 0:
                    _copy_pieces(work, narrow, use, first, pieces, 0, 1, T)
                else:
                    _copy_pieces(work, twin_narrow, use, first, pieces, 0, 1, T)
                use += 1


@gluon.jit
def _copy_pieces(
    work: Work,
    x: tma.tensor_descriptor,
    use: gl.tensor,
    first: gl.tensor,
    pieces: gl.tensor,
    first_step: gl.tensor,
    STEPS: gl.constexpr,
    T: gl.constexpr,
) -> None:
    """Fills a stage's first STEPS steps. Beyond the width of x they get zeros."""
    PIECES: gl.constexpr = T.tokens // T.piece
    stage = wait_emptied(work.token_ring, use)
    filled = work.token_ring.filled.index(stage)
    for count in gl.static_range(1, PIECES + 1):  # `expect` takes only a constant size.
        mbarrier.expect(filled, count * STEPS * x.block_type.nbytes, pred=count == pieces)
    for piece in range(pieces):
        for step in gl.static_range(STEPS):
            buffer = work.pieces.index((stage * T.token_steps + step) * PIECES + piece)
            corner = [first + piece * T.piece, (first_step + step) * STEP]
            async_load(x, corner, filled, buffer)
