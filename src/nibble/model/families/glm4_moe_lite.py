"""GLM-4.7-Flash: DeepSeek-V3 with one dense layer, and no groups of experts."""

from nibble.model.architecture import Architecture
from nibble.model.config_keys import (
    Config,
    decoder,
    latent_attention,
    require,
    sigmoid_experts,
    sparse_layers,
)


def architecture(config: Config) -> Architecture:
    if not config.get("mlp_layer_types"):
        require(config, first_k_dense_replace=1)  # Servers follow this key, and transformers does not.
    sparse = sparse_layers({"first_k_dense_replace": 1, **config})
    return decoder(config, latent_attention(config), sigmoid_experts(config, sparse))
