"""Pools: each `size` tokens of a sequence are summed into one key, which later queries score or attend to.

A pool belongs to the token that ends it, and whoever sees that token sees the pool. So where a tree branches
inside a pool, each branch has its own. P counts pools, and W the tokens that one is made of.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nibble.ops.attend.reference import best_keys
from nibble.ops.attend.sizes import CacheLayout
from nibble.ops.tree import TokenTree
from nibble.system.pinned import sent

MOST_STRIDE = 16
"""It divides the slots of a page."""


class Pooling(NamedTuple):
    size: int
    overlaps: bool = False
    """Whether a token has two halves: the first for the next pool, and the second for its own."""

    @property
    def span(self) -> int:
        return self.size * (1 + self.overlaps)

    def layout(self, width: int) -> CacheLayout:
        """Of the store of the pools themselves, in which one takes the room of several slots."""
        return CacheLayout(1, width // math.gcd(self.size, MOST_STRIDE, width))

    def cache(self, name: str, width: int, gated: bool = True) -> tuple[str, CacheLayout]:
        """The store of what each token gives to pools that are `width` wide."""
        return inputs_of(name), CacheLayout(1, width * (1 + self.overlaps) * (1 + gated))


def inputs_of(name: str) -> str:
    return f"{name} inputs"


def pooled(inputs_PWX: Tensor, exists_PW: Tensor, pooling: Pooling, bias_SY: Tensor | None) -> Tensor:
    """The mean. With a bias for each place, the inputs' second halves are gates of a softmax over tokens."""
    if bias_SY is None:
        return inputs_PWX.float().mean(1).to(inputs_PWX.dtype)
    values, gates = inputs_PWX.unflatten(1, (-1, pooling.size)).chunk(2, 3)
    gates = gates + bias_SY.float()
    if pooling.overlaps:
        values, gates = (
            torch.stack((x[:, 0].chunk(2, 2)[0], x[:, 1].chunk(2, 2)[1]), 1) for x in (values, gates)
        )
    shares_PWI = gates.flatten(1, 2).masked_fill(~exists_PW.unsqueeze(2), -torch.inf).softmax(1)
    return (values.flatten(1, 2) * shares_PWI).sum(1).to(inputs_PWX.dtype)


class TreePools:
    def __init__(self, tree: TokenTree, size: int, device: torch.device) -> None:
        self._tree, self.size, self._device = tree, size, device
        self._open = (tree.depths + 1) % size
        """For each token, how many up to it are in a pool that has not ended."""
        self._last = np.flatnonzero(self._open == 0)
        self.last_P = self._moved(self._last)
        self._ends_P = self._moved(tree.ends[self._last])
        self._members: dict[int, Tensor] = {}
        self._seen: dict[tuple[int, int], Tensor] = {}

    def pool(self, inputs_TX: Tensor, pooling: Pooling, bias_SY: Tensor | None) -> Tensor:
        members_PW = self.members(pooling.span)
        # Unlike `index_select`, its backward adds up in the same order every time.
        pools_PI = pooled(
            functional.embedding(members_PW.clamp(min=0), inputs_TX), members_PW >= 0, pooling, bias_SY
        )
        return pools_PI.new_zeros(len(inputs_TX), pools_PI.shape[1]).index_copy(0, self.last_P, pools_PI)

    def members(self, span: int) -> Tensor:
        if span not in self._members:
            self._members[span] = self._moved(self._lineage(self._last, span))
        return self._members[span]

    def seen_by(self, queries: slice) -> tuple[Tensor, Tensor]:
        """The numbers of the pools that any of these queries sees, and which of them sees which."""
        if (pools_P := self._seen.get(bounds := (queries.start, queries.stop))) is None:
            last = self._last[self._last < queries.stop]
            pools_P = self._seen[bounds] = self._moved(np.flatnonzero(self._tree.ends[last] > queries.start))
        numbers_Q1 = torch.arange(queries.start, queries.stop, device=self._device).unsqueeze(1)
        return pools_P, (self.last_P[pools_P] <= numbers_Q1) & (numbers_Q1 < self._ends_P[pools_P])

    def chosen_tokens(
        self, queries: slice, q_THI: Tensor, k_TI: Tensor, weights_TH: Tensor, topk: int
    ) -> Tensor:
        """For each query, those of its best pools and of its open one. Where they are few, one repeats."""
        nodes, (pools_P, visible_QP) = np.arange(queries.start, queries.stop), self.seen_by(queries)
        is_open = np.arange(self.size - 1, 0, -1) <= self._open[nodes, None]
        open_QW = self._moved(np.where(is_open, self._lineage(nodes, self.size - 1), -1))
        k_PI = k_TI[self.last_P[pools_P]]
        best_QN = best_keys(q_THI[queries], k_PI, weights_TH[queries], visible_QP, topk // self.size).long()
        members_QNW = self.members(self.size)[pools_P[best_QN]]
        members_QNW.masked_fill_(~visible_QP.gather(1, best_QN).unsqueeze(2), -1)
        chosen_QK = torch.cat((members_QNW.flatten(1), open_QW), 1)
        return chosen_QK.where(chosen_QK >= 0, chosen_QK.amax(1, keepdim=True))

    def _lineage(self, nodes: np.ndarray, count: int) -> np.ndarray:
        """Each node, last, after its nearest ancestors. Before a sequence's start it is -1."""
        found, parents = np.empty((len(nodes), count), np.int64), np.append(self._tree.parents, -1)
        for place in reversed(range(count)):
            found[:, place], nodes = nodes, parents[nodes]
        return found

    def _moved(self, values: np.ndarray) -> Tensor:
        return sent(values, self._device)
