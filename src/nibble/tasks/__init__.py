"""What RL needs from a task: prompts, and a score for any text. Nothing here imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from nibble.data.prompts import Prompt

__all__ = ["Problems", "Prompt", "Score", "Task"]

Grounds = Literal["said", "implied", "guessed"]
"""For calling an episode solved or not: the task said so, its rewards imply it, or they only suggest it."""


@dataclass(frozen=True)
class Score:
    reward: float
    solved: bool
    plan: str
    """What the text amounts to. Two completions with one plan do the same thing."""
    figures: Mapping[str, float] = field(default_factory=dict)
    """Averaged over a step's rollouts and logged under these names."""
    grounds: Grounds = field(default="said", compare=False)


class Problems(Protocol):
    """What a task of one turn and one of many (`environment.EpisodicTask`) both have."""

    sees_special_tokens: bool = False
    source_digest: str | None = None
    """Of code that the scores depend on, so that a resumed run notices a change."""

    @property
    def prompts(self) -> Sequence[Prompt]: ...

    def begin_step(self, finished: int, steps: int, epoch: float) -> None:
        """For a reward that follows a schedule."""
        return

    def remember_in(self, memory: dict[str, Any]) -> None:
        """For a task that learns from its scores. `memory` is saved and restored with the run."""
        return


class Task(Problems, Protocol):
    """Its episodes have one turn."""

    ends_early: bool = False
    """Whether `is_over` is worth asking, which means decoding each sample again at every token."""

    def score(
        self, prompt: Prompt, completions: Sequence[str], tokens: Sequence[Sequence[int]] = ()
    ) -> list[Score]:
        """`tokens` are the completions as they were drawn, for a task that counts them."""
        ...

    def is_over(self, prompt: Prompt, text: str) -> bool:
        """Whether nothing added to `text` could change its score. Later tokens are not trained on.

        Several threads may ask at once.
        """
        ...
