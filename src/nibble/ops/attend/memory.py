"""What attention and an indexer's choice keep for backward, and their temporaries."""

from nibble.ops.attend import sizes
from nibble.ops.attend.sinks import MORE
from nibble.ops.cost import FP32, INT32, Cost, Load


def is_fused(load: Load, key_size: int, value_size: int, topk: int | None = None) -> bool:
    has_mask = topk is None or sizes.takes_bits(load.tokens, topk)
    return "attend" not in load.slow and sizes.fused_suits(key_size, value_size, load.size) and has_mask


def attending(
    load: Load, heads: int, kv_heads: int, key_size: int, value_size: int, reach: int | None, fused: bool
) -> Cost:
    """From this rank's queries, keys and values on. A query meets at most `reach` keys."""
    tokens, size, kept = load.tokens, load.size, 0
    q, v = (tokens * heads * width * size for width in (key_size, value_size))
    if fused:
        return Cost(v + tokens * heads * FP32, tokens * (heads + kv_heads) * (key_size + value_size) * size)
    # Where keys and values differ in width, the CPU has no fused attention, and keeps the probabilities.
    unfused, chunks = load.device == "cpu" and key_size != value_size, _chunks(load)
    pair = heads * FP32 if unfused else size
    if tokens <= sizes.KEYS_WORTH_RECOMPUTING:
        kept = v + pair * sum(queries * keys for queries, keys in chunks)
    elif load.longest <= sizes.KEYS_WORTH_RECOMPUTING:
        # A chunk meets its first token's ancestors too, whose keys and values it gathers into a copy.
        key, ancestors = kv_heads * (key_size + value_size) * size, load.longest * 2 // 3
        kept = v + sum((pair * queries + key) * min(keys, queries + ancestors) for queries, keys in chunks)
    elif load.device == "cpu" and not unfused and min(load.longest, reach or tokens) >= tokens:
        return Cost(v + tokens * heads * FP32, 2 * (q + v))  # One causal call, with no chunks.
    return Cost(kept, 3 * (q + v) + max(queries * keys for queries, keys in chunks) * (3 * pair + 2))


def draining(load: Load, heads: int, kv_heads: int, size: int, fused: bool) -> int:
    """What sinks add to the bytes that `attending` keeps."""
    if fused or load.longest > sizes.KEYS_WORTH_RECOMPUTING:
        return 0
    # Each chunk has widened copies of its queries, keys, values and results.
    keys = sum(min(keys, queries + load.longest) for queries, keys in _chunks(load))
    return 2 * (load.tokens * heads * MORE + keys * kv_heads * (size + MORE)) * load.size


def selecting(load: Load, heads: int, head_size: int, topk: int, fused: bool, pool: int = 1) -> Cost:
    """What it keeps stays, even if the layer is recomputed."""
    if (tokens := load.tokens) <= topk:
        return Cost()
    q = tokens * heads * head_size * load.size
    if fused and pool == 1:  # Scores, a running count of ties and its input, and a few flags.
        return Cost(tokens**2 // 8, q + min(tokens**2, sizes.INDEX_SCORES_A_CHUNK) * (FP32 + 2 * INT32 + 3))
    chunks = _chunks(load)
    scores = max(queries * keys for queries, keys in chunks) * FP32 * (2 * sizes.INDEX_HEADS_A_PASS + 2)
    lists = INT32 * sum(queries * (min(keys, topk) + pool - 1) for queries, keys in chunks)
    return Cost(tokens**2 // 8 if fused else lists, q + scores // pool)


def _chunks(load: Load) -> list[tuple[int, int]]:
    size, tokens = sizes.QUERIES_A_CHUNK[load.device], load.tokens
    return [(min(size, tokens - start), min(start + size, tokens)) for start in range(0, tokens, size)]
