"""Qwen3: Llama with a norm on each head's query and key."""

from nibble.model.architecture import Architecture
from nibble.model.config_keys import Config, decoder, grouped_query_attention


def architecture(config: Config) -> Architecture:
    return decoder(config, grouped_query_attention({"head_dim": 128, **config}, norms=True))
