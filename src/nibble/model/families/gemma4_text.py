"""Gemma 4: Gemma 3's layers, with wider heads in full attention.

The small ones give each layer an input of its own, and their last layers attend over earlier layers' keys.
In the mixture, experts run beside each layer's MLP.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from nibble.checkpoint.conventions import Conventions
from nibble.errors import Refusal
from nibble.model.architecture import Architecture, Experts
from nibble.model.block import Block
from nibble.model.config_keys import Config, by_layer, require
from nibble.model.contexts.interface import Context
from nibble.model.families.gemma3_text import (
    DEFAULTS,
    FULL,
    SLIDING,
    SandwichBlock,
    attention_of,
    gemma,
    layer_kinds,
)
from nibble.model.layers.layer_inputs import InputGate, Linear, WithLayerInputs
from nibble.model.layers.mlp import DenseMlp, RoutedExperts, Router
from nibble.model.layers.residual import RmsNorm, Stream
from nibble.model.layers.shared_keys import SharingAttention
from nibble.model.loading.loader import Loader
from nibble.model.part import Part, Weight
from nibble.ops.add_norm.reference import Norm
from nibble.ops.cost import Cost, Load
from nibble.ops.experts import memory
from nibble.ops.experts.reference import GEGLU
from nibble.ops.streams import together

ROPES: Config = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
CONVENTIONS = Conventions(
    own=partial(re.compile(r"(layers\.\d+)\.moe\.experts\.(?=\d)").sub, r"\1.experts."),  # vLLM's names.
    stacks=("experts.gate_up_proj", "experts.down_proj"),
    fused=True,
    vllm_experts="only beside a tower",
    sglang_targets=(),  # It takes every layer for one size.
)


def architecture(config: Config) -> Architecture:
    config = {**DEFAULTS, "sliding_window": 512, "hidden_size_per_layer_input": 256, **config}
    require(config, attention_bias=False, rope_scaling=None)
    if config.get("use_bidirectional_attention"):  # Only an image's tokens then look ahead.
        require(config, use_bidirectional_attention="vision")
    layers, experts = config["num_hidden_layers"], None
    if inputs := config["hidden_size_per_layer_input"] or 0:
        require(
            {"vocab_size_per_layer_input": 262144, **config}, vocab_size_per_layer_input=config["vocab_size"]
        )
    if config.get("enable_moe_block"):
        width, everywhere = config["moe_intermediate_size"], frozenset(range(layers))
        experts = Experts(config["num_experts"], config["top_k_experts"], width, everywhere)
    own = layers - config.get("num_kv_shared_layers", 0)
    block = Layers(inputs, own if config.get("use_double_wide_mlp") else layers)
    return gemma(config, _mixers(config, own), experts=experts, block=block)


def _mixers(config: Config, own: int) -> tuple[SharingAttention, ...]:
    """The first `own` layers have keys. Each later one takes those of the last of its kind among them."""
    names: Any = {SLIDING: SLIDING, FULL: FULL}
    kinds: list[Any] = [*by_layer(config, names, layer_kinds(config, 6))[:-1], FULL]  # As in transformers.
    sources = {kind: layer for layer, kind in enumerate(kinds[: max(own, 0)])}
    if own > len(kinds) or sources.keys() != set(kinds):
        raise ValueError(f"num_kv_shared_layers={len(kinds) - own} leaves a layer with no keys to share")
    mixers: list[SharingAttention] = []
    for layer, (kind, changes) in enumerate(zip(kinds, _heads(config, kinds), strict=True)):
        plain = attention_of({**config, **changes}, kind, (config.get("rope_parameters") or ROPES)[kind], 1.0)
        mixer = SharingAttention(
            **vars(plain),
            values_from_keys=kind == FULL and bool(config.get("attention_k_eq_v")),
            is_source=layer == sources[kind] and kind in kinds[own:],
        )
        if layer >= own and mixers[sources[kind]] != replace(mixer, is_source=True):
            raise ValueError(f"layer {layer} has other heads than the layer whose keys it shares")
        mixers.append(replace(mixer, source=sources[kind]) if layer >= own else mixer)
    return tuple(mixers)


def _heads(config: Config, kinds: list[str]) -> list[Config]:
    """What each layer changes. Releases state it for full attention, and transformers saves it by layer."""
    if "per_layer_config" not in config:
        full = {"head_dim": config.get("global_head_dim", 512)}
        if config.get("attention_k_eq_v") and (heads := config.get("num_global_key_value_heads")):
            full["num_key_value_heads"] = heads
        return [full if kind == FULL else {} for kind in kinds]
    stated = {int(layer): changes for layer, changes in (config["per_layer_config"] or {}).items()}
    if others := {key for changes in stated.values() for key in changes} - {
        "head_dim",
        "num_key_value_heads",
    }:
        raise Refusal(f"config.json has {min(others)!r:.40} in per_layer_config, where only heads can differ")
    return [stated.get(layer, {}) for layer in range(len(kinds))]


@dataclass(frozen=True)
class Layers:
    """The `BlockKind`."""

    inputs: int
    """The width of each layer's own input, if it has one."""
    first_wide: int
    """From this layer on, the MLP is twice as wide."""

    def parts(self, architecture: Architecture, layer: int) -> Mapping[str, Part]:
        parts, eps = dict(SandwichBlock.parts(architecture, layer)), architecture.norm_epsilon
        dense = MlpBesideExperts if architecture.experts else DenseMlp
        parts["mlp"] = dense(architecture.mlp_width * (1 + (layer >= self.first_wide)), GEGLU)
        norm = parts.pop("post_feedforward_layernorm")
        if experts := architecture.experts:
            parts |= {"post_feedforward_layernorm_1": norm, "router": ScaledRouter(experts, eps)}
            parts |= {"pre_feedforward_layernorm_2": ExpertsNorm(eps), "experts": Routed(experts)}
            parts["post_feedforward_layernorm_2"] = norm
        parts["post_feedforward_layernorm"] = norm
        if self.inputs:
            parts["per_layer_input_gate"] = InputGate(self.inputs, GEGLU)
            parts["per_layer_projection"] = Linear(architecture.hidden, self.inputs)
            parts["post_per_layer_input_norm"] = norm
        return parts | {"layer_scalar": Scalar()}

    def ends(self, architecture: Architecture) -> tuple[Part, Part]:
        first, last = Block.ends(architecture)
        if self.inputs:
            first = WithLayerInputs(first, architecture.vocabulary, architecture.layers, self.inputs)
        return first, last

    def __call__(self, loader: Loader, layer: int) -> Block:
        return _Block(loader, layer)


