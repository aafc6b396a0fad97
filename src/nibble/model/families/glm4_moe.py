"""GLM-4.5 to 4.7: grouped-query attention that rotates half of each head, and DeepSeek-V3's experts."""

from nibble.model.architecture import Architecture
from nibble.model.config_keys import Config, decoder, grouped_query_attention, sigmoid_experts, sparse_layers


def architecture(config: Config) -> Architecture:
    attention = grouped_query_attention(
        config,
        norms=config.get("use_qk_norm", False),
        biases="qkv" if config.get("attention_bias") else "",
        rotated=0.5,
    )
    return decoder(config, attention, sigmoid_experts(config, sparse_layers(config)))
