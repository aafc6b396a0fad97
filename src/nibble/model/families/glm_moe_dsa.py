"""GLM-5.2: latent attention made sparse by an indexer, and sigmoid-routed experts beside a shared one."""

from itertools import accumulate

from nibble.checkpoint.conventions import Conventions
from nibble.model.architecture import Architecture
from nibble.model.config_keys import (
    Config,
    decoder,
    latent_attention,
    require,
    rope_parameters,
    sigmoid_experts,
    sparse_layers,
)
from nibble.model.layers.latent import Indexer

CONVENTIONS = Conventions(
    sglang_config={"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
)


def architecture(config: Config) -> Architecture:
    require(config, rope_interleave=True, indexer_rope_interleave=True)
    require(rope_parameters(config), rope_type="default")
    indexer = Indexer(
        config["index_n_heads"], config["index_head_dim"], config["index_topk"], _index_sources(config)
    )
    experts = sigmoid_experts(config, sparse_layers(config))
    return decoder(config, latent_attention(config, indexer), experts)


def _index_sources(config: Config) -> tuple[int, ...]:
    """A layer with no indexer of its own uses the choice of the last layer that has one."""
    layers = range(config["num_hidden_layers"])
    if kinds := config.get("indexer_types") or config.get("index_topk_pattern"):
        has_own = [kinds[layer] in ("full", "F") for layer in layers]
    else:
        period, offset = max(config.get("index_topk_freq", 1), 1), config.get("index_skip_topk_offset", 2)
        has_own = [max(layer - offset + 1, 0) % period == 0 for layer in layers]
    if not has_own[0]:
        raise ValueError("its first layer has no indexer")
    return tuple(accumulate((layer if has_own[layer] else 0 for layer in layers), max))
