"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

from nibble.model.architecture import Architecture
from nibble.model.config_keys import Config, decoder, grouped_query_attention, sliding


def architecture(config: Config) -> Architecture:
    attention = grouped_query_attention(config, biases="qkv")
    is_on, first = config.get("use_sliding_window", False), config.get("max_window_layers", 28)
    return decoder(config, attention, mixers=sliding(config, attention, is_on, first))
