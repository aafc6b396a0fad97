"""Readers for the keys of config.json that families share. Each refuses what it does not follow."""

from collections.abc import Mapping
from typing import Any

from nibble.errors import Refusal
from nibble.model.architecture import (
    Architecture,
    Experts,
    GroupedQueryAttention,
    Indexer,
    LatentAttention,
)
from nibble.model.rotary import SCALINGS, Rotary, sharpening

Config = Mapping[str, Any]


def require(config: Config, **values: Any) -> None:
    """Refuses options that would change the arithmetic in ways that the model does not follow."""
    for key, value in values.items():
        if config.get(key, value) != value:
            raise Refusal(f"config.json has {key}={config[key]!r}, and only {value!r} is supported")


def decoder(
    config: Config,
    attention: GroupedQueryAttention | LatentAttention,
    experts: Experts | None = None,
    **multipliers: float,
) -> Architecture:
    require(config, hidden_act="silu", attention_bias=False, mlp_bias=False, attention_dropout=0.0)
    if config.get("use_sliding_window", config.get("sliding_window")):
        raise Refusal("config.json asks for a sliding window, and only full attention is supported")
    return Architecture(
        layers=config["num_hidden_layers"],
        hidden=config["hidden_size"],
        vocabulary=config["vocab_size"],
        mlp_width=config["intermediate_size"],
        norm_epsilon=config["rms_norm_eps"],
        tied_head=config.get("tie_word_embeddings", False),
        max_positions=config["max_position_embeddings"],
        attention=attention,
        experts=experts if experts and experts.layers else None,
        **multipliers,
    )


def grouped_query_attention(
    config: Config, norms: bool = False, scale: float | None = None
) -> GroupedQueryAttention:
    require(config, rope_interleaved=False)
    for kind in config.get("layer_types") or ():
        require({"layer_types": kind}, layer_types="full_attention")
    heads = config["num_attention_heads"]
    size = config.get("head_dim") or config["hidden_size"] // heads
    return GroupedQueryAttention(
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        key_size=size,
        rotary=_rotary(config, size, interleaved=False),
        scale=size**-0.5 if scale is None else scale,
        norms=norms,
    )


def latent_attention(config: Config, indexer: Indexer | None = None) -> LatentAttention:
    # Not `head_dim`, which one release sets to the plain size and another to the rotary one.
    plain_size, rotary_size = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    scale, rope = (plain_size + rotary_size) ** -0.5, rope_parameters(config)
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        scale *= sharpening(rope["factor"], rope["mscale_all_dim"]) ** 2
    return LatentAttention(
        heads=config["num_attention_heads"],
        q_rank=config["q_lora_rank"],
        kv_rank=config["kv_lora_rank"],
        plain_size=plain_size,
        value_size=config["v_head_dim"],
        rotary=_rotary(config, rotary_size, bool(config.get("rope_interleave", True))),
        scale=scale,
        indexer=indexer,
    )


def sigmoid_experts(config: Config, layers: frozenset[int]) -> Experts:
    require(config, scoring_func="sigmoid", topk_method="noaux_tc", norm_topk_prob=True, moe_layer_freq=1)
    return Experts(
        count=config["n_routed_experts"],
        topk=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        layers=layers,
        scoring="sigmoid",
        shared_width=config["moe_intermediate_size"] * (config["n_shared_experts"] or 0),
        scaling=config["routed_scaling_factor"],
        groups=config.get("n_group") or 1,
        groups_chosen=config.get("topk_group") or 1,
    )


def rope_parameters(config: Config) -> dict[str, Any]:
    """One spelling for transformers 4's `rope_theta` and `rope_scaling`, and 5's `rope_parameters`."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if any(isinstance(value, Mapping) for value in stated.values()):
        raise Refusal("config.json has rope parameters for each kind of layer, and only one set is supported")
    outside = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key)}
    key = "original_max_position_embeddings"
    length = config.get(key) or stated.get(key) or config["max_position_embeddings"]
    defaults = {"rope_theta": 10000.0, "rope_type": stated.get("type", "default")}
    return {**defaults, **outside, **stated, "length": length}


def _rotary(config: Config, size: int, interleaved: bool) -> Rotary:
    rope = rope_parameters(config)
    require(rope, partial_rotary_factor=1.0)
    if (kind := rope["rope_type"]) not in SCALINGS:
        raise Refusal(f"config.json has rope_type={kind!r}; these are supported: {', '.join(SCALINGS)}")
    return SCALINGS[kind](Rotary(size, rope["rope_theta"], interleaved), rope)
