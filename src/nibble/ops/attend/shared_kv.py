"""Attention in which one vector is both key and value, for all heads: a window of tokens, and pools.

All heads of a chunk of queries make one matrix product with the L vectors that any of them sees. Only the
result is kept for backward, which makes the scores again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nibble.ops.attend import sizes
from nibble.ops.attend.pools import TreePools
from nibble.ops.attend.reference import best_keys, narrow
from nibble.ops.cost import FP32, INT32, Cost, Load
from nibble.ops.tree import TokenTree
from nibble.system.pinned import sent

MOST_QUERIES = 256
"""In a chunk. With more, most of its scores would lie outside the window."""


class Sight(NamedTuple):
    window: int
    pool: int
    """The tokens to a pool, or 0."""
    scale: float


def chunks_of(tokens: int, device: str) -> list[slice]:
    size = min(sizes.QUERIES_A_CHUNK[device], MOST_QUERIES)
    return [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]


def attend(q_QHK: Tensor, kv_LK: Tensor, visible_QL: Tensor, scale: float, sinks_H: Tensor) -> Tensor:
    """All but the sinks may have a batch axis in front."""
    shares_QHL = _shares(q_QHK, kv_LK, visible_QL, scale, sinks_H)
    return (shares_QHL.to(kv_LK.dtype).flatten(-3, -2) @ kv_LK).view_as(q_QHK)


def _shares(q_QHK: Tensor, kv_LK: Tensor, visible_QL: Tensor, scale: float, sinks_H: Tensor) -> Tensor:
    scores_QHL = _products(q_QHK, kv_LK).mul_(scale).masked_fill_(~visible_QL.unsqueeze(-2), -torch.inf)
    most_QH1 = scores_QHL.amax(-1, keepdim=True).maximum(sinks_H.unsqueeze(1))
    shares_QHL = scores_QHL.sub_(most_QH1).exp_()
    return shares_QHL.div_(shares_QHL.sum(-1, keepdim=True) + (sinks_H.unsqueeze(1) - most_QH1).exp())


def _products(x_QHK: Tensor, kv_LK: Tensor) -> Tensor:
    """In fp32."""
    x_RK = x_QHK.flatten(-3, -2)
    if x_RK.is_cuda and x_RK.dtype != torch.float32 and x_RK.ndim == 2:
        return torch.mm(x_RK, kv_LK.T, out_dtype=torch.float32).unflatten(0, x_QHK.shape[:2])
    return (x_RK.float() @ kv_LK.float().mT).unflatten(-2, x_QHK.shape[-3:-1])


class Chunk(NamedTuple):
    queries: slice
    tokens: Tensor
    """Those in the window of any of its queries."""
    rows: Tensor
    """The same, and then its pools, whose rows come after all the tree's tokens."""


class TreeWindows:
    """What the queries of a tree see. Masks are made as they are needed, so memory is linear."""

    def __init__(self, tree: TokenTree, window: int, pools: TreePools | None, device: torch.device) -> None:
        self._window, self._pools, self.chunks = window, pools, []
        self._ends_T, self._depths_T = (torch.from_numpy(x).to(device) for x in (tree.ends, tree.depths))
        for queries in chunks_of(len(tree), device.type):
            above = np.flatnonzero(tree.ends[: queries.start] > queries.start)
            # The depth of the shallowest query below each.
            nearest = np.minimum.accumulate(tree.depths[queries])[
                np.minimum(tree.ends[above], queries.stop) - queries.start - 1
            ]
            tokens = np.append(
                above[nearest - tree.depths[above] < window], np.arange(queries.start, queries.stop)
            )
            rows = tokens_L = sent(tokens, device)
            if pools:
                rows = torch.cat((tokens_L, len(tree) + pools.last_P[pools.seen_by(queries)[0]]))
            self.chunks.append(Chunk(queries, tokens_L, rows))

    def visible(self, number: int, chosen: Sequence[Tensor] | None) -> Tensor:
        queries, tokens_L, _ = self.chunks[number]
        numbers_Q1 = torch.arange(queries.start, queries.stop, device=tokens_L.device).unsqueeze(1)
        visible_QL = (tokens_L <= numbers_Q1) & (numbers_Q1 < self._ends_T[tokens_L])
        visible_QL &= self._depths_T[queries].unsqueeze(1) - self._depths_T[tokens_L] < self._window
        if not self._pools:
            return visible_QL
        visible_QP = self._pools.seen_by(queries)[1]
        return torch.cat(
            (visible_QL, visible_QP if chosen is None else narrow(visible_QP, chosen[number])), 1
        )


