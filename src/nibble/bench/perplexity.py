"""A model's perplexity in transformers, before and after a trip through NVFP4."""

import hashlib
import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from nibble.checkpoint import Checkpoint, locate
from nibble.checkpoint.convert import dequantize_checkpoint, quantize_checkpoint
from nibble.checkpoint.inspection import describe
from nibble.system.progress import progress
from nibble.system.provenance import provenance

WINDOW = 1024


def measure(model: str, tokens: int) -> dict[str, Any]:
    """The text is the language reference that ships with Python, so it varies with the version."""
    source = locate(model)
    text = "\n".join(topics[name] for name in sorted(topics))
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids[:tokens]
    windows = [window for window in torch.tensor(ids).split(WINDOW) if len(window) > 1]
    with tempfile.TemporaryDirectory() as scratch:
        packed, unpacked = Path(scratch) / "nvfp4", Path(scratch) / "bf16"
        report = quantize_checkpoint(source, packed)
        dequantize_checkpoint(packed, unpacked)
        rows = {
            name: {
                "perplexity": _perplexity(values, windows, name),
                "bits_per_weight": describe(Checkpoint.open(stored), read_values=False)["bits_per_weight"],
            }
            for name, stored, values in (("before", source, source), ("after", packed, unpacked))
        }
    return {
        "format_version": 1,
        **provenance(),
        "model": model,
        "text": "pydoc_data.topics, in the order of their names",
        "text_sha256": hashlib.sha256(text.encode()).hexdigest(),
        "tokens": len(ids),
        "window": WINDOW,
        "relative_error": report["relative_error"],
        **rows,
    }


def table(figures: dict[str, Any]) -> str:
    lines = [f"{figures['model']}, {figures['tokens']:,} tokens", "        perplexity  bits per weight"]
    for name in ("before", "after"):
        lines.append(f"{name:7} {figures[name]['perplexity']:10.2f} {figures[name]['bits_per_weight']:16.2f}")
    return "\n".join(lines)


@torch.no_grad()
def _perplexity(folder: Path, windows: list[torch.Tensor], title: str) -> float:
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
    )
    total = 0.0
    with progress(title, len(windows)) as advance:
        for window in windows:
            total += float(model(window[None], labels=window[None], use_cache=False).loss) * (len(window) - 1)
            advance()
    return math.exp(total / sum(len(window) - 1 for window in windows))
