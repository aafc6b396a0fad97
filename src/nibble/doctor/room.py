"""Whether an RL run fits the memory and the disk. No weight is read."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from nibble.doctor import Finding
from nibble.memory.advice import advice
from nibble.memory.fit import choose_device, room_here, with_choices, with_offload_chosen
from nibble.memory.planner import GB, host_plan, plan
from nibble.memory.setup import read_setup
from nibble.model.loading.placement import HOST_RESERVE
from nibble.system.free_memory import host_bytes
from nibble.train.run.disk import folder_bytes
from nibble.train.settings import RlSettings

TRIAL_BYTES = 2**27


def memory(model: str, settings: RlSettings, ranks: int | None, with_sglang: bool) -> Iterator[Finding]:
    setup = read_setup(model, settings, settings.micro_batch_tokens)
    setup = replace(setup, device=choose_device(settings.model), prompt_tokens=None if with_sglang else 0)
    if (ranks := ranks or setup.ranks) % setup.ranks:
        yield Finding(
            "memory", "failed", f"model.parallel needs a multiple of {setup.ranks} ranks, not {ranks}"
        )
        return
    room = room_here(setup.device, ranks)
    setup = with_choices(with_offload_chosen(replace(setup, least_cache=True), room), room)
    peak = plan(setup).peak
    detail = f"{peak / GB:.4g} GB planned for each of {ranks} rank(s), with room for {room / GB:.4g} GB"
    yield Finding.judge(
        "memory", peak <= room, detail + ("" if peak <= room else f"; {advice(setup, ranks, room)}")
    )
    if offloaded := sum(host_plan(setup)):
        needed, free = ranks * (offloaded + HOST_RESERVE), host_bytes()
        detail = f"{needed / GB:.4g} GB planned for offloading, and this process may have {free / GB:.4g} GB"
        yield Finding.judge("host memory", needed <= free, detail)


def disk(out: Path, model: str | None, settings: RlSettings) -> Iterator[Finding]:
    folder = _nearest_folder(out)
    tempfile.TemporaryFile(dir=folder).close()
    free = shutil.disk_usage(folder).free
    detail = f"{folder} is writable and has {free / GB:,.1f} GB free"
    needed = run_bytes(model, settings) if model else 0
    yield Finding.judge(
        "disk", free > needed, detail + (f"; a run needs {needed / GB:.4g} GB" if model else "")
    )


def saving(out: Path, model: str, settings: RlSettings, save_minutes: int | None) -> Iterator[Finding]:
    """One rank writes a state and an adapter, while the others wait and the job's time runs out."""
    from nibble.model.parallel.ranks import PATIENCE  # It needs Megatron, which may be what is broken.

    size = run_bytes(model, settings.model_copy(update={"keep_every": None})) // 2
    speed = _write_speed(_nearest_folder(out), min(size, TRIAL_BYTES))
    minutes, limit = size / speed / 60, PATIENCE.total_seconds() / 60
    detail = f"{size / GB:.3g} GB at {speed / 1e6:,.0f} MB/s would take {minutes:.2g} minutes"
    if minutes >= limit:
        detail += f", and the other ranks wait {limit:g}; write to a faster disk, or lower lora.rank"
    elif save_minutes and minutes >= (limit := save_minutes):
        detail += f", and the job leaves {limit}; raise jobs.rl.save_minutes, or write to a faster disk"
    yield Finding.judge("saving", minutes < limit, detail)


def _write_speed(folder: Path, size: int) -> float:
    content = os.urandom(size)  # Some file systems compress.
    with tempfile.TemporaryFile(dir=folder) as file:
        began = time.perf_counter()
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
        return size / (time.perf_counter() - began)


def _nearest_folder(out: Path) -> Path:
    return next(path for path in (out.absolute(), *out.absolute().parents) if path.exists())


def run_bytes(model: str, settings: RlSettings) -> int:
    setup = read_setup(model, settings, settings.micro_batch_tokens)
    return folder_bytes(settings, setup.settings.lora, setup.architecture.lora_values(setup.settings.lora))
