"""Grouped-query attention over the pools of neighbouring tokens that an indexer rates highest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from nibble.model.contexts.interface import Context
from nibble.model.layers.attention import GroupedQueryAttention
from nibble.model.loading.loader import Loader
from nibble.model.part import Mixer, Weight
from nibble.ops.attend.mask import Mask
from nibble.ops.attend.memory import is_fused, selecting
from nibble.ops.attend.pools import Pooling
from nibble.ops.attend.sizes import CacheLayout
from nibble.ops.cost import Cost, Load


@dataclass(frozen=True)
class IndexedAttention(Mixer):
    attention: GroupedQueryAttention
    heads: int
    head_size: int
    """These two are the indexer's."""
    topk: int
    """In tokens. A query also sees those of the pool that has not ended."""
    pool: int

    def __post_init__(self) -> None:
        if self.pool < 1 or self.topk < self.pool or self.topk % self.pool:
            raise ValueError(f"its indexer cannot choose {self.topk} tokens in pools of {self.pool}")
        if not self.attention.rotary or self.attention.rotary.size > self.head_size:
            raise ValueError(f"its rotation does not fit an indexer's head of {self.head_size}")

    @property
    def indexer(self) -> Self:
        """For the report of kernels, which reads its `topk`."""
        return self

    def weights(self, layer: int, hidden: int) -> Iterator[tuple[str, Weight]]:
        yield from self.attention.weights(layer, hidden)
        yield "indexer.index_qk_proj.weight", Weight(((self.heads + 1) * self.head_size, hidden))
        for letter in "qk":
            yield f"indexer.{letter}_layernorm.weight", Weight((self.head_size,), is_centred=True)

    def build(self, loader: Loader, prefix: str, layer: int) -> nn.Module:
        return _IndexedAttention(loader, self, prefix, layer)

    def head_sizes(self) -> Iterator[tuple[int, int]]:
        return self.attention.head_sizes()

    def keys_chosen(self) -> int:
        return self.topk

    def divided(self) -> dict[str, int]:
        return self.attention.divided()

    def cache(self, layer: int, tp: int, longest: int) -> Iterator[tuple[str, CacheLayout]]:
        yield from self.attention.cache(layer, tp, longest)
        if longest > self.topk:
            yield "index", CacheLayout(1, self.head_size)
            yield Pooling(self.pool).cache("index", self.head_size, gated=False)

    def sampling_bytes(self, longest: int) -> int:
        """The chosen tokens' places and slots."""
        return 32 * self.topk if longest > self.topk else 0

    def scoring_bytes(self, longest: int) -> int:
        return 32 * (longest // self.pool) if longest > self.topk else 0

    def memory(self, load: Load, prefix: str, layer: int) -> Cost:
        if not (choice := self._choice(load)).kept:
            return self.attention.memory(load, prefix, layer)
        # Like a window, a choice rules out the one causal call.
        kept, passing = replace(self.attention, window=self.topk).memory(load, prefix, layer)
        return Cost(kept, max(passing, choice.passing))

    def remembered(self, load: Load, layer: int) -> int:
        return self._choice(load).kept

    def _choice(self, load: Load) -> Cost:
        return selecting(load, self.heads, self.head_size, self.topk, self._is_fused(load), self.pool)

    def _is_fused(self, load: Load) -> bool:
        return is_fused(load, self.attention.key_size, self.attention.key_size, self.topk)


class _IndexedAttention(nn.Module):
    def __init__(self, loader: Loader, shape: IndexedAttention, prefix: str, layer: int) -> None:
        super().__init__()
        self.shape, self.layer = shape, layer
        attention: Any = shape.attention.build(loader, prefix, layer)
        self.attention, attention.mask = attention, Mask(selected_by=layer)
        self.qk_proj = loader.projection(f"{prefix}.indexer.index_qk_proj")
        self.q_norm, self.k_norm = (loader.norm(f"{prefix}.indexer.{letter}_layernorm") for letter in "qk")

    def forward(self, x_SD: Tensor, context: Context) -> Tensor:
        if context.selects(self.layer, self.shape.topk):
            self._select(x_SD, context)
        return self.attention(x_SD, context)

    @torch.no_grad()
    def _select(self, x_SD: Tensor, context: Context) -> None:
        """A pool's key is the mean of its tokens', rotated as its first token."""
        shape, ops, rotary = self.shape, context.ops, self.shape.attention.rotary
        assert rotary
        both_TJI = context.gather(ops.linear(self.qk_proj, x_SD)).unflatten(1, (-1, shape.head_size))
        k_TI = context.pool(self.layer, "index", Pooling(shape.pool), both_TJI[:, -1])
        [q_THI] = ops.rope([both_TJI[:, :-1].contiguous()], context.angles(rotary), False, [self.q_norm])
        [k_T1I] = ops.rope([k_TI.unsqueeze(1)], context.angles(rotary, shape.pool - 1), False, [self.k_norm])
        context.select(
            self.layer, q_THI, k_T1I.squeeze(1), q_THI.new_ones(q_THI.shape[:2]), shape.topk, shape.pool
        )
