"""Pools in a decoding step. Only a row that ends one reads or writes the cache; see `paged`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.nvfp4.kernels.early import early, take_turn
from nibble.ops.attend.pools import Pooling

VALUES_A_PROGRAM = 4096


def write(
    address: Tensor, slots_B: Tensor, lengths_B: Tensor, pools_BK: Tensor, size: int, stride: int
) -> None:
    width, launch = pools_BK.shape[1], early(pools_BK.device)
    _write[(len(slots_B),)](
        address,
        slots_B,
        lengths_B,
        pools_BK.contiguous(),
        size,
        stride,
        width,
        triton.next_power_of_2(width),
        **launch,
    )


@triton.jit
def _write(
    address: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    pools: tl.tensor,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    row, column = tl.program_id(0), tl.arange(0, PADDED)
    slot = tl.load(slots + row)
    is_kept = (tl.load(lengths + row) % SIZE == 0) & (slot > 0) & (column < WIDTH)
    target = tl.load(address).to(pools.dtype) + (slot - 1) // STRIDE * WIDTH
    tl.store(target + column, tl.load(pools + row * WIDTH + column, is_kept), is_kept)


def pooled(
    address: Tensor,
    slots_SL: Tensor,
    batch_slots_B: Tensor,
    lengths_B: Tensor,
    pooling: Pooling,
    bias_SY: Tensor | None,
    width: int,
    dtype: torch.dtype,
) -> Tensor:
    out_BI, span = (
        slots_SL.new_empty(len(batch_slots_B), width, dtype=dtype),
        triton.next_power_of_2(pooling.span),
    )
    block = min(max(VALUES_A_PROGRAM // span, 16), triton.next_power_of_2(width))
    _pool[(len(batch_slots_B), triton.cdiv(width, block))](
        address,
        slots_SL,
        batch_slots_B,
        lengths_B,
        bias_SY,
        out_BI,
        slots_SL.shape[1],
        pooling.size,
        pooling.span,
        width,
        span,
        block,
        **early(out_BI.device),
    )
    return out_BI


@triton.jit(do_not_specialize=["longest"])
def _pool(
    address: tl.tensor,
    slots: tl.tensor,
    batch_slots: tl.tensor,
    lengths: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    longest: tl.tensor,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    VALUES: tl.constexpr = SPAN // SIZE * WIDTH
    row, channel = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    length, total = tl.load(lengths + row), tl.zeros((BLOCK,), tl.float32)
    if length % SIZE == 0:
        place = tl.arange(0, PADDED_SPAN)[:, None]
        position, column = length - SPAN + place, place // SIZE * WIDTH + channel[None, :]
        exists = (place < SPAN) & (position >= 0)
        inside = exists & (channel < WIDTH)[None, :]
        slot = tl.load(slots + tl.load(batch_slots + row) * longest + position, exists, 0).to(tl.int64)
        store = tl.load(address).to(out.dtype)
        if bias is None:
            total = tl.sum(tl.load(store + slot * VALUES + column, inside, 0.0).to(tl.float32), 0) / SPAN
        else:
            entry = store + slot * (2 * VALUES) + column
            gates = tl.load(entry + VALUES, inside, 0.0).to(tl.float32)
            gates += tl.load(bias + place % SIZE * VALUES + column, inside, 0.0).to(tl.float32)
            gates = tl.where(exists, gates, -float("inf"))
            shares = tl.exp(gates - tl.max(gates, 0)[None, :])
            total = tl.sum(tl.load(entry, inside, 0.0).to(tl.float32) * shares, 0) / tl.sum(shares, 0)
    tl.store(out + row * WIDTH + channel, total, channel < WIDTH)