def best_pools(pools: TreePools, q_THI: Tensor, k_TI: Tensor, weights_TH: Tensor, count: int) -> list[Tensor]:
    """For each chunk, by their places among the pools that it sees."""
    chosen = []
    for queries in chunks_of(len(k_TI), k_TI.device.type):
        pools_P, visible_QP = pools.seen_by(queries)
        chosen.append(
            best_keys(q_THI[queries], k_TI[pools.last_P[pools_P]], weights_TH[queries], visible_QP, count)
        )
    return chosen


class OverTree(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q_THK: Tensor,
        kv_RK: Tensor,
        windows: TreeWindows,
        chosen: Sequence[Tensor] | None,
        scale: float,
        sinks_H: Tensor,
    ) -> Tensor:
        out_THK = q_THK.new_empty(q_THK.shape)
        for number, (queries, _, rows_L) in enumerate(windows.chunks):
            out_THK[queries] = attend(
                q_THK[queries], kv_RK[rows_L], windows.visible(number, chosen), scale, sinks_H
            )
        ctx.save_for_backward(q_THK, kv_RK)
        ctx.inputs = windows, chosen, scale, sinks_H
        return out_THK

    @staticmethod
    def backward(ctx: Any, grad_THK: Tensor) -> tuple[Tensor | None, ...]:
        (q_THK, kv_RK), (windows, chosen, scale, sinks_H) = ctx.saved_tensors, ctx.inputs
        to_q_THK, to_kv_RK = q_THK.new_empty(q_THK.shape), torch.zeros_like(kv_RK, dtype=torch.float32)
        for number, (queries, _, rows_L) in enumerate(windows.chunks):
            q_QHK, grad_QHK, kv_LK = q_THK[queries], grad_THK[queries], kv_RK[rows_L]
            shares_QHL = _shares(q_QHK, kv_LK, windows.visible(number, chosen), scale, sinks_H)
            slopes_QHL = _products(grad_QHK, kv_LK).mul_(shares_QHL)
            slopes_QHL.addcmul_(shares_QHL, slopes_QHL.sum(2, keepdim=True), value=-1).mul_(scale)
            shares_XL, slopes_XL = (x.flatten(0, 1).to(kv_LK.dtype) for x in (shares_QHL, slopes_QHL))
            to_q_THK[queries] = (slopes_XL @ kv_LK).view_as(q_QHK)
            to_kv_LK = torch.addmm(shares_XL.T @ grad_QHK.flatten(0, 1), slopes_XL.T, q_QHK.flatten(0, 1))
            to_kv_RK.index_add_(0, rows_L, to_kv_LK.float())  # No row comes twice, so the order is fixed.
        return to_q_THK, to_kv_RK.to(kv_RK.dtype), None, None, None, None


def attending(load: Load, heads: int, size: int, window: int, pool: int) -> Cost:
    """With its queries, keys and pools. Without pools, `pool` is 0."""
    q, kv = (load.tokens * n * size * load.size for n in (heads, 1 + bool(pool)))
    queries = chunks_of(load.tokens, load.device)[0].stop
    seen = min(queries + window, load.tokens) + (load.longest // pool if pool else 0)
    score = 3 * FP32 if load.size == FP32 else 2 * (FP32 + 2 * load.size)
    return Cost(q + kv, 2 * q + 3 * kv + queries * heads * seen * score)


def choosing(load: Load, heads: int, head_size: int, count: int, pool: int) -> Cost:
    """What it keeps stays, even if the layer is recomputed."""
    if load.longest <= count * pool:
        return Cost()
    pairs = chunks_of(load.tokens, load.device)[0].stop * load.longest // pool
    scores = pairs * FP32 * (2 * sizes.INDEX_HEADS_A_PASS + 2)
    return Cost(load.tokens * count * INT32, 2 * load.tokens * heads * head_size * load.size + scores)
