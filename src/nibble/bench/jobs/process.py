"""A job's process, and the figures that its log and its output give."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil

from nibble.memory.planner import GB
from nibble.system.progress import notice

SECONDS_BETWEEN_LOOKS = 0.1
MEMORY_NOTICES = ("To fit", "Memory ran", "The experts of")
KERNEL_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")


class Process(NamedTuple):
    job: subprocess.Popen[bytes]
    said: Path


@contextmanager
def started(
    module: str, arguments: Sequence[str] = (), folder: Path | None = None, kernels: Path | None = None
) -> Iterator[Process]:
    """It keeps its compiled kernels in the folder `kernels`, or else where a user's job would."""
    caches = {name: str(kernels / name.lower()) for name in KERNEL_CACHES} if kernels else {}
    with (
        tempfile.TemporaryDirectory(prefix="nibble-bench-") as place,
        (said := Path(place, "said")).open("w") as file,
    ):
        command = [sys.executable, "-m", module, *arguments]
        streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": file, "stderr": file}
        with subprocess.Popen(command, 0, cwd=folder, env=os.environ | caches, **streams) as job:
            try:
                yield Process(job, said)
            finally:
                job.kill()


def seconds_to_first_step(process: Process, out: Path) -> float | None:
    """Then it ends the job, and removes the run's folder."""
    began, log = time.monotonic(), out / "metrics.jsonl"
    while not (is_logged := log.exists() and "\n" in log.read_text()) and process.job.poll() is None:
        time.sleep(SECONDS_BETWEEN_LOOKS)
    seconds = time.monotonic() - began
    process.job.kill()
    process.job.wait()
    if not is_logged:
        notice(process.said.read_text()[-4000:])
    shutil.rmtree(out, ignore_errors=True)
    return round(seconds, 1) if is_logged else None


def start_seconds(to_first_step: float | None, step: float | None) -> float | None:
    """All that comes before the first step, and all that makes it longer than a later one."""
    return None if to_first_step is None or step is None else round(to_first_step - step, 1)


def watch(process: Process, arguments: Sequence[str], out: Path) -> dict[str, Any]:
    """Until it ends. Then it removes the run's folder."""
    job, began, logged_at = process.job, time.monotonic(), list[float]()
    log, resident = out / "metrics.jsonl", 0

    def lines() -> list[str]:
        return log.read_text().split("\n")[:-1] if log.exists() else []

    while job.poll() is None:
        time.sleep(SECONDS_BETWEEN_LOOKS)
        with suppress(psutil.Error):
            resident = max(resident, psutil.Process(job.pid).memory_info().rss)
        for step in map(json.loads, lines()[len(logged_at) :]):
            logged_at.append(time.monotonic() - began)
            notice(f"Step {step['step']} took {step['seconds']} s, and ended at {logged_at[-1]:.0f} s.")
    whole, said = time.monotonic() - began, process.said.read_text()
    if job.returncode:
        notice(said[-4000:])
    steps = [json.loads(line) for line in lines()]
    # The first step compiles, and a step that evaluates is no usual one.
    later = [step for step in steps[1:] if "held_out_loss" not in step and "held_out_reward" not in step]
    saves = [
        (float(a), float(b))
        for a, b in re.findall(r"in ([\d.]+) s, of which training waited (\d+\.\d)", said)
    ]
    offloaded = re.search(r"experts of (\d+) of \d+ layers stay in host memory, and take (\S+) GB", said)
    size = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    shutil.rmtree(out, ignore_errors=True)

    def usual(name: str) -> float | None:
        return round(median(step[name] for step in later), 2) if later and name in later[0] else None

    first = round(logged_at[0], 1) if logged_at else None
    return {
        "command": shlex.join(["nibble", *arguments]),
        "status": job.returncode,
        "seconds_to_first_step": first,
        "start_seconds": start_seconds(first, usual("seconds")),
        "step_seconds": usual("seconds"),
        **{name: usual(name) for name in ("sampling_seconds", "update_seconds", "bound_seconds")},
        "tokens_per_second": usual("tokens_per_second"),
        "peak_gb": steps[-1]["peak_gb"] if steps else None,
        "peak_host_gb": round(resident / GB, 1),
        "offloaded_layers": int(offloaded[1]) if offloaded else None,
        "offloaded_gb": float(offloaded[2]) if offloaded else None,
        "fetched_gb": usual("fetched_gb"),
        "folder_gb": round(size / GB, 2),
        "save_seconds": max((took for took, _ in saves), default=None),
        "save_wait_seconds": max((waited for _, waited in saves), default=None),
        "seconds_after_last_step": round(whole - logged_at[-1], 1) if logged_at else None,
        "seconds": round(whole, 1),
        "each_step": {
            name: [step.get(name) for step in steps]
            for name in ("seconds", "tokens", "step_kl", "step_scale", "logprob_gap")
            if any(name in step for step in steps)
        },
        "memory_notices": [line for line in said.splitlines() if line.startswith(MEMORY_NOTICES)],
    }
