"""`paged_tiles.prefill` for Hopper, in Gluon, where the trainer's attention is in Gluon too.

Two warpgroups each own half of a tile of queries. A third gathers keys and values from their slots.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from nibble.nvfp4.kernels import hopper_rings as rings
from nibble.nvfp4.kernels.hopper_names import barrier, gather_async
from nibble.ops.attend import warpgroups
from nibble.ops.attend.sizes import CacheLayout
from nibble.ops.attend.tree_tiles import Tile
from nibble.ops.attend.warpgroups import BY_ROWS, ROWS, Tiles, by_rows, hold, layout

_IN_EVERY_WARP = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))


class _Sizes(NamedTuple):
    heads: int
    key_heads: int
    size: int
    values_at: int
    width: int
    keys: int
    stages: int


class _Rows(NamedTuple):
    """A program's queries are all heads of some neighbouring rows that share one head of keys."""

    batch_slots: gl.tensor
    starts: gl.tensor
    lengths: gl.tensor
    count: gl.tensor
    key_head: gl.tensor
    first_query: gl.tensor


def prefill(
    tile: Tile,
    q_BHK: Tensor,
    address: Tensor,
    cache: CacheLayout,
    slots_SL: Tensor,
    rows: tuple[Tensor, Tensor | None, Tensor],
    scale: float,
    sinks_H: Tensor | None,
    out_BHV: Tensor,
) -> None:
    """`rows` are the batch slots, the starts and the lengths."""
    count, heads, size = q_BHK.shape
    sizes = _Sizes(heads, cache.heads, size, cache.values_at, cache.width, tile.other, tile.stages)
    _attend_pages[(-(-count * (heads // cache.heads) // tile.own) * cache.heads,)](
        q_BHK.contiguous(),
        address,
        slots_SL,
        *rows,
        sinks_H,
        out_BHV,
        scale,
        count,
        slots_SL.shape[1],
        sizes,
        maxnreg=warpgroups.REGISTERS,
    )


@gluon.jit(do_not_specialize=["count", "longest"])
def _attend_pages(
    q: gl.tensor,
    address: gl.tensor,
    slots: gl.tensor,
    batch_slots: gl.tensor,
    starts: gl.tensor,
    lengths: gl.tensor,
    sinks: gl.tensor,
    out: gl.tensor,
    scale: gl.tensor,
    count: gl.tensor,
    longest: gl.tensor,
    S: gl.constexpr,
) -> None:
    number = gl.num_programs(0) - 1 - gl.program_id(0)  # The last rows see the most, so they start first.
    rows = _Rows(batch_slots, starts, lengths, count, number % S.key_heads, number // S.key_heads * 2 * ROWS)
    own = gl.allocate_shared_memory(gl.bfloat16, [2, ROWS, S.size], _SWIZZLED)
    buffers = gl.allocate_shared_memory(gl.bfloat16, [S.stages, S.keys, S.size], _SWIZZLED)
    tiles = Tiles(buffers, rings.make_ring(S.stages, readers=2, writers=128))
    gl.warp_specialize(
        [
            (_compute, (rows, own, tiles, q, sinks, out, scale, S, 0)),
            (_compute, (rows, own, tiles, q, sinks, out, scale, S, 1)),
            (_gather, (rows, tiles, address, slots, longest, S)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[232, 40],
    )


@gluon.jit
def _gather(
    rows: _Rows, tiles: Tiles, address: gl.tensor, slots: gl.tensor, longest: gl.tensor, S: gl.constexpr
) -> None:
    """A tile that reaches past the last key repeats it."""
    store = gl.multiple_of(gl.load(address).to(gl.pointer_type(gl.bfloat16)), 16) + rows.key_head * S.size
    columns, use = gl.arange(0, S.size, gl.SliceLayout(0, BY_ROWS))[None, :], gl.to_tensor(0).to(gl.uint32)
    due, first, stop, _inner, _outer = _next_sequence(rows, 2**31 - 1, S)
    while due >= 0:
        for at in range(first, stop, S.keys):
            position = gl.minimum(at + gl.arange(0, S.keys, gl.SliceLayout(1, BY_ROWS)), stop - 1)
            slot = gl.load(slots + due.to(gl.int64) * longest + position)
            entries = store + slot.to(gl.int64)[:, None] * S.width + columns
            for side in gl.static_range(2):
                stage = rings.wait_emptied(tiles.ring, use + side)
                gather_async(tiles.buffers.index(stage), entries + side * S.values_at)
                async_copy.mbarrier_arrive(tiles.ring.filled.index(stage), increment_count=False)
            use += 2
        due, first, stop, _inner, _outer = _next_sequence(rows, due, S)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _compute(
    rows: _Rows,
    own: gl.shared_memory_descriptor,
    tiles: Tiles,
    q: gl.tensor,
    sinks: gl.tensor,
    out: gl.tensor,
    scale: gl.tensor,
    S: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    BY_ROW: gl.constexpr = gl.SliceLayout(1, layout(S.keys))
    query, used = HALF * ROWS + gl.arange(0, ROWS, BY_ROW), gl.to_tensor(0)
    if sinks is not None:
        sinks += _head(rows, query, S) % S.heads
    _batch_slot, start, length = _read(rows, query, S)
    due, first, stop, inner, outer = _next_sequence(rows, 2**31 - 1, S)
    while due >= 0:
        places, is_due = _places(rows, due, S, HALF)
        queries, steps = (
            hold(own.index(HALF), gl.load(q + places, is_due, 0.0)),
            gl.cdiv(stop - first, S.keys),
        )
        mask = first, inner, outer, start, length
        total, _log = warpgroups.attend(queries, tiles, used, steps, _masked, mask, scale, sinks, FENCED=True)
        places, is_due = _places(rows, due, S, HALF)  # Kept through the loop, they would spill.
        gl.store(out + places, by_rows(total, queries), is_due)
        barrier()
        used += 2 * steps
        due, first, stop, inner, outer = _next_sequence(rows, due, S)


@gluon.jit
def _next_sequence(rows: _Rows, after: gl.tensor, S: gl.constexpr) -> tuple[gl.tensor, ...]:
    """The next lower batch slot, or -1; the span of keys that any of its rows sees, and that all do."""
    batch_slot, start, length = _read(rows, gl.arange(0, 2 * ROWS, _IN_EVERY_WARP), S)
    due = gl.max(gl.where(batch_slot < after, batch_slot, -1), 0)
    mine = batch_slot == due
    first, stop = gl.min(gl.where(mine, start, 2**31 - 1), 0), gl.max(gl.where(mine, length, 0), 0)
    return due, first, stop, gl.max(gl.where(mine, start, 0), 0), gl.min(gl.where(mine, length, stop), 0)


@gluon.jit
def _masked(scores: gl.tensor, step: gl.tensor, mask: gl.tuple) -> gl.tensor:
    first, inner, outer, start, length = mask
    KEYS: gl.constexpr = scores.shape[1]
    at = first + step * KEYS
    if (at < inner) | (at + KEYS > outer):
        key = gl.arange(0, KEYS, gl.SliceLayout(0, layout(KEYS)))[None, :]
        seen = (key >= (start - at)[:, None]) & (key < (length - at)[:, None])
        scores = gl.where(seen, scores, -float("inf"))
    return scores


@gluon.jit
def _read(rows: _Rows, query: gl.tensor, S: gl.constexpr) -> tuple[gl.tensor, ...]:
    """Each query's batch slot, start and length."""
    row = (rows.first_query + query) // (S.heads // S.key_heads)
    exists, start = row < rows.count, gl.zeros_like(row)
    if rows.starts is not None:
        start = gl.load(rows.starts + row, exists, 0).to(gl.int32)
    batch_slot = gl.load(rows.batch_slots + row, exists, -1).to(gl.int32)
    return batch_slot, start, gl.load(rows.lengths + row, exists, 0).to(gl.int32)


@gluon.jit
def _head(rows: _Rows, query: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Counted through all rows."""
    SHARERS: gl.constexpr = S.heads // S.key_heads
    query += rows.first_query
    return query // SHARERS * S.heads + rows.key_head * SHARERS + query % SHARERS


@gluon.jit
def _places(rows: _Rows, due: gl.tensor, S: gl.constexpr, HALF: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Of a warpgroup's queries, and whether each is of the sequence that is due."""
    query = HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, BY_ROWS))
    columns = gl.arange(0, S.size, gl.SliceLayout(0, BY_ROWS))[None, :]
    return _head(rows, query, S).to(gl.int64)[:, None] * S.size + columns, (_read(rows, query, S)[0] == due)[
        :, None
    ]
