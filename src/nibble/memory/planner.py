"""One rank's memory at the peak of a training step, in bytes, by arithmetic alone."""

import math
from dataclasses import astuple, dataclass

from nibble.memory.activations import Activations
from nibble.memory.setup import Setup
from nibble.model.architecture import EMBEDDING
from nibble.nvfp4 import BLOCK
from nibble.train.settings import RlSettings

GB = 1e9
CUBLAS_WORKSPACES = 2 * 33 * 2**20  # One for the forward pass's thread, and one for autograd's.
EVALUATION_ROWS = 64


@dataclass(frozen=True)
class Plan:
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
    """What sampling needs beyond the gradients, activations and buffers, whose place it takes."""

    @property
    def peak(self) -> int:
        return sum(astuple(self))


def plan(setup: Setup) -> Plan:
    setup.check()
    settings, activations = setup.settings, Activations(setup)
    adapter = 4 * sum(math.prod(shape) for pair in activations.factors.values() for shape in pair)
    kept, buffers = activations.peak()
    buffers += CUBLAS_WORKSPACES if setup.device == "cuda" else 0
    weights = sum(_weight_bytes(setup, name) for name in setup.architecture.weights)
    if not isinstance(settings, RlSettings):
        return Plan(weights, adapter, adapter, 2 * adapter, kept, buffers)

    # Kept apart, each term has a gradient of its own, and one more is being made or summed.
    terms = 1 + bool(settings.entropy_bonus) + bool(settings.kl_coefficient)
    gradients = adapter * (terms + 1 if terms > 1 and settings.split_gradients else 1)
    # The best adapter so far, the KL term's reference and a swap stay in the host's memory.
    snapshots = adapter * (2 + bool(settings.kl_coefficient)) if setup.device == "cpu" else 0
    sampler = max(_sampler_bytes(setup, settings) - gradients - kept - buffers, 0)
    return Plan(weights, adapter + snapshots, gradients, 2 * adapter, kept, buffers, sampler)


def _weight_bytes(setup: Setup, name: str) -> int:
    shape = setup.shard_shape(setup.architecture.weights[name])
    values = math.prod(shape)
    if name in setup.packed:
        return setup.settings.model.layouts * (values // 2 + values // BLOCK + 4 * shape[0])
    if name.endswith("correction_bias"):
        return 4 * values
    return values * (
        min(setup.stored_bytes, setup.value_bytes) if _is_projection(name, shape) else setup.value_bytes
    )


def _is_projection(name: str, shape: tuple[int, ...]) -> bool:
    return (
        len(shape) == 3 and name != EMBEDDING and not name.endswith((".gate.weight", ".router.layer.weight"))
    )


def _sampler_bytes(setup: Setup, settings: RlSettings) -> int:
    if setup.prompt_tokens is None:
        return 0
    architecture, attention = setup.architecture, setup.architecture.attention
    samples = max(settings.groups * settings.group_size, EVALUATION_ROWS)
    length = setup.prompt_tokens + settings.max_tokens
    layer = attention.kv_heads // setup.layout.tp * (attention.key_size + attention.value_size)
    indexer = attention.indexer
    index = len(set(indexer.source_layers)) * indexer.head_size if indexer and length > indexer.topk else 0
    # One layer more, for the copy that is made as finished samples are dropped.
    cache = samples * length * ((architecture.layers + 1) * layer + index)
    logits = samples * architecture.vocabulary * (3 * 4 + 2 * 8)  # Their running sum is in fp64.
    scratch = 0
    if setup.value_bytes == 4:
        shapes = {name: setup.shard_shape(weight) for name, weight in architecture.weights.items()}
        merged = 4 * sum(math.prod(shape) for name, shape in shapes.items() if _is_projection(name, shape))
        scratch = min(int(settings.scratch_gb * GB), merged)
    return cache * setup.value_bytes + logits + scratch
