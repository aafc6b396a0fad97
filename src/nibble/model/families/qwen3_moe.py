"""Qwen3-MoE: Qwen3 with softmax-routed experts, and no shared one."""

from nibble.model.architecture import Architecture, Experts
from nibble.model.config_keys import Config, decoder, grouped_query_attention


def architecture(config: Config) -> Architecture:
    step, dense = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers") or ()
    experts = Experts(
        count=config.get("num_local_experts") or config["num_experts"],
        topk=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        layers=frozenset(range(step - 1, config["num_hidden_layers"], step)).difference(dense),
        normalized=config.get("norm_topk_prob", False),
    )
    return decoder(config, grouped_query_attention(config, norms=True), experts)
