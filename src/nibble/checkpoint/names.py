"""What a tensor's name says about its place in the model."""

import re
from collections.abc import Sequence
from typing import Literal

from nibble.nvfp4 import BLOCK

Pack = Literal["experts", "all"]

EMBED_TOKENS, LM_HEAD = TABLES = "model.embed_tokens", "lm_head"
"""The two modules that have a row for each token."""

EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<number>\d+)\.(?P<projection>[^.]+)(\.weight)?")

SHARD = re.compile(r"(?P<table>.*)\.shard_\d+(\.weight)?")

# Servers run each of these groups as one matrix, with one tensor scale.
FUSED = (
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_proj", "k_proj", "v_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)

_NEVER_PACKED = re.compile(
    r"""(^|\.)(
        \w*embed\w* | wte | wpe | shared | relative_attention_bias  # tables that are looked up
        | (lm_)?head | gate | router | shared_expert_gate | indexer | compressor | wo_a
        | ple | \w*hyper_connection\w* | per_layer_model_projection
    )\.""",
    re.VERBOSE,
)


def packs(name: str, shape: Sequence[int], pack: Pack) -> bool:
    """Whether `nibble quantize --pack PACK` packs the tensor."""
    return is_linear(name, shape) and shape[-1] % BLOCK == 0 and (pack == "all" or is_routed(name))


def is_linear(name: str, shape: Sequence[int]) -> bool:
    """A linear layer's weight, other than the embeddings, the output head, a router or the indexer."""
    return name.endswith(".weight") and len(shape) == 2 and min(shape) > 0 and not _NEVER_PACKED.search(name)


def is_routed(name: str) -> bool:
    return ".experts." in name


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def fused_with(name: str) -> list[str]:
    """The weights that would share a tensor scale with this one, itself included."""
    parent, _, leaf = module_of(name).rpartition(".")
    return next(
        ([f"{parent}.{x}.weight" for x in group] for group in FUSED if parent and leaf in group), [name]
    )


def layer_of(name: str) -> int | None:
    match = re.search(r"(?:^|\.)(?:layers|layer|h|block)\.(\d+)\.", name)
    return int(match[1]) if match else None


def natural_order(name: str) -> str:
    """A sort key that puts layer 2 before layer 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(6), name)
