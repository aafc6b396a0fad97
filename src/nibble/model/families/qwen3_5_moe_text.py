"""Qwen3.5-MoE and its successors: Qwen3.5 with Qwen3-Next's experts in every layer."""

from dataclasses import replace

from nibble.model.architecture import Architecture
from nibble.model.config_keys import Config, require
from nibble.model.families import qwen3_next

CONVENTIONS = replace(qwen3_next.CONVENTIONS, fused=True, vllm_experts="fused beside a tower")


def architecture(config: Config) -> Architecture:
    require(config, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[])
    config = {**config, "intermediate_size": config["moe_intermediate_size"]}  # No layer is dense.
    return qwen3_next.hybrid(config, qwen3_next.gated_experts(config, normalized=True), by_head=False)
