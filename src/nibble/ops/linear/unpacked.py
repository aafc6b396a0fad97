"""Few rows times bf16 matrices that share their input, in one launch.

cuBLAS takes a launch for each, splits a small one's sum between two kernels, and cannot start early.
Their LoRAs take one launch more, for every A. It runs beside the product, which adds each B at its end.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.nvfp4.factors import Factors
from nibble.nvfp4.gpus import capability
from nibble.nvfp4.kernels.early import early, take_turn
from nibble.nvfp4.kernels.portable import dot
from nibble.nvfp4.kernels.schedule import multiprocessors, power_of_2

FEW_ROWS, MOST_ROWS = 32, 256
LOW = 512
"""Matrices with no more rows than this in all, such as a router's, fill the GPU only in small tiles."""
MOST_RANKS = 64  # At a time.


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1
    """So many warps share out the depth. In a small tile, each product would wait for the one before."""


def suits(x_BI: Tensor, weights: Sequence[Tensor]) -> bool:
    """With more than a few rows, cuBLAS is as quick for a lone large matrix. The tiles are Hopper's."""
    is_lone = len(weights) == 1 and len(weights[0]) > LOW
    return (
        len(x_BI) <= (FEW_ROWS if is_lone or capability(x_BI.device) != (9, 0) else MOST_ROWS)
        and all(w.dtype == x_BI.dtype == torch.bfloat16 for w in weights)
        and all(w.is_contiguous() and w.data_ptr() % 16 == 0 for w in weights)
    )


def choose(rows: int, height: int, width: int, device: torch.device) -> Tile:
    if rows > FEW_ROWS and height > LOW:
        return Tile(64, 64, 128, 4, 5) if rows <= 128 else Tile(128, 128, 64, 8, 5)
    tall = 32 if rows > 16 and height > LOW else 16
    # With few programs, each must have more on its way.
    is_deep = -(-rows // tall) * height <= 16 * multiprocessors(device) and width % 512 == 0
    if is_deep and capability(device) == (9, 0):  # Other GPUs lack the shared memory.
        return Tile(tall, 16, 512, 4, 4 if tall == 32 else 5 if height <= LOW else 6, splits=4)
    if tall == 32:
        return Tile(32, 16, 256, 2, 4)
    return Tile(16, 16, 512 if is_deep else 256, 2, 4)


def multiply(
    x_BI: Tensor,
    weights: Sequence[Tensor],
    dtype: torch.dtype | None = None,
    loras: Sequence[Factors | None] = (),
) -> list[Tensor]:
    """x times each transposed weight, with its LoRA if it has one. Those are of one rank and scale."""
    (rows, width), x_BI = x_BI.shape, x_BI.contiguous()
    results = [x_BI.new_empty(rows, len(weight), dtype=dtype) for weight in weights]
    heights = tuple(len(weight) for weight in weights)
    tile = choose(rows, sum(heights), width, x_BI.device)
    bounds = tuple(accumulate((-(-height // tile.columns) for height in heights), initial=0))
    narrow, factors, scale, rank = None, None, 1.0, 0
    if adapted := [lora for lora in loras if lora]:
        shrunk, scale, rank = (
            multiply(x_BI, [lora.a for lora in adapted]),
            adapted[0].scale,
            len(adapted[0].a),
        )
        # A weight that has none names another's, and reads nothing of it.
        places = [max(count - 1, 0) for count in accumulate(lora is not None for lora in loras)]
        narrow, factors = tuple(shrunk[n] for n in places), tuple(adapted[n].b for n in places)
    _multiply[(-(-rows // tile.rows), bounds[-1])](
        x_BI,
        tuple(weights),
        tuple(results),
        narrow,
        factors,
        scale,
        rows,
        bounds,
        heights,
        any(height % tile.columns for height in heights),
        sum(1 << n for n, lora in enumerate(loras) if lora),
        rank,
        min(max(power_of_2(rank), 16), MOST_RANKS),
        width,
        *tile[:3],
        tile.splits,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **early(x_BI.device),
    )
    return results


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x: tl.tensor,
    weights: tl.tuple,
    results: tl.tuple,
    narrows: tl.tuple,
    factors: tl.tuple,
    scale: tl.tensor,
    rows: tl.tensor,
    BOUNDS: tl.constexpr,
    HEIGHTS: tl.constexpr,
    RAGGED: tl.constexpr,
    ADAPTED: tl.constexpr,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The programs from one bound to the next take one weight. ADAPTED has a bit for each with a LoRA."""
    weight, result, tile = weights[0], results[0], tl.program_id(1)
    height, which = tl.full((), HEIGHTS[0], tl.int32), tl.full((), 0, tl.int32)
    for number in tl.static_range(1, len(weights)):
        if tl.program_id(1) >= BOUNDS[number]:
            weight, result, tile = weights[number], results[number], tl.program_id(1) - BOUNDS[number]
            height, which = tl.full((), HEIGHTS[number], tl.int32), tl.full((), number, tl.int32)
    weight += tile.to(tl.int64) * (COLUMNS * WIDTH)
    if RANK == 0:  # Otherwise the launch for A has waited for x.
        take_turn(EARLY)
    row, within = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)
    column = tile * COLUMNS + within
    exists = (column < height) | (not RAGGED)
    depths, total = tl.arange(0, DEPTH // SPLITS), tl.zeros((ROWS, COLUMNS), tl.float32)
    if SPLITS > 1:
        depths += tl.arange(0, SPLITS)[:, None, None] * (DEPTH // SPLITS)
        total = tl.zeros((SPLITS, ROWS, COLUMNS), tl.float32)
    for along in range(0, WIDTH, DEPTH):
        inner = along + depths
        inside = (inner < WIDTH) | (WIDTH % DEPTH == 0)
        inputs = tl.load(x + row * WIDTH + inner, (row < rows) & inside, 0.0)
        values = tl.load(weight + within[:, None] * WIDTH + inner, exists[:, None] & inside, 0.0)
        total = dot(inputs, values.permute(0, 2, 1) if SPLITS > 1 else values.T, total)
    if SPLITS > 1:
        total = tl.sum(total, 0)
    if RANK > 0:
        narrow, b = narrows[0], factors[0]
        for other in tl.static_range(1, len(weights)):
            if which == other:
                narrow, b = narrows[other], factors[other]
        take_turn(EARLY)
        update, is_adapted = (
            tl.zeros((ROWS, COLUMNS), tl.float32),
            (tl.full((), ADAPTED, tl.int32) >> which) % 2 == 1,
        )
        for lowest in range(0, RANK, RANKS):
            rank = lowest + tl.arange(0, RANKS)
            is_read = (rank < RANK) & is_adapted
            shrunk = tl.load(narrow + row * RANK + rank, (row < rows) & is_read, 0.0)
            factor = tl.load(b + column[:, None] * RANK + rank, exists[:, None] & is_read, 0.0)
            update = dot(shrunk, factor.T, update)
        total += update * scale
    tl.store(result + row * height + column, total, (row < rows) & exists)
