"""Attention over the paged cache for many rows that read the same keys: FlashAttention's loop.

Those are the rows of a prefill, or a group's samples over their shared prefix. A program takes a tile of
queries, which are all heads of some neighbouring rows that share one head of keys. Where rows of several
sequences meet in a tile, it takes one sequence after the other. So no launch depends on the rows' values.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.nvfp4.gpus import capability
from nibble.nvfp4.kernels.early import early, take_turn
from nibble.nvfp4.kernels.portable import dot
from nibble.nvfp4.kernels.schedule import multiprocessors
from nibble.ops.attend import tree_tiles
from nibble.ops.attend.paged_store import interpreters_limit, open_store, padded_size
from nibble.ops.attend.sizes import CacheLayout


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# By the widest key, or latent, in bf16.
ON_HOPPER = {
    32: Tiling(32, 32, 4, 3),  # Too few queries for `wgmma`, which Triton 3.6 has got wrong at such widths.
    64: Tiling(128, 64, 4, 5),
    128: Tiling(128, 128, 8, 5),
    192: Tiling(128, 64, 8, 5),
    256: Tiling(128, 64, 8, 3),
    512: Tiling(64, 32, 8, 3),
}
ELSEWHERE = {
    64: Tiling(128, 64, 8, 3),
    128: Tiling(128, 32, 8, 3),
    256: Tiling(64, 32, 4, 2),
    512: Tiling(16, 16, 4, 2),
}
"""They fit 99 KiB of shared memory."""
SMALLEST = Tiling(16, 16, 4, 1)
QUERIES_OF_A_GROUP, KEY_VALUES_OF_A_GROUP = 64, 2**13
PROGRAMS_A_MULTIPROCESSOR = 2
MOST_SPLITS = 16

_LOG2_E = tl.constexpr(1.4426950408889634)


def choose(q_BHK: Tensor, layout: CacheLayout, is_shared: bool = False) -> Tiling:
    tilings = ON_HOPPER if capability(q_BHK.device) == (9, 0) else ELSEWHERE
    width = layout.key_size if layout.values_at else layout.value_size
    tiling = next((each for most, each in tilings.items() if width <= most and q_BHK.itemsize == 2), SMALLEST)
    if is_shared and tiling.queries > QUERIES_OF_A_GROUP:
        keys = min(tiling.keys, KEY_VALUES_OF_A_GROUP // padded_size(layout.value_size))
        return tiling._replace(queries=QUERIES_OF_A_GROUP, keys=keys, warps=4)
    return tiling


def prefill(
    q_BHK: Tensor,
    address: Tensor,
    layout: CacheLayout,
    slots_SL: Tensor,
    batch_slots_B: Tensor,
    lengths_B: Tensor,
    scale: float,
    sinks_H: Tensor | None,
    starts_B: Tensor | None,
    out_BHV: Tensor,
) -> None:
    """A row sees the positions from its start up to its length. One whose batch slot is -1 is left out."""
    keys, rows = (address, layout, slots_SL), (batch_slots_B, starts_B, lengths_B)
    if tile := _in_gluon(q_BHK, layout):
        from nibble.ops.attend import paged_hopper

        paged_hopper.prefill(tile, q_BHK, *keys, rows, scale, sinks_H, out_BHV)
    else:
        _launch(choose(q_BHK, layout), q_BHK, *keys, (None, *rows), scale, sinks_H, out_BHV, None, 1)


def _in_gluon(q_BHK: Tensor, layout: CacheLayout) -> tree_tiles.Tile | None:
    if layout.is_fp8 or not layout.values_at:
        return None
    tiles = tree_tiles.choose(capability(q_BHK.device), layout.key_size, layout.value_size, q_BHK.dtype)
    return tiles.forward if tiles.in_gluon else None


def part(
    q_BHK: Tensor,
    address: Tensor,
    layout: CacheLayout,
    slots_SL: Tensor,
    batch_slots_B: Tensor,
    lengths_B: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Over only some of the rows' keys: the results in fp32, and the logarithms of their weights."""
    part_BHV = q_BHK.new_empty(*q_BHK.shape[:2], layout.value_size, dtype=torch.float32)
    logs_BH1, rows = part_BHV.new_empty(*q_BHK.shape[:2], 1), (None, batch_slots_B, None, lengths_B)
    _launch(choose(q_BHK, layout), q_BHK, address, layout, slots_SL, rows, scale, None, part_BHV, logs_BH1, 1)
    return part_BHV, logs_BH1


