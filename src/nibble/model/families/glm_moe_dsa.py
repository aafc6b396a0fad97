"""GLM-5.2: latent attention made sparse by an indexer, and sigmoid-routed experts beside a shared one."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from nibble.model.architecture import Architecture, Experts, Indexer, LatentAttention
from nibble.model.families import require


def architecture(config: Mapping[str, Any]) -> Architecture:
    require(config, hidden_act="silu", attention_bias=False, norm_topk_prob=True, moe_layer_freq=1)
    require(config, scoring_func="sigmoid", rope_interleave=True, indexer_rope_interleave=True)
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    require(rope, rope_type="default", type="default")
    layers = config["num_hidden_layers"]
    if kinds := config.get("mlp_layer_types"):
        sparse = frozenset(layer for layer in range(layers) if kinds[layer] == "sparse")
    else:
        sparse = frozenset(range(config["first_k_dense_replace"], layers))
    attention = LatentAttention(
        heads=config["num_attention_heads"],
        q_rank=config["q_lora_rank"],
        kv_rank=config["kv_lora_rank"],
        plain_size=config["qk_nope_head_dim"],
        rotary_size=config["qk_rope_head_dim"],  # Not `head_dim`, which the release sets to the plain size.
        value_size=config["v_head_dim"],
        rotary_base=rope.get("rope_theta") or config["rope_theta"],
        indexer=Indexer(
            config["index_n_heads"], config["index_head_dim"], config["index_topk"], _index_sources(config)
        ),
    )
    experts = Experts(
        count=config["n_routed_experts"],
        topk=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        shared_width=config["moe_intermediate_size"] * config["n_shared_experts"],
        scaling=config["routed_scaling_factor"],
        groups=config.get("n_group", 1),
        groups_chosen=config.get("topk_group", 1),
        layers=sparse,
    )
    return Architecture(
        layers=layers,
        hidden=config["hidden_size"],
        vocabulary=config["vocab_size"],
        mlp_width=config["intermediate_size"],
        norm_epsilon=config["rms_norm_eps"],
        tied_head=config.get("tie_word_embeddings", False),
        max_positions=config["max_position_embeddings"],
        attention=attention,
        experts=experts if sparse else None,
    )


def _index_sources(config: Mapping[str, Any]) -> tuple[int, ...]:
    """A layer with no indexer of its own uses the choice of the last layer that has one."""
    layers = range(config["num_hidden_layers"])
    if kinds := config.get("indexer_types") or config.get("index_topk_pattern"):
        has_own = [kinds[layer] in ("full", "F") for layer in layers]
    else:
        period, offset = max(config.get("index_topk_freq", 1), 1), config.get("index_skip_topk_offset", 2)
        has_own = [max(layer - offset + 1, 0) % period == 0 for layer in layers]
    if not has_own[0]:
        raise ValueError("its first layer has no indexer")
    return tuple(accumulate((layer if has_own[layer] else 0 for layer in layers), max))
