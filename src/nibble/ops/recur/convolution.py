"""A delta net's convolution over a tree of tokens, for training. Forward and backward are one kernel.

A row of the result is a sum over its links, each of which names a row of the input and a tap. Forward links a
token to its nearest ancestors, and backward to its nearest descendants, so nothing adds atomically.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from nibble.system.pinned import sent

CHANNELS_A_PROGRAM = 1024


class Links(NamedTuple):
    bounds: Tensor
    """Where each row's links start, and where the last one's end."""
    sources: Tensor
    taps: Tensor


def link(parents_T: np.ndarray, taps: int, device: torch.device) -> tuple[Links, Links]:
    """Those of forward, and those of backward. A root's parent is -1."""
    seen_WT = np.tile(np.arange(len(parents_T)), (taps, 1))
    for tap in reversed(range(taps - 1)):
        seen_WT[tap] = np.append(parents_T, -1)[seen_WT[tap + 1]]
    taps_L, tokens_L = np.nonzero(seen_WT >= 0)
    ancestors_L = seen_WT[taps_L, tokens_L]

    def by_row(rows_L: np.ndarray, sources_L: np.ndarray) -> Links:
        order_L = rows_L.argsort(kind="stable")
        bounds = rows_L[order_L].searchsorted(np.arange(len(parents_T) + 1))
        return Links(*(sent(x, device) for x in (bounds, sources_L[order_L], taps_L[order_L])))

    return by_row(tokens_L, ancestors_L), by_row(ancestors_L, tokens_L)


class Convolve(torch.autograd.Function):
    """The weight is frozen."""

    @staticmethod
    def forward(ctx: Any, x_TC: Tensor, weight_CW: Tensor, forward: Links, backward: Links) -> Tensor:
        ctx.weight_WC, ctx.links = weight_CW.T.contiguous(), backward
        return _summed(x_TC, ctx.weight_WC, forward)

    @staticmethod
    def backward(ctx: Any, gradient_TC: Tensor) -> tuple[Tensor, None, None, None]:
        return _summed(gradient_TC, ctx.weight_WC, ctx.links), None, None, None


def _summed(x_TC: Tensor, weight_WC: Tensor, links: Links) -> Tensor:
    (tokens, channels), out_TC = x_TC.shape, x_TC.new_empty(x_TC.shape)
    _sum_links[(tokens, triton.cdiv(channels, CHANNELS_A_PROGRAM))](
        x_TC.contiguous(), weight_WC, *links, out_TC, channels, CHANNELS_A_PROGRAM
    )
    return out_TC


@triton.jit
def _sum_links(
    x: tl.tensor,
    weight: tl.tensor,
    bounds: tl.tensor,
    sources: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exists, total = channel < CHANNELS, tl.zeros((BLOCK,), tl.float32)
    at, stop = tl.load(bounds + row), tl.load(bounds + row + 1)
    while at < stop:
        seen = tl.load(x + tl.load(sources + at) * CHANNELS + channel, exists, 0.0).to(tl.float32)
        total += seen * tl.load(weight + tl.load(taps + at) * CHANNELS + channel, exists, 0.0)
        at += 1
    tl.store(out + row * CHANNELS + channel, total, exists)
