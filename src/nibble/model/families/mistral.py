"""Mistral: Llama with a sliding window, which most releases turn off."""

from nibble.model.architecture import Architecture
from nibble.model.config_keys import Config, decoder, grouped_query_attention, require, sliding


def architecture(config: Config) -> Architecture:
    require(config, attention_bias=False)
    attention = grouped_query_attention({"num_key_value_heads": 8, **config})
    return decoder(config, attention, mixers=sliding(config, attention))
