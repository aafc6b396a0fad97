"""The kernels of the gated delta rule in chunks. `reference.advance` has the same steps in torch.

In a chunk that starts from the state S, with g the running sum of decays and D[i, j] = exp(g[i] - g[j]):

    errors      = rate * (V - exp(g) * K S)
    corrections = (I + rate * D * K K' below the diagonal)^-1 errors
    results     = exp(g) * Q S + (D * Q K' up to the diagonal) corrections
    next state  = exp(g[-1]) * S + K' (exp(g[-1] - g) * corrections)

Q and K have rows of length 1 there. The kernels multiply them as they are stored, and scale the products.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from nibble.ops.recur.memory import TOKENS_A_KERNELS_CHUNK

CHUNK = tl.constexpr(TOKENS_A_KERNELS_CHUNK)
HALVINGS = tl.constexpr(TOKENS_A_KERNELS_CHUNK.bit_length() - 1)


class Sizes(NamedTuple):
    heads: int
    sharers: int
    """Heads of values to one of keys."""
    key_size: int
    padded_key: int
    value_size: int
    value_block: int
    q_stride: int
    k_stride: int
    v_stride: int


@triton.jit
def _tokens(chunks: tl.tensor, chunk: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Those of a chunk, and which of them exist."""
    row = tl.arange(0, CHUNK)
    return tl.load(chunks + 2 * chunk).to(tl.int64) + row, row < tl.load(chunks + 2 * chunk + 1)


