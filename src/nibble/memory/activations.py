"""The peak of a micro-batch's activations: a walk over the model's parts, each with its own cost."""

import math
from dataclasses import replace

from nibble.checkpoint.names import EMBED_TOKENS
from nibble.memory.setup import Setup
from nibble.model.loading.offload import TOKENS_A_WAVE
from nibble.model.part import Part
from nibble.ops.cost import FP32, Cost, Load
from nibble.ops.score.memory import scoring
from nibble.train.settings import RlSettings


def wave_bytes(setup: Setup) -> int:
    """The residual stream of the micro-batches that go through an offloaded model together."""
    load = setup.micro_batch
    return max(TOKENS_A_WAVE, load.tokens) // load.tp * load.hidden * setup.architecture.copies


def input_bytes(setup: Setup) -> int:
    """Of one layer."""
    return setup.micro_batch.own_tokens * setup.micro_batch.hidden * setup.architecture.copies


def prefix_bytes(setup: Setup, tokens: int) -> int:
    """What a shared prefix leaves for its followers, with a gradient in fp32 for each term of the loss."""
    architecture, settings, tp = setup.architecture, setup.settings, setup.layout.tp
    terms = 1 + settings.extra_terms if isinstance(settings, RlSettings) and settings.split_gradients else 1
    rows = tokens * sum(
        layout.width for layout in architecture.cache(tp, architecture.max_positions).values()
    )
    states = sum(map(math.prod, architecture.state(tp).values()))
    return rows * (setup.value_bytes + terms * FP32) + states * (1 + terms) * FP32


def peak(setup: Setup) -> Cost:
    """The moment that needs the most."""
    architecture, settings, load = setup.architecture, setup.settings, setup.micro_batch
    stream, kept, moments = input_bytes(setup), setup.held, []
    with_prefix = replace(load, tokens=setup.prefix + load.tokens)
    adapted = [f"{module}." for module in setup.factors]
    is_tracked = EMBED_TOKENS in setup.factors  # Below the first LoRA, nothing is kept for backward.
    if is_tracked:
        moments.append(architecture.block.ends(architecture)[0].memory(load, "model", 0))
        kept += moments[0].kept
    is_tracked |= not (stage := setup.stage).is_first
    kept += 2 * stream * (not stage.is_first)  # What it received, and its gradient.
    offloads = any(layer in stage.layers for layer in settings.model.offloaded(architecture.sparse_layers))
    kept += 3 * wave_bytes(setup) * offloads  # The stream, what is to be added to it, and their gradient.
    for number, layer in enumerate(stage.layers):
        parts, recomputes, own = architecture.parts[layer], settings.model.recomputes(number), 0
        is_away = number < setup.on_host  # Its input comes back for its own backward.
        kept += stream * (recomputes and not offloads and not is_away)
        together = -(-TOKENS_A_WAVE // load.tokens) if offloads else 1
        kept += together * sum(part.remembered(with_prefix, layer) for part in parts.values())
        for name, part in parts.items():
            prefix = f"model.layers.{layer}.{name}"
            is_tracked = is_tracked or any(module.startswith(f"{prefix}.") for module in adapted)
            if part.can_tile and 0 < setup.tile < load.tokens:
                cost = _in_tiles(part, load, setup.tile, prefix, layer)
            else:
                attends = setup.prefix and (
                    any(part.head_sizes()) or any(part.cache(layer, load.tp, load.longest))
                )
                cost = part.memory(with_prefix if attends else load, prefix, layer)
            moments.append(Cost(kept + own + cost.kept + stream * is_away, cost.passing + 2 * stream))
            own += cost.kept * is_tracked
        kept += own * (not recomputes)
    if not stage.is_last:  # It takes a micro-batch forward for each later stage before the first comes back.
        busiest = max(moments, key=sum)
        ahead = (setup.layout.pp - 1 - setup.stage_number) * (kept + stream)
        return Cost(busiest.kept + ahead, busiest.passing)
    _, last = architecture.block.ends(architecture)
    ending = last.memory(load, "model", architecture.layers)
    moments.append(Cost(kept + ending.kept, ending.passing))
    is_rl = isinstance(settings, RlSettings)
    logits = scoring(load, architecture.vocabulary, is_rl, bool(architecture.logit_cap))
    return max([*moments, Cost(kept + ending.kept, logits.passing)], key=sum)


def _in_tiles(part: Part, load: Load, tile: int, prefix: str, layer: int) -> Cost:
    """It keeps its input, and any state before each tile. Its tiles' results or gradients are then joined."""
    one = part.memory(replace(load, tokens=tile, longest=min(load.longest, tile)), prefix, layer)
    state = FP32 * sum(math.prod(shape) for _, shape in part.state(load.tp))
    whole = (load.tokens if state else load.own_tokens) * load.hidden  # A recurrence gathers its input.
    return Cost(whole + state * -(-load.tokens // tile), whole + max(sum(one), whole))
