"""Which GPUs and layouts hold a plan, and what a run chooses in order to fit one."""

import math
import os
from bisect import bisect_left
from dataclasses import replace
from itertools import product
from typing import Literal

import psutil
import torch

from nibble.errors import Refusal
from nibble.memory.activations import input_bytes, prefix_bytes
from nibble.memory.planner import GB, plan
from nibble.memory.setup import Setup
from nibble.model.contexts import tiles
from nibble.model.loading.placement import HOST_RESERVE
from nibble.model.settings import ModelSettings, ParallelSettings
from nibble.system.free_memory import free_bytes, host_bytes, is_apart_from_host

GIB = 2**30
GPUS = {
    "12 GB": 11.6 * GIB,
    "16 GB": 15.5 * GIB,
    "24 GB": 23.5 * GIB,
    "32 GB": 31.4 * GIB,
    "40 GB": 39.4 * GIB,
    "48 GB": 44.4 * GIB,
    "H100": 79.1 * GIB,
    "H200": 139.7 * GIB,
    "B200": 178.3 * GIB,
}
# What the allocator does not count: the CUDA context, NCCL's buffers, and the gaps between cached blocks.
GPU_RESERVE = 2 * GB
CONTEXT = 0.6 * GB
PROCESS_RESERVE = 0.5 * GB
MOST_RANKS = 64
LEAST_MICRO_BATCH = 512
# Recomputing too much costs a little time, and too little costs the run. The plan errs by a few percent.
SHARE_TO_FILL = 0.85
SHARE_TO_DOUBLE_IN = 0.95  # Only with every layer recomputed is it reached, and then little is left to err.
SHARE_OF_HOST = 0.6  # It usually binds before what is free does, so that each start makes the same plan.


def choose_device(settings: ModelSettings) -> Literal["cpu", "cuda"]:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise Refusal("model.device=cuda, but there is no CUDA GPU here; model.device=cpu runs without")
    return "cuda" if settings.device != "cpu" and torch.cuda.is_available() else "cpu"


def room_here(device: str, ranks: int = 1) -> float:
    """The bytes that one of `ranks` ranks may plan for. A lone one allows for a GPU's other users."""
    if device == "cuda":
        gpus = range(min(ranks, torch.cuda.device_count()))
        room = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus) - GPU_RESERVE
        if ranks > 1:  # Their plan must be the same at every start.
            return room
        ours = free_bytes(torch.device("cuda")) + torch.cuda.memory_reserved() + CONTEXT
        return min(room, ours - GPU_RESERVE)
    return psutil.virtual_memory().total / int(os.environ.get("LOCAL_WORLD_SIZE", ranks)) - PROCESS_RESERVE


def host_room_here(device: str, taken: int = 0) -> float:
    """For one rank's layers' inputs, beside the `taken` bytes. It is 0 unless the GPU has its own memory."""
    if device != "cuda" or (torch.cuda.is_available() and not is_apart_from_host(torch.device("cuda"))):
        return 0
    ranks, most = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), SHARE_OF_HOST * psutil.virtual_memory().total
    return max(min(most / ranks, host_bytes() / ranks - HOST_RESERVE) - taken, 0)


def gpus_that_hold(peak: int) -> list[str]:
    return [gpu for gpu, size in GPUS.items() if peak <= size - GPU_RESERVE]


def leanest_layout(setup: Setup, ranks: int) -> Setup:
    """Of the layouts that `ranks` ranks can run, the one with the lowest peak. Tensor ranks share a node."""
    divisors = [ways for ways in range(1, ranks + 1) if ranks % ways == 0]
    a_stage_a_node = ranks // 8 if ranks % 8 == 0 else 1
    candidates: list[tuple[int, int, Setup]] = []
    few = [ways for ways in divisors if ways <= 8]
    for pp, tp, etp in product(sorted({1, a_stage_a_node}), few, few):
        for ep in (ways for ways in reversed(divisors) if ranks % (pp * math.lcm(tp, ways * etp)) == 0):
            candidate = setup.changed("model", parallel=ParallelSettings(tp=tp, ep=ep, etp=etp, pp=pp))
            try:
                candidates.append((plan(candidate).peak, len(candidates), candidate))
                break
            except Refusal:
                continue
    return min(candidates)[2]


def with_recompute_chosen(setup: Setup, room: float) -> Setup:
    """Unless a setting decides: the fewest layers that leave a margin under skewed routing, or else all."""
    model, skewed = setup.settings.model, replace(setup, load="skewed")
    if model.recompute is not None or model.recomputed_layers is not None:
        return setup

    def fits(layers: int) -> bool:
        return plan(skewed.changed("model", recomputed_layers=layers)).peak <= SHARE_TO_FILL * room

    layers = 0 if fits(0) else bisect_left(range(setup.architecture.layers), True, key=fits)
    return setup.changed("model", recomputed_layers=layers)


def with_savings_chosen(setup: Setup, room: float) -> Setup:
    """Recomputed layers. If all leave no margin, then tiles, and then the fewest inputs on the host."""
    setup = with_recompute_chosen(setup, room)

    def fits(candidate: Setup) -> bool:
        return plan(replace(candidate, load="skewed")).peak <= SHARE_TO_FILL * room

    if not _is_long(setup) or fits(setup):
        return setup
    most = with_most_savings(setup)
    count = bisect_left(range(most.on_host), True, key=lambda n: fits(replace(most, on_host=n)))
    return replace(most, on_host=count)


