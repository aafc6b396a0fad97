"""The gated delta net: a short convolution, and then a matrix for each head that every token corrects."""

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
from nibble.ops.recur.memory import recurring


@dataclass(frozen=True)
class GatedDeltaNet(Mixer):
    """Each head of queries and keys serves `heads / key_heads` neighbouring heads of values."""

    module = "linear_attn"
    can_tile = True

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    taps: int
    """How many tokens the convolution sees, the newest included."""
    by_head: bool
    """Whether two projections, with their rows in the order of the key heads, stand for the four."""
    sigmoid_gate: bool = False
    """Whether the gate on its result is a sigmoid, and not SiLU."""

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise ValueError(f"{self.heads} value heads cannot share {self.key_heads} key heads evenly")
        if self.taps < 2:
            raise ValueError(f"its convolution has a width of {self.taps}")

    @property
    def sections(self) -> tuple[int, int, int]:
        """The channels of the convolution: queries, keys and values."""
        return self.key_heads * self.key_size, self.key_heads * self.key_size, self.heads * self.value_size

    @property
    def inputs(self) -> dict[str, int]:
        """The rows of each projection of the hidden state."""
        channels, values = sum(self.sections), self.sections[2]
        if self.by_head:
            return {"in_proj_qkvz": channels + values, "in_proj_ba": 2 * self.heads}
        return {
            "in_proj_qkv": channels,
            "in_proj_z": values,
            "in_proj_b": self.heads,
            "in_proj_a": self.heads,
        }

    def weights(self, layer: int, hidden: int) -> Iterator[tuple[str, Weight]]:
        for name, rows in self.inputs.items():
            sections = self.sections if name == "in_proj_qkv" else ()
            yield f"{name}.weight", Weight((rows, hidden), 0, sections=sections)
        yield (
            "conv1d.weight",
            Weight((sum(self.sections), 1, self.taps), 0, sections=self.sections, is_exact=True),
        )
        yield "A_log", Weight((self.heads,), 0, is_exact=True)
        yield "dt_bias", Weight((self.heads,), 0, is_exact=True)
        yield "norm.weight", Weight((self.value_size,))
        yield "out_proj.weight", Weight((hidden, self.sections[2]), 1)

    def build(self, loader: Loader, prefix: str, layer: int) -> nn.Module:
        return _DeltaNet(loader, self, prefix, layer)

    def divided(self) -> dict[str, int]:
        return {"key heads of a delta net": self.key_heads}

    def state(self, tp: int) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield "tail", (self.taps - 1, sum(self.sections) // tp)
        yield "matrix", (self.heads // tp, self.key_size, self.value_size)

    def sampling_bytes(self, longest: int) -> int:
        return 3 * FP32 * sum(self.sections)

    def memory(self, load: Load, prefix: str, layer: int) -> Cost:
        tokens, heads, out = load.tokens, self.heads // load.tp, load.matrix(f"{prefix}.out_proj")
        channels, v = (tokens * n // load.tp * load.size for n in (sum(self.sections), self.sections[2]))
        # Before and after the convolution's activation, and in plain torch the norm and its gate's too.
        kept = 2 * channels + (4 if "add_norm" in load.slow else 2) * v + 4 * tokens * heads * FP32
        kept += load.linears([f"{prefix}.{name}" for name in self.inputs], tokens) + out.lora(tokens, True)
        rule = recurring(load, heads, self.key_size, self.value_size, channels)
        return Cost(kept + rule.kept, max(rule.passing, v + tokens * load.hidden + out.copy))


class _DeltaNet(nn.Module):
    def __init__(self, loader: Loader, shape: GatedDeltaNet, prefix: str, layer: int) -> None:
        super().__init__()
        self.shape, self.layer, self.tp = shape, layer, loader.ranks.tp
        self.inputs: Any = nn.ModuleList(loader.projection(f"{prefix}.{name}") for name in shape.inputs)
        self.out_proj = loader.projection(f"{prefix}.out_proj")
        self.taps_C1W = loader.parameter(f"{prefix}.conv1d.weight")
        self.decay_H = -loader.parameter(f"{prefix}.A_log").exp()
        self.step_bias_H = loader.parameter(f"{prefix}.dt_bias")
        self.norm = loader.norm(f"{prefix}.norm")

    def forward(self, x_SD: Tensor, context: Context) -> Tensor:
        if context.tile:
            return tiles.recurrent(self, x_SD, context)
        shape, ops = self.shape, context.ops
        x_TC, gates_TX, rate_TH, step_TH = self._sorted(ops.linears(self.inputs, context.gather(x_SD)))
        x_TC = functional.silu(context.convolve(self.layer, x_TC, self.taps_C1W.squeeze(1)))
        q, k, v = x_TC.split([channels // self.tp for channels in shape.sections], 1)
        out_THV = context.recur(
            self.layer,
            q.unflatten(1, (-1, shape.key_size)),
            k.unflatten(1, (-1, shape.key_size)),
            v.unflatten(1, (-1, shape.value_size)),
            self.decay_H * functional.softplus(step_TH + self.step_bias_H),
            rate_TH.sigmoid(),
        )
        out_TX = ops.gated_norm(out_THV, gates_TX, self.norm, shape.sigmoid_gate)
        return context.scatter(ops.linear(self.out_proj, out_TX))

    def _sorted(self, projected: list[Tensor]) -> list[Tensor]:
        """The convolution's channels, the output's gates, the rates and the steps."""
        if not (shape := self.shape).by_head:
            return projected
        qkvz_TGX, ba_TGX = (x.unflatten(1, (shape.key_heads // self.tp, -1)) for x in projected)
        values = shape.heads // shape.key_heads * shape.value_size
        parts = *qkvz_TGX.split((shape.key_size, shape.key_size, values, values), 2), *ba_TGX.chunk(2, 2)
        q, k, v, *rest = (part.flatten(1) for part in parts)
        return [torch.cat((q, k, v), 1), *rest]
