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
from nibble.ops.attend.tree_kernels import LOG2_E, place, sees, walk

ROWS = gl.constexpr(64)
"""Of a warpgroup."""
REGISTERS = 168
"""At the start. The warp that copies then gives most of its own to the others."""
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_BY_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Work(NamedTuple):
    """All that the warps of a program share. A step takes two uses of the ring."""

    head: gl.tensor
    first: gl.tensor
    blocks: gl.tensor
    fulls: gl.tensor
    count: gl.tensor
    target: gl.tensor
    own: gl.shared_memory_descriptor
    tiles: gl.shared_memory_descriptor
    numbers: (
        gl.shared_memory_descriptor
    )  # With tiles of queries and of their gradients: the logs, and the means.
    ring: rings.Ring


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
    tiles, ring = rings.make_buffers(one, S.stages), rings.make_ring(S.stages, readers=2)
    numbers = gl.allocate_shared_memory(gl.float32, [S.stages, S.other if OWNS_KEYS else 1], _PLAIN)
    work = Work(
        gl.program_id(0) % HEADS,
        first,
        blocks,
        fulls * TURNS,
        count * TURNS,
        target,
        own,
        tiles,
        numbers,
        ring,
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
            stage = rings.wait_emptied(work.ring, (2 * step + side).to(gl.uint32))
            if OWNS_KEYS:
                work.numbers.index(stage).store(numbers)
                barrier()
            filled = work.ring.filled.index(stage)
            mbarrier.expect(filled, one.block_type.nbytes)
            async_load(two if side else one, [at, head * S.key_size], filled, work.tiles.index(stage))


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
    """A step's scores are made together with the last step's product with the values."""
    q, out, logs, sinks = tensors[0], tensors[1], tensors[2], tensors[3]
    first, scale, total = work.first + HALF * ROWS, scale * LOG2_E, _zeros(S.key_size)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, _layout(S.other))
    TOTALS_ROW: gl.constexpr = gl.SliceLayout(1, _layout(S.key_size))
    queries = _hold(work.own.index(HALF), gl.load(_places(q, first, work.head, S.heads, S)))
    most, mass = gl.full([ROWS], -1e30, gl.float32, BY_ROW), gl.zeros([ROWS], gl.float32, BY_ROW)
    keys = _wait(work, 0)
    scores = hopper.warpgroup_mma_wait(0, [_scores(queries, work, keys, S)])
    _release(work, keys)
    scores = _masked(scores, work, 0, mask, first, tokens, False, S)
    most, mass, weights, _ = _softmax(scores, most, mass, scale)
    operand = _operand(weights, S)
    for step in range(1, work.count):
        keys = _wait(work, 2 * step)
        scoring = _scores(queries, work, keys, S)
        values = _wait(work, 2 * step - 1)
        adding = hopper.warpgroup_mma(operand, work.tiles.index(values), total, is_async=True)
        # The tensor cores read `operand` until the wait. Naming it there keeps its registers intact.
        scores, total, _kept = hopper.warpgroup_mma_wait(0, [scoring, adding, operand])
        _release(work, values)
        _release(work, keys)
        scores = _masked(scores, work, step, mask, first, tokens, False, S)
        most, mass, weights, decay = _softmax(scores, most, mass, scale)
        total, operand = total * gl.convert_layout(decay, TOTALS_ROW)[:, None], _operand(weights, S)
    total = hopper.warpgroup_mma(operand, work.tiles.index(_wait(work, 2 * work.count - 1)), total)
    kept = gl.full([ROWS], 1, gl.float32, BY_ROW)
    if sinks is not None:
        sink = gl.load(sinks + work.head).to(gl.float32) * LOG2_E
        higher = gl.maximum(most, sink)
        kept = gl.exp2(most - higher)
        most, mass = higher, mass * kept + gl.exp2(sink - higher)
    mass = gl.where(mass > 0, mass, 1.0)
    total *= gl.convert_layout(kept / mass, TOTALS_ROW)[:, None]
    _store(_places(out, first, work.head, S.heads, S), total, queries)
    gl.store(logs + work.head * tokens + first + gl.arange(0, ROWS, BY_ROW), most + gl.log2(mass))


