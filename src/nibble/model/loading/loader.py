"""Reads this rank's part of each weight, as the modules ask for it, and gives it its LoRA."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from nibble.checkpoint import Checkpoint
from nibble.checkpoint.names import EMBED_TOKENS, LM_HEAD, layer_of
from nibble.errors import Refusal
from nibble.model.architecture import EMBEDDING, Architecture, expert_name
from nibble.model.loading.offload import Offload
from nibble.model.loading.offloaded_lora import OffloadedLora
from nibble.model.loading.source import Source, check_weights
from nibble.model.parallel.ranks import Ranks, Shard
from nibble.model.parallel.replica import Replica
from nibble.model.parallel.stages import stages
from nibble.model.part import Weight
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.nvfp4 import Packed, dequantize
from nibble.nvfp4.layers import packed_layer, resolve_backend
from nibble.ops.add_norm.reference import Norm
from nibble.ops.linear.dropout import Dropout
from nibble.ops.linear.projection import DenseLayer, Lora, Projection
from nibble.ops.linear.table import Table
from nibble.system.pinned import pinned_zeros
from nibble.system.seeds import derive_seed

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


@dataclass(frozen=True)
class Held:
    parameter: nn.Parameter
    shard: Shard
    is_offloaded: bool = False
    """Then it is a LoRA factor in host memory."""


class Loader:
    def __init__(
        self,
        source: Source,
        architecture: Architecture,
        settings: ModelSettings,
        lora: LoraSettings | None,
        seed: int,
    ) -> None:
        architecture.check_layout(settings.parallel)
        self.stages = stages(architecture, settings.parallel.pp)
        check_weights(source, architecture)
        self.source, self.architecture, self.settings = source, architecture, settings
        self.lora, self.seed = lora, seed
        self.factors = architecture.lora_factors(lora) if lora else {}
        self.dropout = Dropout(lora.dropout, seed) if lora and lora.dropout else None
        self.ranks = Ranks.join(settings, architecture.experts.count if architecture.experts else 1)
        self.replica = Replica(self.ranks)
        self.backend = resolve_backend(settings.backend, self.ranks.device)
        # Few CPUs multiply bf16 quickly, so there the activations are fp32.
        automatic = torch.bfloat16 if self.ranks.device.type == "cuda" else torch.float32
        self.dtype = DTYPES.get(settings.dtype, automatic)
        own = self.stages[self.ranks.groups.pp.rank()].layers
        offloaded = [layer for layer in settings.offloaded(architecture.sparse_layers) if layer in own]
        self.offload = Offload(offloaded, self.ranks.device) if offloaded else None
        self.held: dict[str, Held] = {}
        """Every weight that is not packed, and every LoRA factor."""
        self.projections: dict[str, Projection] = {}

    def parameter(self, name: str) -> nn.Parameter:
        """A weight that is used as it is: a norm, a router, the embedding."""
        stored, dtype = (
            self._read(name),
            torch.float32 if self.architecture.weights[name].is_exact else self.dtype,
        )
        return self._hold(name, dequantize(stored, dtype) if isinstance(stored, Packed) else stored.to(dtype))

    def norm(self, module: str, eps: float | None = None) -> Norm:
        is_centred = self.architecture.weights[name := f"{module}.weight"].is_centred
        return Norm.of(
            self.parameter(name), self.architecture.norm_epsilon if eps is None else eps, is_centred
        )

    def projection(self, module: str) -> Projection:
        stored = self._read(name := f"{module}.weight")
        base: nn.Module
        if isinstance(stored, Packed):
            base = packed_layer(stored, self.backend, self.settings.layouts)
        else:
            widens = stored.itemsize < self.dtype.itemsize  # Then it is widened at each use, and not kept so.
            base = DenseLayer(self._hold(name, stored if widens else stored.to(self.dtype)))
        if self.offload and len(stored.shape) == 3 and (layer := layer_of(name)) in self.offload.host:
            self.offload.adopt(layer, module.rpartition(".")[2], base)
        self.projections[module] = Projection(base, self._lora(module), torch.Size(stored.shape).numel())
        return self.projections[module]

    def table(self, module: str) -> Table:
        table = Table(DenseLayer(self.parameter(f"{module}.weight")), self._lora(module))
        self.projections[module] = table
        return table

    def head(self) -> Projection:
        if not self.architecture.tied_head:
            return self.projection(LM_HEAD)
        weight = self.held[EMBEDDING].parameter if EMBEDDING in self.held else self.parameter(EMBEDDING)
        self.projections[LM_HEAD] = Projection(DenseLayer(weight), self._lora(LM_HEAD), weight.numel())
        return self.projections[LM_HEAD]

    def hold_other_stages(self) -> None:
        """An empty part of each of their factors, so that all ranks save and load by one list of names."""
        for module, pair in self.factors.items() if self.ranks.pp > 1 else ():
            for name, factor in zip((f"{module}.lora_A", f"{module}.lora_B"), pair, strict=True):
                shard = self.ranks.shard(factor).emptied()
                absent = Held(nn.Parameter(torch.zeros(shard.shape, device=self.ranks.device)), shard)
                self.held[name] = self.held.pop(name, absent)

    def hold_all_norms(self) -> None:
        """They are the base's fingerprint."""
        for name in self.architecture.weights:
            if name.endswith("norm.weight") and name not in self.held:
                self.parameter(name)

    def _read(self, name: str) -> Tensor | Packed:
        weight = self.architecture.weights[name]
        pieces, device = self.ranks.shard(weight).pieces, self.ranks.device
        if not weight.experts:
            if len(pieces) == 1 and (one := self._in_bulk([name], pieces[0][:2])) is not None:
                return _alone(one)
            return _joined([self.source.read(name, *piece[:2]) for piece in pieces]).to(device)
        [index] = pieces
        names = [expert_name(name, expert) for expert in range(index[0].start, index[0].stop)]
        if (stack := self._in_bulk(names, index[1:])) is not None:
            return stack
        parts: list[Any] = [self.source.read(each, *index[1:]).to(device) for each in names]
        if len({type(part) for part in parts}) > 1:
            raise Refusal(f"only some experts of {name} are quantized; a layer needs all or none")
        return Packed.stack(parts) if isinstance(parts[0], Packed) else torch.stack(parts)

    def _in_bulk(self, names: list[str], index: tuple[slice, ...]) -> Tensor | Packed | None:
        source = self.source
        return source.read_onto(self.ranks.device, names, *index) if isinstance(source, Checkpoint) else None

    def _hold(self, name: str, value: Tensor) -> nn.Parameter:
        parameter = nn.Parameter(value.to(self.ranks.device), requires_grad=False)
        self.held[name] = Held(parameter, self.ranks.shard(self.architecture.weights[name]))
        return parameter

    def _lora(self, module: str) -> Lora | None:
        if self.lora is None or module not in self.factors:
            return None
        (a, b), layer = self.factors[module], layer_of(module)
        offload = self.offload if self.offload and self.settings.offload_lora else None
        away = [
            s
            for s, x in zip("ab", (a, b), strict=True)
            if offload and layer in offload.host and x.experts > 1
        ]
        zeros = torch.zeros(self.ranks.shard(b).shape, device=self.ranks.device)
        lora = Lora(
            self._factor(f"{module}.lora_A", self._random_factor(module, a), a, "a" in away),
            self._factor(f"{module}.lora_B", zeros, b, "b" in away),
            self.lora.plain_alpha / self.lora.rank,
            DTYPES[self.lora.dtype],
            partial(self.dropout, module) if self.dropout else None,
        )
        if not (away and offload and layer is not None):
            return lora
        return OffloadedLora(lora, away, offload, layer, module.rpartition(".")[2])

    def _factor(self, name: str, value: Tensor, weight: Weight, is_offloaded: bool) -> nn.Parameter:
        device = self.ranks.device
        value = (
            pinned_zeros(value.shape, value.dtype, device).copy_(value) if is_offloaded else value.to(device)
        )
        self.held[name] = Held(parameter := nn.Parameter(value), self.ranks.shard(weight), is_offloaded)
        return parameter

    def _random_factor(self, module: str, factor: Weight) -> Tensor:
        """Drawn whole, on the CPU, and then cut: every device and layout starts from the same values."""
        inputs = 1 if module == EMBED_TOKENS else factor.shape[1]  # A token meets one column alone.
        index, bound = self.ranks.shard(factor).index, inputs**-0.5

        def draw(expert: int) -> Tensor:
            generator = torch.Generator().manual_seed(derive_seed(self.seed, module, expert))
            return torch.empty(factor.shape).uniform_(-bound, bound, generator=generator)[index[-2:]]

        if not factor.experts:
            return draw(0).clone()
        return torch.stack([draw(expert) for expert in range(index[0].start, index[0].stop)])


def _alone(stack: Tensor | Packed) -> Tensor | Packed:
    """The one matrix of a stack."""
    if isinstance(stack, Tensor):
        return stack[0].detach()
    return Packed(stack.codes[0], stack.block_scales[0], stack.tensor_scale[0])


def _joined(parts: list[Any]) -> Tensor | Packed:
    """Rows of one stored tensor."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], Tensor):
        return torch.cat(parts)
    codes, scales = torch.cat([p.codes for p in parts]), torch.cat([p.block_scales for p in parts])
    return Packed(codes, scales, parts[0].tensor_scale)
