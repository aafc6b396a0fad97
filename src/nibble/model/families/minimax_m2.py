"""MiniMax-M2: a norm over all heads, a partial rotation, and sigmoid-routed experts with no shared one."""

from dataclasses import replace

from nibble.model.architecture import Architecture, Experts
from nibble.model.config_keys import Config, decoder, grouped_query_attention, require


def architecture(config: Config) -> Architecture:
    require(config, attention_bias=False, use_qk_norm=True, qk_norm_type="per_layer")
    require(config, scoring_func="sigmoid", use_routing_bias=True, shared_intermediate_size=0)
    for kind in config.get("attn_type_list") or ():
        require({"attn_type_list": kind}, attn_type_list=1)  # 0 is lightning attention.
    config = {"rope_theta": 5e6, "head_dim": 128, **config}
    rotated = (config.get("rotary_dim") or config["head_dim"]) / config["head_dim"]
    attention = replace(grouped_query_attention(config, norms=True, rotated=rotated), norms_span_heads=True)
    experts = Experts(
        count=config["num_local_experts"],
        topk=config["num_experts_per_tok"],
        width=config["intermediate_size"],
        layers=frozenset(range(config["num_hidden_layers"])),
        scoring="sigmoid",
        bias="e_score_correction_bias",
    )
    return decoder(config, attention, experts)