def splits_of_prefixes(q_BHK: Tensor, layout: CacheLayout) -> int:
    """Groups are few, so each prefix is split among programs."""
    programs = _tiles(choose(q_BHK, layout, True), q_BHK, layout) * layout.heads
    return min(max(PROGRAMS_A_MULTIPROCESSOR * multiprocessors(q_BHK.device) // programs, 1), MOST_SPLITS)


def prefixes(
    q_BHK: Tensor,
    address: Tensor,
    layout: CacheLayout,
    slots_SL: Tensor,
    groups_2B: Tensor,
    lengths_B: Tensor,
    scale: float,
    parts_BHSV: Tensor,
    logs_BHS: Tensor,
) -> None:
    """Writes the first `splits_of_prefixes` parts of each result, with the logarithms of their weights.

    `groups_2B` lists the rows, group by group, each with one batch slot for its whole group, or else -1.
    It runs beside the launch before it, which must have waited for the queries and keys.
    """
    tiling, splits = choose(q_BHK, layout, True), splits_of_prefixes(q_BHK, layout)
    rows = groups_2B[0], groups_2B[1], None, lengths_B
    _launch(tiling, q_BHK, address, layout, slots_SL, rows, scale, None, parts_BHSV, logs_BHS, splits)


def _tiles(tiling: Tiling, q_BHK: Tensor, layout: CacheLayout) -> int:
    return -(-len(q_BHK) * (q_BHK.shape[1] // layout.heads) // tiling.queries)


def _launch(
    tiling: Tiling,
    q_BHK: Tensor,
    address: Tensor,
    layout: CacheLayout,
    slots_SL: Tensor,
    rows: tuple[Tensor | None, ...],
    scale: float,
    sinks_H: Tensor | None,
    out: Tensor,
    logs_BHS: Tensor | None,
    splits: int,
) -> None:
    rest = layout.key_size - layout.value_size
    _attend_tiles[(_tiles(tiling, q_BHK, layout) * layout.heads, splits)](
        q_BHK.contiguous(),
        address,
        slots_SL,
        *rows,
        sinks_H,
        out,
        logs_BHS,
        scale,
        len(q_BHK),
        slots_SL.shape[1],
        1 if logs_BHS is None else logs_BHS.shape[2],
        _Sizes(
            q_BHK.shape[1],
            *layout,
            layout.width,
            padded_size(layout.value_size),
            padded_size(rest),
            *tiling[:2],
            interpreters_limit(slots_SL.shape[1]),
        ),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **early(q_BHK.device),
    )


class _Sizes(NamedTuple):
    """A key is as wide as a value, and may have a rest. With values_at = 0, the value is that first part."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    values_at: int
    is_fp8: bool
    width: int
    padded: int
    padded_rest: int
    queries: int
    keys: int
    limit: int


@triton.jit(do_not_specialize=["count", "longest", "parts"])
def _attend_tiles(
    q: tl.tensor,
    address: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    batch_slots: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    logs: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    longest: tl.tensor,
    parts: tl.tensor,
    S: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    if rows is None:
        take_turn(EARLY)
    SHARERS: tl.constexpr = S.heads // S.key_heads
    number = tl.num_programs(0) - 1 - tl.program_id(0)  # The last rows see the most, so they start first.
    key_head, query = number % S.key_heads, number // S.key_heads * S.queries + tl.arange(0, S.queries)
    row, own_head = query // SHARERS, key_head * SHARERS + query % SHARERS
    exists = row < count
    batch_slot = tl.load(batch_slots + row, exists, -1).to(tl.int32)
    if rows is not None:
        row = tl.load(rows + row, exists, 0)
    head, main = row.to(tl.int64) * S.heads + own_head, tl.arange(0, S.padded)
    part = head * parts + tl.program_id(1)
    if logs is not None:
        is_alone = exists & (batch_slot < 0)
        tl.store(logs + part, -float("inf"), is_alone)
        tl.store(out + part[:, None] * S.value_size + main, 0.0, is_alone[:, None] & (main < S.value_size))
    length, start = tl.load(lengths + row, exists, 0).to(tl.int32), tl.full((S.queries,), 0, tl.int32)
    if starts is not None:
        start = tl.load(starts + row, exists, 0).to(tl.int32)
    if logs is not None:
        share = tl.cdiv(length, tl.num_programs(1) * S.keys) * S.keys
        start = tl.minimum(tl.program_id(1) * share, length)
        length = tl.minimum(start + share, length)
    queries = tl.load(q + head[:, None] * S.key_size + main, exists[:, None] & (main < S.value_size), 0.0)
    queries_rest, rest = queries, S.value_size + tl.arange(0, S.padded_rest)
    if S.key_size > S.value_size:
        queries_rest = tl.load(
            q + head[:, None] * S.key_size + rest, exists[:, None] & (rest < S.key_size), 0.0
        )
    store, due = open_store(address, q, S.is_fp8), tl.max(batch_slot)

    while due >= 0:
        mine = batch_slot == due
        first, stop = tl.min(tl.where(mine, start, longest)), tl.max(tl.where(mine, length, 0))
        # All these rows see the whole tiles of keys from `inner` on, so only those at the edges need a mask.
        inner = first + tl.cdiv(tl.max(tl.where(mine, start, 0)) - first, S.keys) * S.keys
        whole = tl.maximum(tl.min(tl.where(mine, length, longest)) - inner, 0) // S.keys * S.keys
        reader = (queries, queries_rest, store, slots + due.to(tl.int64) * longest, key_head, scale * _LOG2_E)
        most, mass = tl.full((S.queries,), -1e30, tl.float32), tl.full((S.queries,), 0, tl.float32)
        total = tl.full((S.queries, S.padded), 0, tl.float32)
        for along in range(0, S.limit if S.limit else whole, S.keys):
            if S.limit == 0 or along < whole:
                most, mass, total = _add_keys(most, mass, total, reader, inner + along, None, S)
        for along in range(0, S.limit if S.limit else stop - first - whole, S.keys):
            if S.limit == 0 or along < stop - first - whole:
                at = first + along + tl.where(first + along < inner, 0, whole)
                most, mass, total = _add_keys(most, mass, total, reader, at, (start, length, stop), S)
        if sinks is not None:
            sink = tl.load(sinks + own_head) * _LOG2_E
            higher = tl.maximum(most, sink)
            decay = tl.exp2(most - higher)
            most, mass, total = higher, mass * decay + tl.exp2(sink - higher), total * decay[:, None]
        mass = tl.where(mass > 0, mass, 1.0)  # A split with no keys gives zeros, of no weight.
        place = out + part[:, None] * S.value_size + main
        tl.store(place, total * (1 / mass)[:, None], mine[:, None] & (main < S.value_size))
        if logs is not None:
            tl.store(logs + part, (most + tl.log2(mass)) / _LOG2_E, mine)
        batch_slot = tl.where(mine, -1, batch_slot)
        due = tl.max(batch_slot)
    if rows is not None and tl.program_id(0) + tl.program_id(1) == 0:  # Or it might end before the other.
        take_turn(EARLY)


@triton.jit
def _add_keys(
    most: tl.tensor,
    mass: tl.tensor,
    total: tl.tensor,
    reader: tl.tuple,
    at: tl.tensor,
    bounds: tl.tuple,
    S: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """One step of the online softmax, in powers of 2. Without `bounds`, every query sees every key."""
    queries, queries_rest, store, slots, key_head, scale = reader
    position, main = at + tl.arange(0, S.keys), tl.arange(0, S.padded)
    is_written = tl.full((S.keys,), True, tl.int1)
    if bounds is not None:
        is_written = position < bounds[2]
    entry = store + tl.load(slots + position, is_written, 0).to(tl.int64)[:, None] * S.width
    inside = is_written[:, None] & ((main < S.value_size) | (S.value_size == S.padded))
    keys = tl.load(entry + key_head * S.key_size + main, inside, 0.0).to(queries.dtype)
    scores = dot(queries, keys.T, tl.full((S.queries, S.keys), 0, tl.float32))
    if S.key_size > S.value_size:
        rest = S.value_size + tl.arange(0, S.padded_rest)
        keys_rest = tl.load(
            entry + key_head * S.key_size + rest, is_written[:, None] & (rest < S.key_size), 0.0
        )
        scores = dot(queries_rest, keys_rest.to(queries.dtype).T, scores)
    if bounds is not None:
        seen = (position >= bounds[0][:, None]) & (position < bounds[1][:, None])
        scores = tl.where(seen, scores, -float("inf"))
    higher = tl.maximum(most, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - higher[:, None]), tl.exp2(most - higher)
    values = keys
    if S.values_at:
        values = tl.load(entry + S.values_at + key_head * S.value_size + main, inside, 0.0).to(queries.dtype)
    total = dot(weights.to(queries.dtype), values, total * decay[:, None])
    return higher, mass * decay + tl.sum(weights, 1), total
