"""What RL needs from a sampler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

IsOver = Callable[[int, Sequence[int]], bool]
"""Given a prompt's number and the tokens drawn so far: whether more would be wasted."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    stop_tokens: frozenset[int]
    temperature: float = 1.0
    """0 is greedy."""


@dataclass
class Rollout:
    tokens: list[int] = field(default_factory=list)
    """With the stop token, if one was drawn."""
    logprobs: list[float] = field(default_factory=list)
    """Under the distribution that was sampled, so after temperature."""
    routes: np.ndarray | None = None
    """The experts that a sampler of its own chose: [prompt + tokens - 1, layers, topk]."""


class Sampler(Protocol):
    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        sampling: Sampling,
        seed: int,
        is_over: IsOver | None = None,
    ) -> list[list[Rollout]]:
        """`count` rollouts for each prompt, each ending at a stop token, at `is_over` or at `max_tokens`."""
        ...
