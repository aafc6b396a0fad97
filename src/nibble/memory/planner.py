"""One rank's memory at the peak of a training step, in bytes, by arithmetic alone."""

import math
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

from nibble.checkpoint.names import EMBED_TOKENS, layer_of
from nibble.errors import Refusal
from nibble.memory import activations
from nibble.memory.setup import Setup
from nibble.model.loading.offload import STAGES
from nibble.nvfp4.format import BLOCK, scale_bytes
from nibble.sampling.engine import sizes
from nibble.sampling.engine.pages import pages_to_finish
from nibble.sampling.engine.states import FEWEST_STATES
from nibble.sampling.engine.windows import Window
from nibble.train.settings import RlSettings

GB = 1e9
CUBLAS_WORKSPACES = 2 * 33 * 2**20  # One for the forward pass's thread, and one for autograd's.
SLACK_OF_SLABS = 1.125  # Tensors of unequal sizes do not fill their pinned memory.


@dataclass(frozen=True)
class MemoryPlan:
    weights: int
    adapter: int
    """The fp32 master weights."""
    gradients: int
    optimizer: int
    activations: int
    """What the forward pass keeps for backward."""
    buffers: int
    """The temporaries of the hungriest moment, and the workspaces that stay."""
    sampler: int = 0
    """The published LoRA and the graphs, and what the cache needs beyond the memory that an update frees."""

    @property
    def peak(self) -> int:
        return sum(astuple(self))


class HostPlan(NamedTuple):
    """What one rank's offloading takes of the host's memory."""

    experts: int = 0
    lora: int = 0
    """With its gradients, its optimizer and the copies that a run makes of it."""
    inputs: int = 0
    """A wave's, to each layer."""


def plan(setup: Setup) -> MemoryPlan:
    """Of the pipeline stage that needs the most."""
    setup.check()
    others = (replace(setup, stage_number=number) for number in range(1, setup.layout.pp))
    return max(map(plan_stage, (setup, *others)), key=lambda each: each.peak)


def plan_stage(setup: Setup) -> MemoryPlan:
    settings, (kept, buffers) = setup.settings, activations.peak(setup)
    adapter = 4 * sum(math.prod(shape) for pair in setup.factors.values() for shape in pair)
    away = offloaded_lora_bytes(setup)  # The stages' room also serves for a weight's visit to AdamW.
    adapter, moments = adapter - sum(away[STAGES:]), 2 * (adapter - sum(away))
    buffers += CUBLAS_WORKSPACES if setup.device == "cuda" else 0
    weights = sum(weight_bytes(setup, name) for name in setup.weights)
    weights -= sum(offloaded_bytes(setup)[STAGES:])
    if not isinstance(settings, RlSettings):
        return MemoryPlan(weights, adapter, adapter, moments, kept, buffers)

    # Kept apart, each term has a gradient of its own, and one more is being made or summed.
    terms = 1 + settings.extra_terms
    gradients = adapter * (terms + 1 if terms > 1 and settings.split_gradients else 1)
    # In the host's memory: the best adapter so far, rounded, and whole copies.
    best = adapter // 2 if settings.lora.dtype == "bf16" else adapter
    snapshots = best + _snapshots(settings) * adapter if setup.device == "cpu" else 0
    sampler = 0
    if setup.prompt_tokens is not None:
        cache, working = _sampler_bytes(setup, settings, setup.prompt_tokens)
        lasting = adapter // 4 * setup.value_bytes + (
            working if setup.device == "cuda" and settings.engine.graphs else 0
        )
        sampler = lasting + max(cache + working - gradients - kept - buffers, 0)
    return MemoryPlan(weights, adapter + snapshots, gradients, moments, kept, buffers, sampler)


def offloaded_bytes(setup: Setup) -> list[int]:
    """Of each layer that keeps its experts in host memory."""
    offloaded = setup.settings.model.offloaded(setup.architecture.sparse_layers)
    sizes = {layer: 0 for layer in offloaded if layer in setup.stage.layers}
    for name, weight in setup.weights.items() if sizes else ():
        if weight.experts and len(weight.shape) == 2 and (layer := layer_of(name)) in sizes:
            sizes[layer] += weight_bytes(setup, name)
    return list(sizes.values())


def offloaded_lora_bytes(setup: Setup) -> list[int]:
    """Of the master weights that each of those layers keeps there."""
    model, architecture = setup.settings.model, setup.architecture
    if not model.offload_lora:
        return []
    sizes = {layer: 0 for layer in model.offloaded(architecture.sparse_layers) if layer in setup.stage.layers}
    for module, pair in architecture.lora_factors(setup.settings.lora).items():
        if (layer := layer_of(module)) in sizes:
            sizes[layer] += sum(4 * math.prod(setup.shard_shape(x)) for x in pair if x.experts > 1)
    return list(sizes.values())


