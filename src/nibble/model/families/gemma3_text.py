"""Gemma 3: five sliding windows to each full attention, each kind with its RoPE, and four norms a layer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nibble.checkpoint.conventions import Conventions
from nibble.checkpoint.expert_factors import PROJECTIONS
from nibble.model.architecture import Architecture
from nibble.model.block import Block
from nibble.model.config_keys import Config, by_layer, decoder, grouped_query_attention, require
from nibble.model.contexts.interface import Context
from nibble.model.layers.attention import GroupedQueryAttention
from nibble.model.layers.mlp import DenseMlp
from nibble.model.layers.residual import RmsNorm, Stream
from nibble.model.part import Mixer, Part
from nibble.ops.experts.reference import GEGLU

SLIDING, FULL = "sliding_attention", "full_attention"
DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
"""transformers', which releases leave out."""
CONVENTIONS = Conventions(sglang_targets=("q_proj", "k_proj", "v_proj", "o_proj", *PROJECTIONS))
"""SGLang would pass over the scaled embedding in silence."""


def architecture(config: Config) -> Architecture:
    config = {**DEFAULTS, "vocab_size": 262208, "sliding_window": 4096, **config}
    require(config, attn_logit_softcapping=None)
    if config.get("use_bidirectional_attention"):
        require(config, use_bidirectional_attention=False)
    stated, scale = config.get("rope_parameters") or {}, config.get("query_pre_attn_scalar", 256) ** -0.5
    ropes = {
        SLIDING: {"rope_theta": config.get("rope_local_base_freq", 1e4), **(stated.get(SLIDING) or {})},
        FULL: {"rope_theta": config.get("rope_theta", 1e6), **(stated.get(FULL) or {})}
        | (config.get("rope_scaling") or {}),
    }
    if unknown := stated.keys() - ropes.keys():
        raise ValueError(f"rope_parameters has {min(unknown)!r:.40}, which is no kind of layer")
    kinds = {
        kind: replace(attention_of(config, kind, rope, scale), centred_norms=True)
        for kind, rope in ropes.items()
    }
    mixers = by_layer(config, kinds, layer_kinds(config, config.get("sliding_window_pattern", 6)))
    return gemma(config, mixers, block=SandwichBlock, centred_norms=True)


def layer_kinds(config: Config, period: int) -> list[str]:
    return [SLIDING if (layer + 1) % period else FULL for layer in range(config["num_hidden_layers"])]


def attention_of(config: Config, kind: str, rope: Config, scale: float) -> GroupedQueryAttention:
    own = {**config, "rope_parameters": rope, "rope_scaling": None}
    attention = grouped_query_attention(own, norms=True, scale=scale)
    return replace(attention, window=config["sliding_window"]) if kind == SLIDING else attention


def gemma(config: Config, mixers: tuple[Mixer, ...], **more: Any) -> Architecture:
    require(config, hidden_activation="gelu_pytorch_tanh")
    if (cap := config.get("final_logit_softcapping")) == 0:
        raise ValueError("final_logit_softcapping is 0")
    return decoder(
        {**config, "hidden_act": "silu"},  # transformers reads only `hidden_activation`.
        mixers[-1],
        mixers=mixers,
        activation=GEGLU,
        embedding_scale=config["hidden_size"] ** 0.5,
        logit_cap=cap or 0.0,
        **more,
    )


class SandwichBlock(Block):
    """The mixer and the MLP each have a norm after them too."""

    @staticmethod
    def parts(architecture: Architecture, layer: int) -> Mapping[str, Part]:
        norm = RmsNorm(architecture.norm_epsilon, architecture.centred_norms)
        return {
            "input_layernorm": norm,
            "self_attn": architecture.mixer(layer),
            "post_attention_layernorm": norm,
            "pre_feedforward_layernorm": norm,
            "mlp": DenseMlp(architecture.mlp_width, architecture.activation),
            "post_feedforward_layernorm": norm,
        }

    def forward(self, stream: Stream, context: Context) -> Stream:
        before_mixer, mixer, after_mixer, before_mlp, mlp, after_mlp = self.built
        stream, normed_SD = before_mixer.after(stream, context)
        mixed_SD = after_mixer(Stream(mixer(normed_SD, context)), context)
        stream, normed_SD = before_mlp.after(stream.plus(mixed_SD), context)
        return stream.plus(after_mlp(Stream(mlp(normed_SD, context)), context))
