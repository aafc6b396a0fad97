"""What `nibble memory` prints and writes: a plan, a measurement beside its plan, or the three variants."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from nibble.memory.activations import input_bytes
from nibble.memory.fit import (
    GPU_RESERVE,
    GPUS,
    MOST_RANKS,
    gpus_that_hold,
    leanest_layout,
    least_peak,
    room_here,
    with_choices,
    with_most_savings,
    with_offload_chosen,
)
from nibble.memory.planner import GB, host_plan, offloaded_bytes, plan
from nibble.memory.setup import Setup, is_full_size
from nibble.system.progress import progress
from nibble.system.provenance import provenance

FORMAT_VERSION = 1
ENOUGH = "24 GB"


def single(model: str, setup: Setup, measured: bool) -> dict[str, Any]:
    """A plan has the choices that a run would make. A measurement is of the set-up as it is given."""
    chosen = [row for gpu in GPUS if (row := _chosen(setup, gpu))] if setup.device == "cuda" else []
    least, planned_for = replace(setup.unsplit(), least_cache=True), None
    is_long = least.tokens > setup.tokens  # A run offloads for its usual micro-batch, not for its longest.
    if not measured:
        planned_for, room = _place(setup, [row["card"] for row in chosen])
        fewest = with_offload_chosen(replace(setup, least_cache=True), room)
        setup = with_choices(replace(fewest, least_cache=setup.least_cache), room)
    planned, figures = plan(setup), _variant(setup, measured)
    if not measured:
        if planned.peak > room:  # The cache takes what is left, and at least one sample's.
            one = plan(replace(setup, least_cache=True)).sampler
            planned = replace(planned, sampler=max(planned.sampler - int(planned.peak - room) - 1, one))
        figures |= dict.fromkeys(("peak_gb", "planned_peak_gb"), planned.peak / GB)
        figures |= {"weights_gb": planned.weights / GB, "planned_for": planned_for, "room_gb": room / GB}
    record = _heading(model, setup, measured) | figures
    if on_host := offloaded_bytes(setup):
        record |= {"offloaded_layers": len(on_host), "host_gb": sum(on_host) / GB}
        record["host_parts_gb"] = {part: size / GB for part, size in host_plan(setup)._asdict().items()}
    if setup.tile or setup.on_host:
        record |= {"tile": setup.tile, "inputs_on_host": setup.on_host}
        record["inputs_on_host_gb"] = setup.on_host * input_bytes(setup) / GB
    record["parts_gb"] = {part: size / GB for part, size in asdict(planned).items()}
    if setup.device == "cuda":
        record["cards"] = [row["card"] for row in chosen]
    if setup.device == "cuda" and not measured:
        record |= {
            "chosen": chosen,
            "gpus_with_offload": [gpu for gpu in _with_offload(least) if gpu not in record["cards"]],
            "offload_must_be_set": is_long,
            "leanest_layouts": _leanest_layouts(with_most_savings(least)),
        }
    return record


def _place(setup: Setup, holders: list[str]) -> tuple[str, float]:
    """Where a run would be, and its room: here, or for want of a GPU, on an H100 or a GPU that holds it."""
    if setup.device == "cpu" or torch.cuda.is_available():
        return "this machine", room_here(setup.device, setup.ranks)
    gpu = holders[0] if holders and "H100" not in holders else "H100"
    return gpu, GPUS[gpu] - GPU_RESERVE


def comparison(model: str, setup: Setup, measured: bool) -> dict[str, Any]:
    if not setup.packed:
        setup = setup.repacked("experts" if setup.architecture.experts else "all")
    setups = {
        "bf16": replace(setup.repacked("none"), stored_bytes=2).changed("model", layouts=1),
        "two-layouts": setup.changed("model", layouts=2),
        "one-layout": setup.changed("model", layouts=1),
    }
    setups["two-layouts"].check()
    variants = []
    with progress("memory", len(setups)) as advance:
        for name, variant in setups.items():
            variants.append({"name": name, **_variant(variant, measured)})
            if measured:
                advance(note=name)
    return _heading(model, setup, measured) | {"variants": variants}


def _heading(model: str, setup: Setup, measured: bool) -> dict[str, Any]:
    origin, settings = provenance(), setup.settings
    return {
        "format_version": FORMAT_VERSION,
        "model": Path(model).resolve().name if Path(model).exists() else model,
        "device": origin["hardware"].get("gpu", "cuda")
        if measured and setup.device == "cuda"
        else setup.device,
        "full_size": is_full_size(setup.architecture),
        "layers": setup.architecture.layers,
        "tokens": setup.tokens,
        "layout": dict(setup.layout),
        "pack": setup.pack,
        "load": setup.load,
        "recompute": bool(settings.model.recompute),
        "recomputed_layers": setup.recomputed_layers,
        "lora": settings.lora.model_dump(mode="json"),
        **origin,
    }


def _variant(setup: Setup, measured: bool) -> dict[str, Any]:
    planned, model = plan(setup), setup.settings.model
    figures = {
        "measured": False,
        "emulated": bool(setup.packed) and model.layouts == 2 and model.backend != "te",
        "weights_gb": None,
        "peak_gb": None,
        "planned_weights_gb": planned.weights / GB,
        "planned_peak_gb": planned.peak / GB,
    }
    return figures | _measured(setup) if measured else figures


def _measured(setup: Setup) -> dict[str, Any]:
    from nibble.memory.profiler import MICRO_BATCHES, measure

    measurement = measure(setup)
    if measurement.weights is None:
        return {}
    steps = {
        load: {
            "peak_gb": reading.peak / GB,
            "reserved_gb": reading.reserved and reading.reserved / GB,
            "planned_peak_gb": plan(replace(setup, load=load)).peak / GB,
            "micro_batches": MICRO_BATCHES,
            **figures,
        }
        for load, (reading, figures) in measurement.steps.items()
    }
    return {
        "measured": True,
        "weights_gb": measurement.weights / GB,
        "peak_gb": steps.get(setup.load, {}).get("peak_gb"),
        "communication": "left out" if setup.ranks > 1 else "none needed",
        "steps": steps,
    }


def _chosen(setup: Setup, gpu: str) -> dict[str, Any] | None:
    """What a run on that GPU takes, if it fits. RL's cache gets the room that is left."""
    chosen = with_choices(
        replace(setup, least_cache=True).changed("model", offload=False), room := GPUS[gpu] - GPU_RESERVE
    )
    figures: dict[str, float] = {"tokens": chosen.tokens, "recomputed_layers": chosen.recomputed_layers}
    figures |= {"host_gb": chosen.on_host * input_bytes(chosen) / GB}
    peak = plan(chosen).peak
    return {"card": gpu, **figures, "peak_gb": peak / GB} if peak <= room else None


def _with_offload(setup: Setup) -> list[str]:
    """The GPUs that hold it once all routed experts are on the host, and their LoRA if it may go."""
    model = setup.settings.model
    if not setup.architecture.experts or model.offload is False:
        return []
    layers = len(setup.architecture.sparse_layers)
    most = setup.changed("model", offloaded_layers=layers, offload_lora=model.offload_lora is not False)
    return gpus_that_hold(least_peak(most))


def _leanest_layouts(setup: Setup) -> list[dict[str, Any]]:
    """For 1, 2, 4 and more ranks, until a common GPU is enough or more ranks save nothing."""
    rows: list[dict[str, Any]] = []
    ranks = 1
    while ranks <= MOST_RANKS:
        leanest = leanest_layout(setup, ranks)
        gpus = gpus_that_hold(peak := plan(leanest).peak)
        if rows and peak / GB >= rows[-1]["peak_gb"]:
            break
        rows.append({"ranks": ranks, **dict(leanest.layout), "peak_gb": peak / GB, "cards": gpus})
        if ENOUGH in gpus:
            break
        ranks *= 2
    return rows
