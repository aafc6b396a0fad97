"""Granite MoE: Llama with softmax-routed experts in every layer, and four constant multipliers."""

from nibble.checkpoint.conventions import Conventions
from nibble.model.architecture import Architecture, Experts
from nibble.model.config_keys import Config, decoder, granite_multipliers, grouped_query_attention

CONVENTIONS = Conventions(stacks=("input_linear.weight", "output_linear.weight"), vllm_tables=True)


def architecture(config: Config) -> Architecture:
    experts = Experts(
        count=config["num_local_experts"],
        topk=config["num_experts_per_tok"],
        width=config["intermediate_size"],
        layers=frozenset(range(config["num_hidden_layers"])),
        module="block_sparse_moe",
        router="router.layer",
    )
    attention = grouped_query_attention(config, scale=float(config.get("attention_multiplier", 1)))
    return decoder(config, attention, experts, **granite_multipliers(config))
