"""A model's shape, free of its family's spelling, and the table of weights that follows from it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from nibble.errors import Refusal
from nibble.model.rotary import Rotary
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


class CacheLayout(NamedTuple):
    """What a token leaves in one store of the cache: the keys of its heads, and their values."""

    heads: int
    key_size: int
    value_size: int = 0
    values_at: int = 0
    """At 0, a value is the start of its key, and takes no room."""

    @property
    def width(self) -> int:
        return max(self.heads * self.key_size, self.values_at + self.heads * self.value_size)


@dataclass(frozen=True)
class Indexer:
    """Chooses the `topk` keys that each query of sparse attention may see."""

    heads: int
    head_size: int
    topk: int
    source_layers: tuple[int, ...]
    """For each layer, the layer whose choice it uses."""


@dataclass(frozen=True)
class GroupedQueryAttention:
    """Each head of keys and values serves `heads / kv_heads` neighbouring heads of queries."""

    heads: int
    kv_heads: int
    key_size: int
    rotary: Rotary
    scale: float
    norms: bool
    """Whether each head's query and key pass through an RMS norm."""
    indexer: None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} key-value heads evenly")

    @property
    def value_size(self) -> int:
        return self.key_size

    def weights(self, layer: int, hidden: int) -> Iterator[tuple[str, Weight]]:
        yield "q_proj.weight", Weight((self.heads * self.key_size, hidden), 0)
        yield "k_proj.weight", Weight((self.kv_heads * self.key_size, hidden), 0)
        yield "v_proj.weight", Weight((self.kv_heads * self.value_size, hidden), 0)
        yield "o_proj.weight", Weight((hidden, self.heads * self.value_size), 1)
        if self.norms:
            yield "q_norm.weight", Weight((self.key_size,))
            yield "k_norm.weight", Weight((self.key_size,))

    def cache(self, layer: int, tp: int, longest: int) -> Iterator[tuple[str, CacheLayout]]:
        heads = self.kv_heads // tp
        yield "keys", CacheLayout(heads, self.key_size, self.value_size, heads * self.key_size)


@dataclass(frozen=True)
class LatentAttention:
    heads: int
    q_rank: int | None
    """With None, one matrix makes the queries."""
    kv_rank: int
    plain_size: int
    value_size: int
    rotary: Rotary
    scale: float
    indexer: Indexer | None

    def __post_init__(self) -> None:
        if self.indexer and not self.q_rank:
            raise ValueError("its indexer needs a latent query")

    @property
    def kv_heads(self) -> int:
        return self.heads

    @property
    def rotary_size(self) -> int:
        return self.rotary.size

    @property
    def key_size(self) -> int:
        return self.plain_size + self.rotary_size

    def weights(self, layer: int, hidden: int) -> Iterator[tuple[str, Weight]]:
        if self.q_rank:
            yield "q_a_proj.weight", Weight((self.q_rank, hidden))
            yield "q_a_layernorm.weight", Weight((self.q_rank,))
            yield "q_b_proj.weight", Weight((self.heads * self.key_size, self.q_rank), 0)
        else:
            yield "q_proj.weight", Weight((self.heads * self.key_size, hidden), 0)
        yield "kv_a_proj_with_mqa.weight", Weight((self.kv_rank + self.rotary_size, hidden))
        yield "kv_a_layernorm.weight", Weight((self.kv_rank,))
        yield "kv_b_proj.weight", Weight((self.heads * (self.plain_size + self.value_size), self.kv_rank), 0)
        yield "o_proj.weight", Weight((hidden, self.heads * self.value_size), 1)
        if self.q_rank and (indexer := self.indexer) and indexer.source_layers[layer] == layer:
            yield "indexer.wq_b.weight", Weight((indexer.heads * indexer.head_size, self.q_rank))
            yield "indexer.wk.weight", Weight((indexer.head_size, hidden))
            yield "indexer.k_norm.weight", Weight((indexer.head_size,))
            yield "indexer.k_norm.bias", Weight((indexer.head_size,))
            yield "indexer.weights_proj.weight", Weight((indexer.heads, hidden))

    def cache(self, layer: int, tp: int, longest: int) -> Iterator[tuple[str, CacheLayout]]:
        """All heads attend over the latent and the rotated key, so every tensor rank holds both whole."""
        yield "keys", CacheLayout(1, self.kv_rank + self.rotary_size, self.kv_rank)
        if (indexer := self.indexer) and indexer.source_layers[layer] == layer and longest > indexer.topk:
            yield "index", CacheLayout(1, indexer.head_size)


