"""Reads this rank's part of each weight, as the modules ask for it, and gives it its LoRA."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from nibble.errors import Refusal
from nibble.model.architecture import EMBEDDING, HEAD, Architecture, Weight, expert_name
from nibble.model.parallel import Ranks, Shard
from nibble.model.projection import DenseLayer, Lora, Projection
from nibble.model.replica import Replica
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.nvfp4 import Packed, dequantize
from nibble.nvfp4.layers import packed_layer, resolve_backend
from nibble.system.seeds import derive_seed

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class Source(Protocol):
    """Weights by Hugging Face name. A `Checkpoint` is one."""

    def __contains__(self, name: str) -> bool: ...

    def shape(self, name: str) -> tuple[int, ...]: ...

    def read(self, name: str, rows: slice = ..., columns: slice = ...) -> Tensor | Packed: ...


@dataclass(frozen=True)
class Held:
    parameter: nn.Parameter
    shard: Shard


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
        _check_weights(source, architecture)
        self.source, self.architecture, self.settings = source, architecture, settings
        self.lora, self.seed = lora, seed
        self.factors = architecture.lora_factors(lora) if lora else {}
        self.ranks = Ranks.join(settings)
        self.replica = Replica(self.ranks)
        self.backend = resolve_backend(settings.backend, self.ranks.device)
        # Few CPUs multiply bf16 quickly, so there the activations are fp32.
        automatic = torch.bfloat16 if self.ranks.device.type == "cuda" else torch.float32
        self.dtype = DTYPES.get(settings.dtype, automatic)
        self.held: dict[str, Held] = {}
        """Every weight that is not packed, and every LoRA factor."""

    def parameter(self, name: str, dtype: torch.dtype | None = None) -> nn.Parameter:
        """A weight that is used as it is: a norm, a router, the embedding."""
        stored, dtype = self._read(name), dtype or self.dtype
        return self._hold(name, dequantize(stored, dtype) if isinstance(stored, Packed) else stored.to(dtype))

    def projection(self, module: str) -> Projection:
        stored = self._read(name := f"{module}.weight")
        base: nn.Module
        if isinstance(stored, Packed):
            base = packed_layer(stored, self.backend, self.settings.layouts)
        else:
            widens = stored.itemsize < self.dtype.itemsize  # Then it is widened at each use, and not kept so.
            base = DenseLayer(self._hold(name, stored if widens else stored.to(self.dtype)))
        return Projection(base, self._lora(module), torch.Size(stored.shape).numel())

    def _read(self, name: str) -> Tensor | Packed:
        weight = self.architecture.weights[name]
        index, device = self.ranks.shard(weight).index, self.ranks.device
        if not weight.experts:
            return self.source.read(name, *index).to(device)
        numbers = range(index[0].start, index[0].stop)
        parts: list[Any] = [self.source.read(expert_name(name, e), *index[1:]).to(device) for e in numbers]
        if len({type(part) for part in parts}) > 1:
            raise Refusal(f"only some experts of {name} are packed; pack all of a layer's experts or none")
        return Packed.stack(parts) if isinstance(parts[0], Packed) else torch.stack(parts)

    def _hold(self, name: str, value: Tensor, weight: Weight | None = None) -> nn.Parameter:
        parameter = nn.Parameter(value.to(self.ranks.device), requires_grad=weight is not None)
        self.held[name] = Held(parameter, self.ranks.shard(weight or self.architecture.weights[name]))
        return parameter

    def _lora(self, module: str) -> Lora | None:
        if self.lora is None or module not in self.factors:
            return None
        a, b = self.factors[module]
        return Lora(
            self._hold(f"{module}.lora_A", self._random_factor(module, a), a),
            self._hold(
                f"{module}.lora_B", torch.zeros(self.ranks.shard(b).shape, device=self.ranks.device), b
            ),
            self.lora.alpha / self.lora.rank,
            DTYPES[self.lora.dtype],
        )

    def _random_factor(self, module: str, factor: Weight) -> Tensor:
        """Drawn whole, on the CPU, and then cut: every device and layout starts from the same values."""
        index, bound = self.ranks.shard(factor).index, factor.shape[1] ** -0.5

        def draw(expert: int) -> Tensor:
            generator = torch.Generator().manual_seed(derive_seed(self.seed, module, expert))
            return torch.empty(factor.shape).uniform_(-bound, bound, generator=generator)[index[-2:]]

        if not factor.experts:
            return draw(0).clone()
        return torch.stack([draw(expert) for expert in range(index[0].start, index[0].stop)])


def _check_weights(source: Source, architecture: Architecture) -> None:
    for entry, weight in architecture.weights.items():
        for name in [expert_name(entry, e) for e in range(weight.experts)] or [entry]:
            if name not in source:
                raise Refusal(f"the checkpoint lacks {name}, which its config.json calls for")
            if (shape := tuple(source.shape(name))) != weight.shape:
                raise Refusal(f"{name} has shape {shape}, and config.json calls for {weight.shape}")
    if architecture.tied_head and HEAD in source:  # Some releases store a copy. A trained head would be lost.
        head, embedding = (source.read(name, slice(0, 1)) for name in (HEAD, EMBEDDING))
        if (
            isinstance(head, Tensor)
            and isinstance(embedding, Tensor)
            and not head.bfloat16().equal(embedding.bfloat16())
        ):
            raise Refusal(f"config.json has tie_word_embeddings=True, but {HEAD} differs from the embedding")
