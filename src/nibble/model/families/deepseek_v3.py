"""DeepSeek-V3: latent attention, and sigmoid-routed experts in groups, beside a shared one."""

from nibble.model.architecture import Architecture
from nibble.model.config_keys import Config, decoder, latent_attention, sigmoid_experts


def architecture(config: Config) -> Architecture:
    sparse = frozenset(range(config["first_k_dense_replace"], config["num_hidden_layers"]))
    experts = sigmoid_experts({"n_group": 8, "topk_group": 4, **config}, sparse)
    return decoder(config, latent_attention(config), experts)
