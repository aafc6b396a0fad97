"""Writing to a paged cache, attending over it, and the indexer's scores.

A store is [slots, width]. Kernels read its address from a tensor, so that a captured graph outlives it.
`slots_SL` gives the slot of each position of each batch slot, and a row names its batch slot.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.nvfp4.kernels.early import early, take_turn
from nibble.nvfp4.kernels.portable import dot
from nibble.nvfp4.kernels.schedule import multiprocessors
from nibble.ops.attend.sizes import CacheLayout

HEADS_A_PROGRAM = 16
MOST_SPLITS = 16
PROGRAMS_A_MULTIPROCESSOR = 2
TILE_BYTES = 2**14
STAGES = 3
KEYS_TO_SCORE = 64

# The interpreter cannot run `range` of a tensor, so there a loop goes to the limit, behind its mask.
_INTERPRETING = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _open(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(address).to(like.dtype), 16)


def write(address: Tensor, slots_B: Tensor, *parts_BX: Tensor) -> None:
    """One or two parts, side by side."""
    first, second = parts_BX[0].contiguous(), parts_BX[-1].contiguous()
    widths = first.shape[1], second.shape[1] * (len(parts_BX) - 1)
    _write[(len(slots_B),)](
        address, slots_B, first, second, *widths, triton.next_power_of_2(max(widths)), **early(first.device)
    )


@triton.jit
def _write(
    address: tl.tensor,
    slots: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    row, column = tl.program_id(0), tl.arange(0, PADDED)
    target = _open(address, first) + tl.load(slots + row) * (FIRST + SECOND) + column
    left = tl.load(first + row * FIRST + column, column < FIRST)
    right = tl.load(second + row * SECOND + column, column < SECOND)
    tl.store(target, left, column < FIRST)
    tl.store(target + FIRST, right, column < SECOND)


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
) -> Tensor:
    """With too few rows to fill the GPU, each row's keys are split among programs, and merged after.

    `more` are the address, slots, batch slots and lengths of further keys, in a store of the same layout.
    """
    (rows, heads, _), size = q_BHK.shape, layout.value_size
    blocks = layout.heads * triton.cdiv(heads // layout.heads, HEADS_A_PROGRAM)
    wanted = PROGRAMS_A_MULTIPROCESSOR * multiprocessors(q_BHK.device) // (rows * blocks)
    splits = min(1 << max(wanted.bit_length() - 1, 0), MOST_SPLITS)
    out_BHV, padded, is_whole = q_BHK.new_empty(rows, heads, size), _padded(size), splits == 1 and not more

    def over(address: Tensor, slots_SL: Tensor, *others: Tensor | None) -> tuple[Any, Any]:
        parts_BHSV = out_BHV if is_whole else q_BHK.new_empty(rows, heads, splits, size, dtype=torch.float32)
        logs_BHS = None if is_whole else parts_BHSV.new_empty(rows, heads, splits)
        _attend[(blocks, rows, splits)](
            q_BHK.contiguous(),
            address,
            slots_SL,
            *others,
            parts_BHSV,
            logs_BHS,
            scale,
            slots_SL.shape[1],
            heads,
            *layout,
            layout.width,
            padded,
            _padded(layout.key_size - size),
            HEADS_A_PROGRAM,
            KEYS=min(max(TILE_BYTES // (padded * q_BHK.itemsize), 16), 64),
            num_stages=STAGES if q_BHK.itemsize == 2 else 1,
            num_warps=2 if padded <= 128 else 4,
            **early(q_BHK.device),
        )
        return parts_BHSV, logs_BHS

    parts_BHSV, logs_BHS = found = over(address, slots_SL, batch_slots_B, lengths_B, sinks_H)
    if more:
        parts_BHSV, logs_BHS = (torch.cat(pair, 2) for pair in zip(found, over(*more, None), strict=True))
    if logs_BHS is not None:
        _merge[(rows * heads,)](
            parts_BHSV, logs_BHS, out_BHV, logs_BHS.shape[2], size, padded, num_warps=1, **early(q_BHK.device)
        )
    return out_BHV


def _padded(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)


@triton.jit
def _attend(
    q: tl.tensor,
    address: tl.tensor,
    slots: tl.tensor,
    batch_slots: tl.tensor,
    lengths: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    logs: tl.tensor,
    scale: tl.tensor,
    LONGEST: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    VALUES_AT: tl.constexpr,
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
    head, is_head = row * HEADS + key_head * SHARERS + sharer, (sharer < SHARERS)[:, None]
    main, rest = tl.arange(0, PADDED), VALUE + tl.arange(0, PADDED_REST)
    store, length = _open(address, q), tl.load(lengths + row).to(tl.int32)
    slots += tl.load(batch_slots + row) * LONGEST
    queries = tl.load(q + head[:, None] * KEY + main, is_head & (main < VALUE), 0.0)
    if KEY > VALUE:
        queries_rest = tl.load(q + head[:, None] * KEY + rest, is_head & (rest < KEY), 0.0)
    share = tl.cdiv(length, tl.num_programs(2) * 16) * 16
    start = split * share
    stop = tl.minimum(start + share, length)

    most = tl.full((BLOCK,), -1e30, tl.float32)
    mass, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK, PADDED), tl.float32)
    for along in range(0, LONGEST if _INTERPRETING else stop - start, KEYS):
        position = start + along + tl.arange(0, KEYS)
        seen = position < stop
        entry = store + tl.load(slots + position, seen, 0).to(tl.int64)[:, None] * WIDTH
        keys = tl.load(entry + key_head * KEY + main, seen[:, None] & (main < VALUE), 0.0)
        scores = dot(queries, keys.T, tl.zeros((BLOCK, KEYS), tl.float32))
        if KEY > VALUE:
            keys_rest = tl.load(entry + key_head * KEY + rest, seen[:, None] & (rest < KEY), 0.0)
            scores = dot(queries_rest, keys_rest.T, scores)
        values = keys
        if VALUES_AT:
            values = tl.load(entry + VALUES_AT + key_head * VALUE + main, seen[:, None] & (main < VALUE), 0.0)
        scores = tl.where(seen, scores * scale, -float("inf"))
        higher = tl.maximum(most, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(most - higher)
        total = dot(weights.to(values.dtype), values, total * decay[:, None])
        most, mass = higher, mass * decay + tl.sum(weights, 1)
    mass = tl.where(start < stop, mass, 1.0)  # A split with no keys gives zeros, of no weight.
    if sinks is not None:  # The first split counts them.
        sink = tl.load(sinks + key_head * SHARERS + sharer, (sharer < SHARERS) & (split == 0), -float("inf"))
        higher = tl.maximum(most, sink)
        decay = tl.exp(most - higher)
        most, mass, total = higher, mass * decay + tl.exp(sink - higher), total * decay[:, None]
    part = head * tl.num_programs(2) + split
    tl.store(out + part[:, None] * VALUE + main, total / mass[:, None], is_head & (main < VALUE))
    if logs is not None:
        tl.store(logs + part, most + tl.log(mass), sharer < SHARERS)


@triton.jit
def _merge(
    parts: tl.tensor,
    logs: tl.tensor,
    out: tl.tensor,
    SPLITS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    part, column = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS), tl.arange(0, PADDED)
    values, masses = tl.load(parts + part[:, None] * SIZE + column, column < SIZE, 0.0), tl.load(logs + part)
    masses = tl.exp(masses - tl.max(masses))
    tl.store(
        out + tl.program_id(0) * SIZE + column,
        tl.sum(values * masses[:, None], 0) / tl.sum(masses),
        column < SIZE,
    )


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
        _padded(heads),
        _padded(size),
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
    keys = tl.load(_open(address, q) + slot[:, None] * SIZE + column, seen[:, None] & (column < SIZE), 0.0)
    scores = tl.maximum(dot(queries, keys.T, tl.zeros((PADDED_HEADS, KEYS), tl.float32)), 0.0)
    scores = tl.sum(scores * tl.load(weights + row * HEADS + head, head < HEADS, 0.0).to(tl.float32), 0)
    tl.store(out + row * longest + position, tl.where(seen, scores, -float("inf")), position < longest)
