"""The sizes that attention works in. The planner reads them too, where there may be no Triton."""

from typing import NamedTuple

QUERIES_A_CHUNK = {"cpu": 128, "cuda": 512}
INDEX_HEADS_A_PASS = 4
KEYS_WORTH_RECOMPUTING = 1024
INDEX_SCORES_A_CHUNK = 2**23
ROWS_TO_SCORE = 512
"""Of an engine's step, those whose scores an indexer holds and sorts at a time."""
LARGEST_FP8 = 448.0
BLOCK = {"cpu": 8, "cuda": 128}
"""The side of the squares by which fused attention skips work. The CPU is for Triton's interpreter."""
HEAD_SIZES = {2: range(16, 513), 4: range(16, 257)}
"""Those for which its tiles fit every GPU, by the bytes of a value."""


class CacheLayout(NamedTuple):
    """What a token leaves in one store of the cache: the keys of its heads, and their values."""

    heads: int
    key_size: int
    value_size: int = 0
    values_at: int = 0
    """At 0, a value is the start of its key, and takes no room."""
    is_fp8: bool = False
    """Whether it holds E4M3 numbers, with no scale, in place of the model's type."""

    @property
    def width(self) -> int:
        return max(self.heads * self.key_size, self.values_at + self.heads * self.value_size)

    def token_bytes(self, value_bytes: int) -> int:
        return self.width * (1 if self.is_fp8 else value_bytes)


def padded_length(tokens: int, device: str) -> int:
    return -(-tokens // BLOCK[device]) * BLOCK[device]


def fused_suits(key_size: int, value_size: int, value_bytes: int) -> bool:
    return key_size in HEAD_SIZES[value_bytes] and value_size in HEAD_SIZES[value_bytes]


def takes_bits(tokens: int, topk: int) -> bool:
    """A choice of keys is a bit for each pair of tokens, for as long as a list of `topk` would be larger."""
    return tokens <= most_for_bits(topk)


def most_for_bits(topk: int) -> int:
    return 32 * topk