class _Block(Block):
    def __init__(self, loader: Loader, layer: int) -> None:
        super().__init__(loader, layer)
        self.named: dict[str, Any] = dict(zip(loader.architecture.parts[layer], self.built, strict=True))

    def forward(self, stream: Stream, context: Context) -> Stream:
        part = self.named
        stream, normed_SD = part["input_layernorm"].after(stream, context)
        mixed_SD = part["post_attention_layernorm"](Stream(part["self_attn"](normed_SD, context)), context)
        stream, normed_SD = part["pre_feedforward_layernorm"].after(stream.plus(mixed_SD), context)
        if "experts" in part:
            fed = self._beside_experts(stream.x, normed_SD, context)
        else:
            fed = Stream(part["mlp"](normed_SD, context))
        x_SD = stream.x + part["post_feedforward_layernorm"](fed, context)
        if "per_layer_input_gate" in part:
            own_SD = part["per_layer_projection"](part["per_layer_input_gate"](x_SD, context), context)
            x_SD = x_SD + part["post_per_layer_input_norm"](Stream(own_SD), context)
        return Stream(part["layer_scalar"](x_SD))

    def _beside_experts(self, x_SD: Tensor, normed_SD: Tensor, context: Context) -> Stream:
        """The router and the experts each have their own norm of the stream, so ranks exchange it bare."""
        part = self.named

        def run(x_ND: Tensor, chosen_NK: Tensor, mixing_NK: Tensor) -> Tensor:
            normed_ND = part["pre_feedforward_layernorm_2"](Stream(x_ND), context)
            return part["experts"](normed_ND, chosen_NK, mixing_NK, context=context, is_read=True)

        routed_SD, dense_TD = together(
            partial(context.through_experts, partial(part["router"], context=context), run, x_SD),
            partial(part["mlp"].partial_sum, normed_SD, context, True),
        )
        return Stream(
            part["post_feedforward_layernorm_1"](Stream(context.scatter(dense_TD)), context),
            part["post_feedforward_layernorm_2"](Stream(routed_SD), context),
        )


