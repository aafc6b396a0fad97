"""How many layers' experts stay in host memory, where no plan has said, and whether the host has the room."""

import math
import os
from collections import defaultdict

import torch

from nibble.checkpoint import Checkpoint
from nibble.checkpoint.names import layer_of
from nibble.errors import Refusal
from nibble.model.architecture import Architecture, expert_name
from nibble.model.loading.offload import STAGES
from nibble.model.parallel.ranks import choose_device
from nibble.model.part import Weight
from nibble.model.settings import LoraSettings, ModelSettings, ParallelSettings
from nibble.system.free_memory import free_bytes, host_bytes, is_apart_from_host
from nibble.system.progress import common_notice

PACKED_BYTES = 4.5 / 8
SHARE_TO_STAY = 0.9
"""Weights that fill more of the free memory would leave no room to sample."""
SHARE_ONCE_OFFLOADED = 0.6
"""The rest is better spent on the cache and on the most used experts than on whole layers."""
LORA_BYTES = 4 + 2
"""A master weight, and the copy that sampling reads."""
HOST_RESERVE = 4e9
"""For each process: its libraries, its data and a save."""


def placed(
    checkpoint: Checkpoint, architecture: Architecture, settings: ModelSettings, lora: LoraSettings | None
) -> ModelSettings:
    """With `offloaded_layers` and `offload_lora` settled. It reads no weight."""
    device, sparse = choose_device(settings), architecture.sparse_layers
    is_open = settings.offload is None and settings.offloaded_layers is None
    if not sparse or ((is_open or settings.offload) and not is_apart_from_host(device)):
        if settings.offload:
            unit = "CPU" if device.type == "cpu" else "GPU"
            cause = f"the {unit} computes in host memory already" if sparse else "the model has no experts"
            common_notice(f"model.offload has no effect, since {cause}.")
        return settings.model_copy(update={"offload": None, "offloaded_layers": 0})
    sizes, factors = _sizes(checkpoint, architecture, settings), _lora_sizes(architecture, settings, lora)
    total, count, free = (
        sum(sizes.values()) + sum(factors.values()),
        len(settings.offloaded(sparse)),
        math.inf,
    )
    if is_apart_from_host(device):
        free = free_bytes(device) + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if (with_lora := settings.offload_lora) is None:
        leaving = sparse if is_open else settings.offloaded(sparse)
        with_lora = total - sum(sizes[layer] for layer in leaving[STAGES:]) > SHARE_TO_STAY * free
    for each in sparse if with_lora else ():
        sizes[each] += factors[each]
    if is_open and total > SHARE_TO_STAY * free:
        layer = max(sizes[layer] for layer in sparse)
        count = min(math.ceil((total - SHARE_ONCE_OFFLOADED * free) / layer) + STAGES, len(sparse))
    chosen = {"offload": None, "offloaded_layers": count, "offload_lora": with_lora}
    settings = settings.model_copy(update=chosen)
    if count:
        require_host(count, sum(sizes[layer] for layer in settings.offloaded(sparse)))
    return settings


def require_host(layers: int, size: float) -> None:
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if (needed := ranks * (size + HOST_RESERVE)) > (free := host_bytes()):
        raise Refusal(
            f"the experts of {layers} layers have to stay in host memory, which takes {needed / 1e9:.3g} GB, "
            f"and this process may have {free / 1e9:.3g}"
        )


def _sizes(
    checkpoint: Checkpoint, architecture: Architecture, settings: ModelSettings
) -> dict[int | None, float]:
    """This rank's bytes of each layer's routed experts, and under None, of all else."""
    sizes = defaultdict[int | None, float](float)
    for entry, weight in architecture.weights.items():
        name = expert_name(entry, 0) if weight.experts else entry
        size = PACKED_BYTES * settings.layouts if name in checkpoint and checkpoint.is_packed(name) else 2
        sizes[layer_of(entry) if weight.experts else None] += size * _values(weight, settings.parallel)
    return sizes


def _lora_sizes(
    architecture: Architecture, settings: ModelSettings, lora: LoraSettings | None
) -> dict[int | None, float]:
    """The same of the LoRA, of which the factors that experts share are under None."""
    sizes = defaultdict[int | None, float](float)
    for module, pair in architecture.lora_factors(lora).items() if lora else ():
        for x in pair:
            sizes[layer_of(module) if x.experts > 1 else None] += LORA_BYTES * _values(x, settings.parallel)
    return sizes


def _values(weight: Weight, layout: ParallelSettings) -> float:
    """A rank's, as if each stage had a part of every weight."""
    ways = 1 if weight.split is None else layout.etp if weight.experts else layout.tp
    return math.prod(weight.shape) * max(weight.experts / layout.ep, 1) / ways / layout.pp
