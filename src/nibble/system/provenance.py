"""What a recorded figure needs beside it: the commit, versions and hardware that made it."""

import os
import platform
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

PACKAGES = ("nibble-rl", "torch", "triton", "megatron-core", "transformers", "nes-py", "numba")


def provenance() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"commit": _commit(), "versions": versions, "hardware": _hardware()}


def _commit() -> str | None:
    """The checkout's commit, with `-dirty` if the code differs. NIBBLE_COMMIT names it for a bare copy."""
    if named := os.environ.get("NIBBLE_COMMIT"):
        return named
    root = Path(__file__).parents[3]
    if not (root / ".git").exists():
        return None

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", "-C", root, *arguments], text=True).strip()

    try:
        changed = git("status", "--porcelain", "--", "src", "workflow")
        return git("rev-parse", "--short=12", "HEAD") + ("-dirty" if changed else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def _hardware() -> dict[str, Any]:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        cpu = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    hardware = {"cpu": cpu, "cores": os.cpu_count(), "memory_gb": round(psutil.virtual_memory().total / 1e9)}
    if torch := sys.modules.get("torch"):  # Work that needs no torch should not pay for its import.
        hardware["threads"] = torch.get_num_threads()
        if torch.cuda.is_initialized():
            hardware["gpu"] = torch.cuda.get_device_name()
    return hardware
