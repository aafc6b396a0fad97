"""Grouped-query attention, with the options that families add to it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor, nn

from nibble.model.contexts.interface import Context
from nibble.model.loading.loader import Loader
from nibble.model.part import Mixer, Weight
from nibble.ops.add_norm.reference import Norm
from nibble.ops.attend.mask import Mask
from nibble.ops.attend.memory import attending, draining, is_fused
from nibble.ops.attend.sizes import CacheLayout
from nibble.ops.cost import Cost, Load
from nibble.ops.linear.projection import stack
from nibble.ops.rope.rotary import Rotary

Biases = Literal["", "qkv", "qkvo"]


@dataclass(frozen=True)
class GroupedQueryAttention(Mixer):
    """Each head of keys and values serves `heads / kv_heads` neighbouring heads of queries."""

    heads: int
    kv_heads: int
    key_size: int
    rotary: Rotary | None
    """It rotates the first `rotary.size` dimensions of a head."""
    scale: float
    norms: bool
    """Whether queries and keys pass through an RMS norm."""
    norms_span_heads: bool = False
    """Whether that norm is over all heads of a token together, and not over each."""
    centred_norms: bool = False
    biases: Biases = ""
    """The projections that have one."""
    gated: bool = False
    """Whether `q_proj` gives, after each head's query, a gate whose sigmoid scales that head's result."""
    window: int | None = None
    """How many of the latest tokens a query sees, itself included."""
    sinks: bool = False
    """Whether each head has one; see `ops.attend.sinks`."""

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} key-value heads evenly")
        if self.rotary and not 0 < self.rotary.size <= self.key_size:
            raise ValueError(f"{self.rotary.size} of a head's {self.key_size} dimensions cannot rotate")
        if self.window == 0:
            raise ValueError("its sliding window is empty")

    def weights(self, layer: int, hidden: int) -> Iterator[tuple[str, Weight]]:
        queries, keys = self.heads * self.key_size, self.kv_heads * self.key_size
        heights = {"q": queries * (1 + self.gated), "k": keys, "v": keys}
        for letter, rows in heights.items():
            yield f"{letter}_proj.weight", Weight((rows, hidden), 0)
        yield "o_proj.weight", Weight((hidden, queries), 1)
        for letter in self.biases:
            yield f"{letter}_proj.bias", Weight((hidden,)) if letter == "o" else Weight((heights[letter],), 0)
        for name, rows in (("q_norm.weight", queries), ("k_norm.weight", keys)) if self.norms else ():
            shape = Weight((rows,), 0) if self.norms_span_heads else Weight((self.key_size,))
            yield name, replace(shape, is_centred=self.centred_norms)
        if self.sinks:
            yield "sinks", Weight((self.heads,), 0, is_exact=True)

    def build(self, loader: Loader, prefix: str, layer: int) -> nn.Module:
        return _Attention(loader, self, prefix, layer)

    def head_sizes(self) -> Iterator[tuple[int, int]]:
        yield self.key_size, self.key_size

    def divided(self) -> dict[str, int]:
        return {"attention heads": self.heads, "key-value heads": self.kv_heads}

    def cache(self, layer: int, tp: int, longest: int) -> Iterator[tuple[str, CacheLayout]]:
        heads = self.kv_heads // tp
        yield "keys", CacheLayout(heads, self.key_size, self.key_size, heads * self.key_size)

    def windows(self) -> Iterator[tuple[str, int]]:
        if self.window:
            yield "keys", self.window

    def memory(self, load: Load, prefix: str, layer: int) -> Cost:
        tokens, heads, kv_heads, size = (
            load.tokens,
            self.heads // load.tp,
            self.kv_heads // load.tp,
            self.key_size,
        )
        (q, k), out = (
            (tokens * n * size * load.size for n in (heads, kv_heads)),
            load.matrix(f"{prefix}.o_proj"),
        )
        kept = (q + k) * (1 + self.norms) + k + load.linears([f"{prefix}.{x}_proj" for x in "qkv"], tokens)
        kept += 3 * q * self.gated  # The gates beside the queries, their sigmoids, and what those scale.
        core = attending(load, heads, kv_heads, size, size, self.window, is_fused(load, size, size))
        kept += self.sinks and draining(load, heads, kv_heads, size, is_fused(load, size, size))
        output = 2 * q + tokens * load.hidden + out.copy
        return Cost(kept + core.kept + out.lora(tokens, with_input=True), max(core.passing, output))


class _Attention(nn.Module):
    def __init__(self, loader: Loader, shape: GroupedQueryAttention, prefix: str, layer: int) -> None:
        super().__init__()
        self.shape, self.layer, self.mask, self.ranks = shape, layer, Mask(shape.window), loader.ranks
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            loader.projection(f"{prefix}.{letter}_proj") for letter in "qkvo"
        )
        stack((self.q_proj, self.k_proj, self.v_proj))
        self.biases = {letter: loader.parameter(f"{prefix}.{letter}_proj.bias") for letter in shape.biases}
        self.norms = [loader.norm(f"{prefix}.{letter}_norm") for letter in "qk" if shape.norms]
        self.sinks_H = loader.parameter(f"{prefix}.sinks") if shape.sinks else None

    def forward(self, x_SD: Tensor, context: Context) -> Tensor:
        shape, ops, norms, gates_THK = self.shape, context.ops, self.norms, None
        products = ops.linears((self.q_proj, self.k_proj, self.v_proj), context.gather(x_SD))
        q, k, v = (
            self._biased(letter, x_TX).view(len(x_TX), -1, shape.key_size)
            for letter, x_TX in zip("qkv", products, strict=True)
        )
        if shape.gated:
            q, gates_THK = q.unflatten(1, (-1, 2)).unbind(2)
        if norms and shape.norms_span_heads:
            q, k, norms = self._over_heads(q, norms[0]), self._over_heads(k, norms[1]), []
        weighing = shape.scale, self.mask, self.sinks_H
        if shape.rotary:
            out_THK = context.attend_rotated(self.layer, q, k, v, shape.rotary, norms, *weighing)
        else:
            q, k = (norms[0](q), norms[1](k)) if norms else (q, k)
            out_THK = context.attend(self.layer, q, k, v, *weighing)
        out_THK = out_THK if gates_THK is None else out_THK * gates_THK.sigmoid()
        return self._biased("o", context.scatter(ops.linear(self.o_proj, out_THK.flatten(1))))

    def _biased(self, letter: str, x_TX: Tensor) -> Tensor:
        return x_TX + self.biases[letter] if letter in self.biases else x_TX

    def _over_heads(self, x_THK: Tensor, norm: Norm) -> Tensor:
        """A tensor rank has only some of a token's heads."""
        if self.ranks.tp == 1:
            return norm(x_THK.flatten(1)).view_as(x_THK)
        x_TX = x_THK.flatten(1).float()
        mean_T1 = self.ranks.sum_for_each(x_TX.square().mean(1, keepdim=True)) / self.ranks.tp
        return (x_TX * (mean_T1 + norm.eps).rsqrt() * norm.gains).to(x_THK.dtype).view_as(x_THK)
