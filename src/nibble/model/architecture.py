"""A model's shape, free of its family's spelling, and the table of weights that follows from it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from nibble.errors import Refusal
from nibble.model.settings import LoraSettings, ParallelSettings

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Weight:
    shape: tuple[int, ...]
    """Of one expert, where `experts` is set."""
    split: Literal[0, 1] | None = None
    """The axis that tensor parallelism divides. None is a copy on every rank."""
    experts: int = 0


@dataclass(frozen=True)
class Indexer:
    """Chooses the `topk` keys that each query of sparse attention may see."""

    heads: int
    head_size: int
    topk: int
    source_layers: tuple[int, ...]
    """For each layer, the layer whose choice it uses."""


@dataclass(frozen=True)
class LatentAttention:
    heads: int
    q_rank: int
    kv_rank: int
    plain_size: int
    rotary_size: int
    value_size: int
    rotary_base: float
    indexer: Indexer

    @property
    def key_size(self) -> int:
        return self.plain_size + self.rotary_size

    def weights(self, layer: int, hidden: int) -> Iterator[tuple[str, Weight]]:
        yield "q_a_proj.weight", Weight((self.q_rank, hidden))
        yield "q_a_layernorm.weight", Weight((self.q_rank,))
        yield "q_b_proj.weight", Weight((self.heads * self.key_size, self.q_rank), 0)
        yield "kv_a_proj_with_mqa.weight", Weight((self.kv_rank + self.rotary_size, hidden))
        yield "kv_a_layernorm.weight", Weight((self.kv_rank,))
        yield "kv_b_proj.weight", Weight((self.heads * (self.plain_size + self.value_size), self.kv_rank), 0)
        yield "o_proj.weight", Weight((hidden, self.heads * self.value_size), 1)
        if (indexer := self.indexer).source_layers[layer] == layer:
            yield "indexer.wq_b.weight", Weight((indexer.heads * indexer.head_size, self.q_rank))
            yield "indexer.wk.weight", Weight((indexer.head_size, hidden))
            yield "indexer.k_norm.weight", Weight((indexer.head_size,))
            yield "indexer.k_norm.bias", Weight((indexer.head_size,))
            yield "indexer.weights_proj.weight", Weight((indexer.heads, hidden))


@dataclass(frozen=True)
class Experts:
    """Routed by sigmoid scores, with a bias that sways the choice but not the mixing weights."""

    count: int
    topk: int
    width: int
    shared_width: int
    scaling: float
    groups: int
    groups_chosen: int
    layers: frozenset[int]

    def weights(self, hidden: int) -> Iterator[tuple[str, Weight]]:
        yield "gate.weight", Weight((self.count, hidden))
        yield "gate.e_score_correction_bias", Weight((self.count,))
        yield from _within("experts", _mlp(hidden, self.width, self.count))
        if self.shared_width:
            yield from _within("shared_experts", _mlp(hidden, self.shared_width))


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden: int
    vocabulary: int
    mlp_width: int
    norm_epsilon: float
    tied_head: bool
    max_positions: int
    attention: LatentAttention
    experts: Experts | None

    def is_sparse(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    @cached_property
    def weights(self) -> Mapping[str, Weight]:
        """By Hugging Face name, except that a layer's routed experts share one entry, with no number."""
        table = {EMBEDDING: Weight((self.vocabulary, self.hidden), 0)}
        for layer in range(self.layers):
            table.update(_within(f"model.layers.{layer}", self._layer_weights(layer)))
        table["model.norm.weight"] = Weight((self.hidden,))
        if not self.tied_head:
            table[HEAD] = table[EMBEDDING]
        return table

    def _layer_weights(self, layer: int) -> Iterator[tuple[str, Weight]]:
        yield "input_layernorm.weight", Weight((self.hidden,))
        yield from _within("self_attn", self.attention.weights(layer, self.hidden))
        yield "post_attention_layernorm.weight", Weight((self.hidden,))
        if self.experts and self.is_sparse(layer):
            yield from _within("mlp", self.experts.weights(self.hidden))
        else:
            yield from _within("mlp", _mlp(self.hidden, self.mlp_width))

    def lora_factors(self, lora: LoraSettings) -> dict[str, tuple[Weight, Weight]]:
        """The factors A and B of each adapted module. Experts that share a factor hold it as one expert."""
        adaptable = {
            name.removesuffix(".weight"): weight
            for name, weight in self.weights.items()
            if "_proj" in name and ".indexer." not in name and len(weight.shape) == 2
        }
        kinds = {module.rpartition(".")[2] for module in adaptable}
        for target in lora.targets or ("",):
            if target not in kinds:
                raise Refusal(f"the LoRA target {target!r} matches nothing; choose from {sorted(kinds)}")
        factors = {}
        for module, weight in adaptable.items():
            if module.rpartition(".")[2] in lora.targets and not (weight.experts and lora.experts == "none"):
                rows, columns = weight.shape
                # The outer factor, on the hidden side, is the one that tensor parallelism leaves whole.
                outer = min(weight.experts, 1) if lora.experts == "shared-outer" else weight.experts
                factors[module] = (
                    Weight(
                        (lora.rank, columns), *((1, weight.experts) if weight.split == 1 else (None, outer))
                    ),
                    Weight((rows, lora.rank), *((0, weight.experts) if weight.split == 0 else (None, outer))),
                )
        return factors

    def check_layout(self, parallel: ParallelSettings) -> None:
        if self.attention.heads % parallel.tp:
            raise Refusal(f"tp={parallel.tp} does not divide the {self.attention.heads} attention heads")
        count = self.experts.count if self.experts else 1
        if count % parallel.ep or (not self.experts and parallel.etp > 1):
            raise Refusal(f"ep={parallel.ep}, etp={parallel.etp} cannot divide {count} experts")
        for name, weight in self.weights.items():
            setting, ways = ("etp", parallel.etp) if weight.experts else ("tp", parallel.tp)
            if weight.split is not None and weight.shape[weight.split] % ways:
                raise Refusal(f"{setting}={ways} does not divide {name}, of shape {weight.shape}")


def expert_name(name: str, expert: int) -> str:
    return name.replace(".experts.", f".experts.{expert}.")


def _mlp(hidden: int, width: int, experts: int = 0) -> Iterator[tuple[str, Weight]]:
    yield "gate_proj.weight", Weight((width, hidden), 0, experts)
    yield "up_proj.weight", Weight((width, hidden), 0, experts)
    yield "down_proj.weight", Weight((hidden, width), 1, experts)


def _within(prefix: str, weights: Iterator[tuple[str, Weight]]) -> Iterator[tuple[str, Weight]]:
    return ((f"{prefix}.{name}", weight) for name, weight in weights)
