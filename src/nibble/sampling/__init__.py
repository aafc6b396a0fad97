"""What RL needs from a sampler."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

from nibble.errors import Refusal
from nibble.sampling.stops import StopStrings

if TYPE_CHECKING:
    from nibble.data.template import Template

IsOver = Callable[[int, Sequence[int]], bool]
"""Given a prompt's number and the tokens sampled so far: whether more would be wasted."""


class Asked(Protocol):
    """The settings of RL, `generate` and `chat` all have these."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    stop: tuple[str, ...]


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    stop_tokens: frozenset[int]
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    """As in `model.truncation`."""
    stop: StopStrings | None = None
    known_tokens: int | None = None
    """Ids from this one on pad the head, have no text, and are never sampled."""
    min_p: float = 0.0
    """A third cut, which only the embedded sampler makes."""

    @classmethod
    def of(cls, asked: Asked, template: "Template", sees_special_tokens: bool = False) -> Self:
        return cls(
            asked.max_tokens,
            template.stop_tokens,
            asked.temperature,
            asked.top_k,
            asked.top_p,
            StopStrings.of(asked.stop, template, sees_special_tokens),
            None if sees_special_tokens else template.known_tokens,
            asked.min_p,
        )

    def has_stopped(self, tokens: Sequence[int]) -> bool:
        """At a stop token or a stop string, with the last of these tokens."""
        return tokens[-1] in self.stop_tokens or (self.stop is not None and self.stop.just_came(tokens))

    def cut(self, text: str) -> str:
        """A sample's text, without what its last token adds after a stop string."""
        return self.stop.cut(text) if self.stop else text


@dataclass
class Rollout:
    tokens: list[int] = field(default_factory=list)
    """With the stop token or the stop string, if one was sampled."""
    logprobs: list[float] = field(default_factory=list)
    """Under the distribution that was sampled, so after the temperature and the cuts. Ids that pad the head
    keep their share, as they do in the trainer."""
    routes: np.ndarray | None = None
    """The experts that the sampler chose: [prompt + tokens - 1, layers, topk]."""
    version: int = 0
    """Of the adapter that sampled it."""
    before_truncation: bool = False
    """The log-probabilities leave top_k and top_p out, as SGLang's do. The trainer then puts them in."""


Watch = Callable[[Mapping[int, list[Rollout]]], None]
"""Gets groups as they are finished, by their prompt's number. It is called often, mostly with none, on the
caller's thread and the first rank. It may miss a group, or get one again if that had to be sampled anew."""


@dataclass(frozen=True)
class Question:
    episode: int
    tokens: Sequence[int]
    sampling: Sampling
    seed: int
    known: int = 0
    """So many of the tokens were computed for an earlier turn. The answer may leave out their routes."""


Answer = tuple[int, Rollout]
"""With its episode."""


class Asker(Protocol):
    def exchange(self, answers: Sequence[Answer]) -> list[Question] | None:
        """Takes the turns that have just been sampled, and gives new ones to sample, or None at the end.

        It waits while the sampler would have nothing to do.
        """
        ...

    def take_ended(self) -> list[int]:
        """The episodes that have ended since the last call. Nothing need be kept for them."""
        ...


class Sampler(Protocol):
    def publish(self, version: int) -> None:
        """From now on it samples with the model's LoRA as that is now. Every rank must call."""
        ...

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        sampling: Sampling,
        seed: int,
        is_over: IsOver | None = None,
        watch: Watch | None = None,
    ) -> list[list[Rollout]]:
        """`count` rollouts for each prompt, each ending at a stop, at `is_over` or at `max_tokens`.

        Rollout n's random state comes from `seed` and n alone. Every rank calls, and gets them all.
        """
        ...

    def converse(self, asker: Asker, episodes: int, longest: int) -> None:
        """Answers until there is no more to ask. No question and its answer pass `longest` tokens.

        Every rank makes the call, but only the first rank's `asker` is used.
        """
        ...


def check_prompt(tokens: Sequence[int], vocabulary: int) -> None:
    """Such a prompt would end a server, or read outside the embedding."""
    if not (tokens and 0 <= min(tokens) <= max(tokens) < vocabulary):
        raise Refusal(f"a prompt is empty or has a token outside the model's {vocabulary}")
