"""A delta net's convolution and rule in a decoding step. Each state is read once and written once.

A run is neighbouring rows of one sequence. `runs_3B` gives, at a run's first row, its length, the slot of the
state that it starts from or -1, and the slot that it ends in. At other rows the length is 0. As in `paged`,
a store's address comes from a tensor, which is why flash-linear-attention's kernels do not serve here.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.nvfp4.kernels.early import early, take_turn
from nibble.ops.recur.reference import LENGTH_EPSILON

CHANNELS_A_PROGRAM = 512
VALUES_A_PROGRAM = 32


def convolve(x_BC: Tensor, weight_CW: Tensor, address: Tensor, runs_3B: Tensor) -> Tensor:
    (rows, channels), taps = x_BC.shape, weight_CW.shape[1]
    out_BC = torch.zeros_like(x_BC := x_BC.contiguous())
    _convolve[(rows, triton.cdiv(channels, CHANNELS_A_PROGRAM))](
        x_BC,
        weight_CW.contiguous(),
        address,
        *runs_3B,
        out_BC,
        channels,
        taps,
        triton.next_power_of_2(taps),
        CHANNELS_A_PROGRAM,
        **early(x_BC.device),
    )
    return out_BC


@triton.jit
def _earlier(
    x: tl.tensor,
    tail: tl.tensor,
    places: tl.tensor,
    wanted: tl.tensor,
    has_tail: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Places count from the run's first row. Those before it are in the tail, whose end `tail` points to."""
    inside = tl.load(x + places * CHANNELS, wanted & (places >= 0), 0.0).to(tl.float32)
    return inside + tl.load(tail + places * CHANNELS, wanted & (places < 0) & has_tail, 0.0)


@triton.jit
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    address: tl.tensor,
    lengths: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A run's first program takes the tokens that reach into its tail. Each later one has its own."""
    take_turn(EARLY)
    row, tap = tl.program_id(0), tl.arange(0, PADDED_TAPS)[:, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    exists, first = channel < CHANNELS, x + row * CHANNELS + channel
    length = tl.load(lengths + row).to(tl.int32)
    is_near_start = tl.max(tl.load(lengths + row - tap, (tap < TAPS - 1) & (tap <= row), 0)) > 0
    if (row >= TAPS - 1) & ~is_near_start:
        total = tl.zeros((1, BLOCK), tl.float32)
        for back in tl.static_range(TAPS):
            gain = tl.load(weight + channel * TAPS + (TAPS - 1 - back), exists, 0.0)
            total += tl.load(first - back * CHANNELS, exists, 0.0).to(tl.float32) * gain
        tl.store(out + row * CHANNELS + channel, total, exists)
    if length > 0:
        source, store = tl.load(sources + row), tl.load(address).to(tl.pointer_type(tl.float32)) + channel
        tail = store + (source + 1) * (TAPS - 1) * CHANNELS
        gains = tl.load(weight + channel * TAPS + tap, exists & (tap < TAPS), 0.0)
        token = 0
        while token < tl.minimum(length, TAPS - 1):
            seen = _earlier(
                first, tail, token + tap - (TAPS - 1), exists & (tap < TAPS), source >= 0, CHANNELS
            )
            tl.store(out + (row + token) * CHANNELS + channel, tl.sum(seen * gains, 0)[None, :], exists)
            token += 1
        is_kept = exists & (tap < TAPS - 1)
        last = _earlier(first, tail, length + tap - (TAPS - 1), is_kept, source >= 0, CHANNELS)
        tl.debug_barrier()  # The tail may move within its own slot.
        tl.store(store + (tl.load(targets + row) * (TAPS - 1) + tap) * CHANNELS, last, is_kept)


def recur(
    q_BGK: Tensor,
    k_BGK: Tensor,
    v_BHV: Tensor,
    decay_BH: Tensor,
    rate_BH: Tensor | None,
    address: Tensor,
    runs_3B: Tensor,
) -> Tensor:
    """Queries, keys and values may be slices of the same rows. With no rates, it is `scan`'s recurrence."""
    (_, heads, value_size), (_, key_heads, key_size), rows = v_BHV.shape, k_BGK.shape, runs_3B.shape[1]
    out_BHV, block = v_BHV.new_zeros(v_BHV.shape), min(triton.next_power_of_2(value_size), VALUES_A_PROGRAM)
    _recur[(triton.cdiv(value_size, block), heads, rows)](
        q_BGK,
        k_BGK,
        v_BHV,
        decay_BH.contiguous(),
        None if rate_BH is None else rate_BH.contiguous(),
        address,
        *runs_3B,
        out_BHV,
        *(x.stride(0) for x in (q_BGK, k_BGK, v_BHV)),
        key_size**-0.5,
        LENGTH_EPSILON,
        heads,
        heads // key_heads,
        key_size,
        value_size,
        triton.next_power_of_2(key_size),
        block,
        decay_BH.ndim == 3,
        num_warps=2,
        **early(v_BHV.device),
    )
    return out_BHV


@triton.jit
def _recur(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decays: tl.tensor,
    rates: tl.tensor,
    address: tl.tensor,
    lengths: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    SHARERS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A column of a state depends on no other, so a program holds a few from the run's start to its end."""
    take_turn(EARLY)
    head, row = tl.program_id(1), tl.program_id(2)
    stop = row + tl.load(lengths + row).to(tl.int32)
    if row < stop:
        key, value = tl.arange(0, PADDED_KEY), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        is_key, is_value = key < KEY, value < VALUE
        inside, source, target = (
            is_key[:, None] & is_value[None, :],
            tl.load(sources + row),
            tl.load(targets + row),
        )
        store = tl.multiple_of(tl.load(address).to(tl.pointer_type(tl.float32)), 16)
        cells = store + (head * KEY + key[:, None]) * VALUE + value[None, :]
        state = tl.load(cells + source * (HEADS * KEY * VALUE), inside & (source >= 0), 0.0)
        at = row
        while at < stop:
            queries = tl.load(q + at * q_stride + head // SHARERS * KEY + key, is_key, 0.0).to(tl.float32)
            keys = tl.load(k + at * k_stride + head // SHARERS * KEY + key, is_key, 0.0).to(tl.float32)
            values = tl.load(v + at * v_stride + head * VALUE + value, is_value, 0.0).to(tl.float32)
            if BY_CHANNEL:
                state *= tl.exp(tl.load(decays + (at * HEADS + head) * KEY + key, is_key, 0.0))[:, None]
            else:
                state *= tl.exp(tl.load(decays + at * HEADS + head))
            if rates is not None:
                queries *= scale * tl.rsqrt(tl.sum(queries * queries) + eps)
                keys *= tl.rsqrt(tl.sum(keys * keys) + eps)
                rate = tl.load(rates + at * HEADS + head).to(tl.float32)
                values = (values - tl.sum(state * keys[:, None], 0)) * rate
            state += keys[:, None] * values[None, :]
            tl.store(out + (at * HEADS + head) * VALUE + value, tl.sum(state * queries[:, None], 0), is_value)
            at += 1
        tl.store(cells + target * (HEADS * KEY * VALUE), state, inside)
