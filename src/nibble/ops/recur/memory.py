"""What the rule keeps for backward, and its temporaries."""

from nibble.ops.cost import FP32, Cost, Load
from nibble.ops.recur.reference import TOKENS_A_CHUNK

TOKENS_A_KERNELS_CHUNK = 64


def recurring(load: Load, heads: int, key_size: int, value_size: int, inputs: int) -> Cost:
    """`inputs` are the bytes of its queries, keys and values."""
    tokens, matrix = load.tokens, heads * key_size * value_size
    if "recur" in load.slow:  # Each chunk keeps the state before it, and is computed again in backward.
        chunk = min(TOKENS_A_CHUNK[load.device], tokens)
        one = chunk * heads * (5 * chunk + 6 * key_size + 5 * value_size) + 3 * matrix
        return Cost(-(-tokens // chunk) * matrix * FP32, inputs + FP32 * one)
    # Backward has two triangles for each chunk, its state and that one's gradient, and six values a token.
    chunk, chunks = TOKENS_A_KERNELS_CHUNK, -(-tokens // TOKENS_A_KERNELS_CHUNK)
    backward = 2 * chunks * (matrix + heads * chunk * chunk) + 3 * tokens * heads * (key_size + value_size)
    return Cost(0, backward * load.size)
