"""DeepSeek-V4's attention: over a window of tokens, and over pools that compress all the earlier ones.

One vector is both key and value, for all heads. A value has therefore rotated, and the result rotates back.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from nibble.model.contexts.interface import Context
from nibble.model.loading.loader import Loader
from nibble.model.part import Mixer, Weight, within
from nibble.ops.add_norm.reference import Norm
from nibble.ops.attend.pools import Pooling, inputs_of
from nibble.ops.attend.shared_kv import Sight, attending, choosing
from nibble.ops.attend.sizes import CacheLayout
from nibble.ops.cost import FP32, Cost, Load
from nibble.ops.rope.rotary import Rotary


@dataclass(frozen=True)
class PoolIndexer:
    """Chooses the `count` pools that each query may see, by smaller pools of its own."""

    heads: int
    head_size: int
    count: int


@dataclass(frozen=True)
class CompressedAttention(Mixer):
    heads: int
    size: int
    q_rank: int
    groups: int
    group_rank: int
    """Each group of neighbouring heads is narrowed to this by itself, before the last projection."""
    window: int
    rotary: Rotary
    """It rotates the last `rotary.size` dimensions of a head."""
    pool: int = 0
    """The tokens to a pool. With 0, a query sees only its window."""
    indexer: PoolIndexer | None = None
    """With one, pools overlap."""

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise ValueError(f"{self.heads} heads cannot make {self.groups} groups evenly")
        for size in (self.size, *([self.indexer.head_size] if self.indexer else [])):
            if size % 2 or not 0 < self.rotary.size <= size:
                raise ValueError(f"{self.rotary.size} of a head's {size} dimensions cannot rotate")
        if self.window == 0:
            raise ValueError("its sliding window is empty")
        if self.indexer and not self.pool * self.indexer.count:
            raise ValueError("its indexer would choose nothing")

    @property
    def pooling(self) -> Pooling:
        return Pooling(self.pool, self.indexer is not None)

    def weights(self, layer: int, hidden: int) -> Iterator[tuple[str, Weight]]:
        narrowed = self.groups * self.group_rank
        yield "q_a_proj.weight", Weight((self.q_rank, hidden))
        yield "q_norm.weight", Weight((self.q_rank,))
        yield "q_b_proj.weight", Weight((self.heads * self.size, self.q_rank), 0)
        yield "kv_proj.weight", Weight((self.size, hidden))
        yield "kv_norm.weight", Weight((self.size,))
        yield "attn_sink", Weight((self.heads,), 0, is_exact=True)
        yield "wo_a.weight", Weight((narrowed, self.heads * self.size // self.groups), 0)
        yield "o_b_proj.weight", Weight((hidden, narrowed), 1)
        if self.pool:
            yield from within("compressor", self._compressor(self.size, hidden))
        if indexer := self.indexer:
            yield "indexer.wq_b.weight", Weight((indexer.heads * indexer.head_size, self.q_rank))
            yield "indexer.weights_proj.weight", Weight((indexer.heads, hidden))
            yield from within("indexer.compressor", self._compressor(indexer.head_size, hidden))

    def _compressor(self, size: int, hidden: int) -> Iterator[tuple[str, Weight]]:
        width = size * (1 + self.pooling.overlaps)
        yield "wkv.weight", Weight((width, hidden))
        yield "wgate.weight", Weight((width, hidden))
        yield "ape", Weight((self.pool, width), is_exact=True)
        yield "norm.weight", Weight((size,))

    def build(self, loader: Loader, prefix: str, layer: int) -> nn.Module:
        return _CompressedAttention(loader, self, prefix, layer)

    def divided(self) -> dict[str, int]:
        return {"groups of attention heads": self.groups}

    def cache(self, layer: int, tp: int, longest: int) -> Iterator[tuple[str, CacheLayout]]:
        """Every tensor rank holds it all."""
        yield "keys", CacheLayout(1, self.size, self.size)
        widths = {"pools": self.size} if self.pool else {}
        if self.indexer and longest > self.indexer.count * self.pool:
            widths["index"] = self.indexer.head_size
        for name, width in widths.items():
            yield name, self.pooling.layout(width)
            yield self.pooling.cache(name, width)

    def windows(self) -> Iterator[tuple[str, int]]:
        yield "keys", self.window
        yield from ((inputs_of(name), self.pooling.span) for name in ("pools", "index") if self.pool)

    def sampling_bytes(self, longest: int) -> int:
        """Queries, and the two parts of a result."""
        return 6 * FP32 * self.heads * self.size

    def scoring_bytes(self, longest: int) -> int:
        return 32 * longest // self.pool if self.indexer else 0

    def memory(self, load: Load, prefix: str, layer: int) -> Cost:
        tokens, heads, out = load.tokens, self.heads // load.tp, load.matrix(f"{prefix}.o_b_proj")
        q, one = (tokens * n * self.size * load.size for n in (heads, 1))
        # What the three norms read, and the grouped product's weight.
        kept = load.own_tokens * self.q_rank * load.size + q + one + load.matrix(f"{prefix}.wo_a").copy
        kept += load.linears([f"{prefix}.q_a_proj", f"{prefix}.kv_proj"], load.own_tokens)
        kept += load.matrix(f"{prefix}.q_b_proj").lora(tokens, True) + out.lora(tokens, True)
        if self.pool:  # The values, their shares, and the pools before their norm.
            kept += (
                tokens
                * self.size
                * (1 + self.pooling.overlaps)
                * (FP32 + (2 - self.pooling.overlaps) * load.size)
                + one
            )
        core = attending(load, heads, self.size, self.window, self.pool)
        passing = max(core.passing, self._choice(load).passing, 3 * q + out.copy)
        return Cost(kept + core.kept, passing)

    def remembered(self, load: Load, layer: int) -> int:
        return self._choice(load).kept

    def _choice(self, load: Load) -> Cost:
        indexer = self.indexer
        return (
            choosing(load, indexer.heads, indexer.head_size, indexer.count, self.pool) if indexer else Cost()
        )


class _CompressedAttention(nn.Module):
    def __init__(self, loader: Loader, shape: CompressedAttention, prefix: str, layer: int) -> None:
        super().__init__()
        self.shape, self.layer, self.start = shape, layer, shape.size - shape.rotary.size
        self.q_a_proj, self.q_b_proj, self.kv_proj, self.o_b_proj = (
            loader.projection(f"{prefix}.{name}_proj") for name in ("q_a", "q_b", "kv", "o_b")
        )
        self.q_norm, kv_norm = loader.norm(f"{prefix}.q_norm"), loader.norm(f"{prefix}.kv_norm")
        self.norms = Norm.of(torch.ones_like(kv_norm.weight), kv_norm.eps), kv_norm
        self.sight = Sight(shape.window, shape.pool, shape.size**-0.5)
        self.sinks_H = loader.parameter(f"{prefix}.attn_sink")
        self.wo_a = loader.projection(f"{prefix}.wo_a")
        self.compressor = (
            _Compressor(loader, shape, f"{prefix}.compressor", layer, "pools") if shape.pool else None
        )
        self.indexer = _Indexer(loader, shape, f"{prefix}.indexer", layer) if shape.indexer else None

    def forward(self, x_SD: Tensor, context: Context) -> Tensor:
        shape, ops, angles = self.shape, context.ops, context.angles(self.shape.rotary)
        latent_SQ, kv_SK = ops.linears((self.q_a_proj, self.kv_proj), x_SD)
        latent_TQ, kv_T1K = context.gather(self.q_norm(latent_SQ)), context.gather(kv_SK).unsqueeze(1)
        q_THK = ops.linear(self.q_b_proj, latent_TQ).unflatten(1, (-1, shape.size))
        q_THK, kv_T1K = ops.rope((q_THK, kv_T1K), angles, True, self.norms, self.start)
        if self.indexer and context.selects(self.layer, self.indexer.count * shape.pool):
            self.indexer(x_SD, latent_TQ, context)
        pools_TK = self.compressor(x_SD, context) if self.compressor else None
        out_THK = context.attend_shared(
            self.layer, q_THK, kv_T1K.squeeze(1), pools_TK, self.sight, self.sinks_H
        )
        [out_THK] = ops.rope([out_THK], angles.conj_physical(), True, start=self.start)
        narrowing_GRX = self.wo_a.unpacked(out_THK.dtype).unflatten(0, (-1, shape.group_rank))
        out_GTR = out_THK.reshape(len(out_THK), len(narrowing_GRX), -1).transpose(0, 1) @ narrowing_GRX.mT
        return context.scatter(ops.linear(self.o_b_proj, out_GTR.transpose(0, 1).flatten(1)))


class _Compressor(nn.Module):
    def __init__(
        self, loader: Loader, shape: CompressedAttention, prefix: str, layer: int, store: str
    ) -> None:
        super().__init__()
        self.pooling, self.rotary, self.layer, self.store = shape.pooling, shape.rotary, layer, store
        self.wkv, self.wgate = loader.projection(f"{prefix}.wkv"), loader.projection(f"{prefix}.wgate")
        self.bias_SY, self.norm = loader.parameter(f"{prefix}.ape"), loader.norm(f"{prefix}.norm")

    def forward(self, x_SD: Tensor, context: Context) -> Tensor:
        """A pool has the position of its first token."""
        values_TY, gates_TY = map(context.gather, context.ops.linears((self.wkv, self.wgate), x_SD))
        pools_TK = context.pool(self.layer, self.store, self.pooling, values_TY, gates_TY, self.bias_SY)
        angles, start = (
            context.angles(self.rotary, self.pooling.size - 1),
            pools_TK.shape[1] - self.rotary.size,
        )
        return context.ops.rope([pools_TK.unsqueeze(1)], angles, True, [self.norm], start)[0].squeeze(1)


class _Indexer(nn.Module):
    def __init__(self, loader: Loader, shape: CompressedAttention, prefix: str, layer: int) -> None:
        super().__init__()
        assert shape.indexer
        self.shape, self.layer, self.count = shape, layer, shape.indexer.count
        self.wq_b, self.weights_proj = (loader.projection(f"{prefix}.{x}") for x in ("wq_b", "weights_proj"))
        self.compressor = _Compressor(loader, shape, f"{prefix}.compressor", layer, "index")

    @torch.no_grad()
    def forward(self, x_SD: Tensor, latent_TQ: Tensor, context: Context) -> None:
        """The scores' constants are left out, since they change no choice."""
        ops, rotary, k_TI = context.ops, self.shape.rotary, self.compressor(x_SD, context)
        q_THI = ops.linear(self.wq_b, latent_TQ).unflatten(1, (-1, k_TI.shape[1]))
        [q_THI] = ops.rope([q_THI], context.angles(rotary), True, start=k_TI.shape[1] - rotary.size)
        weights_TH = context.gather(ops.linear(self.weights_proj, x_SD))
        context.select_pools(self.layer, q_THI, k_TI, weights_TH, self.count, self.shape.pool)
