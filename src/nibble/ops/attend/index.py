"""The indexer's choice of keys over a tree, as a bit for each pair. Scores are summed as they are made."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.nvfp4.kernels.portable import dot
from nibble.nvfp4.kernels.schedule import power_of_2
from nibble.ops.attend import sizes

TILE = 64


def chosen_bits(q_THI: Tensor, k_TI: Tensor, weights_TH: Tensor, ends_T: Tensor, topk: int) -> Tensor:
    count, block = len(k_TI), sizes.BLOCK[k_TI.device.type]
    bits_TB = k_TI.new_zeros(count, count // 8, dtype=torch.uint8)
    for start in range(0, count, size := max(sizes.INDEX_SCORES_A_CHUNK // count // block, 1) * block):
        scores_QK = index_scores(q_THI, k_TI, weights_TH, ends_T, start, stop := min(start + size, count))
        bits_TB[start:stop, : stop // 8] = as_bits(is_among_best(scores_QK, min(topk, stop)))
    return bits_TB


def is_among_best(scores_QK: Tensor, topk: int) -> Tensor:
    """The keys of `best_keys`, with no sort: ties go to the earlier key. A hidden key's score is -inf."""
    lowest_Q1 = scores_QK.topk(topk, sorted=False).values.amin(1, keepdim=True)
    above_QK, tied_QK = scores_QK > lowest_Q1, scores_QK == lowest_Q1
    places_left_Q1 = (topk - above_QK.sum(1, keepdim=True, dtype=torch.int32)) * (lowest_Q1 > -torch.inf)
    return above_QK | (tied_QK & (tied_QK.cumsum(1, dtype=torch.int32) <= places_left_Q1))


def as_bits(flags_QK: Tensor) -> Tensor:
    return (flags_QK.view(torch.uint8).unflatten(1, (-1, 8)) << _shifts(flags_QK)).sum(2, dtype=torch.uint8)


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)


def index_scores(
    q_THI: Tensor, k_TI: Tensor, weights_TH: Tensor, ends_T: Tensor, start: int, stop: int
) -> Tensor:
    """Of the queries from `start` to `stop`, for the keys up to `stop`. A hidden key's is -inf."""
    scores_QK = k_TI.new_empty(stop - start, stop, dtype=torch.float32)
    _, heads, size = q_THI.shape
    inputs = (q_THI.contiguous(), k_TI.contiguous(), weights_TH.contiguous(), ends_T)
    _index_scores[(math.ceil((stop - start) / TILE), math.ceil(stop / TILE))](
        *inputs, scores_QK, start, stop, heads, size, max(power_of_2(size), 16), TILE
    )
    return scores_QK


@triton.jit(do_not_specialize=["start", "stop"])
def _index_scores(
    q: tl.tensor,
    k: tl.tensor,
    weights: tl.tensor,
    ends: tl.tensor,
    scores: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first = start + tl.program_id(0) * TILE
    query, key = (
        (first + tl.arange(0, TILE)).to(tl.int64)[:, None],
        tl.program_id(1) * TILE + tl.arange(0, TILE),
    )
    column, key_ends = tl.arange(0, PADDED), tl.load(ends + key, key < stop, 0)
    total = tl.zeros((TILE, TILE), tl.float32)
    if (tl.program_id(1) * TILE < first + TILE) & (first < tl.max(key_ends)):
        keys = tl.load(k + key[:, None] * SIZE + column, (key < stop)[:, None] & (column < SIZE), 0.0)
        for head in range(HEADS):
            queries = tl.load(
                q + (query * HEADS + head) * SIZE + column, (query < stop) & (column < SIZE), 0.0
            )
            products = dot(queries, keys.T, tl.zeros((TILE, TILE), tl.float32))
            total += tl.maximum(products, 0.0) * tl.load(weights + query * HEADS + head, query < stop, 0.0)
    total = tl.where((key <= query) & (query < key_ends), total, -float("inf"))
    tl.store(scores + (query - start) * stop + key, total, (query < stop) & (key < stop))
