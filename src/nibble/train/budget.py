"""How much a micro-batch may hold: what the plan says, and less once memory has run out all the same."""

import gc
import re
from collections.abc import Callable
from typing import Protocol

import torch

from nibble.errors import Refusal
from nibble.model.recompute import Savings
from nibble.model.settings import ModelSettings
from nibble.system.free_memory import free_bytes
from nibble.system.heap import return_large_blocks
from nibble.system.progress import notice
from nibble.train.optimizer import Optimizer
from nibble.train.settings import TrainSettings

LEAST_TOKENS = 128
MARGIN = 0.75
"""Micro-batches a little smaller than one that ran out of memory probably would too."""

# Only torch's CUDA allocator has an exception of its own. Its CPU allocator, cuBLAS and Triton do not.
_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|ALLOC_FAILED")


class Plan(Protocol):
    """`nibble.memory` makes it."""

    room: float
    longest: int | None
    """The most tokens that memory allows in a sequence, if that is what limits them."""

    def placing(self, settings: ModelSettings) -> ModelSettings:
        """With the layers that it offloads."""

    def savings(self, tokens: int) -> Savings:
        """The fewest with which a micro-batch fits."""

    def most_savings(self, tokens: int) -> Savings: ...

    def sharing(self, prefix: int, leader: int, follower: int) -> tuple[Savings, Savings] | None:
        """Those of a leader and of its followers, if they fit together. Their tokens include the prefix."""

    def require_room(self, settings: TrainSettings, longest: int) -> None:
        """In memory for a sequence of `longest` tokens, and on disk."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))


class Budget:
    def __init__(self, optimizer: Optimizer, plan: Plan | None = None) -> None:
        self._optimizer, self._model, self._plan = optimizer, optimizer.model, plan
        self.tokens = optimizer.settings.micro_batch_tokens
        self.most_recomputed = 0
        """Layers, in any micro-batch so far."""
        self._has_said_long = False
        self._most_from = float("inf")
        """Micro-batches of so many tokens take the most savings, whatever the plan would choose."""
        self._last = 0, Savings()
        """The tokens and the savings of the latest micro-batch."""
        self.may_share, self._has_shared = True, False
        """Whether micro-batches may share a prefix, and whether any did."""
        if plan:
            self._model.recompute_plan = self._savings

    def attempt[Result](self, work: Callable[[], Result]) -> Result:
        """`work` may add to the gradients, and must be fit to begin again. It then reads the limits anew."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                # The other ranks are in the middle of an exchange, and cannot be called back.
                if not is_out_of_memory(error) or self._model.ranks.size > 1 or not self._tighten():
                    raise
            self._optimizer.discard_gradients()
            gc.collect()  # Only now has the traceback let go of the activations.
            torch.cuda.empty_cache()

    def sharing(
        self, prefix: int, leader: int, follower: int
    ) -> tuple[Savings | None, Savings | None] | None:
        """As the plan's. With no plan they fit, and the settings say what to recompute."""
        found = self._plan.sharing(prefix, leader, follower) if self._plan else (None, None)
        self._has_shared |= found is not None
        if found and found[0] and found[1]:
            self._note(leader + follower - prefix, max(found[0], found[1]))
        return found

    def shortage(self, step: int, error: BaseException) -> Refusal:
        (tokens, (layers, *_)), device = self._last, self._model.ranks.device
        sizes = [f"its latest micro-batch had {tokens:,} tokens, with {layers} layers recomputed"] * (
            tokens > 0
        )
        if device.type == "cuda":
            held, free = torch.cuda.memory_reserved(device), free_bytes(device)
            whole = torch.cuda.get_device_properties(device).total_memory
            sizes.append(f"the run held {held / 1e9:.3g} GB of {whole / 1e9:.3g}, with {free / 1e9:.2g} free")
        asked = re.search(r"(?i)tried to allocate [\d.]+ \w+", str(error))
        sizes += [f"it {asked[0][0].lower()}{asked[0][1:]}"] if asked else []
        remedy = "a lower max_length" if tokens > self.tokens else "a lower micro_batch_tokens"
        return Refusal(f"step {step} does not fit the memory: {'; '.join(sizes)}. Free some, or set {remedy}")

    def _savings(self, tokens: int) -> Savings:
        assert self._plan
        savings = self._plan.most_savings(tokens) if tokens >= self._most_from else self._plan.savings(tokens)
        self._last = tokens, savings
        if torch.is_grad_enabled():
            self._note(tokens, savings)
        return savings

    def _note(self, tokens: int, savings: Savings) -> None:
        layers, model, count = self._model.architecture.layers, self._model, savings.layers
        if count and not self.most_recomputed:
            if model.ranks.device.type == "cpu":
                return_large_blocks()
            if self._may_choose and not model.offload and model.ranks.is_first and tokens < self._most_from:
                notice(f"To fit {tokens:,} tokens in memory, backward recomputes {count} of {layers} layers.")
        self.most_recomputed = max(count, self.most_recomputed)
        if (savings.tile or savings.on_host) and model.ranks.is_first and not self._has_said_long:
            self._has_said_long = True
            notice(f"To fit {tokens:,} tokens in memory, it trains with {_describe(savings, layers)}.")

    @property
    def _may_choose(self) -> bool:
        return self._model.settings.recompute is None and self._model.settings.recomputed_layers is None

    def _tighten(self) -> bool:
        if self.may_share and self._has_shared:
            self.may_share = False
            notice("Memory ran out. The step is taken again, with each micro-batch by itself from now on.")
            return True
        tokens, savings = self._last
        if (
            tokens
            and self._plan
            and tokens < self._most_from
            and (most := self._plan.most_savings(tokens)) != savings
        ):
            self._most_from, change = MARGIN * tokens, _describe(most, self._model.architecture.layers)
        elif (half := min(tokens, self.tokens) // 2) >= LEAST_TOKENS and tokens <= self.tokens + LEAST_TOKENS:
            self.tokens, change = half, f"micro-batches of {half:,} tokens"
        else:  # It was one sequence, which is never split.
            return False
        notice(f"Memory ran out on {tokens:,} tokens. The step is taken again, with {change} from now on.")
        return True


def _describe(savings: Savings, layers: int) -> str:
    parts = ["every layer recomputed" if savings.layers == layers else f"{savings.layers} layers recomputed"]
    parts += [f"tiles of {savings.tile:,} tokens"] * bool(savings.tile)
    parts += [f"the inputs of {savings.on_host} layers in host memory"] * bool(savings.on_host)
    return ", ".join(parts)
