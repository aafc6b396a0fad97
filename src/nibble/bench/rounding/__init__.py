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
from collections.abc import Iterable, Iterator, Sequence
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
from nibble.quantization.settings import RoundingSettings
from nibble.system.provenance import provenance

WINDOW = 512
TEXTS = {
    "prose": "\n".join(topics[name] for name in sorted(topics)),
    "code": "\n".join(map(inspect.getsource, (argparse, ast, tarfile))),
}


def measure(
    model: str, methods: Sequence[str], tokens: int, keep: Path | None, peer: bool, text: RoundingSettings
) -> dict[str, Any]:
    """The texts ship with Python, so they vary with its version. Calibration sees neither."""
    if (text.calibration or text.seed) and not (peer or "calibrated" in methods):
        raise Refusal("--calibration and --seed are of calibrated rounding, so they need --method calibrated")
    if keep:
        require_new(keep)
    source = locate(model)
    rows: dict[str, Any] = dict.fromkeys(methods)
    given = [f"--seed={text.seed}", *([f"--calibration={text.calibration}"] if text.calibration else [])]
    tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    windows = {kind: _windows(tokenizer, scored, -(-tokens // WINDOW)) for kind, scored in TEXTS.items()}
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        for method in sorted(methods, key="calibrated".__ne__):  # It is the one that may refuse a file.
            flags = [f"--rounding={method}", *(given if method == "calibrated" else [])]
            rows[method] = timed("-m", "nibble", "quantize", model, folder / method, *flags)
            report = json.loads((folder / method / REPORT).read_bytes())
            rows[method]["report"] = {k: v for k, v in report.items() if k not in ("layers", "modules")}
        exact = load(source)
        wanted = {kind: list(_predictions(exact, found)) for kind, found in windows.items()}
        del exact
        for method in methods:
            with tempfile.TemporaryDirectory() as unpacked:
                dequantize_checkpoint(folder / method, Path(unpacked, "bf16"))
                rows[method] |= _scores(load(Path(unpacked, "bf16")), wanted, windows)
        if peer:
            from nibble.bench.rounding.peer import round_with_modelopt

            version = round_with_modelopt(theirs := load(source), source, Path(scratch), text)
            rows["modelopt"] = {"version": version, **_scores(theirs, wanted, windows)}
    flags = [f"--model={model}", f"--tokens={tokens}", *(f"--method={method}" for method in methods), *given]
    return {
        "format_version": 1,
        "command": shlex.join(["nibble", "bench", "rounding", *flags, *(["--peer"] if peer else [])]),
        **provenance(),
        "model": model,
        "texts": {"prose": "pydoc_data.topics", "code": "the source of argparse, ast and tarfile"},
        "texts_sha256": hashlib.sha256("".join(TEXTS.values()).encode()).hexdigest(),
        "tokens": {kind: sum(map(len, found)) for kind, found in windows.items()},
        "source": {kind: _score(wanted[kind], wanted[kind], windows[kind]) for kind in windows},
        "methods": rows,
    }


def table(figures: dict[str, Any]) -> str:
    tokens, python = figures["tokens"]["prose"], figures["versions"]["python"]
    lines = [f"{figures['model']}, on {tokens:,} tokens each of Python {python}'s reference and of its code"]
    lines.append(
        f"{'':12}" + "".join(f"{kind:>8} KL  same top  perplexity" for kind in TEXTS) + "  to quantize"
    )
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
def _predictions(model: Any, windows: list[Tensor]) -> Iterator[Tensor]:
    for window in windows:
        yield model(window[None], use_cache=False).logits[0, :-1].log_softmax(-1)


def _scores(model: Any, wanted: dict[str, list[Tensor]], windows: dict[str, list[Tensor]]) -> dict[str, Any]:
    return {kind: _score(_predictions(model, windows[kind]), wanted[kind], windows[kind]) for kind in windows}


def _score(found: Iterable[Tensor], wanted: list[Tensor], windows: list[Tensor]) -> dict[str, Any]:
    divergences, agreed, surprise = [], 0, 0.0
    for found_NV, wanted_NV, window in zip(found, wanted, windows, strict=True):
        divergences.append(float((wanted_NV.exp() * (wanted_NV - found_NV)).sum()))
        agreed += int((wanted_NV.argmax(1) == found_NV.argmax(1)).sum())
        surprise -= float(found_NV.gather(1, window[1:, None]).sum())
    count = sum(map(len, wanted))
    return {
        "kl": sum(divergences) / count,
        "top_token_agreement": agreed / count,
        "perplexity": math.exp(surprise / count),
        "kl_sums_by_window": divergences,
    }
