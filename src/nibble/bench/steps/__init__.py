"""Whole steps at a real model's shape, with random weights: sampling, training and RL."""

from collections.abc import Iterator, Sequence
from functools import reduce
from importlib.util import find_spec
from typing import Any

from nibble.bench.steps import prefill, sampling, training, with_transformers
from nibble.bench.steps.peers import add_peers, require_peers
from nibble.bench.steps.rl import time_rl
from nibble.bench.steps.variants import Variant
from nibble.bench.steps.workload import RECIPES, Shape, copy_rate, free, open_shape
from nibble.errors import Refusal
from nibble.settings import merge, parse_override
from nibble.system.extras import install_extra
from nibble.system.progress import notice
from nibble.system.provenance import provenance

TABLES = ("sampling", "uneven", "agreement", "training", "rl")
LATER_TABLES = ("variants", "trl", "prefill")
"""Earlier records lack these."""

FORMER_LORA = {"rank": 16, "experts": "each"}

Found = dict[str, list[dict[str, Any]]]


def measure(
    shapes: Sequence[str],
    parts: Sequence[str],
    rows: Sequence[int],
    layers: int | None,
    peers: Sequence[str],
    overrides: Sequence[str] = (),
    variants: Sequence[str] = (),
    profiled: bool = False,
) -> Iterator[dict[str, Any]]:
    """The record, each time that it has grown. A whole run takes minutes, and a later part may not fit."""
    require_peers(peers)
    if "trl" in parts and not (find_spec("trl") and find_spec("peft")):
        raise Refusal(f"--part trl needs TRL and PEFT: {install_extra('peers')}")
    if set(parts) <= {"rl", "trl"} and set(shapes) <= RECIPES.keys():
        raise Refusal(f"{shapes[0]} is one rank of a model, and `nibble rl` needs a whole one")
    if (variants or profiled) and "training" not in parts:
        raise Refusal("--variant and --profile are of the training step, so they need --part training")
    opened = [open_shape(name, layers, rows, overrides) for name in shapes]
    varied = [[Variant.parse(words, shape) for words in variants] for shape in opened]
    rate = copy_rate(opened[0].setup.device)
    origin = provenance()
    record = {"format_version": 1, "card": origin["hardware"].get("gpu"), **origin}
    record |= {"copy_gb_per_second": round(rate / 1e9)}
    record |= {part: [] for part in TABLES + LATER_TABLES}

    def add(shape: Shape, found: Found) -> dict[str, Any]:
        heading = {
            "shape": shape.name,
            "layers": shape.setup.architecture.layers,
            "lora": shape.lora,
            "commit": origin["commit"],
            "measured_by": origin["command"],
            **({"set": list(overrides)} if overrides else {}),
        }
        for part, entries in found.items():
            record[part] += [heading | entry for entry in entries]
        return record

    for shape, others in zip(opened, varied, strict=True):
        for found in _measure_shape(shape, parts, rate, others, profiled):
            yield add(shape, found)
            free()
    # The peers come last, since one that fails may leave the GPU unusable to this process.
    for shape in (shape for shape in opened if shape.is_whole):
        own = (
            [row for row in record[part] if row["shape"] == shape.name] for part in ("sampling", "training")
        )
        for _ in add_peers(peers, shape, *own):
            yield record
        if "trl" in parts and with_transformers.can_train(shape):
            from nibble.bench.steps.with_trl import time_grpo

            notice(f"{shape.name}: TRL")
            free()
            yield add(shape, {"trl": [time_grpo(shape)]})


def added_to(earlier: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """Keeps what an earlier record of the same GPU has for other shapes, LoRAs, settings and parts."""
    if "card" not in earlier or earlier["card"] != record["card"]:
        return record
    tables = {}
    for table in TABLES + LATER_TABLES:
        timed = [_subject(entry) for entry in record[table]]
        kept = [
            {"commit": earlier["commit"], "lora": _former_lora(entry)} | entry
            for entry in earlier.get(table, ())
            if _subject(entry) not in timed
        ]
        tables[table] = record[table] + kept
    return record | tables


def _former_lora(entry: dict[str, Any]) -> dict[str, Any]:
    """That of an entry that names none, from before the steps took the model's default."""
    recipe = RECIPES[entry["shape"]].settings if entry["shape"] in RECIPES else {"lora": FORMER_LORA}
    lora = reduce(merge, map(parse_override, entry.get("set", ())), recipe)["lora"]
    return {key: lora[key] for key in FORMER_LORA}


def _subject(entry: dict[str, Any]) -> tuple[Any, ...]:
    return entry["shape"], entry.get("lora") or _former_lora(entry), entry.get("set"), entry.get("variant")


def _measure_shape(
    shape: Shape, parts: Sequence[str], rate: float, variants: Sequence[Variant], profiled: bool
) -> Iterator[Found]:
    found: Found = {"sampling": [], "training": []}
    if set(parts) & found.keys():
        notice(f"{shape.name}: building the model")
        with shape.model() as model:
            if "training" in parts:  # First, so that its peak has nothing of the sampler's.
                notice(f"{shape.name}: training")
                found["training"] = [training.measure(model, shape, profiled) | {"peers": {}}]
                free()
            for variant in variants:
                notice(f"{shape.name}: training with {variant.words}")
                yield {"variants": [training.measure_variant(model, variant, profiled)]}
            if "sampling" in parts:
                notice(f"{shape.name}: sampling")
                found |= sampling.measure(model, shape, rate)
        del model
        yield found
    if "prefill" in parts:
        notice(f"{shape.name}: prefill")
        with shape.model() as model:
            entry = prefill.measure(model, shape)
        del model
        yield {"prefill": [entry]}
    if "rl" in parts and shape.is_whole:
        notice(f"{shape.name}: nibble rl")
        yield {"rl": [time_rl(shape)]}
