"""The nouns of RL: a turn, the trajectory of an episode, and a group of those that began alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch

from nibble.data.template import Example
from nibble.sampling import Rollout
from nibble.tasks import Dropped, Prompt, Score
from nibble.tasks.environment import Limit, Messages
from nibble.train.rl.objective import is_uniform


@dataclass(frozen=True)
class Turn:
    seen: Messages
    """What the model was told since its last turn."""
    context: Sequence[int]
    """The tokens that this added."""
    rollout: Rollout
    """Its routes, if it has any, are of the positions that no earlier turn computed."""
    text: str
    reward: float = 0.0
    continues: bool = False
    """Whether the model still saw the turns before."""

    @property
    def tokens(self) -> list[int]:
        return self.rollout.tokens


@dataclass(frozen=True)
class Trajectory:
    turns: Sequence[Turn]
    score: Score
    cut_by: Limit | None = None

    @property
    def cut(self) -> bool:
        """Off, before it had ended by itself."""
        return self.cut_by is not None

    @property
    def text(self) -> str:
        return "\n".join(turn.text for turn in self.turns)

    @property
    def tokens(self) -> list[int]:
        """Those that the model sampled, which alone are trained on."""
        return list(chain.from_iterable(turn.tokens for turn in self.turns))

    def examples(self) -> list[Example]:
        """One for each run of turns that the model saw together."""
        starts = [number for number, turn in enumerate(self.turns) if not turn.continues]
        ends = [*starts[1:], len(self.turns)]
        return [_joined(self.turns[start:end]) for start, end in zip(starts, ends, strict=True)]


class Judged(NamedTuple):
    """A group without its prompt."""

    trajectories: Sequence[Trajectory]
    dropped: Sequence[Dropped]


@dataclass(frozen=True)
class Group:
    prompt: Prompt
    trajectories: Sequence[Trajectory]
    dropped: Sequence[Dropped] = ()
    """One for each episode that was left out. That may be all."""

    @classmethod
    def of_answers(
        cls,
        prompt: Prompt,
        prompt_tokens: Sequence[int],
        rollouts: Sequence[Rollout],
        texts: Sequence[str],
        scores: Sequence[Score],
        cut: Sequence[bool],
    ) -> Self:
        """Episodes of one turn."""
        trajectories = [
            Trajectory(
                [Turn(prompt.messages, prompt_tokens, rollout, text, score.reward)],
                score,
                "max_tokens" if is_cut else None,
            )
            for rollout, text, score, is_cut in zip(rollouts, texts, scores, cut, strict=True)
        ]
        return cls(prompt, trajectories)

    @property
    def scores(self) -> list[Score]:
        return [trajectory.score for trajectory in self.trajectories]

    @property
    def rollouts(self) -> list[Rollout]:
        """Of every turn."""
        return [turn.rollout for trajectory in self.trajectories for turn in trajectory.turns]

    @cached_property
    def rewards(self) -> torch.Tensor:
        return torch.tensor([score.reward for score in self.scores], dtype=torch.float64)

    @property
    def uniform(self) -> bool:
        return not self.trajectories or is_uniform(self.rewards)

    @property
    def solved(self) -> bool:
        return bool(self.scores) and all(score.solved for score in self.scores)

    @property
    def distinct_samples(self) -> int:
        return len({tuple(trajectory.tokens) for trajectory in self.trajectories})


def _joined(turns: Sequence[Turn]) -> Example:
    first, *later = turns
    if not later:
        return Example(first.context, first.tokens, first.rollout.routes)
    completion, mask = list(first.tokens), [True] * len(first.tokens)
    for turn in later:
        completion += [*turn.context, *turn.tokens]
        mask += [False] * len(turn.context) + [True] * len(turn.tokens)
    routes = [turn.rollout.routes for turn in turns if turn.rollout.routes is not None]
    return Example(
        first.context, completion, np.concatenate(routes) if len(routes) == len(turns) else None, mask
    )
