"""A step of GRPO and a step of SFT, in nibble and in TRL with PEFT.

Every measurement has a fresh process. This one imports no torch, since on Linux a child's peak of memory
starts from its parent's.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module, metadata
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from nibble.errors import Refusal
from nibble.system.extras import install_extra
from nibble.system.progress import notice
from nibble.system.provenance import provenance

SMALL_MOE = "small-moe"
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", SMALL_MOE)
JOBS = ("grpo", "sft")
TRL_OPTIONS = ("autocast", "bf16-lora", "eager-experts", "static-cache", "continuous-batching")
TRL_AT_ITS_BEST = ("bf16-lora",)


def measure(
    models: Sequence[str], jobs: Sequence[str], trl: Sequence[str], sizes: Mapping[str, Any]
) -> dict[str, Any]:
    """`sizes` are the fields of `Workload`. Each of `trl` is a try, as options joined by commas."""
    if not (find_spec("trl") and find_spec("peft")):
        raise Refusal(f"this benchmark needs TRL and PEFT: {install_extra('peers')}")
    tries = [frozenset(filter(None, text.split(","))) for text in trl]
    for name, asked, known in (
        ("--job", jobs, JOBS),
        ("--trl", set().union(*tries), TRL_OPTIONS),
    ):
        if unknown := sorted(set(asked) - set(known)):
            raise Refusal(f"{name} takes {', '.join(known)}, and not {unknown[0]!r}")
    rows, load = [], psutil.getloadavg()[0]
    with TemporaryDirectory() as scratch:
        folders, found, record = _apart(_prepare, models, Path(scratch))
        settings = found | {name: value for name, value in sizes.items() if value != "auto"}
        for model, folder in zip(models, folders, strict=True):
            work = {"model": folder, **settings}
            for job in jobs:
                notice(f"{model}: {job}")
                ours = _apart(_run, "nibble", job, work)
                theirs = [{"options": sorted(t), **_apart(_run, "trl", job, work, t)} for t in tries]
                rows.append({"model": model, "job": job, "nibble": ours, "trl": theirs})
    record["versions"] |= {package: metadata.version(package) for package in ("trl", "peft")}
    loads = {"before": round(load, 2), "after": round(psutil.getloadavg()[0], 2)}
    return {**record, "load_average": loads, "settings": settings, "rows": rows}


def table(record: dict[str, Any]) -> str:
    """nibble is held against TRL's fastest try for time, and against its smallest for memory."""
    lines = []
    for row in record["rows"]:
        ours = row["nibble"]
        lines += [f"{row['model']}, {row['job']}", f"{'':32}  wall s   CPU s peak GB  tokens LoRA values"]
        for name, side in [("nibble", ours), *((f"TRL {','.join(t['options'])}", t) for t in row["trl"])]:
            lines.append(
                f"{name:32} {side['wall_seconds']:7.3f} {side['cpu_seconds']:7.3f} {side['peak_gb']:7.2f} "
                f"{side['tokens_a_step']:7.0f} {side['lora_values']:11}"
            )
        wall, cpu, peak = (
            min(side[key] for side in row["trl"]) / ours[key]
            for key in ("wall_seconds", "cpu_seconds", "peak_gb")
        )
        lines.append(f"{'TRL / nibble':32} {wall:7.2f} {cpu:7.2f} {peak:7.2f}\n")
    return "\n".join(lines).rstrip()


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _prepare(models: Sequence[str], scratch: Path) -> tuple[list[str], dict[str, str], dict[str, Any]]:
    import torch

    from nibble.bench.peers.small_moe import write_small_moe
    from nibble.checkpoint import Checkpoint

    folders = []
    for model in models:
        if model == SMALL_MOE:
            write_small_moe(scratch)
        checkpoint = Checkpoint.open(scratch if model == SMALL_MOE else model)
        if "quantization_config" in checkpoint.config:
            raise Refusal(f"{model} is quantized, and the two sides are compared on a bf16 base")
        folders.append(str(checkpoint.folder))
    if on_gpu := torch.cuda.is_available():
        torch.cuda.init()
    # A CPU with no bf16 instructions emulates them, many times more slowly than it multiplies fp32.
    has_bf16 = on_gpu or any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    found = {"device": "cuda" if on_gpu else "cpu", "dtype": "bf16" if has_bf16 else "fp32"}
    return folders, found, provenance()


def _run(side: str, job: str, work: Mapping[str, Any], *options: frozenset[str]) -> dict[str, Any]:
    from nibble.bench.peers.workload import Workload

    return getattr(import_module(f"{__name__}.with_{side}"), job)(Workload(**work), *options)
