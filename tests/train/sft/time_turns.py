"""Times SFT on one chat of 25 turns and on one of 100, and the tokenizing of many short chats.

OMP_NUM_THREADS=1 python tests/train/sft/time_turns.py MODEL RECORD.json
"""

import sys
import time
from functools import partial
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


def timed(works, rounds):
    """They take turns, so that a change in the machine's speed reaches all alike."""
    runs = [[] for _ in works]
    for work, times in [*zip(works, runs, strict=True)] * rounds:
        start = time.process_time()
        work()
        times.append(round(time.process_time() - start, 5))
    return [{"cpu_seconds": median(times), "rounds": times} for times in runs]


def bare_attention(tokens):
    """torch's causal kernel by itself, forward and backward, once for each layer."""
    shape = model.architecture.attention
    sizes = [(1, heads, tokens, shape.key_size) for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
    inputs = [torch.randn(size, requires_grad=True) for size in sizes]
    for _ in range(model.architecture.layers):
        functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True).sum().backward()


def measure(*lengths):
    chats = [talk(turns) for turns in lengths]
    examples = [example for [example] in tokenize(template, chats)]
    tokens = [len(example.prompt) + len(example.completion) for example in examples]
    found = [{"turns": turns, "tokens": count} for turns, count in zip(lengths, tokens, strict=True)]
    for name, work, inputs, rounds in (
        ("bare_attention", bare_attention, tokens, 5),
        ("tokenizing", lambda chat: list(tokenize(template, [chat])), chats, 21),
        ("tokenizing_turn_by_turn", lambda chat: list(template.examples(chat)), chats, 5),
        ("forward_and_backward", lambda example: mean_loss(model, [example], 4096), examples, 9),
    ):
        for row, times in zip(found, timed([partial(work, x) for x in inputs], rounds), strict=True):
            row[name] = times
    return found


name, record = sys.argv[1:]
template = Template(locate(name), {})
model = load_model(name, None, ModelSettings(device="cpu"), LoraSettings(rank=16))
chats = [talk(1, start) for start in range(MANY)]
found = {
    "command": f"OMP_NUM_THREADS=1 python tests/train/sft/time_turns.py {name} {record}",
    "chats": measure(25, 100),
    "many_chats": {"chats": MANY, **timed([lambda: list(tokenize(template, chats))], 3)[0]},
}
print(found)
write_json(Path(record), {"format_version": 1, **provenance(), **found})