def host_plan(setup: Setup) -> HostPlan:
    if not (experts := sum(offloaded_bytes(setup))):
        return HostPlan()
    settings, rounded = setup.settings, 0.5 if setup.settings.lora.dtype == "bf16" else 1
    # In units of the master weights: they, two moments, the best so far, and a save's two adapters.
    copies = 3 + 3 * rounded + SLACK_OF_SLABS
    if isinstance(settings, RlSettings):
        copies += SLACK_OF_SLABS * settings.extra_terms * settings.split_gradients + _snapshots(settings)
        copies += setup.value_bytes / 4 * (setup.prompt_tokens is not None)
    inputs = SLACK_OF_SLABS * len(setup.stage.layers) * activations.wave_bytes(setup)
    return HostPlan(experts, int(copies * sum(offloaded_lora_bytes(setup))), int(inputs))


def _snapshots(settings: RlSettings) -> int:
    """The KL term's reference; and one for a swap with that, or for the weights from before the update."""
    return bool(settings.kl_coefficient) + bool(settings.kl_coefficient or settings.max_step_kl)


def weight_bytes(setup: Setup, name: str) -> int:
    shape = setup.shard_shape(setup.architecture.weights[name])
    values = math.prod(shape)
    if name in setup.packed:
        aligns = setup.kernels.needs.has_triton and setup.settings.model.backend in ("auto", "triton")
        widths = shape[:0:-1][: setup.settings.model.layouts]  # The second layout is the transpose.
        scales = sum(values // x * (scale_bytes(x) if aligns else x // BLOCK) for x in widths)
        return len(widths) * (values // 2 + 4 * shape[0]) + scales
    if setup.architecture.weights[name].is_exact:
        return 4 * values
    return values * (
        min(setup.stored_bytes, setup.value_bytes) if _is_projection(name, shape) else setup.value_bytes
    )


def _is_projection(name: str, shape: tuple[int, ...]) -> bool:
    is_router = name.endswith((".gate.weight", "expert_gate.weight")) or ".router." in name
    return len(shape) == 3 and not (is_router or name.startswith(EMBED_TOKENS))


def least_cache_bytes(setup: Setup, settings: RlSettings, tokens: int) -> int:
    """For one sample of so many tokens, with its prompt."""
    (page, window, state), pages = _cache_sizes(setup, settings, tokens - 1), pages_to_finish(tokens - 1)
    return pages * page + window.fewest(pages) * window.page_bytes + FEWEST_STATES * state


def _cache_sizes(setup: Setup, settings: RlSettings, length: int) -> tuple[int, Window, int]:
    """The bytes of a page in the layers with no window, the window, and the bytes of a recurrent state."""
    shape = setup.architecture, setup.layout.tp, sizes.padded_length(length), setup.value_bytes
    window = Window.of(*shape, sizes.rows_a_step(settings.engine.seats), settings.engine.fp8)
    page = sizes.page_bytes(*shape, settings.engine.fp8) - window.page_bytes
    return page, window, sizes.state_bytes(setup.architecture, setup.layout.tp)


def _sampler_bytes(setup: Setup, settings: RlSettings, prompt_tokens: int) -> tuple[int, int]:
    """The cache and scratch, and a step's temporaries."""
    architecture, seats, layout = setup.architecture, settings.engine.seats, setup.layout
    replicas = setup.ranks // (layout.tp * layout.pp)
    samples, prompts = (
        -(-count // replicas) for count in (settings.groups * settings.group_size, settings.groups)
    )
    length = prompt_tokens + settings.max_tokens - 1
    width, pages = sizes.padded_length(length), pages_to_finish(length)
    page, window, state = _cache_sizes(setup, settings, length)
    twins, states, limit = window.fewest(pages), FEWEST_STATES, (settings.engine.cache_gb or math.inf) * GB
    if (least := least_cache_bytes(setup, settings, length + 1)) > limit:
        raise Refusal(
            f"a sample of {length + 1:,} tokens needs a cache of {least / GB:.3g} GB"
            f"{' besides that of its prompt' * (not prompt_tokens)}, "
            f"and engine.cache_gb is {limit / GB:.3g}; raise that, or lower max_tokens"
        )
    if not setup.least_cache:
        pages = max(
            pages, sizes.pages_to_sample([prompt_tokens] * prompts, samples, settings.max_tokens, seats)
        )
        states, twins = sizes.states_to_sample(samples, seats), window.wanted(pages, samples, seats)
    cache = int(
        setup.stage.share_of_cache(layout.tp, width)
        * min(pages * page + twins * window.page_bytes + states * state, limit)
    )
    scratch = 0
    if setup.device == "cpu":
        shapes = {name: setup.shard_shape(weight) for name, weight in setup.weights.items()}
        merged = setup.value_bytes * sum(
            math.prod(shape) for name, shape in shapes.items() if _is_projection(name, shape)
        )
        scratch = min(int(settings.scratch_gb * GB), merged)
    rows, gathered = sizes.rows_a_step(seats), replicas if layout.tp % (layout.ep * layout.etp) else 1
    if setup.kernels.needs.has_triton:  # A step takes more only where the memory is to spare.
        rows = sizes.rows_in_a_graph(architecture, seats, width, setup.value_bytes, gathered)
    rows = min(samples + prompts * prompt_tokens, rows)
    rows, draws = (sizes.padded_rows(rows),) * 2 if setup.device == "cuda" else (rows, samples)
    rows = sizes.rows_of_all_graphs(rows, seats)
    return cache + scratch, sizes.working_bytes(
        architecture, rows * gathered, min(draws, seats), width, setup.value_bytes
    )