@dataclass(frozen=True)
class ScaledRouter(Part):
    """It has a norm of its own, and a factor for each expert's mixing weight."""

    experts: Experts
    eps: float

    def weights(self, layer: int, hidden: int) -> Iterator[tuple[str, Weight]]:
        yield "proj.weight", Weight((self.experts.count, hidden))
        yield "scale", Weight((hidden,))
        yield "per_expert_scale", Weight((self.experts.count,), is_exact=True)

    def build(self, loader: Loader, prefix: str, layer: int) -> nn.Module:
        return _ScaledRouter(loader, self, prefix, layer)

    def memory(self, load: Load, prefix: str, layer: int) -> Cost:
        return Cost(0, 2 * load.own_tokens * load.hidden)


class _ScaledRouter(nn.Module):
    def __init__(self, loader: Loader, shape: ScaledRouter, prefix: str, layer: int) -> None:
        super().__init__()
        self.router = Router(shape.experts, layer, loader.parameter(f"{prefix}.proj.weight"), None)
        gains_D = loader.parameter(f"{prefix}.scale")
        self.norm = Norm.of(gains_D * len(gains_D) ** -0.5, shape.eps)
        self.factors_E = loader.parameter(f"{prefix}.per_expert_scale")

    def forward(self, x_SD: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        chosen_SK, mixing_SK = self.router(context.ops.add_norm(x_SD, None, 1.0, self.norm)[1], context)
        return chosen_SK, mixing_SK * self.factors_E[chosen_SK]


class MlpBesideExperts(DenseMlp):
    can_tile = False  # The block takes its partial sum.


class ExpertsNorm(RmsNorm):
    def memory(self, load: Load, prefix: str, layer: int) -> Cost:
        """Unless its input comes from other ranks, the MLP's norm keeps the same."""
        ranks = load.ep * load.etp
        return Cost(load.own_tokens * load.hidden * ranks * (ranks > 1))


@dataclass(frozen=True)
class Routed(Part):
    experts: Experts

    def weights(self, layer: int, hidden: int) -> Iterator[tuple[str, Weight]]:
        return DenseMlp(self.experts.width).weights(layer, hidden, self.experts.count)

    def build(self, loader: Loader, prefix: str, layer: int) -> nn.Module:
        return RoutedExperts(loader, prefix, GEGLU, self.experts.count)

    def memory(self, load: Load, prefix: str, layer: int) -> Cost:
        return memory.routed(load, prefix, self.experts)


@dataclass(frozen=True)
class Scalar(Part):
    """Multiplies the whole stream."""

    def weights(self, layer: int, hidden: int) -> Iterator[tuple[str, Weight]]:
        yield "", Weight((1,))

    def build(self, loader: Loader, prefix: str, layer: int) -> nn.Module:
        return _Scalar(loader.parameter(prefix))

    def memory(self, load: Load, prefix: str, layer: int) -> Cost:
        return Cost(0, load.own_tokens * load.hidden)


class _Scalar(nn.Module):
    def __init__(self, factor_1: Tensor) -> None:
        super().__init__()
        self.factor_1 = factor_1

    def forward(self, x_SD: Tensor) -> Tensor:
        return x_SD * self.factor_1
