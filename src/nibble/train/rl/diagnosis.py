"""Says why groups have gone uniform or never end, or that reward has fallen, and what to change."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from statistics import fmean, variance
from typing import Literal

from nibble.tasks.environment import Limit
from nibble.train.rl.trajectory import Group

State = Literal["learning", "solved", "identical", "one-score", "cut-off"]
STEPS_BEFORE_SPEAKING = 5
STEPS_IN_A_STRETCH = 10

ADVICE: dict[State, str] = {
    "solved": "The task is solved: every sample succeeds. Stop, or add harder prompts.",
    "identical": (
        "The policy has frozen: a group's samples are identical and do not solve the task, so the policy "
        "gradient is zero. Start again with max_step_kl=1, a lower lr or clip_grad, a higher temperature, "
        "or more prompts."
    ),
    "one-score": (
        "The policy has frozen on one score: samples differ, but the reward cannot tell them apart. Read "
        "best_sample in metrics.jsonl. If it is gibberish, lower entropy_bonus or lr; if it is a near miss, "
        "give partial credit. If this score is the highest there is, set solved_reward to it."
    ),
}
REMEDIES: dict[Limit, str] = {
    "max_tokens": "Raise max_tokens, or see that the model knows its stop token.",
    "max_turns": "Raise max_turns, or teach the model by SFT how an episode ends.",
    "max_length": "Raise max_length, if the model's own limit allows, or shorten the turns.",
    "environment": "The environment returned truncated; where an episode is finished, return terminated.",
}


def diagnose(groups: Sequence[Group]) -> State:
    """Judged on the task's own reward, over all the groups that a step drew."""
    if not all(group.uniform for group in groups):
        return "cut-off" if limits_that_cut_all(groups) else "learning"
    if not (unsolved := [group for group in groups if not group.solved]):
        return "solved"
    return "identical" if all(group.distinct_samples == 1 for group in unsolved) else "one-score"


def limits_that_cut_all(groups: Sequence[Group]) -> list[Limit]:
    """The commonest first. There are none if any episode ended by itself."""
    counts = Counter(trajectory.cut_by for group in groups for trajectory in group.trajectories)
    return [limit for limit, _ in counts.most_common() if limit and None not in counts]


def _cut_off_advice(limits: Sequence[Limit]) -> str:
    where = " or ".join("by the environment" if limit == "environment" else f"at {limit}" for limit in limits)
    remedies = " ".join(REMEDIES[limit] for limit in limits)
    return f"Every sample was cut off {where}, so the reward judged no finished answer. {remedies}"


class Detector:
    """Speaks when groups have stayed uniform for a few steps, and not again until it has something new.

    Of samples that are all cut off, it speaks at once, and once.
    """

    def __init__(self) -> None:
        self._uniform_steps = 0
        self._said: set[State] = set()
        self._said_cut_off = False

    def observe(self, state: State, limits: Sequence[Limit] = ()) -> str | None:
        said = []
        if limits and state != "solved" and not self._said_cut_off:
            self._said_cut_off = True
            said.append(_cut_off_advice(limits))
        self._uniform_steps = 0 if state in ("learning", "cut-off") else self._uniform_steps + 1
        if self._uniform_steps >= STEPS_BEFORE_SPEAKING and state not in self._said:
            self._said.add(state)
            said.append(f"Groups have been uniform for {self._uniform_steps} steps. {ADVICE[state]}")
        return " ".join(said) or None


class Fall:
    """Speaks once, when a stretch of steps earns under half of what the best did, and not by chance."""

    def __init__(self, max_step_kl: float | None) -> None:
        self._remedy = f"a max_step_kl under {max_step_kl:g}" if max_step_kl else "max_step_kl=1"
        self._rewards: deque[float] = deque(maxlen=STEPS_IN_A_STRETCH)
        self._best, self._has_spoken = (0.0, 0.0), False

    def observe(self, reward: float) -> str | None:
        self._rewards.append(reward)
        if self._has_spoken or len(self._rewards) < STEPS_IN_A_STRETCH:
            return None
        mean, spread = fmean(self._rewards), variance(self._rewards)
        best, best_spread = self._best = max(self._best, (mean, spread))
        error = math.sqrt((spread + best_spread) / STEPS_IN_A_STRETCH)
        if not (mean < best / 2 > 0 and best - mean > 5 * error):
            return None
        self._has_spoken = True
        return (
            f"Reward has fallen from {best:.4g} to {mean:.4g}. The best adapter so far is kept as best/. "
            f"Start again with {self._remedy}, which bounds how far a step moves the policy, or a lower lr."
        )
