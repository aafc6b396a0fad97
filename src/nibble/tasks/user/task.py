"""A user's prompts, scored by the weighted sum of their reward functions."""

from collections.abc import Sequence
from statistics import mean
from typing import Any

from nibble.errors import Refusal
from nibble.tasks import Problems, Prompt, Score, Task
from nibble.tasks.user.reward import Completion, Reward, TrainerState
from nibble.tasks.user.source import Given, UserCode, joint_digest

_ROUNDING = 1e-6  # Weights that add up to 1 seldom do so exactly.

Part = tuple[str, float, Sequence[float | None]]
"""A reward's name, its weight, and its value for each of a group's completions."""


class Judged(Problems):
    """What a user's task of one turn and one of many share."""

    def __init__(
        self,
        rewards: Sequence[UserCode],
        prompts: Sequence[Prompt],
        timeout_seconds: float,
        solved_reward: float | None,
        shows_environments: bool = False,
    ) -> None:
        """With `solved_reward` None, 1 from every reward means solved, while nothing has scored higher."""
        if not prompts:
            raise Refusal("a reward function needs prompts, and none were given")
        if not timeout_seconds > 0:
            raise Refusal(f"a reward's time limit must be above 0 seconds, not {timeout_seconds}")
        self._prompts, self.timeout_seconds, self.solved_reward = prompts, timeout_seconds, solved_reward
        self.trainer_state, self.source_digest = TrainerState(), joint_digest(rewards)
        self._memory: dict[str, Any] = {}
        columns = list(dict.fromkeys(name for prompt in prompts for name in prompt.columns))
        self._rewards = [
            (Reward(source, columns, timeout_seconds, shows_environments), source.weight)
            for source in rewards
        ]

    @property
    def prompts(self) -> Sequence[Prompt]:
        return self._prompts

    def begin_step(self, finished: int, steps: int, epoch: float) -> None:
        self.trainer_state = TrainerState(finished, steps, epoch)

    def remember_in(self, memory: dict[str, Any]) -> None:
        self._memory = memory

    def close(self) -> None:
        """Ends the rewards' processes. That also happens when the task is collected or Python exits."""
        for reward, _ in self._rewards:
            reward.close()

    def _score(
        self, prompt: Prompt, completions: Sequence[Completion], own: Sequence[Part] = ()
    ) -> list[Score]:
        parts = list(own)
        logged: dict[str, float] = {}
        for reward, weight in self._rewards:
            values, figures = reward.values(prompt, completions, self.trainer_state)
            parts.append((reward.name, weight, values))
            logged |= figures
        names, weights = _told_apart([name for name, _, _ in parts]), [weight for _, weight, _ in parts]
        # None means "cannot judge": it earns no advantage.
        neutral = [mean([value for value in values if value is not None] or [0.0]) for _, _, values in parts]
        rows = list(zip(*(values for _, _, values in parts), strict=True))
        totals = [
            sum(
                w * (n if value is None else value) for w, n, value in zip(weights, neutral, row, strict=True)
            )
            for row in rows
        ]
        top = sum(weight for weight in weights if weight > 0)
        if max(totals, default=0) > top + _ROUNDING:
            self._memory["passed_one"] = True
        scores = []
        for total, row, completion in zip(totals, rows, completions, strict=True):
            given = {
                f"reward/{name}": value for name, value in zip(names, row, strict=True) if value is not None
            }
            solved = bool(given) and self._is_solved(total, top)
            figures = {"solved_rate": float(solved), "unscored_rate": float(not given)} | logged
            figures |= given if len(parts) > 1 else {}
            is_clear = self.solved_reward is not None or _implies_solved(row, weights, completion)
            scores.append(
                Score(total, solved, completion.text, figures, "implied" if is_clear else "guessed")
            )
        return scores

    def _is_solved(self, value: float, top: float) -> bool:
        """A reward that passes 1 is a sum of parts or a count, and only its author knows its top."""
        if self.solved_reward is None:
            return value > top - _ROUNDING and not self._memory.get("passed_one")
        return value >= self.solved_reward


class UserTask(Judged, Task):
    """`reward` is `FILE.py:NAME`, run in a process of its own, or a function, run in this one."""

    def __init__(
        self,
        reward: Given | list[UserCode],
        prompts: Sequence[Prompt],
        timeout_seconds: float = 60,
        solved_reward: float | None = 1.0,
    ) -> None:
        sources = reward if isinstance(reward, list) else [UserCode.open(reward)]
        self.name = sources[0].name
        super().__init__(sources, prompts, timeout_seconds, solved_reward)

    def score(
        self, prompt: Prompt, completions: Sequence[str], tokens: Sequence[Sequence[int]] = ()
    ) -> list[Score]:
        return self._score(prompt, list(map(Completion, completions, tokens or [()] * len(completions))))

    def is_over(self, prompt: Prompt, text: str) -> bool:
        return False


def _implies_solved(values: Sequence[float | None], weights: Sequence[float], completion: Completion) -> bool:
    """Whether 1 is plainly the top: of one answer's one reward, or of rewards that are right or wrong."""
    counted = [value for value, weight in zip(values, weights, strict=True) if weight]
    if max(weights) <= 0:
        return False
    if len(counted) == 1 and completion.messages is None:
        return (counted[0] or 0) <= 1 + _ROUNDING
    # Beside other rewards, one that cannot judge keeps the sum from its top.
    return counted == [None] or all(value in (0, 1) for value in counted)


def _told_apart(names: Sequence[str]) -> list[str]:
    """Two lambdas, or functions of one name from two files."""
    return [
        name if names.count(name) == 1 else f"{name}-{names[: place + 1].count(name)}"
        for place, name in enumerate(names)
    ]
