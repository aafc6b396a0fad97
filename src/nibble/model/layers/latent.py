"""Multi-head latent attention, and the indexer that makes it sparse."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from nibble.model.contexts.interface import Context
from nibble.model.loading.loader import Loader
from nibble.model.part import Mixer, Weight
from nibble.ops.attend.mask import Mask
from nibble.ops.attend.memory import attending, is_fused, selecting
from nibble.ops.attend.pools import Pooling
from nibble.ops.attend.sizes import CacheLayout
from nibble.ops.cost import Cost, Load
from nibble.ops.rope.rotary import Rotary
from nibble.ops.streams import together

LATENT_EPSILON = 1e-6  # These norms do not follow the config's rms_norm_eps.


@dataclass(frozen=True)
class Indexer:
    """Chooses the `topk` keys that each query of sparse attention may see."""

    heads: int
    head_size: int
    topk: int
    source_layers: tuple[int, ...]
    """For each layer, the layer whose choice it uses."""
    interleaved: bool = True
    """How it pairs the dimensions that it rotates, which need not be how attention does."""
    pool: int | None = None
    """If it scores pools and not tokens, their size. A gate weighs the tokens within one."""

    def __post_init__(self) -> None:
        if self.pool is not None and not (0 < self.pool <= self.topk and self.topk % self.pool == 0):
            raise ValueError(f"its indexer cannot choose {self.topk} tokens in pools of {self.pool}")


@dataclass(frozen=True)
class LatentAttention(Mixer):
    heads: int
    q_rank: int | None
    """With None, one matrix makes the queries."""
    kv_rank: int
    nope_size: int
    """The dimensions of a key that do not rotate."""
    value_size: int
    rotary: Rotary
    scale: float
    indexer: Indexer | None
    eps: float = LATENT_EPSILON

    def __post_init__(self) -> None:
        if self.indexer and not self.q_rank:
            raise ValueError("its indexer needs a latent query")

    @property
    def rotary_size(self) -> int:
        return self.rotary.size

    @property
    def key_size(self) -> int:
        return self.nope_size + self.rotary_size

    def weights(self, layer: int, hidden: int) -> Iterator[tuple[str, Weight]]:
        if self.q_rank:
            yield "q_a_proj.weight", Weight((self.q_rank, hidden))
            yield "q_a_layernorm.weight", Weight((self.q_rank,))
            yield "q_b_proj.weight", Weight((self.heads * self.key_size, self.q_rank), 0)
        else:
            yield "q_proj.weight", Weight((self.heads * self.key_size, hidden), 0)
        yield "kv_a_proj_with_mqa.weight", Weight((self.kv_rank + self.rotary_size, hidden))
        yield "kv_a_layernorm.weight", Weight((self.kv_rank,))
        yield "kv_b_proj.weight", Weight((self.heads * (self.nope_size + self.value_size), self.kv_rank), 0)
        yield "o_proj.weight", Weight((hidden, self.heads * self.value_size), 1)
        if self.q_rank and (indexer := self.own_indexer(layer)):
            yield "indexer.wq_b.weight", Weight((indexer.heads * indexer.head_size, self.q_rank))
            yield "indexer.wk.weight", Weight((indexer.head_size, hidden))
            yield "indexer.k_norm.weight", Weight((indexer.head_size,))
            yield "indexer.k_norm.bias", Weight((indexer.head_size,))
            yield "indexer.weights_proj.weight", Weight((indexer.heads, hidden))
            if indexer.pool:
                yield "indexer.index_kpool_compress_gate", Weight((indexer.head_size, hidden))
                yield (
                    "indexer.index_kpool_compress_ape",
                    Weight((indexer.pool, indexer.head_size), is_exact=True),
                )

    def build(self, loader: Loader, prefix: str, layer: int) -> nn.Module:
        return _LatentAttention(loader, self, prefix, layer)

    def head_sizes(self) -> Iterator[tuple[int, int]]:
        yield self.key_size, self.value_size

    def own_indexer(self, layer: int) -> Indexer | None:
        return self.indexer if self.indexer and self.indexer.source_layers[layer] == layer else None

    def reads(self, layer: int) -> int:
        return self.indexer.source_layers[layer] if self.indexer else layer

    def divided(self) -> dict[str, int]:
        return {"attention heads": self.heads}

    def cache(self, layer: int, tp: int, longest: int) -> Iterator[tuple[str, CacheLayout]]:
        """All heads attend over the latent and the rotated key, so every tensor rank holds both whole."""
        yield "keys", CacheLayout(1, self.kv_rank + self.rotary_size, self.kv_rank)
        if (indexer := self.own_indexer(layer)) and longest > indexer.topk:
            yield "index", Pooling(indexer.pool or 1).layout(indexer.head_size)
            if indexer.pool:
                yield Pooling(indexer.pool).cache("index", indexer.head_size)

    def keys_chosen(self) -> int:
        return self.indexer.topk if self.indexer else 0

    def sampling_bytes(self, longest: int) -> int:
        """Absorbed queries, their copy and the results, in bf16. The chosen keys' places and slots."""
        return 2 * self.heads * (3 * self.kv_rank + 2 * self.key_size) + 16 * min(self.keys_chosen(), longest)

    def scoring_bytes(self, longest: int) -> int:
        return 32 * longest if self.indexer and longest > self.indexer.topk else 0

    def memory(self, load: Load, prefix: str, layer: int) -> Cost:
        tokens, heads, topk = load.tokens, self.heads // load.tp, self.indexer.topk if self.indexer else None
        q, v = (tokens * heads * width * load.size for width in (self.key_size, self.value_size))
        fused = is_fused(load, self.key_size, self.value_size, topk)
        # Unless they are copied for the fused kernels, the values are a view, and hold on to all of it.
        kv = v if fused else v + v * self.nope_size // self.value_size
        kept = (load.own_tokens * (self.q_rank or 0) + tokens * self.kv_rank) * load.size + 2 * q + kv
        kept += load.linears([f"{prefix}.q_a_proj", f"{prefix}.kv_a_proj_with_mqa"], load.own_tokens)
        kept += sum(load.matrix(f"{prefix}.{x}_proj").lora(tokens, True) for x in ("q", "q_b", "kv_b", "o"))
        core, choice = (
            attending(load, heads, heads, self.key_size, self.value_size, topk, fused),
            self._choice(load, layer),
        )
        output = v + q + tokens * load.hidden + load.matrix(f"{prefix}.o_proj").copy
        return Cost(kept + core.kept, max(core.passing, q + choice.passing, output))

    def remembered(self, load: Load, layer: int) -> int:
        return self._choice(load, layer).kept

    def _choice(self, load: Load, layer: int) -> Cost:
        if not (indexer := self.own_indexer(layer)):
            return Cost()
        fused = is_fused(load, self.key_size, self.value_size, indexer.topk)
        return selecting(load, indexer.heads, indexer.head_size, indexer.topk, fused, indexer.pool or 1)


