"""Writing to a paged cache, attending over it, and the indexer's scores.

`slots_SL` gives the slot of each position of each batch slot, and a row names its batch slot.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.nvfp4.kernels.early import early, take_turn
from nibble.nvfp4.kernels.portable import dot
from nibble.nvfp4.kernels.schedule import multiprocessors
from nibble.ops.attend import paged_tiles
from nibble.ops.attend.paged_store import interpreters_limit, open_store, padded_size, put
from nibble.ops.attend.sizes import LARGEST_FP8, ROWS_TO_SCORE, CacheLayout

HEADS_A_PROGRAM = 16
MOST_SPLITS = 16
FEW_ROWS, KEYS_A_SPLIT = 16, 512
PROGRAMS_A_MULTIPROCESSOR, LONG_TABLE = 2, 2048
"""From so many positions on, twice as many: they keep more loads on their way."""
TILE_BYTES = 2**14
STAGES = 3
KEYS_TO_SCORE = 64
VALUES_A_WARP = 4096  # Of those that it merges.


def write(address: Tensor, slots_B: Tensor, *parts_BX: Tensor, fp8: bool = False) -> None:
    """One or two parts, side by side."""
    first, second = parts_BX[0], parts_BX[-1]
    widths = first.shape[1], second.shape[1] * (len(parts_BX) - 1)
    _write[(len(slots_B),)](
        address,
        slots_B,
        first,
        second,
        *widths,
        (*first.stride(), *second.stride()),
        triton.next_power_of_2(max(widths)),
        LARGEST_FP8 * fp8,
        **early(first.device),
    )


@triton.jit
def _write(
    address: tl.tensor,
    slots: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    STRIDES: tl.constexpr,
    PADDED: tl.constexpr,
    LARGEST: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    row, column = tl.program_id(0), tl.arange(0, PADDED)
    target = open_store(address, first, LARGEST > 0) + tl.load(slots + row) * (FIRST + SECOND) + column
    left = tl.load(first + row * STRIDES[0] + column * STRIDES[1], column < FIRST)
    right = tl.load(second + row * STRIDES[2] + column * STRIDES[3], column < SECOND)
    put(target, left, column < FIRST, LARGEST)
    put(target + FIRST, right, column < SECOND, LARGEST)


def attend(
    q_BHK: Tensor,
    address: Tensor,
    layout: CacheLayout,
    slots_SL: Tensor,
    batch_slots_B: Tensor,
    lengths_B: Tensor,
    scale: float,
    sinks_H: Tensor | None = None,
    more: tuple[Tensor, Tensor, Tensor, Tensor] | None = None,
    starts_B: Tensor | None = None,
    groups_2B: Tensor | None = None,
    out_BHV: Tensor | None = None,
) -> Tensor:
    """With too few rows to fill the GPU, each row's keys are split among programs, and merged after.

    `more` are the address, slots, batch slots and lengths of further keys, in a like store that is never FP8.
    A row sees nothing before its start, unless that is the prefix of its group; see `paged_tiles.prefixes`.
    """
    (rows, heads, _), size, q_BHK = q_BHK.shape, layout.value_size, q_BHK.contiguous()
    blocks, padded = layout.heads * triton.cdiv(heads // layout.heads, HEADS_A_PROGRAM), padded_size(size)
    programs = PROGRAMS_A_MULTIPROCESSOR * (1 + (slots_SL.shape[1] >= LONG_TABLE))
    wanted = programs * multiprocessors(q_BHK.device) // (rows * blocks)
    # Few rows are mostly padding, and the long ones among them would be left to a few programs.
    wanted = max(wanted, slots_SL.shape[1] // KEYS_A_SPLIT * (rows <= FEW_ROWS))
    splits = min(1 << max(wanted.bit_length() - 1, 0), MOST_SPLITS)
    shared = 0 if groups_2B is None else paged_tiles.splits_of_prefixes(q_BHK, layout)
    parts_BHSV = out_BHV = q_BHK.new_empty(rows, heads, size) if out_BHV is None else out_BHV
    logs_BHS, parts = None, shared + splits * (1 + bool(more))
    if parts > 1:
        parts_BHSV = q_BHK.new_empty(rows, heads, parts, size, dtype=torch.float32)
        logs_BHS = parts_BHSV.new_empty(rows, heads, parts)

    def over(
        first_part: int, layout: CacheLayout, address: Tensor, slots_SL: Tensor, *others: Tensor | None
    ) -> None:
        _attend[(blocks, rows, splits)](
            q_BHK,
            address,
            slots_SL,
            *others,
            parts_BHSV,
            logs_BHS,
            scale,
            slots_SL.shape[1],
            first_part,
            parts,
            interpreters_limit(slots_SL.shape[1]),
            heads,
            *layout,
            layout.width,
            padded,
            padded_size(layout.key_size - size),
            HEADS_A_PROGRAM,
            KEYS=min(max(TILE_BYTES // (padded * q_BHK.itemsize), 16), 64),
            num_stages=STAGES if q_BHK.itemsize == 2 else 1,
            num_warps=2 if padded <= 128 else 4,
            **early(q_BHK.device),
        )

    over(shared, layout, address, slots_SL, batch_slots_B, lengths_B, starts_B, sinks_H)
    if more:
        over(shared + splits, layout._replace(is_fp8=False), *more, None, None)
    if groups_2B is not None:
        assert starts_B is not None and logs_BHS is not None
        paged_tiles.prefixes(
            q_BHK, address, layout, slots_SL, groups_2B, starts_B, scale, parts_BHSV, logs_BHS
        )
    if logs_BHS is not None:
        sizes = parts, triton.next_power_of_2(parts), size, padded
        warps = max(sizes[1] * padded // VALUES_A_WARP, 1)
        _merge[(rows * heads,)](parts_BHSV, logs_BHS, out_BHV, *sizes, num_warps=warps, **early(q_BHK.device))
    return out_BHV


@triton.jit(do_not_specialize=["longest", "first_part", "parts"])
def _attend(
    q: tl.tensor,
    address: tl.tensor,
    slots: tl.tensor,
    batch_slots: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    logs: tl.tensor,
    scale: tl.tensor,
    longest: tl.tensor,
    first_part: tl.tensor,
    parts: tl.tensor,
    LIMIT: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    VALUES_AT: tl.constexpr,
    FP8: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    PADDED_REST: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A key is as wide as a value, and may have a rest. With VALUES_AT = 0, the value is that first part."""
    take_turn(EARLY)
    SHARERS: tl.constexpr = HEADS // KEY_HEADS
    row, split, key_head = tl.program_id(1), tl.program_id(2), tl.program_id(0) % KEY_HEADS
    sharer = tl.program_id(0) // KEY_HEADS * BLOCK + tl.arange(0, BLOCK)
    head, is_head = row.to(tl.int64) * HEADS + key_head * SHARERS + sharer, (sharer < SHARERS)[:, None]
    main, rest = tl.arange(0, PADDED), VALUE + tl.arange(0, PADDED_REST)
    store, length = open_store(address, q, FP8), tl.load(lengths + row).to(tl.int32)
    slots += tl.load(batch_slots + row) * longest
    queries = tl.load(q + head[:, None] * KEY + main, is_head & (main < VALUE), 0.0)
    if KEY > VALUE:
        queries_rest = tl.load(q + head[:, None] * KEY + rest, is_head & (rest < KEY), 0.0)
    first = 0 if starts is None else tl.load(starts + row).to(tl.int32)
    share = tl.cdiv(length - first, tl.num_programs(2) * 16) * 16
    start = first + split * share
    stop = tl.minimum(start + share, length)

    most = tl.full((BLOCK,), -1e30, tl.float32)
    mass, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK, PADDED), tl.float32)
    for along in range(0, LIMIT if LIMIT else stop - start, KEYS):
        position = start + along + tl.arange(0, KEYS)
        seen = position < stop
        entry = store + tl.load(slots + position, seen, 0).to(tl.int64)[:, None] * WIDTH
        keys = tl.load(entry + key_head * KEY + main, seen[:, None] & (main < VALUE), 0.0).to(queries.dtype)
        scores = dot(queries, keys.T, tl.zeros((BLOCK, KEYS), tl.float32))
        if KEY > VALUE:
            keys_rest = tl.load(entry + key_head * KEY + rest, seen[:, None] & (rest < KEY), 0.0)
            scores = dot(queries_rest, keys_rest.to(queries.dtype).T, scores)
        values = keys
        if VALUES_AT:
            values = tl.load(entry + VALUES_AT + key_head * VALUE + main, seen[:, None] & (main < VALUE), 0.0)
        scores = tl.where(seen, scores * scale, -float("inf"))
        higher = tl.maximum(most, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(most - higher)
        total = dot(weights.to(queries.dtype), values, total * decay[:, None])
        most, mass = higher, mass * decay + tl.sum(weights, 1)
    mass = tl.where(start < stop, mass, 1.0)  # A split with no keys gives zeros, of no weight.
    if sinks is not None:  # The first split counts them.
        sink = tl.load(sinks + key_head * SHARERS + sharer, (sharer < SHARERS) & (split == 0), -float("inf"))
        higher = tl.maximum(most, sink)
        decay = tl.exp(most - higher)
        most, mass, total = higher, mass * decay + tl.exp(sink - higher), total * decay[:, None]
    part = head * parts + first_part + split
    tl.store(out + part[:, None] * VALUE + main, total / mass[:, None], is_head & (main < VALUE))
    if logs is not None:
        tl.store(logs + part, most + tl.log(mass), sharer < SHARERS)


@triton.jit(do_not_specialize=["count"])
def _merge(
    parts: tl.tensor,
    logs: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    PADDED_COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    number, column = tl.arange(0, PADDED_COUNT), tl.arange(0, PADDED)
    head = tl.program_id(0).to(tl.int64)
    part, exists = head * count + number, number < count
    values = tl.load(parts + part[:, None] * SIZE + column, exists[:, None] & (column < SIZE), 0.0)
    masses = tl.load(logs + part, exists, -float("inf"))
    masses = tl.exp(masses - tl.max(masses))
    tl.store(
        out + head * SIZE + column,
        tl.sum(values * masses[:, None], 0) / tl.sum(masses),
        column < SIZE,
    )


def best_keys(
    q_BHI: Tensor,
    weights_BH: Tensor,
    address: Tensor,
    slots_SL: Tensor,
    batch_slots_B: Tensor,
    lengths_B: Tensor,
    count: int,
) -> Tensor:
    """The positions that the indexer rates highest, with ties as in `reference.best_keys`."""
    best_BK = slots_SL.new_empty(len(q_BHI), min(count, slots_SL.shape[1]))
    pieces = (x.split(ROWS_TO_SCORE) for x in (best_BK, q_BHI, weights_BH, batch_slots_B, lengths_B))
    for best, q, weights, batch_slots, lengths in zip(*pieces, strict=True):
        scores = index_scores(q, weights, address, slots_SL, batch_slots, lengths)
        best.copy_(scores.argsort(dim=1, descending=True, stable=True)[:, :count])
    return best_BK


def index_scores(
    q_BHI: Tensor,
    weights_BH: Tensor,
    address: Tensor,
    slots_SL: Tensor,
    batch_slots_B: Tensor,
    lengths_B: Tensor,
) -> Tensor:
    """[B, L], with minus infinity beyond each row's length."""
    (rows, heads, size), longest = q_BHI.shape, slots_SL.shape[1]
    scores_BL = q_BHI.new_empty(rows, longest, dtype=torch.float32)
    _score[(rows, triton.cdiv(longest, KEYS_TO_SCORE))](
        q_BHI,
        weights_BH,
        address,
        slots_SL,
        batch_slots_B,
        lengths_B,
        scores_BL,
        longest,
        heads,
        size,
        padded_size(heads),
        padded_size(size),
        KEYS_TO_SCORE,
    )
    return scores_BL


@triton.jit(do_not_specialize=["longest"])
def _score(
    q: tl.tensor,
    weights: tl.tensor,
    address: tl.tensor,
    slots: tl.tensor,
    batch_slots: tl.tensor,
    lengths: tl.tensor,
    out: tl.tensor,
    longest: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    row, position = tl.program_id(0), tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    head, column, seen = (
        tl.arange(0, PADDED_HEADS)[:, None],
        tl.arange(0, PADDED),
        position < tl.load(lengths + row),
    )
    queries = tl.load(q + (row * HEADS + head) * SIZE + column, (head < HEADS) & (column < SIZE), 0.0)
    slot = tl.load(slots + tl.load(batch_slots + row) * longest + position, seen, 0).to(tl.int64)
    keys = tl.load(
        open_store(address, q) + slot[:, None] * SIZE + column, seen[:, None] & (column < SIZE), 0.0
    )
    scores = tl.maximum(dot(queries, keys.T, tl.zeros((PADDED_HEADS, KEYS), tl.float32)), 0.0)
    scores = tl.sum(scores * tl.load(weights + row * HEADS + head, head < HEADS, 0.0).to(tl.float32), 0)
    tl.store(out + row * longest + position, tl.where(seen, scores, -float("inf")), position < longest)