def with_prefix_shared(leader: Setup, follower: Setup, room: float) -> tuple[Setup, Setup] | None:
    """The leader's activations wait while its followers run. None if recomputing leaves no margin for that.

    The followers are many, so they recompute as little as they can, and the leader makes do with the rest.
    """
    leader = replace(leader, held=prefix_bytes(leader, follower.prefix))
    leader, most = with_recompute_chosen(leader, room), with_most_recompute(leader)

    def beside(waiting: Setup) -> Setup:
        return replace(follower, held=plan(replace(waiting, load="skewed")).activations)

    def fits(setup: Setup) -> bool:
        return plan(replace(setup, load="skewed")).peak <= SHARE_TO_FILL * room

    follower = with_recompute_chosen(beside(most), room)
    if not (fits(follower) and fits(most)):
        return None
    if not fits(beside(leader)):
        counts = range(leader.recomputed_layers, most.recomputed_layers + 1)
        fewest = bisect_left(
            counts, True, key=lambda n: fits(beside(most.changed("model", recomputed_layers=n)))
        )
        leader = most.changed("model", recomputed_layers=counts[fewest])
    return leader, beside(leader)


def with_micro_batch_chosen(setup: Setup, room: float) -> Setup:
    """Unless a setting decides: twice the usual, even at the price of recomputing, or else as much as fits.

    With the usual, the host takes longer to launch a layer of experts than an H100 takes to run it.
    """
    if "micro_batch_tokens" in setup.settings.model_fields_set:
        return setup
    if setup.device == "cuda" and "experts" not in setup.kernels.slow and setup.architecture.experts:
        larger = replace(setup, tokens=2 * setup.tokens)
        if least_peak(larger) <= SHARE_TO_DOUBLE_IN * room:
            return larger
    smaller = setup
    while least_peak(smaller) > room:
        if (smaller := replace(smaller, tokens=smaller.tokens // 2)).tokens < LEAST_MICRO_BATCH:
            return setup
    return smaller


def with_offload_chosen(setup: Setup, room: float) -> Setup:
    """Unless a setting decides: none if any micro-batch fits without, and otherwise the fewest layers.

    If it chooses some, it chooses the micro-batch too. Where offloading all would not do, nothing changes.
    """
    model, layers = setup.settings.model, len(setup.architecture.sparse_layers)
    is_apart = setup.device == "cuda" and (
        not torch.cuda.is_available() or is_apart_from_host(torch.device("cuda"))
    )
    if model.offload and not is_apart:
        return setup.changed("model", offload=None, offloaded_layers=0)
    is_open = model.offload is None and model.offloaded_layers is None and model.recompute is not False
    if is_apart and model.offloaded(setup.architecture.sparse_layers):
        return _with_lora_placed(setup, room)
    if not (is_open and is_apart and layers) or least_peak(with_micro_batch_chosen(setup, room)) <= room:
        return setup
    most = _with_lora_placed(setup.changed("model", offloaded_layers=layers), room)
    if plan(most := with_micro_batch_chosen(most, room)).peak > room:
        return setup

    def fits(count: int) -> bool:
        return plan(most.changed("model", offloaded_layers=count)).peak <= SHARE_TO_FILL * room

    count = bisect_left(range(layers), True, 1, key=fits)
    chosen = most.settings.model_copy(update={"micro_batch_tokens": most.tokens})
    return replace(most, settings=chosen).changed("model", offloaded_layers=count)


def _with_lora_placed(setup: Setup, room: float) -> Setup:
    """Unless a setting decides, it follows its experts to the host where the usual micro-batch needs that."""
    if setup.settings.model.offload_lora is not None or least_peak(setup) <= SHARE_TO_DOUBLE_IN * room:
        return setup
    return setup.changed("model", offload_lora=True)


def with_choices(setup: Setup, room: float) -> Setup:
    """As a run takes its largest micro-batch."""
    tokens = with_micro_batch_chosen(replace(setup, least_cache=True), room).tokens
    chosen = with_savings_chosen(replace(setup, tokens=tokens, least_cache=True).unsplit(), room)
    return replace(chosen, least_cache=setup.least_cache)


def with_most_recompute(setup: Setup) -> Setup:
    """All layers, unless a setting decides."""
    model = setup.settings.model
    is_open = model.recompute is None and model.recomputed_layers is None
    return setup.changed("model", recomputed_layers=setup.architecture.layers) if is_open else setup


def with_most_savings(setup: Setup) -> Setup:
    """A long micro-batch also takes tiles where they help, and all the inputs on the host that fit there."""
    if not _is_long(setup := with_most_recompute(setup)):
        return setup
    if setup.device == "cuda" and not setup.settings.model.offloaded(setup.architecture.sparse_layers):
        setup = replace(
            setup, on_host=int(min(len(setup.stage.layers), setup.host_room / input_bytes(setup)))
        )
    return min(setup, replace(setup, tile=tiles.TOKENS_A_TILE), key=lambda each: plan(each).peak)


def _is_long(setup: Setup) -> bool:
    """Whether it may save more than recomputing does, which has to come first."""
    return setup.tokens > tiles.TOKENS_A_TILE and setup.recomputed_layers == setup.architecture.layers


def least_peak(setup: Setup) -> int:
    return plan(with_most_savings(setup)).peak
