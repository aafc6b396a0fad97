"""Qwen3: Llama with a norm on each head's query and key."""

from nibble.checkpoint.conventions import Conventions
from nibble.model.architecture import Architecture
from nibble.model.config_keys import Config, decoder, grouped_query_attention, sliding

CONVENTIONS = Conventions(vllm_tables=True)


def architecture(config: Config) -> Architecture:
    attention = grouped_query_attention({"head_dim": 128, **config}, norms=True)
    is_on, first = config.get("use_sliding_window", False), config.get("max_window_layers", 28)
    return decoder(config, attention, mixers=sliding(config, attention, is_on, first))