class _LatentAttention(nn.Module):
    def __init__(self, loader: Loader, shape: LatentAttention, prefix: str, layer: int) -> None:
        super().__init__()
        self.shape, self.layer = shape, layer
        self.mask = Mask(selected_by=shape.indexer.source_layers[layer] if shape.indexer else None)
        if shape.q_rank:
            self.q_a_proj = loader.projection(f"{prefix}.q_a_proj")
            self.q_norm = loader.norm(f"{prefix}.q_a_layernorm", shape.eps)
        self.q_b_proj = loader.projection(f"{prefix}.{'q_b_proj' if shape.q_rank else 'q_proj'}")
        self.kv_a_proj = loader.projection(f"{prefix}.kv_a_proj_with_mqa")
        self.kv_norm = loader.norm(f"{prefix}.kv_a_layernorm", shape.eps)
        self.kv_b_proj = loader.projection(f"{prefix}.kv_b_proj")
        self.o_proj = loader.projection(f"{prefix}.o_proj")
        indexer = shape.own_indexer(layer)
        self.indexer = _Indexer(loader, indexer, f"{prefix}.indexer", layer) if indexer else None

    def forward(self, x_SD: Tensor, context: Context) -> Tensor:
        """The latents are far narrower than the hidden state, so they are what the ranks exchange."""
        shape, ops = self.shape, context.ops
        angles = context.angles(shape.rotary) if shape.rotary_size else None

        def rotated(x_THK: Tensor, start: int = 0) -> Tensor:
            return (
                x_THK
                if angles is None
                else ops.rope([x_THK], angles, shape.rotary.interleaved, start=start)[0]
            )

        def queries() -> tuple[Tensor, Tensor]:
            latent_TQ = context.gather(self.q_norm(ops.linear(self.q_a_proj, x_SD)) if shape.q_rank else x_SD)
            q_THK = ops.linear(self.q_b_proj, latent_TQ).view(len(latent_TQ), -1, shape.key_size)
            return latent_TQ, rotated(q_THK, shape.nope_size)

        def keys() -> tuple[Tensor, Tensor]:
            both_TX = context.gather(ops.linear(self.kv_a_proj, x_SD))
            latent_TC, k_TR = both_TX.split_with_sizes((shape.kv_rank, shape.rotary_size), -1)
            return self.kv_norm(latent_TC), rotated(k_TR.unsqueeze(1))

        (q_latent_TQ, q_THK), (latent_TC, k_T1R) = together(queries, keys)
        if self.indexer and context.selects(self.layer, self.indexer.shape.topk):
            self.indexer(x_SD, q_latent_TQ, angles, context)
        out_THV = context.attend_latent(
            self.layer, q_THK, latent_TC, k_T1R, self.kv_b_proj, shape.scale, self.mask
        )
        return context.scatter(ops.linear(self.o_proj, out_THV.flatten(1)))


