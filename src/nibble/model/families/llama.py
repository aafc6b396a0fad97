"""Llama, and models that are published under its name, such as SmolLM2."""

from nibble.checkpoint.conventions import Conventions
from nibble.model.architecture import Architecture
from nibble.model.config_keys import Config, decoder, grouped_query_attention

CONVENTIONS = Conventions(vllm_tables=True)


def architecture(config: Config) -> Architecture:
    return decoder(config, grouped_query_attention(config))