@dataclass(frozen=True)
class Experts:
    count: int
    topk: int
    width: int
    layers: frozenset[int]
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    """Sigmoid scores come with a bias that sways the choice but not the mixing weights."""
    normalized: bool = True
    """Whether a token's mixing weights add up to 1, before `scaling`."""
    scaling: float = 1.0
    groups: int = 1
    groups_chosen: int = 1
    """A token chooses within this many groups: those whose best two scores add up to most."""
    shared_width: int = 0
    module: str = "mlp"
    router: str = "gate"
    """What the checkpoint calls the mixture within a layer, and the router within that."""

    def __post_init__(self) -> None:
        if self.scoring == "softmax" and self.groups > 1:
            raise ValueError("only sigmoid scores can be limited to groups")
        if self.scoring == "sigmoid" and not self.normalized:
            raise ValueError("sigmoid scores are always normalized")
        size, rest = divmod(self.count, self.groups)
        if rest or size < min(self.groups, 2) or not 0 < self.topk <= size * self.groups_chosen <= self.count:
            within = f" in {self.groups_chosen} of {self.groups} groups" if self.groups > 1 else ""
            raise ValueError(f"a token cannot choose {self.topk} of {self.count} experts{within}")

    def weights(self, hidden: int) -> Iterator[tuple[str, Weight]]:
        yield f"{self.router}.weight", Weight((self.count, hidden))
        if self.scoring == "sigmoid":
            yield f"{self.router}.e_score_correction_bias", Weight((self.count,))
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
    attention: GroupedQueryAttention | LatentAttention
    experts: Experts | None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    """Multiplies what attention and the MLP add to the hidden state."""
    logit_scale: float = 1.0

    def is_sparse(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    def mlp_name(self, layer: int) -> str:
        return (
            f"model.layers.{layer}.{self.experts.module if self.experts and self.is_sparse(layer) else 'mlp'}"
        )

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
            yield from _within(self.experts.module, self.experts.weights(self.hidden))
        else:
            yield from _within("mlp", _mlp(self.hidden, self.mlp_width))

    def cache(self, tp: int, longest: int) -> dict[tuple[int, str], CacheLayout]:
        """One rank's stores, by layer and name, for sequences of up to `longest` tokens."""
        layers = range(self.layers)
        return {(n, name): layout for n in layers for name, layout in self.attention.cache(n, tp, longest)}

    def lora_factors(self, lora: LoraSettings) -> dict[str, tuple[Weight, Weight]]:
        """The factors A and B of each adapted module. Experts that share a factor hold it as one expert."""
        adaptable = {
            name.removesuffix(".weight"): weight
            for name, weight in self.weights.items()
            if "_proj" in name and ".indexer." not in name and len(weight.shape) == 2
            if not (weight.experts and lora.experts == "none")
        }
        kinds = {module.rpartition(".")[2] for module in adaptable}
        for target in lora.targets or ("",):
            if target not in kinds:
                raise Refusal(f"the LoRA target {target!r} matches nothing; choose from {sorted(kinds)}")
        factors = {}
        for module, weight in adaptable.items():
            if module.rpartition(".")[2] in lora.targets:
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
        if self.attention.kv_heads % parallel.tp:
            raise Refusal(f"tp={parallel.tp} does not divide the {self.attention.kv_heads} key-value heads")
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
