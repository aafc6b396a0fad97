"""FlashAttention over a prefix tree, forward and backward. Every sum has a fixed order.

A program owns a tile of one side, queries or keys, and walks through the tiles of the other side that its
block's list names; see `blocks.Visits`. Scores are in powers of 2.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nibble.nvfp4.kernels.portable import dot

LOG2_E = tl.constexpr(1.4426950408889634)


class Sizes(NamedTuple):
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    padded_key: int
    padded_value: int
    block: int
    own: int
    other: int
    """The tokens in a tile of each side."""
    limit: int
    stages: int


@triton.jit
def attend_tree(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    logs: tl.tensor,
    sinks: tl.tensor,
    visits: tl.tensor,
    mask: tl.tuple,
    scale: tl.tensor,
    tokens: tl.tensor,
    S: tl.constexpr,
) -> None:
    """`logs` [heads, tokens] gets the logarithm of each softmax's sum."""
    head = tl.program_id(0) % S.heads
    first, blocks, fulls, count, _ = walk(visits, tl.program_id(0) // S.heads, False, S)
    queries = _load(q, first, head, S.own, S.heads, S.key_size, S.padded_key)
    most, mass = tl.full((S.own,), -1e30, tl.float32), tl.full((S.own,), 0, tl.float32)
    total = tl.full((S.own, S.padded_value), 0, tl.float32)
    key_head, scale = head // (S.heads // S.key_heads), scale * LOG2_E
    for step in range(S.limit if S.limit else count):
        if S.limit == 0 or step < count:
            at = place(blocks, step, False, S)
            keys = _load(k, at, key_head, S.other, S.key_heads, S.key_size, S.padded_key)
            scores = dot(queries, keys.T, tl.full((S.own, S.other), 0, tl.float32))
            if step >= fulls:
                scores = tl.where(_seen(mask, first, at, tokens, False, S), scores, -float("inf"))
            higher = tl.maximum(most, tl.max(scores, 1) * scale)
            weights, decay = tl.exp2(scores * scale - higher[:, None]), tl.exp2(most - higher)
            values = _load(v, at, key_head, S.other, S.key_heads, S.value_size, S.padded_value)
            total = dot(weights.to(queries.dtype), values, total * decay[:, None])
            most, mass = higher, mass * decay + tl.sum(weights, 1)
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * LOG2_E
        higher = tl.maximum(most, sink)
        decay = tl.exp2(most - higher)
        most, mass, total = higher, mass * decay + tl.exp2(sink - higher), total * decay[:, None]
    mass = tl.where(mass > 0, mass, 1.0)  # A token that serves only as a key may see nothing.
    _store(out, first, head, total * (1 / mass)[:, None], S.heads, S.value_size)
    tl.store(logs + head * tokens + first + tl.arange(0, S.own), most + tl.log2(mass))


@triton.jit
def query_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    grad: tl.tensor,
    logs: tl.tensor,
    means: tl.tensor,
    grad_q: tl.tensor,
    visits: tl.tensor,
    mask: tl.tuple,
    scale: tl.tensor,
    tokens: tl.tensor,
    S: tl.constexpr,
) -> None:
    """It also leaves, in `means`, each query's weighted mean of its weights' gradients."""
    head = tl.program_id(0) % S.heads
    first, blocks, fulls, count, _ = walk(visits, tl.program_id(0) // S.heads, False, S)
    queries = _load(q, first, head, S.own, S.heads, S.key_size, S.padded_key)
    grads = _load(grad, first, head, S.own, S.heads, S.value_size, S.padded_value)
    results = _load(out, first, head, S.own, S.heads, S.value_size, S.padded_value)
    rows = head * tokens + first + tl.arange(0, S.own)
    log, mean = tl.load(logs + rows), tl.sum(grads.to(tl.float32) * results.to(tl.float32), 1)
    tl.store(means + rows, mean)
    key_head, total = head // (S.heads // S.key_heads), tl.full((S.own, S.padded_key), 0, tl.float32)
    for step in range(S.limit if S.limit else count):
        if S.limit == 0 or step < count:
            at, zeros = place(blocks, step, False, S), tl.full((S.own, S.other), 0, tl.float32)
            keys = _load(k, at, key_head, S.other, S.key_heads, S.key_size, S.padded_key)
            values = _load(v, at, key_head, S.other, S.key_heads, S.value_size, S.padded_value)
            scores, slopes = dot(queries, keys.T, zeros), dot(grads, values.T, zeros)
            if step >= fulls:
                scores = tl.where(_seen(mask, first, at, tokens, False, S), scores, -float("inf"))
            weights = tl.exp2(scores * (scale * LOG2_E) - log[:, None])
            total = dot((weights * (slopes - mean[:, None])).to(queries.dtype), keys, total)
    _store(grad_q, first, head, total * scale, S.heads, S.key_size)


@triton.jit
def key_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    logs: tl.tensor,
    means: tl.tensor,
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    visits: tl.tensor,
    mask: tl.tuple,
    scale: tl.tensor,
    tokens: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Of keys, of values or of both."""
    SHARERS: tl.constexpr = S.heads // S.key_heads
    key_head = tl.program_id(0) % S.key_heads
    first, blocks, fulls, count, target = walk(visits, tl.program_id(0) // S.key_heads, True, S)
    fulls, count = fulls * SHARERS, count * SHARERS
    keys = _load(k, first, key_head, S.own, S.key_heads, S.key_size, S.padded_key)
    values = _load(v, first, key_head, S.own, S.key_heads, S.value_size, S.padded_value)
    for_keys = tl.full((S.own, S.padded_key), 0, tl.float32)
    for_values = tl.full((S.own, S.padded_value), 0, tl.float32)
    for step in range(S.limit if S.limit else count):
        if S.limit == 0 or step < count:
            at, head = place(blocks, step // SHARERS, True, S), key_head * SHARERS + step % SHARERS
            queries = _load(q, at, head, S.other, S.heads, S.key_size, S.padded_key)
            grads = _load(grad, at, head, S.other, S.heads, S.value_size, S.padded_value)
            rows = head * tokens + at + tl.arange(0, S.other)
            zeros = tl.full((S.own, S.other), 0, tl.float32)
            scores = dot(keys, queries.T, zeros)
            if step >= fulls:
                scores = tl.where(_seen(mask, first, at, tokens, True, S), scores, -float("inf"))
            weights = tl.exp2(scores * (scale * LOG2_E) - tl.load(logs + rows)[None, :])
            if grad_v is not None:
                for_values = dot(weights.to(keys.dtype), grads, for_values)
            if grad_k is not None:
                slopes = dot(values, grads.T, zeros) - tl.load(means + rows)[None, :]
                for_keys = dot((weights * slopes).to(keys.dtype), queries, for_keys)
    if grad_k is not None:
        _store(grad_k, target, key_head, for_keys * scale, S.key_heads, S.key_size)
    if grad_v is not None:
        _store(grad_v, target, key_head, for_values, S.key_heads, S.value_size)


@triton.jit
def add_pieces(
    grad_k: tl.tensor,
    grad_v: tl.tensor,
    splits: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A block of the two gradients has so many numbers."""
    grad, size, row = grad_k, tl.full((), KEYS, tl.int64), splits + 3 * tl.program_id(1)
    if tl.program_id(2) == 1:
        grad, size = grad_v, tl.full((), VALUES, tl.int64)
    within, spare, stop = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.load(row + 1), tl.load(row + 2)
    place = grad + tl.load(row) * size + within
    total = tl.load(place, within < size).to(tl.float32)
    while spare < stop:
        total += tl.load(grad + spare * size + within, within < size).to(tl.float32)
        spare += 1
    tl.store(place, total, within < size)


@triton.jit
def walk(visits: tl.tensor, number: tl.tensor, OWNS_KEYS: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """The program's first token, its list, the steps that need no mask, all its steps, and where it writes.

    Of its own block, which comes last, a tile leaves out what lies beyond the diagonal.
    """
    TILES: tl.constexpr = S.block // S.own
    STEPS: tl.constexpr = S.block // S.other
    row, tile = visits + 5 * (number // TILES), number % TILES
    block, blocks, count = tl.load(row), visits + tl.load(row + 1), tl.load(row + 3)
    beyond = (tile if OWNS_KEYS else TILES - 1 - tile) * S.own // S.other
    steps = count * STEPS - tl.where(tl.load(blocks + count - 1) == block, beyond, 0)
    first, target = block * S.block + tile * S.own, tl.load(row + 4) * S.block + tile * S.own
    return first, blocks, tl.load(row + 2) * STEPS, steps, target


@triton.jit
def place(blocks: tl.tensor, step: tl.tensor, OWNS_KEYS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The first token of a step's tile. Keys walk through the queries backwards."""
    STEPS: tl.constexpr = S.block // S.other
    within = STEPS - 1 - step % STEPS if OWNS_KEYS else step % STEPS
    return tl.load(blocks + step // STEPS) * S.block + within * S.other


@triton.jit
def _seen(
    mask: tl.tuple,
    first: tl.tensor,
    at: tl.tensor,
    tokens: tl.tensor,
    OWNS_KEYS: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    return sees(
        mask, first, tl.arange(0, S.own)[:, None], at, tl.arange(0, S.other)[None, :], tokens, OWNS_KEYS
    )


@triton.jit
def sees(
    mask: tl.tuple,
    first: tl.tensor,
    own: tl.tensor,
    at: tl.tensor,
    other: tl.tensor,
    tokens: tl.tensor,
    OWNS_KEYS: tl.constexpr,
) -> tl.tensor:
    """For the tokens `first + own`, a column, and `at + other`, a row."""
    ends, depths, earliest, chosen = mask[0], mask[1], mask[2], mask[3]
    if OWNS_KEYS:
        query, first_key, within = at + other, first, own
    else:
        query, first_key, within = first + own, at, other
    key = first_key + within
    if chosen is not None:
        row = chosen + query.to(tl.int64) * (tokens // 32) + first_key // 32
        words = tl.load(row) + 0 * within
        for word in tl.static_range(1, within.numel // 32):
            words = tl.where(within // 32 == word, tl.load(row + word), words)
        seen = (words >> (key % 32)) & 1 == 1
    else:
        seen = (key <= query) & (query < tl.load(ends + key))
        if earliest is not None:
            seen &= tl.load(depths + key) >= tl.load(earliest + query)
    return seen


@triton.jit
def _load(
    x: tl.tensor,
    first: tl.tensor,
    head: tl.tensor,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """One head's tile of x [tokens, HEADS, SIZE]."""
    x += (first.to(tl.int64) * HEADS + head) * SIZE
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)
    return tl.load(x + row * (HEADS * SIZE) + column, (column < SIZE) | (SIZE == PADDED), 0.0)


@triton.jit
def _store(
    x: tl.tensor, first: tl.tensor, head: tl.tensor, tile: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> None:
    x += (first.to(tl.int64) * HEADS + head) * SIZE
    column = tl.arange(0, tile.shape[1])
    tl.store(x + tl.arange(0, tile.shape[0])[:, None] * (HEADS * SIZE) + column, tile, column < SIZE)
