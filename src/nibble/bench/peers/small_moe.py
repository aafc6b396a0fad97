"""A Qwen3-MoE of 59 million random weights, as transformers saves it."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.utils.logging import disable_progress_bar

from nibble.bench.peers.workload import WORDS
from nibble.experiment.base.tokenizer import write_tokenizer

SHAPE = {
    "num_hidden_layers": 4,
    "hidden_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "norm_topk_prob": True,
    "vocab_size": 6144,
}


def write_small_moe(folder: Path) -> None:
    write_tokenizer(folder, [*WORDS, *(f" {word}" for word in WORDS)])
    disable_progress_bar()
    torch.manual_seed(0)
    config = Qwen3MoeConfig.from_dict(SHAPE | {"eos_token_id": 0})
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
