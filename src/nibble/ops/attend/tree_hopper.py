"""`tree_kernels` for Hopper, in Gluon, with the same arguments and results.

One warp copies the other side's tiles into a ring. Two warpgroups each own half of a block and wait for no
one else, so that one can multiply while the other takes its exponentials.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from nibble.nvfp4.kernels import hopper_rings as rings
from nibble.nvfp4.kernels.hopper_names import async_load, barrier
from nibble.ops.attend import warpgroups
from nibble.ops.attend.tree_kernels import LOG2_E, place, sees, walk
from nibble.ops.attend.warpgroups import (
    BY_ROWS,
    ROWS,
    Tiles,
    by_rows,
    hold,
    layout,
    operand,
    release,
    start_scores,
    wait,
    zeros,
)

_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Work(NamedTuple):
    """All that the warps of a program share. A step takes two uses of the ring."""

    head: gl.tensor
    first: gl.tensor
    blocks: gl.tensor
    fulls: gl.tensor
    count: gl.tensor
    target: gl.tensor
    own: gl.shared_memory_descriptor
    tiles: Tiles
    numbers: gl.shared_memory_descriptor
    """With tiles of queries and of their gradients: the logs, and the means."""


@gluon.jit
def attend_tree(
    q: gl.tensor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: gl.tensor,
    logs: gl.tensor,
    sinks: gl.tensor,
    visits: gl.tensor,
    mask: gl.tuple,
    scale: gl.tensor,
    tokens: gl.tensor,
    S: gl.constexpr,
) -> None:
    _run((q, out, logs, sinks), k, v, visits, mask, scale, tokens, False, 1, S)


@gluon.jit
def query_gradients(
    q: gl.tensor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: gl.tensor,
    grad: gl.tensor,
    logs: gl.tensor,
    means: gl.tensor,
    grad_q: gl.tensor,
    visits: gl.tensor,
    mask: gl.tuple,
    scale: gl.tensor,
    tokens: gl.tensor,
    S: gl.constexpr,
) -> None:
    _run((q, out, grad, logs, means, grad_q), k, v, visits, mask, scale, tokens, False, 2, S)


@gluon.jit
def key_gradients(
    q: tma.tensor_descriptor,
    k: gl.tensor,
    v: gl.tensor,
    grad: tma.tensor_descriptor,
    logs: gl.tensor,
    means: gl.tensor,
    grad_k: gl.tensor,
    grad_v: gl.tensor,
    visits: gl.tensor,
    mask: gl.tuple,
    scale: gl.tensor,
    tokens: gl.tensor,
    S: gl.constexpr,
) -> None:
    OWNED: gl.constexpr = 1 if grad_k is None else 2
    _run((k, v, logs, means, grad_k, grad_v), q, grad, visits, mask, scale, tokens, True, OWNED, S)


@gluon.jit
def _run(
    tensors: gl.tuple,
    one: tma.tensor_descriptor,
    two: tma.tensor_descriptor,
    visits: gl.tensor,
    mask: gl.tuple,
    scale: gl.tensor,
    tokens: gl.tensor,
    OWNS_KEYS: gl.constexpr,
    OWNED: gl.constexpr,
    S: gl.constexpr,
) -> None:
    """Each warpgroup holds OWNED tiles of its own side."""
    HEADS: gl.constexpr = S.key_heads if OWNS_KEYS else S.heads
    TURNS: gl.constexpr = S.heads // HEADS
    first, blocks, fulls, count, target = walk(visits, gl.program_id(0) // HEADS, OWNS_KEYS, S)
    own = gl.allocate_shared_memory(one.dtype, [2 * OWNED, ROWS, S.key_size], one.layout)
    tiles = Tiles(rings.make_buffers(one, S.stages), rings.make_ring(S.stages, readers=2))
    numbers = gl.allocate_shared_memory(gl.float32, [S.stages, S.other if OWNS_KEYS else 1], _PLAIN)
    work = Work(
        gl.program_id(0) % HEADS, first, blocks, fulls * TURNS, count * TURNS, target, own, tiles, numbers
    )
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_compute, (work, tensors, mask, scale, tokens, OWNS_KEYS, S, 0)),
            (_compute, (work, tensors, mask, scale, tokens, OWNS_KEYS, S, 1)),
            (_copy, (work, one, two, tensors[2], tensors[3], tokens, OWNS_KEYS, S)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


@gluon.jit
def _compute(
    work: Work,
    tensors: gl.tuple,
    mask: gl.tuple,
    scale: gl.tensor,
    tokens: gl.tensor,
    OWNS_KEYS: gl.constexpr,
    S: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    if OWNS_KEYS:
        _to_keys(work, tensors, mask, scale, tokens, S, HALF)
    elif work.own.shape[0] == 2:
        _forward(work, tensors, mask, scale, tokens, S, HALF)
    else:
        _to_queries(work, tensors, mask, scale, tokens, S, HALF)


@gluon.jit
def _copy(
    work: Work,
    one: tma.tensor_descriptor,
    two: tma.tensor_descriptor,
    logs: gl.tensor,
    means: gl.tensor,
    tokens: gl.tensor,
    OWNS_KEYS: gl.constexpr,
    S: gl.constexpr,
) -> None:
    for step in range(work.count):
        at, head = _locate(work, step, OWNS_KEYS, S)
        for side in gl.static_range(2):
            if OWNS_KEYS:
                rows = (
                    head * tokens
                    + at
                    + gl.arange(0, S.other, gl.BlockedLayout([S.other // 32], [32], [1], [0]))
                )
                numbers = gl.load((means if side else logs) + rows)
            stage = rings.wait_emptied(work.tiles.ring, (2 * step + side).to(gl.uint32))
            if OWNS_KEYS:
                work.numbers.index(stage).store(numbers)
                barrier()
            filled = work.tiles.ring.filled.index(stage)
            mbarrier.expect(filled, one.block_type.nbytes)
            async_load(two if side else one, [at, head * S.key_size], filled, work.tiles.buffers.index(stage))


@gluon.jit
def _locate(
    work: Work, step: gl.tensor, OWNS_KEYS: gl.constexpr, S: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The first token and the head of a step's tiles."""
    SHARERS: gl.constexpr = S.heads // S.key_heads
    if OWNS_KEYS:
        return place(work.blocks, step // SHARERS, True, S), work.head * SHARERS + step % SHARERS
    else:
        return place(work.blocks, step, False, S), work.head // SHARERS


@gluon.jit
def _forward(
    work: Work,
    tensors: gl.tuple,
    mask: gl.tuple,
    scale: gl.tensor,
    tokens: gl.tensor,
    S: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    q, out, logs, sinks, first = tensors[0], tensors[1], tensors[2], tensors[3], work.first + HALF * ROWS
    queries = hold(work.own.index(HALF), gl.load(_places(q, first, work.head, S.heads, S)))
    if sinks is not None:
        sinks += work.head
    total, log = warpgroups.attend(
        queries, work.tiles, 0, work.count, _masked, (work, mask, first, tokens, False, S), scale, sinks
    )
    gl.store(_places(out, first, work.head, S.heads, S), by_rows(total, queries))
    gl.store(logs + work.head * tokens + first + gl.arange(0, ROWS, log.type.layout), log)


@gluon.jit
def _to_queries(
    work: Work,
    tensors: gl.tuple,
    mask: gl.tuple,
    scale: gl.tensor,
    tokens: gl.tensor,
    S: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    q, out, grad, logs, means, grad_q = tensors
    BY_ROW: gl.constexpr = gl.SliceLayout(1, layout(S.other))
    first, total = work.first + HALF * ROWS, zeros(S.key_size)
    rows = work.head * tokens + first + gl.arange(0, ROWS, BY_ROW)
    log, asked = gl.load(logs + rows), gl.load(_places(q, first, work.head, S.heads, S))
    given = gl.load(_places(grad, first, work.head, S.heads, S))
    results = gl.load(_places(out, first, work.head, S.heads, S))
    queries, grads = hold(work.own.index(HALF), asked), hold(work.own.index(2 + HALF), given)
    mean = gl.convert_layout(gl.sum(given.to(gl.float32) * results.to(gl.float32), 1), BY_ROW)
    gl.store(means + rows, mean)
    for step in range(work.count):
        keys = wait(work.tiles, 2 * step)
        scoring = start_scores(queries, work.tiles, keys)
        values = wait(work.tiles, 2 * step + 1)
        sloping = start_scores(grads, work.tiles, values)
        scores = _masked(hopper.warpgroup_mma_wait(1, [scoring]), step, (work, mask, first, tokens, False, S))
        weights = gl.exp2(scores * (scale * LOG2_E) - log[:, None])
        slopes, weights = hopper.warpgroup_mma_wait(0, [sloping, weights])
        release(work.tiles, values)
        total = hopper.warpgroup_mma(
            operand(weights * (slopes - mean[:, None]), S.key_size), work.tiles.buffers.index(keys), total
        )
        release(work.tiles, keys)
    gl.store(_places(grad_q, first, work.head, S.heads, S), by_rows(total * scale, queries))


@gluon.jit
def _to_keys(
    work: Work,
    tensors: gl.tuple,
    mask: gl.tuple,
    scale: gl.tensor,
    tokens: gl.tensor,
    S: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    k, v = tensors[0], tensors[1]
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, layout(S.other))
    first, for_keys, for_values = work.first + HALF * ROWS, zeros(S.key_size), zeros(S.key_size)
    keys = hold(work.own.index(HALF), gl.load(_places(k, first, work.head, S.key_heads, S)))
    if tensors[4] is not None:
        values = hold(work.own.index(2 + HALF), gl.load(_places(v, first, work.head, S.key_heads, S)))
    for step in range(work.count):
        queries = wait(work.tiles, 2 * step)
        scoring = start_scores(keys, work.tiles, queries)
        grads = wait(work.tiles, 2 * step + 1)
        if tensors[4] is not None:
            sloping = start_scores(values, work.tiles, grads)
        scores = hopper.warpgroup_mma_wait(0 if tensors[4] is None else 1, [scoring])
        scores = _masked(scores, step, (work, mask, first, tokens, True, S))
        weights = gl.exp2(scores * (scale * LOG2_E) - work.numbers.index(queries).load(BY_COLUMN)[None, :])
        if tensors[4] is not None:
            slopes, weights = hopper.warpgroup_mma_wait(0, [sloping, weights])
            sloped = operand(
                weights * (slopes - work.numbers.index(grads).load(BY_COLUMN)[None, :]), S.key_size
            )
        if tensors[5] is not None:
            weighted = operand(weights, S.key_size)
            to_values = hopper.warpgroup_mma(
                weighted, work.tiles.buffers.index(grads), for_values, is_async=True
            )
        if tensors[4] is not None:
            for_keys = hopper.warpgroup_mma(sloped, work.tiles.buffers.index(queries), for_keys)
        if tensors[5] is not None:
            for_values, _ = hopper.warpgroup_mma_wait(0, [to_values, weighted])
        release(work.tiles, queries)
        mbarrier.arrive(work.tiles.ring.emptied.index(grads))
    target = work.target + HALF * ROWS
    if tensors[4] is not None:
        gl.store(_places(tensors[4], target, work.head, S.key_heads, S), by_rows(for_keys * scale, values))
    if tensors[5] is not None:
        gl.store(_places(tensors[5], target, work.head, S.key_heads, S), by_rows(for_values, keys))


@gluon.jit
def _masked(scores: gl.tensor, step: gl.tensor, masking: gl.tuple) -> gl.tensor:
    work, mask, first, tokens = masking[0], masking[1], masking[2], masking[3]
    OWNS_KEYS: gl.constexpr = masking[4]
    S: gl.constexpr = masking[5]
    if step >= work.fulls:
        at, _ = _locate(work, step, OWNS_KEYS, S)
        own = gl.arange(0, ROWS, gl.SliceLayout(1, layout(S.other)))[:, None]
        other = gl.arange(0, S.other, gl.SliceLayout(0, layout(S.other)))[None, :]
        scores = gl.where(sees(mask, first, own, at, other, tokens, OWNS_KEYS), scores, -float("inf"))
    return scores


@gluon.jit
def _places(
    x: gl.tensor, first: gl.tensor, head: gl.tensor, HEADS: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, BY_ROWS))[:, None] * (HEADS * S.key_size)
    columns = gl.arange(0, S.key_size, gl.SliceLayout(0, BY_ROWS))[None, :]
    return x + (first.to(gl.int64) * HEADS + head) * S.key_size + (rows + columns)
