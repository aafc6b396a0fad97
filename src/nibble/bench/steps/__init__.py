"""Whole steps at a real model's shape, with random weights: sampling, training and RL."""

import gc
from collections.abc import Sequence
from typing import Any

import torch

from nibble.bench.steps import sampling, training, with_transformers
from nibble.bench.steps.rl import time_rl
from nibble.bench.steps.workload import Shape, copy_rate, open_shape
from nibble.system.progress import notice
from nibble.system.provenance import provenance


def measure(
    shapes: Sequence[str], parts: Sequence[str], rows: Sequence[int], layers: int | None, peers: bool
) -> dict[str, Any]:
    opened = [open_shape(name, layers, rows) for name in shapes]
    rate = copy_rate(opened[0].setup.device)
    record: dict[str, Any] = {
        "copy_gb_per_second": round(rate / 1e9),
        "sampling": [],
        "uneven": [],
        "agreement": [],
        "training": [],
        "rl": [],
    }
    for shape in opened:
        found = _with_nibble(shape, parts, rate) if set(parts) != {"rl"} else {}
        _free()
        if peers and shape.setup.ranks == 1 and found:  # transformers cannot hold one rank of a model.
            notice(f"{shape.name}: transformers")
            with_transformers.add_peers(shape, found.get("sampling", []), found.get("training", []))
            _free()
        if "rl" in parts and shape.setup.ranks == 1:
            notice(f"{shape.name}: nibble rl")
            found["rl"] = [time_rl(shape)]
        for part, entries in found.items():
            record[part] += [
                {"shape": shape.name, "layers": shape.setup.architecture.layers, **entry} for entry in entries
            ]
    origin = provenance()
    return {"format_version": 1, "card": origin["hardware"].get("gpu"), **origin, **record}


def _with_nibble(shape: Shape, parts: Sequence[str], rate: float) -> dict[str, list[dict[str, Any]]]:
    found: dict[str, list[dict[str, Any]]] = {}
    notice(f"{shape.name}: building the model")
    with shape.model() as model:
        if "sampling" in parts:
            notice(f"{shape.name}: sampling")
            found |= sampling.measure(model, shape, rate)
            _free()
        if "training" in parts:
            notice(f"{shape.name}: training")
            found["training"] = [training.measure(model, shape)]
    return found


def _free() -> None:
    gc.collect()
    torch.cuda.empty_cache()