@gluon.jit
def _softmax(scores: gl.tensor, most: gl.tensor, mass: gl.tensor, scale: gl.tensor) -> tuple[gl.tensor, ...]:
    higher = gl.maximum(most, gl.max(scores, 1) * scale)
    weights, decay = gl.exp2(scores * scale - higher[:, None]), gl.exp2(most - higher)
    return higher, mass * decay + gl.sum(weights, 1), weights, decay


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
    BY_ROW: gl.constexpr = gl.SliceLayout(1, _layout(S.other))
    first, total = work.first + HALF * ROWS, _zeros(S.key_size)
    rows = work.head * tokens + first + gl.arange(0, ROWS, BY_ROW)
    log, asked = gl.load(logs + rows), gl.load(_places(q, first, work.head, S.heads, S))
    given = gl.load(_places(grad, first, work.head, S.heads, S))
    results = gl.load(_places(out, first, work.head, S.heads, S))
    queries, grads = _hold(work.own.index(HALF), asked), _hold(work.own.index(2 + HALF), given)
    mean = gl.convert_layout(gl.sum(given.to(gl.float32) * results.to(gl.float32), 1), BY_ROW)
    gl.store(means + rows, mean)
    for step in range(work.count):
        keys = _wait(work, 2 * step)
        scoring = _scores(queries, work, keys, S)
        values = _wait(work, 2 * step + 1)
        sloping = _scores(grads, work, values, S)
        scores = _masked(hopper.warpgroup_mma_wait(1, [scoring]), work, step, mask, first, tokens, False, S)
        weights = gl.exp2(scores * (scale * LOG2_E) - log[:, None])
        slopes, weights = hopper.warpgroup_mma_wait(0, [sloping, weights])
        _release(work, values)
        total = hopper.warpgroup_mma(
            _operand(weights * (slopes - mean[:, None]), S), work.tiles.index(keys), total
        )
        _release(work, keys)
    _store(_places(grad_q, first, work.head, S.heads, S), total * scale, queries)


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
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, _layout(S.other))
    first, for_keys, for_values = work.first + HALF * ROWS, _zeros(S.key_size), _zeros(S.key_size)
    keys = _hold(work.own.index(HALF), gl.load(_places(k, first, work.head, S.key_heads, S)))
    if tensors[4] is not None:
        values = _hold(work.own.index(2 + HALF), gl.load(_places(v, first, work.head, S.key_heads, S)))
    for step in range(work.count):
        queries = _wait(work, 2 * step)
        scoring = _scores(keys, work, queries, S)
        grads = _wait(work, 2 * step + 1)
        if tensors[4] is not None:
            sloping = _scores(values, work, grads, S)
        scores = hopper.warpgroup_mma_wait(0 if tensors[4] is None else 1, [scoring])
        scores = _masked(scores, work, step, mask, first, tokens, True, S)
        weights = gl.exp2(scores * (scale * LOG2_E) - work.numbers.index(queries).load(BY_COLUMN)[None, :])
        if tensors[4] is not None:
            slopes, weights = hopper.warpgroup_mma_wait(0, [sloping, weights])
            sloped = _operand(weights * (slopes - work.numbers.index(grads).load(BY_COLUMN)[None, :]), S)
        if tensors[5] is not None:
            weighted = _operand(weights, S)
            to_values = hopper.warpgroup_mma(weighted, work.tiles.index(grads), for_values, is_async=True)
        if tensors[4] is not None:
            for_keys = hopper.warpgroup_mma(sloped, work.tiles.index(queries), for_keys)
        if tensors[5] is not None:
            for_values, _ = hopper.warpgroup_mma_wait(0, [to_values, weighted])
        _release(work, queries)
        mbarrier.arrive(work.ring.emptied.index(grads))
    target = work.target + HALF * ROWS
    if tensors[4] is not None:
        _store(_places(tensors[4], target, work.head, S.key_heads, S), for_keys * scale, values)
    if tensors[5] is not None:
        _store(_places(tensors[5], target, work.head, S.key_heads, S), for_values, keys)


@gluon.constexpr_function
def _layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, _layout(COLUMNS))


@gluon.jit
def _operand(x: gl.tensor, S: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x.to(gl.bfloat16), gl.DotOperandLayout(0, _layout(S.key_size), 2))


@gluon.jit
def _scores(own: gl.shared_memory_descriptor, work: Work, stage: gl.tensor, S: gl.constexpr) -> gl.tensor:
    """Starts the product of an own tile and a transposed one of the ring."""
    other = work.tiles.index(stage).permute([1, 0])
    return hopper.warpgroup_mma(own, other, _zeros(S.other), use_acc=False, is_async=True)


@gluon.jit
def _masked(
    scores: gl.tensor,
    work: Work,
    step: gl.tensor,
    mask: gl.tuple,
    first: gl.tensor,
    tokens: gl.tensor,
    OWNS_KEYS: gl.constexpr,
    S: gl.constexpr,
) -> gl.tensor:
    if step >= work.fulls:
        at, _ = _locate(work, step, OWNS_KEYS, S)
        own = gl.arange(0, ROWS, gl.SliceLayout(1, _layout(S.other)))[:, None]
        other = gl.arange(0, S.other, gl.SliceLayout(0, _layout(S.other)))[None, :]
        scores = gl.where(sees(mask, first, own, at, other, tokens, OWNS_KEYS), scores, -float("inf"))
    return scores


@gluon.jit
def _wait(work: Work, use: gl.tensor) -> gl.tensor:
    return rings.wait_filled(work.ring, gl.to_tensor(use).to(gl.uint32))


@gluon.jit
def _release(work: Work, stage: gl.tensor) -> None:
    barrier()  # One thread arrives for the four warps.
    mbarrier.arrive(work.ring.emptied.index(stage))


@gluon.jit
def _places(
    x: gl.tensor, first: gl.tensor, head: gl.tensor, HEADS: gl.constexpr, S: gl.constexpr
) -> gl.tensor:
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, _BY_ROWS))[:, None] * (HEADS * S.key_size)
    columns = gl.arange(0, S.key_size, gl.SliceLayout(0, _BY_ROWS))[None, :]
    return x + (first.to(gl.int64) * HEADS + head) * S.key_size + (rows + columns)


@gluon.jit
def _hold(buffer: gl.shared_memory_descriptor, tile: gl.tensor) -> gl.shared_memory_descriptor:
    buffer.store(tile)
    hopper.fence_async_shared()
    barrier()
    return buffer


@gluon.jit
def _store(places: gl.tensor, tile: gl.tensor, buffer: gl.shared_memory_descriptor) -> None:
    """Through a buffer that is done with, so that each thread writes 16 bytes at once."""
    barrier()
    buffer.store(tile.to(gl.bfloat16))
    barrier()
    gl.store(places, buffer.load(_BY_ROWS))
