"""Which blocks of keys each block of queries must visit, from the tree alone, with no mask of all pairs."""

from typing import NamedTuple

import numpy as np

from nibble.ops.tree import TokenTree


class Blocks(NamedTuple):
    """[blocks of queries, blocks of keys]."""

    partial: np.ndarray
    """Where the mask decides, pair by pair."""
    full: np.ndarray
    """Where every query sees every key."""

    def lists(self) -> list[np.ndarray]:
        """As a `BlockMask` takes them: each row's count and columns, and then each column's."""
        return [
            numbers.astype(np.int32, order="C")[None, None]
            for visits in (self.partial, self.full, self.partial.T, self.full.T)
            for numbers in (visits.sum(1), np.argsort(~visits, axis=1, kind="stable"))
        ]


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
