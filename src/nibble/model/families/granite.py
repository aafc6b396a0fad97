"""Granite: Llama with four constant multipliers."""

from nibble.checkpoint.conventions import Conventions
from nibble.model.architecture import Architecture
from nibble.model.config_keys import Config, decoder, granite_multipliers, grouped_query_attention

CONVENTIONS = Conventions(vllm_tables=True)


def architecture(config: Config) -> Architecture:
    attention = grouped_query_attention(config, scale=float(config.get("attention_multiplier", 1)))
    return decoder(config, attention, **granite_multipliers(config))