@triton.jit
def _keys(
    x: tl.tensor, token: tl.tensor, exists: tl.tensor, STRIDE: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    key = tl.arange(0, S.padded_key)[None, :]
    rows = x + tl.program_id(1) // S.sharers * S.key_size + token[:, None] * STRIDE
    return tl.load(rows + key, exists[:, None] & (key < S.key_size), 0.0)


@triton.jit
def _values(
    token: tl.tensor, exists: tl.tensor, block: tl.tensor, STRIDE: tl.constexpr, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The places of a block of this head's values, and their mask."""
    value = block * S.value_block + tl.arange(0, S.value_block)[None, :]
    return tl.program_id(1) * S.value_size + token[:, None] * STRIDE + value, exists[:, None] & (
        value < S.value_size
    )


@triton.jit
def _cells(number: tl.tensor, block: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The same for a block of this head's state."""
    key, value = tl.arange(0, S.padded_key)[:, None], block * S.value_block + tl.arange(0, S.value_block)
    first = (number.to(tl.int64) * S.heads + tl.program_id(1)) * (S.key_size * S.value_size)
    return first + (key * S.value_size + value[None, :]), (key < S.key_size) & (value[None, :] < S.value_size)


@triton.jit
def _prepared(pairs: tl.tensor, gains: tl.tensor, chunk: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Where this head's matrices and vectors of a chunk lie."""
    row, number = tl.arange(0, CHUNK), chunk.to(tl.int64) * S.heads + tl.program_id(1)
    square = pairs + number * (2 * CHUNK * CHUNK) + (row[:, None] * CHUNK + row[None, :])
    return square, square + CHUNK * CHUNK, gains + number * (5 * CHUNK)


@triton.jit
def _gain(gains: tl.tensor, NUMBER: tl.constexpr) -> tl.tensor:
    return tl.load(gains + NUMBER * CHUNK + tl.arange(0, CHUNK))[:, None]


@triton.jit
def _inverse_length(x: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x.to(tl.float32) * x.to(tl.float32), 1) + eps)


@triton.jit
def _between(faded: tl.tensor) -> tl.tensor:
    """D, with zeros above the diagonal."""
    row = tl.arange(0, CHUNK)
    return tl.exp(tl.where(row[:, None] >= row[None, :], faded[:, None] - faded[None, :], -float("inf")))


@triton.jit
def prepare(
    chunks: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    decays: tl.tensor,
    rates: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    pairs: tl.tensor,
    gains: tl.tensor,
    S: tl.constexpr,
) -> None:
    """All that does not depend on the state."""
    token, exists = _tokens(chunks, tl.program_id(0))
    queries, keys = _keys(q, token, exists, S.q_stride, S), _keys(k, token, exists, S.k_stride, S)
    q_gain, k_gain = scale * _inverse_length(queries, eps), _inverse_length(keys, eps)
    decay = tl.load(decays + token * S.heads + tl.program_id(1), exists, 0.0).to(tl.float32)
    rate = tl.load(rates + token * S.heads + tl.program_id(1), exists, 0.0).to(tl.float32)
    row, faded = tl.arange(0, CHUNK), tl.cumsum(decay)
    last = tl.sum(tl.where(row == CHUNK - 1, faded, 0.0))

    solver, reader, gains = _prepared(pairs, gains, tl.program_id(0), S)
    tl.store(gains + row, rate)
    tl.store(gains + CHUNK + row, rate * tl.exp(faded) * k_gain)
    tl.store(gains + 2 * CHUNK + row, tl.exp(faded) * q_gain)
    tl.store(gains + 3 * CHUNK + row, tl.exp(last - faded) * k_gain)
    tl.store(gains + 4 * CHUNK, tl.exp(last))
    between = _between(faded) * k_gain[None, :]
    tl.store(reader, tl.dot(queries, keys.T) * between * q_gain[:, None])

    # The inverse of blocks on the diagonal gives that of blocks twice as large. No entry exceeds 1, so
    # fp16 has the range, with three more bits than bf16.
    kind: tl.constexpr = tl.float32 if keys.dtype == tl.float32 else tl.float16
    below = (tl.dot(keys, keys.T) * between * (rate * k_gain)[:, None]).to(kind)
    apart = row[:, None] ^ row[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -below, 0.0)).to(kind)
    for level in range(1, HALVINGS):
        joining = tl.where(apart >> level == 1, below, 0.0).to(kind)
        inverse = (inverse - tl.dot(tl.dot(inverse, joining).to(kind), inverse)).to(kind)
    tl.store(solver, inverse.to(tl.float32))


@triton.jit(do_not_specialize=["first_run"])
def sweep(
    chunks: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    runs: tl.tensor,
    first_run: tl.tensor,
    pairs: tl.tensor,
    gains: tl.tensor,
    v: tl.tensor,
    after: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    S: tl.constexpr,
) -> None:
    """With `states`, it writes the one before each chunk there, and corrections in place of results."""
    run, block = first_run + tl.program_id(0), tl.program_id(2)
    cells, inside = _cells(tl.load(runs + 5 * run + 2) + 1, block, S)
    state = tl.load(after + cells, inside, 0.0)
    chunk, stop = tl.load(runs + 5 * run), tl.load(runs + 5 * run + 1)
    while chunk < stop:
        token, exists = _tokens(chunks, chunk)
        solver, reader, gain = _prepared(pairs, gains, chunk, S)
        keys = _keys(k, token, exists, S.k_stride, S)
        rounded = state.to(keys.dtype)
        given, wanted = _values(token, exists, block, S.v_stride, S)
        errors = _gain(gain, 0) * tl.load(v + given, wanted, 0.0) - _gain(gain, 1) * tl.dot(keys, rounded)
        corrections = tl.dot(tl.load(solver), errors.to(keys.dtype))
        places, _ = _values(token, exists, block, S.heads * S.value_size, S)
        if states is None:
            read = _gain(gain, 2) * tl.dot(_keys(q, token, exists, S.q_stride, S), rounded)
            tl.store(out + places, tl.dot(tl.load(reader), corrections.to(keys.dtype), read), wanted)
        else:
            tl.store(states + _cells(chunk, block, S)[0], rounded, inside)
            tl.store(out + places, corrections, wanted)
        written = (_gain(gain, 3) * corrections).to(keys.dtype)
        state = tl.dot(keys.T, written, state * tl.load(gain + 4 * CHUNK))
        chunk += 1
    tl.store(after + _cells(run + 1, block, S)[0], state, inside)


@triton.jit(do_not_specialize=["first_run", "known"])
def sweep_back(
    chunks: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    runs: tl.tensor,
    first_run: tl.tensor,
    pairs: tl.tensor,
    gains: tl.tensor,
    d_out: tl.tensor,
    d_before: tl.tensor,
    known: tl.tensor,
    d_errors: tl.tensor,
    d_states: tl.tensor,
    S: tl.constexpr,
) -> None:
    """`d_before` has `known` rows. `d_states` gets the gradient of the state after each chunk."""
    run, block = first_run + tl.program_id(0), tl.program_id(2)
    cells, inside = _cells(run, block, S)
    d_state = tl.zeros(cells.shape, tl.float32)
    child, stop = tl.load(runs + 5 * run + 3), tl.minimum(tl.load(runs + 5 * run + 4), known)
    while child < stop:
        d_state += tl.load(d_before + _cells(child, block, S)[0], inside, 0.0)
        child += 1
    first, chunk = tl.load(runs + 5 * run), tl.load(runs + 5 * run + 1) - 1
    while chunk >= first:
        token, exists = _tokens(chunks, chunk)
        solver, reader, gain = _prepared(pairs, gains, chunk, S)
        keys = _keys(k, token, exists, S.k_stride, S)
        rounded = d_state.to(keys.dtype)
        tl.store(d_states + _cells(chunk, block, S)[0], rounded, inside)
        places, wanted = _values(token, exists, block, S.heads * S.value_size, S)
        d_results = tl.load(d_out + places, wanted, 0.0)
        d_corrections = tl.dot(tl.load(reader).T, d_results, _gain(gain, 3) * tl.dot(keys, rounded))
        d_error = tl.dot(tl.load(solver).T, d_corrections.to(keys.dtype))
        tl.store(d_errors + places, d_error, wanted)
        d_state = tl.dot(
            keys.T, (-_gain(gain, 1) * d_error).to(keys.dtype), d_state * tl.load(gain + 4 * CHUNK)
        )
        queries = _keys(q, token, exists, S.q_stride, S)
        d_state = tl.dot(queries.T, (_gain(gain, 2) * d_results).to(keys.dtype), d_state)
        chunk -= 1
    tl.store(d_before + cells, d_state, inside)


@triton.jit
def _through(
    x: tl.tensor, states: tl.tensor, token: tl.tensor, exists: tl.tensor, S: tl.constexpr
) -> tl.tensor:
    """This chunk's rows of x, times the transpose of its state."""
    total = tl.zeros((CHUNK, tl.constexpr(S.padded_key)), tl.float32)
    for block in range((S.value_size - 1) // S.value_block + 1):
        places, wanted = _values(token, exists, block, S.heads * S.value_size, S)
        cells, inside = _cells(tl.program_id(0), block, S)
        total = tl.dot(tl.load(x + places, wanted, 0.0), tl.load(states + cells, inside, 0.0).T, total)
    return total


@triton.jit
def gradients(
    chunks: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    decays: tl.tensor,
    rates: tl.tensor,
    scale: tl.tensor,
    eps: tl.tensor,
    v: tl.tensor,
    d_out: tl.tensor,
    corrections: tl.tensor,
    d_errors: tl.tensor,
    states: tl.tensor,
    d_states: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    d_v: tl.tensor,
    d_decays: tl.tensor,
    d_rates: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Each head of values writes its own share of the gradients of its queries and keys."""
    token, exists = _tokens(chunks, tl.program_id(0))
    row, own = tl.arange(0, CHUNK), token * S.heads + tl.program_id(1)
    rate = tl.load(rates + own, exists, 0.0).to(tl.float32)
    faded = tl.cumsum(tl.load(decays + own, exists, 0.0).to(tl.float32))
    last = tl.sum(tl.where(row == CHUNK - 1, faded, 0.0))

    d_reader, d_below = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    d_rate, d_last = tl.zeros((CHUNK,), tl.float32), 0.0
    for block in range((S.value_size - 1) // S.value_block + 1):
        places, wanted = _values(token, exists, block, S.heads * S.value_size, S)
        corrected, d_error = (
            tl.load(corrections + places, wanted, 0.0),
            tl.load(d_errors + places, wanted, 0.0),
        )
        d_reader = tl.dot(tl.load(d_out + places, wanted, 0.0), corrected.T, d_reader)
        d_below = tl.dot(d_error, corrected.T, d_below)
        tl.store(d_v + places, rate[:, None] * d_error, wanted)
        values = tl.load(v + _values(token, exists, block, S.v_stride, S)[0], wanted, 0.0)
        d_rate += tl.sum(d_error.to(tl.float32) * values, 1)
        cells, inside = _cells(tl.program_id(0), block, S)
        d_last += tl.sum(
            tl.load(states + cells, inside, 0.0).to(tl.float32) * tl.load(d_states + cells, inside, 0.0)
        )

    queries, keys = _keys(q, token, exists, S.q_stride, S), _keys(k, token, exists, S.k_stride, S)
    q_gain, k_gain = _inverse_length(queries, eps), _inverse_length(keys, eps)
    between = _between(faded) * k_gain[None, :]
    # Each is rounded once and read both ways, so that its two parts of a decay's gradient cancel exactly.
    d_reader = (d_reader * between * (scale * q_gain)[:, None]).to(keys.dtype)
    d_below = tl.where(row[:, None] > row[None, :], -d_below * between * k_gain[:, None], 0.0)
    d_rate += tl.sum(d_below * tl.dot(keys, keys.T), 1)
    d_below = (d_below * rate[:, None]).to(keys.dtype)
    key = tl.arange(0, S.padded_key)[None, :]
    places, wanted = own[:, None] * S.key_size + key, exists[:, None] & (key < S.key_size)

    d_query = _through(d_out, states, token, exists, S) * (scale * q_gain * tl.exp(faded))[:, None]
    d_query = tl.dot(d_reader, keys, d_query)
    d_faded = tl.sum(d_query * queries, 1)
    tl.store(d_q + places, d_query - queries * (d_faded * q_gain * q_gain)[:, None], wanted)

    # A key reads the state, which has faded until then, and writes to it, which fades from then on.
    d_read = _through(d_errors, states, token, exists, S) * (-k_gain * tl.exp(faded))[:, None]
    d_rate += tl.sum(d_read * keys, 1)
    d_key = tl.dot(d_below, keys, d_read * rate[:, None])
    as_reader = tl.sum(d_key * keys, 1)
    d_written = _through(corrections, d_states, token, exists, S) * (k_gain * tl.exp(last - faded))[:, None]
    d_last = d_last * tl.exp(last) + tl.sum(tl.sum(d_written * keys, 1))
    d_key = tl.dot(d_below.T, keys, tl.dot(d_reader.T, queries, d_key + d_written))
    along = tl.sum(d_key * keys, 1)
    tl.store(d_k + places, d_key - keys * (along * k_gain * k_gain)[:, None], wanted)

    d_faded += 2 * as_reader - along
    tl.store(d_decays + own, d_last + tl.sum(d_faded) - tl.cumsum(d_faded) + d_faded, exists)
    tl.store(d_rates + own, d_rate, exists)
