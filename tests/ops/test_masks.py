"""What fused attention is told to visit. These need no GPU and no interpreter."""

import numpy as np
import pytest
import torch

from nibble.ops.attend.blocks import blocks_of
from nibble.ops.attend.mask import Mask
from nibble.ops.attend.reference import best_keys, narrow
from nibble.ops.tree import TokenTree


def forest(seed):
    draw = np.random.default_rng(seed)
    trunk = draw.integers(9, size=30).tolist()
    return TokenTree(
        [trunk[: draw.integers(30)] + draw.integers(9, size=draw.integers(1, 30)).tolist() for _ in range(5)]
    )


def test_padding_is_one_more_sequence_that_shares_nothing():
    padded, whole = TokenTree([[1, 2], [1, 3]]).padded(6), TokenTree([[1, 2], [1, 3], [4, 0, 0]])
    for name in ("depths", "ends", "parents"):
        assert getattr(padded, name).tolist() == getattr(whole, name).tolist()


@pytest.mark.parametrize("window", [None, 11])
def test_blocks_leave_out_no_pair_that_meets_and_a_full_one_hides_none(window):
    fulls = 0
    for seed in range(20):
        tree = forest(seed)
        seen = np.zeros((length := len(tree) + -len(tree) % 4, length), bool)
        for path in [*tree.paths, np.arange(len(tree), length)]:
            for depth, node in enumerate(path):
                seen[node, path[: depth + 1][-(window or 0) :]] = True
        by_block = seen.reshape(length // 4, 4, -1, 4)
        tree = tree.padded(length)
        partial, full = blocks_of(tree, 4, window and Mask(window).earliest(tree.depths))
        needed = by_block.any((1, 3))
        assert (full == by_block.all((1, 3))).all()
        assert ((partial | full) >= needed).all() if window else ((partial | full) == needed).all()
        fulls += full.sum()
    assert fulls > 100


def test_the_keys_chosen_without_a_sort_are_those_of_the_stable_sort():
    pytest.importorskip("triton")
    from nibble.ops.attend.index import is_among_best

    q, k, say = torch.randint(-1, 2, (3, 40, 2), generator=torch.Generator().manual_seed(0)).float()
    visible, say = torch.ones(40, 40, dtype=torch.bool).tril(), say[:, :1]
    scores = ((q @ k.T).relu() * say).where(visible, -torch.inf)
    assert is_among_best(scores, 7).equal(narrow(visible, best_keys(q[:, None], k, say, visible, 7)))
