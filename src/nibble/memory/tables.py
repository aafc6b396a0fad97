"""The records of `nibble memory`, as text."""

from collections.abc import Iterator
from typing import Any


def table(record: dict[str, Any]) -> str:
    return "\n".join(_lines(record))


def _lines(record: dict[str, Any]) -> Iterator[str]:
    lora, layout = record["lora"], ", ".join(f"{name} {ways}" for name, ways in record["layout"].items())
    device = {"cpu": "the CPU", "cuda": "a GPU"}.get(record["device"], record["device"])
    model = f"{record['model']} ({record['layers']} layers)"
    some = record.get("recomputed_layers")
    recompute = "on" if record["recompute"] else f"in {some} layers" if some else "off"
    yield f"One rank of {model} on {device}: {layout}, pack {record['pack']}"
    yield (
        f"{record['tokens']} tokens a micro-batch, {record['load']} load, LoRA of rank {lora['rank']} "
        f"(experts: {lora['experts']}), recompute {recompute}"
    )
    yield ""
    if parts := record.get("parts_gb"):
        yield from (f"{part:13}{_size(size)}" for part, size in parts.items() if size)
        yield f"{'planned peak':13}{_size(record['planned_peak_gb'])}"
    if "room_gb" in record:
        yield f"{'room':13}{_size(record['room_gb'])}  on {record['planned_for']}"
    if "host_gb" in record:
        layers = record["offloaded_layers"]
        yield f"{'on the host':13}{_size(record['host_gb'])}  for the offloaded experts of {layers} layers"
        uses = {"lora": "their LoRA, with its optimizer and copies", "inputs": "all layers' inputs"}
        for part, size in record.get("host_parts_gb", {}).items():
            yield from [f"{'on the host':13}{_size(size)}  for {uses[part]}"] if size and part in uses else []
        yield f"{'host in all':13}{_size(sum(record['host_parts_gb'].values()))}"
    if layers := record.get("inputs_on_host"):
        yield f"{'on the host':13}{_size(record['inputs_on_host_gb'])}  for the inputs of {layers} layers"
    if record.get("tile"):
        yield f"MLPs and delta nets take {record['tile']:,} tokens at a time."
    if record["pack"] == "none" and "room_gb" in record:
        yield "No weight is quantized. `--pack experts` plans what `nibble quantize` makes of a MoE."
    if "cards" in record:
        yield f"GPUs that hold it{' whole' * ('host_gb' in record)}: {_gpus(record)}"
    if more := record.get("gpus_with_offload"):
        how = (
            "by model.offload=true" if record.get("offload_must_be_set") else "which a run chooses by itself"
        )
        yield f"With experts in host memory, {how}: {', '.join(more)}"
    if record.get("chosen"):
        yield "\nWhat a run chooses on each that holds it whole"
        uses_host = any(row["host_gb"] for row in record["chosen"])
        yield "GPU    micro-batch  layers recomputed       peak" + "  inputs on the host" * uses_host
        for row in record["chosen"]:
            line = f"{row['card']:7}{row['tokens']:11}{row['recomputed_layers']:19}{_size(row['peak_gb'])}"
            yield line + f"{_size(row['host_gb']):>20}" * bool(row["host_gb"])
    if "leanest_layouts" in record:
        yield "\nThe leanest layouts, with as much recompute as may be, and no smaller micro-batch"
        yield f"ranks{''.join(f'{name:>4}' for name in record['layout'])}       peak  GPUs"
        for row in record["leanest_layouts"]:
            ways = "".join(f"{row[name]:4}" for name in record["layout"])
            yield f"{row['ranks']:5}{ways}{_size(row['peak_gb'])}  {_gpus(row)}"
        if record["parts_gb"]["sampler"]:
            yield "\nThe tables count one sample's cache. The planned peak counts as many as fit."
    else:
        yield from _variants(record.get("variants") or [{"name": "this set-up", **record}], bool(parts))


def _variants(variants: list[dict[str, Any]], after_plan: bool) -> Iterator[str]:
    if after_plan and not variants[0]["measured"]:
        return
    yield "\n" * after_plan + f"{'':22}{'weights':>11}{'planned':>11}{'peak':>11}{'planned':>11}"
    for variant in variants:
        sizes = [variant[key] if variant["measured"] else None for key in ("weights_gb", "peak_gb")]
        yield (
            f"{variant['name'] + ', emulated' * variant['emulated']:22}{_size(sizes[0])}"
            f"{_size(variant['planned_weights_gb'])}{_size(sizes[1])}{_size(variant['planned_peak_gb'])}"
        )
        for load, step in variant.get("steps", {}).items():
            reserved = f", {_size(step['reserved_gb']).strip()} reserved" if step["reserved_gb"] else ""
            rows = (
                f"{step['rows']} rows, {step['busiest_expert']} for the busiest expert"
                if "rows" in step
                else "RL"
            )
            yield (
                f"  {load + ' load':42}{_size(step['peak_gb'])}{_size(step['planned_peak_gb'])}"
                f"  {rows}{reserved}"
            )
    if any(variant["peak_gb"] is None for variant in variants):
        yield "A dash was not measured, or did not fit."
    if any(variant.get("communication") == "left out" for variant in variants):
        yield "Communication is left out: the other ranks are absent, and no token travels."


def _gpus(row: dict[str, Any]) -> str:
    return ", ".join(row["cards"]) or "none"


def _size(gb: float | None) -> str:
    if gb is None:
        return f"{'-':>11}"
    return f"{gb:8.2f} GB" if gb >= 1 else f"{gb * 1000:8.2f} MB"
