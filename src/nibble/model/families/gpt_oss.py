"""gpt-oss: attention with sinks, every other layer in a window, and experts with biases and a clamp."""

from dataclasses import replace

from nibble.checkpoint.conventions import Conventions
from nibble.model.architecture import Architecture, Experts
from nibble.model.config_keys import Config, by_layer, decoder, grouped_query_attention, require
from nibble.ops.experts.reference import Activation

DEFAULTS = {
    **{"attention_bias": True, "head_dim": 64, "sliding_window": 128, "rope_theta": 150000.0},
    **{"swiglu_alpha": 1.702, "swiglu_limit": 7.0},
}
YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
"""Both are transformers'."""
CONVENTIONS = Conventions(interleaved=True, fused=True, vllm_experts="fused")


def architecture(config: Config) -> Architecture:
    config, layers = {**DEFAULTS, **config}, range(config["num_hidden_layers"])
    if config.get("rope_scaling") is None and config.get("rope_parameters") is None:
        config = {**config, "rope_parameters": YARN}
    require(config, experts_per_token=config["num_experts_per_tok"])
    slope, limit = config["swiglu_alpha"], config["swiglu_limit"]
    if not all(type(number) in (int, float) and 0 < number < 2**63 for number in (slope, limit)):
        raise ValueError("swiglu_alpha and swiglu_limit must be positive numbers")

    attention = replace(grouped_query_attention(config), sinks=True)
    kinds = {"full_attention": attention}
    if config["sliding_window"] is not None:
        kinds["sliding_attention"] = replace(attention, window=config["sliding_window"])
    mixers = by_layer(config, kinds, ["full_attention" if n % 2 else "sliding_attention" for n in layers])
    experts = Experts(
        count=config.get("num_local_experts") or config["num_experts"],
        topk=config["num_experts_per_tok"],
        width=config["intermediate_size"],
        layers=frozenset(layers),
        router="router",
        biased=True,
    )
    activation = Activation(float(slope), limit=float(limit), shift=1.0)
    return decoder(config, attention, experts, mixers=mixers, activation=activation)
