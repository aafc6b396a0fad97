"""Kimi's delta attention (KDA): a gated delta net in which each channel of a key has its own decay."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nibble.model.contexts import tiles
from nibble.model.contexts.interface import Context
from nibble.model.loading.loader import Loader
from nibble.model.part import Mixer, Weight
from nibble.ops.cost import FP32, Cost, Load
from nibble.ops.recur.memory import TOKENS_A_KERNELS_CHUNK, recurring
from nibble.ops.recur.reference import TOKENS_A_CHUNK, TOKENS_BY_CHANNEL

WIDE, NARROW = ("q_proj", "k_proj", "v_proj"), ("f_a_proj", "g_a_proj", "b_proj")
"""The projections of the hidden state. Decays and output gates go through one head's size."""


@dataclass(frozen=True)
class KimiDeltaAttention(Mixer):
    can_tile = True

    heads: int
    size: int
    taps: int
    """How many tokens the convolution sees, the newest included."""
    steepest: float | None
    """The most by which a token lowers the logarithm of what the state holds, if there is a limit."""

    def __post_init__(self) -> None:
        if self.taps < 2:
            raise ValueError(f"its convolution has a width of {self.taps}")
        if self.steepest is not None and not self.steepest > 0:
            raise ValueError(f"its decay has a lower bound of {-self.steepest}, which is not below 0")

    def weights(self, layer: int, hidden: int) -> Iterator[tuple[str, Weight]]:
        channels = self.heads * self.size
        for letter in "qkv":
            yield f"{letter}_proj.weight", Weight((channels, hidden), 0)
            yield f"{letter}_conv1d.weight", Weight((channels, 1, self.taps), 0, is_exact=True)
        for letter in "fg":
            yield f"{letter}_a_proj.weight", Weight((self.size, hidden))
            yield f"{letter}_b_proj.weight", Weight((channels, self.size), 0)
        yield "b_proj.weight", Weight((self.heads, hidden), 0)
        yield "A_log", Weight((self.heads,), 0, is_exact=True)
        yield "dt_bias", Weight((channels,), 0, is_exact=True)
        yield "o_norm.weight", Weight((self.size,))
        yield "o_proj.weight", Weight((hidden, channels), 1)

    def build(self, loader: Loader, prefix: str, layer: int) -> nn.Module:
        return _KimiDelta(loader, self, prefix, layer)

    def divided(self) -> dict[str, int]:
        return {"heads of a delta net": self.heads}

    def state(self, tp: int) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield "tail", (self.taps - 1, 3 * self.heads * self.size // tp)
        yield "matrix", (self.heads // tp, self.size, self.size)

    def sampling_bytes(self, longest: int) -> int:
        return 9 * FP32 * self.heads * self.size

    def memory(self, load: Load, prefix: str, layer: int) -> Cost:
        tokens, heads, out = load.tokens, self.heads // load.tp, load.matrix(f"{prefix}.o_proj")
        v, decays = (tokens * heads * self.size * size for size in (load.size, FP32))
        # Before and after the activations of the convolution and of the decays; the norm, and its gates.
        kept = 6 * v + 2 * decays + (3 if "add_norm" in load.slow else 2) * v + 2 * tokens * heads * FP32
        kept += load.linears([f"{prefix}.{name}" for name in (*WIDE, *NARROW)], tokens)
        kept += sum(load.matrix(f"{prefix}.{x}_proj").lora(tokens, True) for x in ("f_b", "g_b", "o"))
        rule, pairs = recurring(load, heads, self.size, self.size, 3 * v + decays), 2 * decays
        if "recur" in load.slow:
            pairs = (
                4 * FP32 * min(TOKENS_A_CHUNK[load.device], tokens) * TOKENS_BY_CHANNEL * heads * self.size
            )
        else:  # flash-linear-attention keeps a triangle for each chunk.
            kept += tokens * heads * TOKENS_A_KERNELS_CHUNK * load.size
        return Cost(kept + rule.kept, max(rule.passing + pairs, v + tokens * load.hidden + out.copy))


class _KimiDelta(nn.Module):
    def __init__(self, loader: Loader, shape: KimiDeltaAttention, prefix: str, layer: int) -> None:
        super().__init__()
        self.shape, self.layer = shape, layer
        self.wide: Any = nn.ModuleList(loader.projection(f"{prefix}.{name}") for name in WIDE)
        self.narrow: Any = nn.ModuleList(loader.projection(f"{prefix}.{name}") for name in NARROW)
        self.f_b_proj, self.g_b_proj, self.o_proj = (
            loader.projection(f"{prefix}.{name}_proj") for name in ("f_b", "g_b", "o")
        )
        self.taps_CW = torch.cat([loader.parameter(f"{prefix}.{x}_conv1d.weight") for x in "qkv"]).squeeze(1)
        self.speed_H1 = loader.parameter(f"{prefix}.A_log").exp().unsqueeze(1)
        self.step_bias_C = loader.parameter(f"{prefix}.dt_bias")
        self.norm = loader.norm(f"{prefix}.o_norm")

    def forward(self, x_SD: Tensor, context: Context) -> Tensor:
        if context.tile:
            return tiles.recurrent(self, x_SD, context)
        shape, ops, x_TD = self.shape, context.ops, context.gather(x_SD)
        x_TC = context.convolve(self.layer, torch.cat(ops.linears(self.wide, x_TD), 1), self.taps_CW)
        q, k, v = functional.silu(x_TC).unflatten(1, (3, -1, shape.size)).unbind(1)
        step_TK, gates_TK, rate_TH = ops.linears(self.narrow, x_TD)
        step_THK = (ops.linear(self.f_b_proj, step_TK) + self.step_bias_C).unflatten(1, (-1, shape.size))
        if shape.steepest is None:
            decay_THK = -self.speed_H1 * functional.softplus(step_THK)
        else:
            decay_THK = -shape.steepest * (self.speed_H1 * step_THK).sigmoid()
        out_THV = context.recur(self.layer, q, k, v, decay_THK, rate_TH.sigmoid())
        out_TX = ops.gated_norm(out_THV, ops.linear(self.g_b_proj, gates_TK), self.norm, True)
        return context.scatter(ops.linear(self.o_proj, out_TX))
