"""Gemma 4 12B: Gemma 4 with neither experts nor inputs for each layer."""

from nibble.model.architecture import Architecture
from nibble.model.config_keys import Config, require
from nibble.model.families import gemma4_text

CONVENTIONS = gemma4_text.CONVENTIONS


def architecture(config: Config) -> Architecture:
    require(config, enable_moe_block=False, hidden_size_per_layer_input=0)
    defaults = {"max_position_embeddings": 262144, "sliding_window": 1024, "hidden_size_per_layer_input": 0}
    return gemma4_text.architecture({**defaults, **config})