class _Indexer(nn.Module):
    def __init__(self, loader: Loader, shape: Indexer, prefix: str, layer: int) -> None:
        super().__init__()
        self.shape, self.layer = shape, layer
        self.wq_b, self.wk, self.weights_proj = (
            loader.projection(f"{prefix}.{name}") for name in ("wq_b", "wk", "weights_proj")
        )
        self.norm = [loader.parameter(f"{prefix}.k_norm.{name}") for name in ("weight", "bias")]
        if shape.pool:
            self.gate_ID = loader.parameter(f"{prefix}.index_kpool_compress_gate")
            self.bias_SI = loader.parameter(f"{prefix}.index_kpool_compress_ape")

    @torch.no_grad()
    def forward(self, x_SD: Tensor, q_latent_TQ: Tensor, angles: Tensor | None, context: Context) -> None:
        """The scores' constants are left out, since they change no choice."""
        ops, size, (weight, bias) = context.ops, self.shape.head_size, self.norm
        k_TI = context.gather(
            functional.layer_norm(ops.linear(self.wk, x_SD), (size,), weight, bias, LATENT_EPSILON)
        )
        q_THI = ops.linear(self.wq_b, q_latent_TQ).view(len(k_TI), -1, size)
        if angles is not None:
            q_THI, k_T1I = ops.rope((q_THI, k_TI.unsqueeze(1)), angles, self.shape.interleaved)
            k_TI = k_T1I.squeeze(1)
        if pool := self.shape.pool:
            gates_TI = context.gather(functional.linear(x_SD, self.gate_ID))
            k_TI = context.pool(self.layer, "index", Pooling(pool), k_TI, gates_TI, self.bias_SI)
        weights_TH = context.gather(ops.linear(self.weights_proj, x_SD))
        context.select(self.layer, q_THI, k_TI, weights_TH, self.shape.topk, pool or 1)
