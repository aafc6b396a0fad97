"""What each way of rounding costs: its time and memory, and in transformers its KL from the source."""

import argparse
import ast
import hashlib
import inspect
import json
import math
import os
import shlex
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from nibble.checkpoint import locate
from nibble.checkpoint.convert import dequantize_checkpoint
from nibble.checkpoint.folder import REPORT, require_new
from nibble.errors import Refusal
from nibble.system.provenance import provenance

WINDOW = 512
TEXTS = {
    "prose": "\n".join(topics[name] for name in sorted(topics)),
    "code": "\n".join(map(inspect.getsource, (argparse, ast, tarfile))),
}


def measure(
    model: str, methods: Sequence[str], tokens: int, keep: Path | None, peer: bool, calibration: Path | None
) -> dict[str, Any]:
    """The texts ship with Python, so they vary with its version. Calibration sees neither."""
    if keep:
        require_new(keep)
    source, rows = locate(model), {}
    given = [f"--calibration={calibration}"] if calibration else []
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    windows = {kind: _windows(tokenizer, text, -(-tokens // WINDOW)) for kind, text in TEXTS.items()}
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        for method in methods:
            flags = [f"--rounding={method}", *(given if method == "calibrated" else [])]
            rows[method] = timed("-m", "nibble", "quantize", model, folder / method, *flags)
            report = json.loads((folder / method / REPORT).read_bytes())
            rows[method]["report"] = {k: v for k, v in report.items() if k not in ("layers", "modules")}
        wanted = _predictions(load(source), windows)
        for method in methods:
            with tempfile.TemporaryDirectory() as unpacked:
                dequantize_checkpoint(folder / method, Path(unpacked, "bf16"))
                rows[method] |= _scores(_predictions(load(Path(unpacked, "bf16")), windows), wanted, windows)
        if peer:
            from nibble.bench.rounding.peer import round_with_modelopt

            version = round_with_modelopt(theirs := load(source), source, Path(scratch), calibration)
            rows["modelopt"] = {"version": version, **_scores(_predictions(theirs, windows), wanted, windows)}
    flags = [f"--model={model}", f"--tokens={tokens}", *(f"--method={method}" for method in methods), *given]
    return {
        "format_version": 1,
        "command": shlex.join(["nibble", "bench", "rounding", *flags, *(["--peer"] if peer else [])]),
        **provenance(),
        "model": model,
        "texts": {"prose": "pydoc_data.topics", "code": "the source of argparse, ast and tarfile"},
        "texts_sha256": hashlib.sha256("".join(TEXTS.values()).encode()).hexdigest(),
        "tokens": {kind: sum(map(len, found)) for kind, found in windows.items()},
        "source": _scores(wanted, wanted, windows),
        "methods": rows,
    }


def table(figures: dict[str, Any]) -> str:
    lines = [figures["model"], f"{'':12}" + "".join(f"{kind:>8} KL  same top  perplexity" for kind in TEXTS)]
    for name, row in {"source": figures["source"], **figures["methods"]}.items():
        scores = (row[kind] for kind in TEXTS)
        cells = (f"{s['kl']:11.4f} {s['top_token_agreement']:9.1%} {s['perplexity']:11.2f}" for s in scores)
        cost = f"  {row['cpu_seconds']:.0f} CPU s, {row['peak_gb']:.2f} GB" if "peak_gb" in row else ""
        lines.append(f"{name:12}{''.join(cells)}{cost}")
    return "\n".join(lines)


def timed(*arguments: str | Path) -> dict[str, Any]:
    """Runs Python in a process of its own. Call it while this one is small: Linux counts that in the peak."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise Refusal(f"the measured command ended with status {child.returncode}")
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_gb": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9,
    }


def load(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
    )


def _windows(tokenizer: Any, text: str, count: int) -> list[Tensor]:
    """Spread evenly over the text."""
    starts = ((2 * n + 1) * len(text) // (2 * count) for n in range(count))
    return [torch.tensor(tokenizer(text[at : at + 10 * WINDOW]).input_ids[:WINDOW]) for at in starts]


@torch.no_grad()
def _predictions(model: Any, windows: dict[str, list[Tensor]]) -> dict[str, Tensor]:
    return {
        kind: torch.cat([model(w[None], use_cache=False).logits[0, :-1].log_softmax(-1) for w in found])
        for kind, found in windows.items()
    }


def _scores(
    found: dict[str, Tensor], wanted: dict[str, Tensor], windows: dict[str, list[Tensor]]
) -> dict[str, Any]:
    scores = {}
    for kind, found_NV in found.items():
        targets_N1 = torch.cat([window[1:, None] for window in windows[kind]])
        pairs = zip(wanted[kind].split(64), found_NV.split(64), strict=True)
        scores[kind] = {
            "kl": sum(float((p.exp() * (p - q)).sum()) for p, q in pairs) / len(found_NV),
            "top_token_agreement": float((wanted[kind].argmax(1) == found_NV.argmax(1)).float().mean()),
            "perplexity": math.exp(-found_NV.gather(1, targets_N1).mean()),
        }
    return scores
