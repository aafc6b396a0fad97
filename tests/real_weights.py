"""Compares the logits of pretrained models on one chat with transformers', both in fp32 on a CPU.

python tests/real_weights.py RECORD.json MODEL...
"""

import sys
from pathlib import Path

import torch
from tiny_models import ModelSettings, load_model, logits_of
from transformers import AutoModelForCausalLM, AutoTokenizer

from nibble.system.files import write_json
from nibble.system.provenance import provenance

CHAT = [
    {"role": "user", "content": "Name the capital of France, and say why it matters."},
    {"role": "assistant", "content": "Paris is the capital of France and the seat of its government."},
]


@torch.no_grad()
def compare(name):
    """One side is freed before the other is loaded."""
    tokens = AutoTokenizer.from_pretrained(name).apply_chat_template(CHAT, return_tensors="pt")["input_ids"]
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    theirs = AutoModelForCausalLM.from_pretrained(name, **options)(tokens).logits
    ours = logits_of(load_model(name, settings=ModelSettings(device="cpu")), tokens.tolist())
    return {
        "model": name,
        "tokens": tokens.numel(),
        "largest_logit": theirs.abs().max().item(),
        "largest_difference": (ours - theirs).abs().max().item(),
    }


record, *names = sys.argv[1:]
print(models := list(map(compare, names)))
write_json(Path(record), {"format_version": 1, **provenance(), "models": models})
