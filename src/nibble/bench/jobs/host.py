"""The host's side of a job that offloads: how fast it feeds the GPU, and what it has to hold."""

from dataclasses import replace
from statistics import median

import torch

from nibble.bench.steps.workload import seconds
from nibble.memory import fit
from nibble.memory.planner import GB, host_plan
from nibble.memory.setup import read_setup
from nibble.model.loading.placement import HOST_RESERVE
from nibble.ops.attend.sizes import KEYS_WORTH_RECOMPUTING
from nibble.system.free_memory import host_bytes
from nibble.system.pinned import pinned_copy
from nibble.train.settings import SftSettings

COPY_BYTES = 2**30


def rate_to_gpu() -> float:
    """Bytes a second, from the kind of memory that offloaded experts lie in."""
    on_host = pinned_copy(target := torch.ones(COPY_BYTES, dtype=torch.uint8, device="cuda"))
    return COPY_BYTES / median(seconds(lambda: target.copy_(on_host, non_blocking=True)) for _ in range(5))


def planned_host_bytes(shape: str, held_to_gb: float | None) -> int:
    """For SFT with no settings and all of the shape's layers, on this GPU or for want of one on an H100."""
    setup = read_setup(shape, settings := SftSettings(), settings.micro_batch_tokens).repacked("experts")
    room = fit.room_here("cuda") if torch.cuda.is_available() else fit.GPUS["H100"] - fit.GPU_RESERVE
    room = held_to_gb * GB - fit.GPU_RESERVE if held_to_gb else room
    setup = fit.with_offload_chosen(replace(setup, sequence_tokens=KEYS_WORTH_RECOMPUTING), room)
    return sum(host_plan(setup))


def must_share(planned: int) -> bool:
    return planned + 2 * HOST_RESERVE > host_bytes()  # Twice, so that the job's own check is sure to pass.
