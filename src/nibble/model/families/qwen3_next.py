"""Qwen3-Next: three gated delta nets to each gated attention, and a gated shared expert beside the routed."""

from dataclasses import replace

from nibble.checkpoint.conventions import Conventions
from nibble.checkpoint.expert_factors import PROJECTIONS
from nibble.model.architecture import Architecture, Experts
from nibble.model.config_keys import (
    Config,
    by_layer,
    decoder,
    grouped_query_attention,
    require,
    softmax_experts,
)
from nibble.model.layers.delta_net import GatedDeltaNet

CONVENTIONS = Conventions(sglang_targets=("o_proj", *PROJECTIONS, "lm_head", "embed_tokens"))
"""SGLang knows the shapes of delta nets and of gated attention only beside Qwen3.5's vision tower."""


def architecture(config: Config) -> Architecture:
    return hybrid(config, gated_experts(config, config.get("norm_topk_prob", True)), by_head=True)


def hybrid(config: Config, experts: Experts | None, by_head: bool) -> Architecture:
    require(config, attn_output_gate=True, use_sliding_window=False, mamba_ssm_dtype="float32")
    require(config, output_gate_type="swish")
    attention = grouped_query_attention({"head_dim": 256, **config}, norms=True, rotated=0.25)
    attention = replace(attention, gated=True, centred_norms=True)
    delta_net = GatedDeltaNet(
        heads=config["linear_num_value_heads"],
        key_heads=config["linear_num_key_heads"],
        key_size=config["linear_key_head_dim"],
        value_size=config["linear_value_head_dim"],
        taps=config["linear_conv_kernel_dim"],
        by_head=by_head,
    )
    period, numbers = config.get("full_attention_interval", 4), range(1, config["num_hidden_layers"] + 1)
    default = ["linear_attention" if number % period else "full_attention" for number in numbers]
    mixers = by_layer(config, {"full_attention": attention, "linear_attention": delta_net}, default)
    return decoder(config, attention, experts, mixers=mixers, centred_norms=True)


def gated_experts(config: Config, normalized: bool) -> Experts:
    width = config["shared_expert_intermediate_size"]
    experts = softmax_experts(config, normalized)
    return replace(experts, shared_width=width, shared="shared_expert", shared_gate=width > 0)
