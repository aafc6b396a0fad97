"""The rule for the long runs of a step, a chunk of tokens at a time: `reference.advance` as one kernel.

Runs and stores are as in `decoding`. A program holds some columns of one head's state from a run's start to
its end. Chunks do not wait for the host, as flash-linear-attention's do, so a graph can capture this.
"""

import triton
import triton.language as tl
from torch import Tensor

from nibble.nvfp4.kernels.early import early, take_turn
from nibble.nvfp4.kernels.portable import dot
from nibble.nvfp4.kernels.schedule import power_of_2
from nibble.ops.recur.reference import LENGTH_EPSILON

# No product has 64 rows, so none takes Hopper's `wgmma`. With chunks of 64, Triton 3.6 gave wrong values.
TOKENS_A_CHUNK, VALUES_A_PROGRAM = 16, 32
RUNS_AT_ONCE = 8


def longest_first(lengths_B: Tensor) -> Tensor:
    """The first row of each run, and after them other rows."""
    return lengths_B.argsort(descending=True, stable=True)


def recur(
    q_BGK: Tensor,
    k_BGK: Tensor,
    v_BHV: Tensor,
    decay_BH: Tensor,
    rate_BH: Tensor | None,
    address: Tensor,
    runs_3B: Tensor,
    firsts_B: Tensor,
    out_BHV: Tensor,
) -> None:
    """As `decoding.recur`, with one decay for a head. `firsts_B` are from `longest_first`."""
    (rows, heads, value_size), (_, key_heads, key_size) = v_BHV.shape, k_BGK.shape
    block = max(min(power_of_2(value_size), VALUES_A_PROGRAM), 16)
    _recur_in_chunks[(triton.cdiv(value_size, block), heads, RUNS_AT_ONCE)](
        q_BGK,
        k_BGK,
        v_BHV,
        decay_BH.contiguous(),
        None if rate_BH is None else rate_BH.contiguous(),
        address,
        firsts_B,
        *runs_3B,
        out_BHV,
        *(x.stride(0) for x in (q_BGK, k_BGK, v_BHV)),
        rows,
        key_size**-0.5,
        LENGTH_EPSILON,
        heads,
        heads // key_heads,
        key_size,
        value_size,
        max(power_of_2(key_size), 16),
        block,
        TOKENS_A_CHUNK,
        num_warps=2 * v_BHV.itemsize,
        **early(v_BHV.device),
    )


@triton.jit(do_not_specialize=["count"])
def _recur_in_chunks(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    decays: tl.tensor,
    rates: tl.tensor,
    address: tl.tensor,
    firsts: tl.tensor,
    lengths: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    SHARERS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    take_turn(EARLY)
    head, run, token = tl.program_id(1), tl.program_id(2), tl.arange(0, CHUNK)
    key, value = tl.arange(0, PADDED_KEY), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    store = tl.multiple_of(tl.load(address).to(tl.pointer_type(tl.float32)), 16)
    cells = store + (head * KEY + key[None, :]) * VALUE + value[:, None]  # The state is held transposed.
    inside = (key < KEY)[None, :] & (value < VALUE)[:, None]
    first = tl.load(firsts + run, run < count, 0)
    stop = first + tl.load(lengths + first, run < count, 0)
    while first < stop:
        source, at = tl.load(sources + first), first
        state = tl.load(cells + source * (HEADS * KEY * VALUE), inside & (source >= 0), 0.0)
        while at < stop:
            exists = token < (stop - at).to(tl.int32)  # The others are all zeros, and change no state.
            is_key, is_value = exists[:, None] & (key < KEY), exists[:, None] & (value < VALUE)
            own_keys, own_values = head // SHARERS * KEY + key, head * VALUE + value
            keys = tl.load(k + at * k_stride + (token[:, None] * k_stride + own_keys), is_key, 0.0)
            values = tl.load(v + at * v_stride + (token[:, None] * v_stride + own_values), is_value, 0.0)
            decay = tl.load(decays + at * HEADS + head + token * HEADS, exists, 0.0).to(tl.float32)
            faded, last = tl.cumsum(decay), tl.sum(decay)
            is_earlier = token[None, :] <= token[:, None]
            between = tl.exp(tl.where(is_earlier, faded[:, None] - faded[None, :], -float("inf")))
            no_pairs, no_values = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, BLOCK), tl.float32)
            rounded, since_start = state.to(keys.dtype).T, tl.exp(faded)[:, None]
            if rates is not None:  # The norms of queries and keys scale the products, and so round nothing.
                rate = tl.load(rates + at * HEADS + head + token * HEADS, exists, 0.0).to(tl.float32)[:, None]
                pairs = dot(keys, keys.T, no_pairs)
                key_factor = _inverse_lengths(pairs, eps)
                inverse = _invert(pairs * between * (rate * key_factor) * key_factor.T, keys.dtype)
                values = (values - dot(keys, rounded, no_values) * (key_factor * since_start)) * rate
                values = dot(inverse.to(keys.dtype), values, no_values) * key_factor
            queries = tl.load(q + at * q_stride + (token[:, None] * q_stride + own_keys), is_key, 0.0)
            seen = (dot(queries, keys.T, no_pairs) * between).to(keys.dtype)
            result = dot(seen, values.to(keys.dtype), dot(queries, rounded, no_values) * since_start)
            if rates is not None:
                result *= scale * _inverse_lengths(dot(queries, queries.T, no_pairs), eps)
            tl.store(
                out + at * HEADS * VALUE + (token[:, None] * HEADS * VALUE + own_values), result, is_value
            )
            left = (values * tl.exp(last - faded)[:, None]).to(keys.dtype)
            state = dot(left.T, keys, state * tl.exp(last))
            at += CHUNK
        tl.store(cells + tl.load(targets + first) * (HEADS * KEY * VALUE), state, inside)
        run += tl.num_programs(2)
        first = tl.load(firsts + run, run < count, 0)
        stop = first + tl.load(lengths + first, run < count, 0)


@triton.jit
def _inverse_lengths(pairs: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """From the products of some vectors with each other. Summing their squares would take more registers."""
    token = tl.arange(0, pairs.shape[0])
    return tl.rsqrt(tl.sum(tl.where(token[:, None] == token[None, :], pairs, 0.0), 1, keep_dims=True) + eps)


@triton.jit
def _invert(lower: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus what lies below the diagonal, by blocks that double in size."""
    SIZE: tl.constexpr = lower.shape[0]
    row, column = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    # Two places first fall into one block at the size of their highest bit that differs.
    level = tl.where(column <= row, row ^ column, SIZE)
    inverse, size = tl.where(level == 0, 1.0, tl.where(level == 1, -lower, 0.0)), 2
    # No entry is large, so fp16 holds them, and more closely than bf16.
    NARROW: tl.constexpr = tl.float32 if INPUTS.is_fp32() else tl.float16
    below = (-lower).to(NARROW)
    while size < SIZE:
        corners, blocks = tl.where((level >= size) & (level < 2 * size), below, 0.0), inverse.to(NARROW)
        inverse = dot(blocks, dot(corners.to(NARROW), blocks, tl.zeros((SIZE, SIZE), tl.float32)), inverse)
        size *= 2
    return inverse
