"""Granite MoE: Llama with softmax-routed experts in every layer, and four constant multipliers."""

from nibble.model.architecture import Architecture, Experts
from nibble.model.config_keys import Config, decoder, grouped_query_attention


def architecture(config: Config) -> Architecture:
    experts = Experts(
        count=config["num_local_experts"],
        topk=config["num_experts_per_tok"],
        width=config["intermediate_size"],
        layers=frozenset(range(config["num_hidden_layers"])),
        module="block_sparse_moe",
        router="router.layer",
    )
    return decoder(
        config,
        grouped_query_attention(config, scale=float(config.get("attention_multiplier", 1))),
        experts,
        embedding_scale=float(config.get("embedding_multiplier", 1)),
        residual_scale=float(config.get("residual_multiplier", 1)),
        logit_scale=1 / config.get("logits_scaling", 1),
    )
