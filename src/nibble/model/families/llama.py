"""Llama, and models that are published under its name, such as SmolLM2."""

from nibble.model.architecture import Architecture
from nibble.model.config_keys import Config, decoder, grouped_query_attention


def architecture(config: Config) -> Architecture:
    return decoder(config, grouped_query_attention(config))
