"""A model's shape, free of its family's spelling, and the table of weights that follows from it."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import torch

from nibble.checkpoint.names import EMBED_TOKENS, LM_HEAD
from nibble.errors import Refusal
from nibble.model.part import Mixer, Part, Weight, within
from nibble.model.settings import ALL_LINEAR, ON_EXPERTS, LoraSettings, ModelSettings, ParallelSettings
from nibble.ops.attend.sizes import CacheLayout
from nibble.ops.choose import Needs
from nibble.ops.experts.reference import SWIGLU, Activation
from nibble.ops.route.reference import Routing

EMBEDDING = f"{EMBED_TOKENS}.weight"
HEAD = f"{LM_HEAD}.weight"


@dataclass(frozen=True)
class Experts(Routing):
    width: int
    layers: frozenset[int]
    shared_width: int = 0
    module: str = "mlp"
    router: str = "gate"
    """What the checkpoint calls the mixture within a layer, and the router within that."""
    bias: str | None = None
    """The name of the sigmoid scores' bias within the mixture, where the router does not hold it."""
    shared: str = "shared_experts"
    shared_gate: bool = False
    """Whether the sigmoid of a token's product with one more vector scales the shared expert."""
    by_token: frozenset[int] = frozenset()
    """The layers where a table gives the experts of each of `vocabulary` tokens. The router weighs them."""
    vocabulary: int = 0


class BlockKind(Protocol):
    """A subclass of `Block`."""

    def parts(self, architecture: "Architecture", layer: int) -> Mapping[str, Part]: ...

    def ends(self, architecture: "Architecture") -> tuple[Part, Part]: ...

    def __call__(self, loader: Any, layer: int) -> Any: ...


