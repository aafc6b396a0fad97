"""Qwen3-MoE: Qwen3 with softmax-routed experts, and no shared one."""

from nibble.checkpoint.conventions import Conventions
from nibble.model.architecture import Architecture
from nibble.model.config_keys import Config, decoder, grouped_query_attention, sliding, softmax_experts

CONVENTIONS = Conventions(vllm_tables=True)


def architecture(config: Config) -> Architecture:
    attention = grouped_query_attention(config, norms=True)
    experts = softmax_experts(config, normalized=config.get("norm_topk_prob", False))
    mixers = sliding(config, attention, config.get("use_sliding_window", False))
    return decoder(config, attention, experts, mixers=mixers)
