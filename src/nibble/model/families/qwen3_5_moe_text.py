"""Qwen3.5-MoE and its successors: Qwen3.5 with Qwen3-Next's experts in every layer."""

from nibble.model.architecture import Architecture
from nibble.model.config_keys import Config, require
from nibble.model.families.qwen3_next import gated_experts, hybrid


def architecture(config: Config) -> Architecture:
    require(config, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[])
    config = {**config, "intermediate_size": config["moe_intermediate_size"]}  # No layer is dense.
    return hybrid(config, gated_experts(config, normalized=True), by_head=False)
