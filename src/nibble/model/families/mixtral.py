"""Mixtral: Mistral with softmax-routed experts in every layer."""

from nibble.checkpoint.conventions import Conventions
from nibble.model.architecture import Architecture, Experts
from nibble.model.config_keys import Config, decoder, grouped_query_attention, require, sliding

CONVENTIONS = Conventions(vllm_tables=True, sglang_packed_experts=False)


def architecture(config: Config) -> Architecture:
    require(config, attention_bias=False)
    config = {"rope_theta": 1e6, "num_key_value_heads": 8, "sliding_window": None, **config}
    attention = grouped_query_attention(config)
    experts = Experts(
        count=config["num_local_experts"],
        topk=config["num_experts_per_tok"],
        width=config["intermediate_size"],
        layers=frozenset(range(config["num_hidden_layers"])),
    )
    return decoder(config, attention, experts, mixers=sliding(config, attention))
