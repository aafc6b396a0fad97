"""Times SFT on one chat of 25 turns and on one of 100, and the tokenizing of many short chats.

OMP_NUM_THREADS=1 python tests/train/sft/time_turns.py MODEL RECORD.json
"""

import sys
import time
from pathlib import Path
from statistics import median

import torch
from torch.nn import functional

from nibble.checkpoint import locate
from nibble.data import Chat
from nibble.data.template import Template
from nibble.data.tokenizing import tokenize
from nibble.model.load import load_model
from nibble.model.settings import LoraSettings, ModelSettings
from nibble.system.files import write_json
from nibble.system.provenance import provenance
from nibble.train.sft.loop import mean_loss

MANY = 20_000


def talk(turns, start=0):
    texts = [(f"{n} + 1?", f"{n + 1}.") for n in range(start, start + turns)]
    roles = "user", "assistant"
    return Chat(
        [{"role": r, "content": text} for pair in texts for r, text in zip(roles, pair, strict=True)], ""
    )


def timed(work, repeats):
    runs = []
    for _ in range(repeats):
        cpu, wall = time.process_time(), time.perf_counter()
        work()
        runs.append((time.process_time() - cpu, time.perf_counter() - wall))
    cpu, wall = (round(median(each), 5) for each in zip(*runs, strict=True))
    return {"cpu_seconds": cpu, "wall_seconds": wall, "median_of": repeats}


def bare_attention(tokens):
    """torch's causal kernel by itself, forward and backward, once for each layer."""
    shape = model.architecture.attention
    sizes = [(1, heads, tokens, shape.key_size) for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
    inputs = [torch.randn(size, requires_grad=True) for size in sizes]
    for _ in range(model.architecture.layers):
        functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True).sum().backward()


def measure(turns):
    chat = talk(turns)
    [[example]] = tokenize(template, [chat])
    tokens = len(example.prompt) + len(example.completion)
    return {
        "turns": turns,
        "tokens": tokens,
        "bare_attention": timed(lambda: bare_attention(tokens), 3),
        "tokenizing": timed(lambda: list(tokenize(template, [chat])), 21),
        "tokenizing_turn_by_turn": timed(lambda: list(template.examples(chat)), 5),
        "forward_and_backward": timed(lambda: mean_loss(model, [example], 4096), 3),
    }


name, record = sys.argv[1:]
template = Template(locate(name), {})
model = load_model(name, None, ModelSettings(device="cpu"), LoraSettings(rank=16))
chats = [talk(1, start) for start in range(MANY)]
found = {
    "command": f"OMP_NUM_THREADS=1 python tests/train/sft/time_turns.py {name} {record}",
    "chats": [measure(25), measure(100)],
    "many_chats": {"chats": MANY, **timed(lambda: list(tokenize(template, chats)), 3)},
}
print(found)
write_json(Path(record), {"format_version": 1, **provenance(), **found})
