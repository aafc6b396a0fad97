"""The bytes that sampling must read, counted while it runs."""

import math
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor

from nibble.memory.planner import weight_bytes
from nibble.memory.setup import Setup
from nibble.model.architecture import EMBEDDING
from nibble.model.layers.mlp import RoutedExperts
from nibble.sampling.engine.core import Engine
from nibble.sampling.engine.pages import PAGE
from nibble.sampling.engine.scheduler import Batch
from nibble.sampling.engine.sizes import state_bytes
from nibble.sampling.engine.windows import Window


class Tally:
    """Graphs that are captured under it go on counting, so the sampler that it watches is not one to time."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self._touched = setup, torch.zeros((), dtype=torch.int64, device=setup.device)

    def count(self, engine: Engine, work: Callable[[], object]) -> Tensor:
        """Steps; experts touched, over layers and steps; positions seen; the same, prompts once; rows.

        The last two are the positions again, both ways, for the layers that see only a window.
        """
        counts, parts = [0] * 6, self.setup.architecture.kinds
        window = max((size for part in parts for _, size in part.windows()), default=0)

        def count_experts(experts: RoutedExperts, inputs: tuple[Tensor, ...]) -> None:
            held_E = torch.arange(experts.mlp.held.start, experts.mlp.held.stop, device=inputs[1].device)
            self._touched += (inputs[1].view(-1, 1) == held_E).any(0).sum()

        def count_rows(batch: Batch) -> None:
            held = [decode.progress.holding.slots for decode in batch.decodes if decode.progress.batch_slot]
            prompts = {
                slots[0]: len(decode.progress.request.tokens) - 1
                for slots, decode in zip(held, batch.decodes, strict=True)
            }
            counts[0] += batch.rows > 0
            counts[1] += sum(map(len, held))
            counts[2] += sum(len(slots) - prompts[slots[0]] for slots in held) + sum(prompts.values())
            counts[3] += len(held)
            own = [(min(len(slots) - prompts[slots[0]], window), slots[0]) for slots in held]
            shared = {
                first: min(window - count, prompts[first]) for count, first in sorted(own, reverse=True)
            }
            counts[4] += sum(min(len(slots), window) for slots in held)
            counts[5] += sum(count for count, _ in own) + sum(shared.values())

        self._touched.zero_()
        engine.watchers = [count_rows]
        with ExitStack() as hooks:
            for module in engine.model.modules():
                if isinstance(module, RoutedExperts):
                    hooks.enter_context(module.register_forward_pre_hook(count_experts))
            work()
        return torch.tensor([counts[0], int(self._touched), *counts[1:]], dtype=torch.float64)

    def figures(self, counts: Tensor, longest: int, rate: float) -> dict[str, float]:
        """For one step, from the counts of several. Each weight, factor and cached value is read once.

        A row's recurrent state is read once and written once.
        """
        setup, architecture = self.setup, self.setup.architecture
        touched, seen, distinct, rows, *in_window = (counts[1:] / counts[0]).tolist()
        routed = always = 0
        for name, weight in architecture.weights.items():
            if weight.experts:
                routed += weight_bytes(setup, name)
            elif "embed_tokens" not in name or (name == EMBEDDING and architecture.tied_head):
                always += weight_bytes(setup, name)
        for factor in (f for pair in architecture.lora_factors(setup.settings.lora).values() for f in pair):
            size = setup.value_bytes * math.prod(setup.shard_shape(factor))
            routed, always = routed + size * (factor.experts > 1), always + size * (factor.experts <= 1)
        experts = architecture.experts
        share = touched / (len(experts.layers) * experts.count // setup.layout.ep) if experts else 0.0
        token = setup.value_bytes * sum(
            layout.width for layout in architecture.cache(setup.layout.tp, longest).values()
        )
        always += round(2 * rows * state_bytes(architecture, setup.layout.tp))
        windowed = Window.of(architecture, setup.layout.tp, longest, setup.value_bytes, 0).page_bytes // PAGE
        read, read_once = (
            always + share * routed + (token - windowed) * positions + windowed * recent
            for positions, recent in zip((seen, distinct), in_window, strict=True)
        )
        return {
            "experts_touched": round(share, 3),
            "read_gb": round(read / 1e9, 3),
            "floor_ms": round(read / rate * 1e3, 3),
            "floor_ms_with_prompts_once": round(read_once / rate * 1e3, 3),
        }
