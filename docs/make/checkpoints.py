"""The rows of the table of published checkpoints, from the descriptions in tests/model/published/.

whole.jsonl has each release's config at its true depth. In its lists of modules `layers.{0-2,7}` stands for
those layers, and expert 0 for all. A release that has only a description of its first layers gets no sizes.
downloads.json has the Hub's counts, with their source and date.
"""

import json
import math
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nibble.errors import Refusal
from nibble.memory import fit
from nibble.memory.planner import GB
from nibble.memory.setup import read_setup
from nibble.model.families import text_model
from nibble.train.settings import SftSettings

PUBLISHED = Path(__file__).parents[2] / "tests/model/published"
TOKENS = 4096
COUNTS = json.loads((PUBLISHED / "downloads.json").read_text())


def described() -> list[list[str]]:
    whole = dict(map(json.loads, (PUBLISHED / "whole.jsonl").read_text().splitlines()))
    lines = {file.stem.replace("--", "/"): file.read_text() for file in PUBLISHED.glob("*.txt")}
    cut = {name: json.loads(text.partition("\n")[0]) for name, text in lines.items() if "FP4" in text}
    counts = COUNTS["downloads"]
    configs = sorted((cut | whole).items(), key=lambda pair: (-counts.get(pair[0], 0), pair[0].lower()))
    return [
        [f"`{name}`", f"{counts[name]:,}" if name in counts else "", *_cells(unfolded(config), name in whole)]
        for name, config in configs
    ]


def unfolded(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: unfolded(each) for key, each in value.items() for name in _names(key)}
    if isinstance(value, list):
        return [name for each in value for name in (_names(each) if isinstance(each, str) else [each])]
    return value


def _names(pattern: str) -> Iterator[str]:
    if not (found := re.search(r"(?<=layers\.)\{([\d,-]+)\}", pattern)):
        yield pattern
    for run in found[1].split(",") if found else ():
        first, _, last = run.partition("-")
        yield from (pattern.replace(found[0], str(n)) for n in range(int(first), int(last or first) + 1))


def _cells(config: dict[str, Any], is_whole: bool) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        try:
            setup = read_setup(folder, SftSettings(), TOKENS)
        except Refusal as refusal:
            return [f"Not possible: {str(refusal).partition(';')[0]}", *[""] * 5]
    verdict = f"`{text_model(config)['model_type']}`"
    if not is_whole:
        return [verdict, *[""] * 5]
    sizes = {name: math.prod(w.shape) * (w.experts or 1) for name, w in setup.architecture.weights.items()}
    total, peak = sum(sizes.values()), fit.least_peak(setup)
    share, layers = sum(sizes[name] for name in setup.packed) / total, setup.architecture.sparse_layers
    offloaded = fit.least_peak(setup.changed("model", offloaded_layers=len(layers)))
    gpus = [next(iter(fit.gpus_that_hold(each)), "several") for each in (peak, offloaded)]
    return [
        verdict,
        f"{total / 1e9:,.0f}B",
        f"{share:.0%}",
        f"{peak / GB:,.1f}",
        gpus[0],
        gpus[1] * bool(layers),
    ]