@dataclass(frozen=True)
class Architecture:
    layers: int
    hidden: int
    vocabulary: int
    mlp_width: int
    norm_epsilon: float
    tied_head: bool
    max_positions: int
    block: BlockKind
    attention: Mixer
    """The mixer of every layer, unless `mixers` says otherwise."""
    experts: Experts | None
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    """Multiplies what attention and the MLP add to the hidden state."""
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    """Unless it is 0, a tanh keeps the logits within it."""
    mixers: tuple[Mixer, ...] = ()
    """One for each layer, where they differ."""
    centred_norms: bool = False
    """Whether an RMS norm's gain is one more than its weight."""
    activation: Activation = SWIGLU
    copies: int = 1
    """Of the hidden state in the residual stream. With more than one, `Stream.x` is [S, copies, hidden]."""

    def mixer(self, layer: int) -> Mixer:
        return self.mixers[layer] if self.mixers else self.attention

    @property
    def sparse_layers(self) -> list[int]:
        return list(filter(self.is_sparse, range(self.layers)))

    def is_sparse(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    @cached_property
    def parts(self) -> list[Mapping[str, Part]]:
        """Each layer's, in the order in which they run, by their names within it."""
        return [self.block.parts(self, layer) for layer in range(self.layers)]

    def each_part(self) -> Iterator[tuple[int, str, Part]]:
        """With its layer and its whole name."""
        for layer, parts in enumerate(self.parts):
            yield from ((layer, f"model.layers.{layer}.{name}", part) for name, part in parts.items())

    @property
    def layers_to_meet_all_parts(self) -> int:
        """One more than it takes, since the very first layer passes back no gradient, unlike the others."""
        firsts = {part: layer for layer, _, part in reversed(list(self.each_part()))}
        return max(firsts.values()) + 2

    @cached_property
    def weights(self) -> Mapping[str, Weight]:
        """By Hugging Face name, except that a layer's routed experts share one entry, with no number."""
        (first, last), table = self.block.ends(self), dict[str, Weight]()
        for layer, prefix, part in ((0, "model", first), *self.each_part(), (self.layers, "model", last)):
            table.update(within(prefix, part.weights(layer, self.hidden)))
        return table if self.tied_head else table | {HEAD: table[EMBEDDING]}

    @cached_property
    def on_host(self) -> Mapping[str, tuple[int, ...]]:
        """The shapes of the tensors that are not among the `weights`, since they stay in their files."""
        return {f"{at}.{name}": shape for _, at, part in self.each_part() for name, shape in part.on_host()}

    @cached_property
    def kinds(self) -> tuple[Part, ...]:
        """The parts that differ."""
        return tuple(dict.fromkeys(part for _, _, part in self.each_part()))

    def cache(self, tp: int, longest: int, fp8: bool = False) -> dict[tuple[int, str], CacheLayout]:
        """One rank's stores, by layer and name, for sequences of up to `longest` tokens.

        Only attention's own can be in `fp8`. Rounding an indexer's keys would change its choices.
        """
        return {
            (layer, name): layout._replace(is_fp8=fp8 and name == "keys")
            for layer, _, part in self.each_part()
            for name, layout in part.cache(layer, tp, longest)
        }

    def state(self, tp: int) -> dict[tuple[int, str], tuple[int, ...]]:
        """The shapes of what one rank holds of a sequence's recurrent state, by layer and name."""
        return {(n, name): shape for n, _, part in self.each_part() for name, shape in part.state(tp)}

    def needs(
        self,
        settings: ModelSettings,
        lora: LoraSettings | None,
        device: str,
        has_triton: bool,
        dtype: torch.dtype,
    ) -> Needs:
        """What the choice of kernels goes by."""
        heads = frozenset(sizes for part in self.kinds for sizes in part.head_sizes())
        states = {name for part in self.kinds for name, _ in part.state(1)}
        adapted = (lora.rank, lora.dropout) if lora else (0, 0.0)
        return Needs(
            device,
            has_triton,
            dtype,
            settings.backend,
            settings.fused,
            *adapted,
            heads,
            bool(states),
            "scanned" in states,
        )

    def _adaptable(self, lora: LoraSettings) -> dict[str, Weight]:
        return {
            name.removesuffix(".weight"): weight
            for name, weight in self.weights.items()
            if re.search(r"_proj\b|_proj_", name) and ".indexer." not in name and len(weight.shape) == 2
            if weight.takes_lora and not (weight.experts and lora.experts == "none")
        }

    @cached_property
    def tables(self) -> Mapping[str, Weight]:
        """The embedding and the head as linear maps, [out, in]. Tied or not, each takes a LoRA of its own."""
        head = self.weights[EMBEDDING]
        return {EMBED_TOKENS: Weight(head.shape[::-1], 1), LM_HEAD: head}

    def name_targets(self, lora: LoraSettings) -> LoraSettings:
        """With this model's projections in place of `all-linear`, and without a default that it lacks."""
        if lora.targets == LoraSettings().targets and not any(".gate_proj." in name for name in self.weights):
            values: dict[str, Any] = {**dict(lora), "targets": ("up_proj", "down_proj")}
            return lora.model_construct(set(lora.model_fields_set), **values)  # If unset, it stays so.
        if ALL_LINEAR not in lora.targets:
            return lora
        kinds = {module.rpartition(".")[2] for module in self._adaptable(lora)}
        return lora.model_copy(update={"targets": tuple(sorted({*kinds, *lora.targets} - {ALL_LINEAR}))})

    def complete_lora(self, lora: LoraSettings) -> LoraSettings:
        """With this model's defaults for what was left unset. They never depend on the machine."""
        lora = self.name_targets(lora)
        routed = {name.rpartition(".")[2] for name, weight in self._adaptable(lora).items() if weight.experts}
        defaults = ON_EXPERTS if routed & set(lora.targets) else {}
        return lora.model_copy(update={k: v for k, v in defaults.items() if k not in lora.model_fields_set})

    def lora_values(self, lora: LoraSettings) -> int:
        """The parameters of the whole LoRA, on all ranks together."""
        factors = (factor for pair in self.lora_factors(lora).values() for factor in pair)
        return sum(math.prod(factor.shape) * (factor.experts or 1) for factor in factors)

    def lora_factors(self, lora: LoraSettings) -> dict[str, tuple[Weight, Weight]]:
        """The factors A and B of each adapted module. Experts that share a factor hold it as one expert."""
        adaptable, lora = {**self._adaptable(lora), **self.tables}, self.name_targets(lora)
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
                    Weight((rows, lora.rank), 0, weight.experts, weight.sections)
                    if weight.split == 0
                    else Weight((rows, lora.rank), None, outer),
                )
        return factors

    def check_layout(self, parallel: ParallelSettings) -> None:
        for part in self.kinds:
            for parts, number in part.divided().items():
                if number % parallel.tp:
                    raise Refusal(f"tp={parallel.tp} does not divide the {number} {parts}")
        count = self.experts.count if self.experts else 1
        if count % parallel.ep or (not self.experts and parallel.etp > 1):
            raise Refusal(f"ep={parallel.ep}, etp={parallel.etp} cannot divide {count} experts")
        for name, weight in self.weights.items():
            setting, ways = ("etp", parallel.etp) if weight.experts else ("tp", parallel.tp)
            if weight.split is not None and weight.shape[weight.split] % ways:
                raise Refusal(f"{setting}={ways} does not divide {name}, of shape {weight.shape}")


def expert_name(name: str, expert: int) -> str:
    return name.replace(".experts.", f".experts.{expert}.")
