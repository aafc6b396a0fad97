"""DeepSeek-V4: a window beside compressed keys, mHC, and first layers that route by the token alone."""

import re
from collections.abc import Mapping
from dataclasses import replace

from nibble.checkpoint.conventions import Conventions
from nibble.checkpoint.expert_factors import PROJECTIONS
from nibble.checkpoint.peft_config import COMPRESSORS
from nibble.errors import Refusal
from nibble.model.architecture import Architecture, Experts
from nibble.model.config_keys import Config, by_layer, clamped_swiglu, decoder, read_rotary, require
from nibble.model.layers.compressed import CompressedAttention, PoolIndexer
from nibble.model.mixed_block import MixedCopies
from nibble.ops.rope.rotary import Rotary

SLIDING, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
BY_RATIO = {0: SLIDING, 4: SPARSE, 128: HEAVY}
_ENDS = {"embed": "model.embed_tokens", "head": "lm_head", "norm": "model.norm"}
_LAYER = re.compile(r"(?:model\.)?(layers\.\d+)\.(.*)")
_IN_A_LAYER = {
    "attn": "self_attn",
    "ffn": "mlp",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_IN_ATTENTION = {
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "wo_b": "o_b_proj",
    "norm": "kv_norm",
}
_IN_AN_MLP = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def architecture(config: Config) -> Architecture:
    require(config, attention_bias=False, num_key_value_heads=1)
    plain, compressed = _rotaries(config)
    rates = config.get("compress_rates") or {SPARSE: 4, HEAVY: 128}
    sparse, heavy = (
        config.get("compress_rate_csa", rates[SPARSE]),
        config.get("compress_rate_hca", rates[HEAVY]),
    )
    if not min(sparse, heavy) > 0:
        raise ValueError(f"it compresses {min(sparse, heavy)} tokens into one")
    attention = CompressedAttention(
        heads=config["num_attention_heads"],
        size=config["head_dim"],
        q_rank=config["q_lora_rank"],
        groups=config["o_groups"],
        group_rank=config["o_lora_rank"],
        window=config["sliding_window"],
        rotary=plain,
    )
    indexer = PoolIndexer(config["index_n_heads"], config["index_head_dim"], config["index_topk"])
    kinds = {
        SLIDING: attention,
        SPARSE: replace(attention, rotary=compressed, pool=sparse, indexer=indexer),
        HEAVY: replace(attention, rotary=compressed, pool=heavy),
    }
    ratios = () if config.get("layer_types") else config["compress_ratios"]
    if unknown := set(ratios) - BY_RATIO.keys():
        raise Refusal(
            f"config.json has {min(unknown)!r:.40} in compress_ratios, and only {list(BY_RATIO)} can be"
        )
    if not (mixers := by_layer(config, kinds, [BY_RATIO[ratio] for ratio in ratios])):
        raise ValueError("compress_ratios is empty")
    return decoder(
        {**config, "intermediate_size": config["moe_intermediate_size"]},
        attention,
        _experts(config),
        mixers=mixers,
        block=MixedCopies(config["hc_sinkhorn_iters"], config["hc_eps"], weighs_last=True),
        copies=config["hc_mult"],
        activation=clamped_swiglu(config),
    )


def _rotaries(config: Config) -> tuple[Rotary, Rotary]:
    """Of the layers that see only a window, and of the others. YaRN slows those, and sharpens nothing."""
    size, stated = config["head_dim"], config.get("rope_scaling") or config.get("rope_parameters") or {}
    share = config.get("partial_rotary_factor") or config["qk_rope_head_dim"] / size
    if not isinstance(stated.get("compress"), Mapping):
        compress = {"attention_factor": 1.0, **stated, "rope_theta": config["compress_rope_theta"]}
        stated = {"main": {"rope_theta": config["rope_theta"]}, "compress": compress}
    plain, compressed = (
        read_rotary(
            {"max_position_embeddings": config["max_position_embeddings"], "rope_parameters": rope},
            int(size * rope.get("partial_rotary_factor", share)),
            interleaved=True,
        )
        for rope in (stated["main"], stated["compress"])
    )
    return plain, compressed


def _experts(config: Config) -> Experts:
    require(
        config, scoring_func="sqrtsoftplus", topk_method="noaux_tc", norm_topk_prob=True, n_shared_experts=1
    )
    layers = range(config["num_hidden_layers"])
    if kinds := config.get("mlp_layer_types"):
        if unknown := set(kinds) - {"hash_moe", "moe"}:
            raise Refusal(f"config.json has {min(unknown)!r:.40} in mlp_layer_types")
        by_token = frozenset(layer for layer in layers if kinds[layer] == "hash_moe")
    else:
        by_token = frozenset(layers[: config["num_hash_layers"]])
    return Experts(
        count=config["n_routed_experts"],
        topk=config["num_experts_per_tok"],
        width=config["moe_intermediate_size"],
        layers=frozenset(layers),
        scoring="sqrtsoftplus",
        scaling=config["routed_scaling_factor"],
        shared_width=config["moe_intermediate_size"],
        bias="gate.bias",
        by_token=by_token,
        vocabulary=config["vocab_size"],
    )


def _own(stored: str) -> str:
    """From the names of DeepSeek's inference code, which the release has: `layers.0.attn.wq_a.weight`.

    transformers writes them too, but for a `model.` in front and a few that it does not turn back.
    """
    if not (match := _LAYER.fullmatch(stored)):
        first, dot, rest = stored.partition(".")
        name = _ENDS.get(first, f"model.{first}" if first.startswith("hc_head") else first) + dot + rest
        return name.replace("model.hc_head.hc_", "model.hc_head_")
    part, *words = match[2].split(".")
    if part == "attn" and words:
        words[0] = _IN_ATTENTION.get(words[0], words[0])
    return ".".join(["model", match[1], _IN_A_LAYER.get(part, part), *(_IN_AN_MLP.get(w, w) for w in words)])


def _stored(module: str) -> str:
    if not (match := _LAYER.fullmatch(module)):
        return {name: short for short, name in _ENDS.items()}.get(module, module)
    shorter = {name: short for short, name in (_IN_A_LAYER | _IN_ATTENTION | _IN_AN_MLP).items()}
    return ".".join([match[1], *(shorter.get(word, word) for word in match[2].split("."))])


CONVENTIONS = Conventions(_own, _stored, fused=True, peft_excludes=COMPRESSORS, sglang_targets=PROJECTIONS)
"""SGLang fuses its attention in ways that nibble does not write."""
