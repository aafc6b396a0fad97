"""GLM-5.3-Flash: three layers of Kimi's delta attention to each of sparse latent attention, with mHC.

Nothing rotates, and the indexer scores pools of tokens.
"""

from itertools import accumulate

from nibble.checkpoint.conventions import Conventions
from nibble.checkpoint.expert_factors import PROJECTIONS
from nibble.model.architecture import Architecture
from nibble.model.config_keys import (
    Config,
    by_layer,
    clamped_swiglu,
    decoder,
    require,
    sigmoid_experts,
    sparse_layers,
)
from nibble.model.layers.kimi_delta import KimiDeltaAttention
from nibble.model.layers.latent import Indexer, LatentAttention
from nibble.model.mixed_block import MixedCopies
from nibble.ops.rope.rotary import Rotary

DEFAULTS = {
    **{
        "linear_num_heads": 64,
        "linear_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "linear_lower_bound": -5.0,
    },
    **{"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20},
    **{"first_k_dense_replace": 3, "index_kpool": 16},
}
LINEAR, SPARSE = "linear_attention", ("indexed_attention", "deepseek_sparse_attention", "full_attention")
CONVENTIONS = Conventions(fused=True, sglang_targets=PROJECTIONS)
"""SGLang fuses its attention in ways that nibble does not write."""


def architecture(config: Config) -> Architecture:
    config = {**DEFAULTS, **config}
    require(config, attention_bias=False, qk_rope_head_dim=0, mla_use_nope=True, mhc=True)
    require(config, index_kpool_compress=True, index_kpool_always_select_tail=True)
    layers = range(config["num_hidden_layers"])
    kinds = config.get("layer_types") or [SPARSE[0] if layer % 4 == 3 else LINEAR for layer in layers]
    sources = _index_sources(config, [kind != LINEAR for kind in kinds[: len(layers)]])
    attention = LatentAttention(
        heads=config["num_attention_heads"],
        q_rank=config["q_lora_rank"],
        kv_rank=config["kv_lora_rank"],
        nope_size=config["qk_nope_head_dim"],
        value_size=config["v_head_dim"],
        rotary=Rotary(0, 10000.0, True),
        scale=config["qk_nope_head_dim"] ** -0.5,
        indexer=Indexer(
            config["index_n_heads"],
            config["index_head_dim"],
            config["index_topk"],
            sources,
            pool=config["index_kpool"],
        ),
        eps=config["rms_norm_eps"],
    )
    return decoder(
        config,
        attention,
        sigmoid_experts(config, sparse_layers(config)),
        mixers=by_layer(config, {LINEAR: _delta(config), **dict.fromkeys(SPARSE, attention)}, kinds),
        block=MixedCopies(config["hc_sinkhorn_iters"], config["hc_eps"], weighs_last=False),
        copies=config["hc_mult"],
        activation=clamped_swiglu(config),
    )


def _delta(config: Config) -> KimiDeltaAttention:
    """The release has these in an object of their own, which counts for more than transformers' keys."""
    stated: Config = config.get("linear_attn_config") or {}
    bound = stated.get("gate_lower_bound", config["linear_lower_bound"])
    if bound is None and config.get("linear_attn_config") is not None and stated.get("safe_gate", True):
        bound = DEFAULTS["linear_lower_bound"]
    return KimiDeltaAttention(
        heads=stated.get("num_heads", config["linear_num_heads"]),
        size=stated.get("head_dim", config["linear_head_dim"]),
        taps=stated.get("short_conv_kernel_size", config["linear_conv_kernel_dim"]),
        steepest=None if bound is None else -bound,
    )


def _index_sources(config: Config, attends: list[bool]) -> tuple[int, ...]:
    """A layer with no indexer of its own uses the choice of the layer before it."""
    if not (kinds := config.get("indexer_types") or config.get("index_topk_pattern")):
        require(config, index_topk_freq=1)
    has_own = [is_on and (not kinds or kinds[layer] in ("full", "F")) for layer, is_on in enumerate(attends)]
    for layer, is_on in enumerate(attends):
        if is_on and not any(has_own[max(layer - 1, 0) : layer + 1]):
            raise ValueError(f"layer {layer} has no indexer, and does not follow a layer that has one")
    return tuple(accumulate((layer * is_on for layer, is_on in enumerate(has_own)), max))
