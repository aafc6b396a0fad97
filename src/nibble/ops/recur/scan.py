"""Mamba-2's recurrence, as batched matrix products. It takes the same few steps for a tree of any shape.

A head's state S is [K, V]. Token t fades it by exp(decay_t), adds k_t v_t^T, and then reads it with q_t.
Unlike in the delta rule, what a token adds does not depend on the state. So all chunks are summed at once,
and a chunk's first state is a weighted sum over those above it. N counts chunks, and G groups of heads.
"""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from nibble.ops.cost import FP32, Cost, Load
from nibble.ops.tree import TokenTree
from nibble.system.pinned import sent

CHUNK_SIZES = (4, 8, 16, 32, 64, 128, 256)
VALUES_A_PASS = 2**26
"""Groups of heads take turns, if all together would need more."""


def chunk_size(lengths: np.ndarray, matrix: int) -> int:
    """The one that takes the least memory, for runs of these lengths and a state of `matrix` values."""
    return min(CHUNK_SIZES, key=lambda size: _values(int((-(-lengths // size)).sum()), size, matrix))


def _values(chunks: int, size: int, matrix: int) -> int:
    """For one head: the pairs of tokens within each chunk, its state, and the pairs of chunks."""
    return chunks * (size**2 + matrix + chunks)


def _groups_a_pass(chunks: int, size: int, matrix: int, sharers: int) -> int:
    return max(VALUES_A_PASS // (sharers * _values(chunks, size, matrix)), 1)


class TreeScan:
    """The tree is cut into chunks that do not branch. Tokens of zeros fill them up, and change no state."""

    def __init__(self, tree: TokenTree, matrix: int, device: torch.device) -> None:
        bounds = tree.run_bounds()
        size = chunk_size(np.diff(bounds), matrix)
        firsts_N = np.concatenate([np.arange(start, stop, size) for start, stop in pairwise(bounds)])
        nodes_NC = firsts_N[:, None] + np.arange(size)
        exists_NC = nodes_NC < np.append(firsts_N[1:], len(tree))[:, None]
        is_above_NN = (firsts_N < firsts_N[:, None]) & (firsts_N[:, None] < tree.ends[firsts_N])
        self._rows_NC, self._back_T, self._is_above_NN = (
            sent(x, device) for x in ((nodes_NC + 1) * exists_NC, np.flatnonzero(exists_NC), is_above_NN)
        )

    def __call__(self, q_TGK: Tensor, k_TGK: Tensor, v_THV: Tensor, decay_TH: Tensor) -> Tensor:
        """Backward keeps the inputs alone."""
        sharers, matrix = v_THV.shape[1] // k_TGK.shape[1], k_TGK.shape[2] * v_THV.shape[2]
        groups = _groups_a_pass(*self._rows_NC.shape, matrix, sharers)  # type: ignore[call-arg]
        parts = (
            x.split(groups * n, 1) for x, n in ((q_TGK, 1), (k_TGK, 1), (v_THV, sharers), (decay_TH, sharers))
        )
        results = [
            checkpoint(self._one_pass, *inputs, use_reentrant=False, preserve_rng_state=False)
            for inputs in zip(*parts, strict=True)
        ]
        return torch.cat(results, 1) if results[1:] else results[0]

    def _one_pass(self, *inputs_T: Tensor) -> Tensor:
        chunks = _Chunks(*map(self._in_chunks, inputs_T))
        # In fp64, since two sums over a long sequence are subtracted.
        own_HN = chunks.faded_NHC[..., -1].T.double()
        before_HN = own_HN @ self._is_above_NN.T.double()
        between_HNN = (before_HN.unsqueeze(2) - (before_HN + own_HN).unsqueeze(1)).float()
        left_HNN = between_HNN.masked_fill(~self._is_above_NN, -torch.inf).exp()
        added_NHKV = chunks.added()
        states_HNX = left_HNN.to(added_NHKV.dtype) @ added_NHKV.flatten(2).transpose(0, 1)
        out_NCHV = chunks.results(states_HNX.transpose(0, 1).view(added_NHKV.shape))
        return functional.embedding(self._back_T, out_NCHV.flatten(0, 1).flatten(1)).view(inputs_T[2].shape)

    def _in_chunks(self, x_T: Tensor) -> Tensor:
        # Unlike `index_select`, its backward adds up in the same order every time.
        padded_TX = functional.pad(x_T.flatten(1), (0, 0, 1, 0))
        return functional.embedding(self._rows_NC, padded_TX, padding_idx=0).unflatten(2, x_T.shape[1:])


def scan_chunk(
    q_NCGK: Tensor, k_NCGK: Tensor, v_NCHV: Tensor, decay_NCH: Tensor, state_NHKV: Tensor
) -> tuple[Tensor, Tensor]:
    """The results of chunks whose first states are given, and the states after them."""
    chunks = _Chunks(q_NCGK.float(), k_NCGK.float(), v_NCHV.float(), decay_NCH)
    after_NHKV = torch.addcmul(chunks.added(), state_NHKV, chunks.faded_NHC[..., -1:, None].exp())
    return chunks.results(state_NHKV).to(v_NCHV.dtype), after_NHKV


class _Chunks:
    def __init__(self, q_NCGK: Tensor, k_NCGK: Tensor, v_NCHV: Tensor, decay_NCH: Tensor) -> None:
        self._q_NG1CK, self._k_NG1CK = (x.transpose(1, 2).unsqueeze(2) for x in (q_NCGK, k_NCGK))
        self._v_NHCV, self.faded_NHC = v_NCHV.transpose(1, 2).contiguous(), decay_NCH.mT.cumsum(2)

    def added(self) -> Tensor:
        """[N, H, K, V]: the state that each would leave, if it started from zeros."""
        left_NHC1 = (self.faded_NHC[..., -1:] - self.faded_NHC).exp().unsqueeze(3)
        return (self._k_NG1CK.mT @ self._by_group(self._v_NHCV * left_NHC1.to(self._v_NHCV.dtype))).flatten(
            1, 2
        )

    def results(self, state_NHKV: Tensor) -> Tensor:
        faded_NHC1, dtype, size = self.faded_NHC.unsqueeze(3), self._v_NHCV.dtype, self.faded_NHC.shape[2]
        is_later_CC = torch.ones(size, size, dtype=torch.bool, device=state_NHKV.device).triu(1)
        left_NHCC = (faded_NHC1 - faded_NHC1.mT).masked_fill_(is_later_CC, -torch.inf).exp_().to(dtype)
        scores_NHCC = (self._q_NG1CK @ self._k_NG1CK.mT * self._by_group(left_NHCC)).flatten(1, 2)
        read_NHCV = (self._q_NG1CK @ self._by_group(state_NHKV)).flatten(1, 2)
        return torch.addcmul(scores_NHCC @ self._v_NHCV, read_NHCV, faded_NHC1.exp().to(dtype)).transpose(
            1, 2
        )

    def _by_group(self, x_NH: Tensor) -> Tensor:
        return x_NH.unflatten(1, (self._q_NG1CK.shape[1], -1))


def scanning(load: Load, heads: int, groups: int, key_size: int, value_size: int) -> Cost:
    """Backward computes one pass again, with the gradients of its largest tensors."""
    matrix, sharers, longest = key_size * value_size, heads // groups, min(load.longest, load.tokens)
    lengths = np.diff([*range(0, load.tokens, longest), load.tokens])
    size = chunk_size(lengths, matrix)
    chunks = int((-(-lengths // size)).sum())
    at_once = sharers * min(_groups_a_pass(chunks, size, matrix, sharers), groups)
    pairs = size**2 * (FP32 + 4 * load.size) + chunks * 4 * FP32
    return Cost(
        0, at_once * chunks * (pairs + load.size * (3 * matrix + size * (3 * key_size + 6 * value_size)))
    )
