"""Qwen4-MoE: Qwen4 with Qwen3-Next's experts in every layer, and in some layers a table of n-grams."""

from dataclasses import replace

from nibble.model.architecture import Architecture
from nibble.model.config_keys import Config, require
from nibble.model.families import qwen4
from nibble.model.families.qwen3_next import gated_experts
from nibble.model.layers.ngrams import Ngrams

CONVENTIONS = replace(qwen4.CONVENTIONS, fused=True)


def architecture(config: Config) -> Architecture:
    require(config, decoder_sparse_step=1, mlp_only_layers=[])
    dense = {"intermediate_size": config["moe_intermediate_size"]}  # No layer is.
    config = {**qwen4.DEFAULTS, "indexer_n_heads": 4, **config, **dense}
    numbers = sorted(set(config.get("ple_layer_ids") or ()))  # They count from 1.
    if not set(numbers) <= set(range(1, config["num_hidden_layers"] + 1)):
        raise ValueError(
            f"ple_layer_ids={numbers} are not all among its {config['num_hidden_layers']} layers"
        )
    ngrams = tuple((number - 1, _ngrams(config, place)) for place, number in enumerate(numbers))
    return qwen4.connected(config, gated_experts(config, config.get("norm_topk_prob", True)), ngrams)


def _ngrams(config: Config, number: int) -> Ngrams:
    boundary = ends[0] if isinstance(ends := config["eos_token_id"], list) else ends
    if type(boundary) is not int:
        raise ValueError(f"its n-grams end at eos_token_id, which is {boundary!r:.40}")
    return Ngrams(
        copies=config["hc_count"],
        hidden=config["hidden_size"],
        longest=config.get("ngram_size", 3),
        heads_each=config.get("heads_per_ngram", 8),
        width=config.get("ple_embed_dim") or config["hidden_size"],
        least_rows=config.get("ngram_vocab_size_base", 20_000_000),
        multiple=config.get("make_ngram_vocab_size_divisible_by", 128),
        shards=config.get("split_ngram_parts", 512),
        taps=config.get("ple_conv_kernel_size", 4),
        boundary=boundary,
        number=number,
    )
