"""Which blocks of keys each block of queries must visit, from the tree alone, with no mask of all pairs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nibble.ops.tree import TokenTree

PROGRAMS_WANTED = 200
"""The keys' side is shared among at least about so many programs."""
SHORTEST_PIECE = 2


class Visits(NamedTuple):
    """What the kernels read. A side has a row for each piece of work, the longest first, and then the lists.

    A row has the block, where its list starts, how many on the list are full, the list's length, and the
    block of the result that it writes. A list names blocks of the other side: the full ones, and then the
    others. Both parts run towards the diagonal.
    """

    of_queries: Any
    of_keys: Any
    splits_S3: Any
    """For each block of keys whose list is split: the block, and the range of spare blocks to add to it."""
    pieces: int
    """Of the keys' side."""


class Blocks(NamedTuple):
    """[blocks of queries, blocks of keys]."""

    partial: np.ndarray
    """Where the mask decides, pair by pair. The diagonal is always among them."""
    full: np.ndarray
    """Where every query sees every key."""

    def visits(self, key_heads: int) -> Visits:
        """All samples see their prompt's keys, and all chats their first token's. So that no program is left
        to work alone, long lists of queries are split. Later pieces write to spare blocks after the last."""
        numbers_N = np.arange(count := len(self.full))
        queries_N3, seen = _lists(self.full, self.partial, numbers_N)
        keys_N3, seeing = _lists(self.full.T[:, ::-1], self.partial.T[:, ::-1], numbers_N[::-1])
        longest = max(-(-len(seeing) * key_heads // PROGRAMS_WANTED), SHORTEST_PIECE)
        pieces_N = -(-keys_N3[:, 2] // longest)
        block_P = numbers_N.repeat(pieces_N)
        piece_P = np.arange(len(block_P)) - (pieces_N.cumsum() - pieces_N)[block_P]
        start_P, fulls_P, length_P = keys_N3[block_P].T
        first_P, stop_P = (length_P * (piece_P + n) // pieces_N[block_P] for n in (0, 1))
        target_P = np.where(piece_P, count - 1 + (piece_P > 0).cumsum(), block_P)
        keys = block_P, start_P + first_P, fulls_P.clip(first_P, stop_P) - first_P, stop_P - first_P, target_P
        ends_N = count + (pieces_N - 1).cumsum()
        splits_S3 = np.stack((numbers_N, ends_N - pieces_N + 1, ends_N), 1, dtype=np.int32)[pieces_N > 1]
        of_queries = _side((numbers_N, *queries_N3.T, numbers_N), seen)
        return Visits(of_queries, _side(keys, seeing), splits_S3, len(block_P))


def _lists(
    full_NN: np.ndarray, partial_NN: np.ndarray, numbers_N: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    both_NM = np.hstack((full_NN, partial_NN))
    counts_N, lists = both_NM.sum(1), np.broadcast_to(np.tile(numbers_N, 2), both_NM.shape)[both_NM]
    return np.stack((counts_N.cumsum() - counts_N, full_NN.sum(1), counts_N), 1), lists


def _side(columns: Sequence[np.ndarray], lists: np.ndarray) -> np.ndarray:
    rows_P5 = np.stack(columns, 1)[np.argsort(-columns[3], kind="stable")]
    rows_P5[:, 1] += rows_P5.size
    return np.concatenate((rows_P5.ravel(), lists), dtype=np.int32)


def blocks_of(
    tree: TokenTree,
    size: int,
    earliest_T: np.ndarray | None = None,
    topk: int | None = None,
    first_query: int = 0,
) -> Blocks:
    """`size` divides the tree's length. With `topk`, a query that has more ancestors sees only some.

    Blocks before `first_query` visit only themselves.
    """
    ends_NS, depths_NS = tree.ends.reshape(-1, size), tree.depths.reshape(-1, size)
    starts_N = np.arange(0, len(tree), size)
    first_N1, deepest_N1 = starts_N[:, None], depths_NS.max(1, keepdims=True)
    some = (starts_N <= first_N1) & (first_N1 < ends_NS.max(1))
    full = (starts_N < first_N1) & (first_N1 + size <= ends_NS.min(1))
    if earliest_T is not None:
        some &= depths_NS.max(1) >= earliest_T.reshape(-1, size).min(1, keepdims=True)
        full &= depths_NS.min(1) >= earliest_T.reshape(-1, size).max(1, keepdims=True)
    if topk:
        full &= deepest_N1 < topk
    is_skipped = (first_N1 + size <= first_query) & (starts_N < first_N1)
    some, full = some & ~is_skipped, full & ~is_skipped
    return Blocks(some & ~full, full)
