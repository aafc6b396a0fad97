"""Says why groups have gone uniform or never end, and what to change."""

from collections.abc import Sequence
from typing import Literal

from nibble.train.rl.trajectory import Group

State = Literal["learning", "solved", "identical", "one-score", "cut-off"]
STEPS_BEFORE_SPEAKING = 5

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
    "cut-off": (
        "Every sample was cut off at max_tokens, so the reward judged no finished answer. Raise max_tokens, "
        "or see that the model knows its stop token. An episode is also cut at max_turns and at max_length."
    ),
}


def diagnose(groups: Sequence[Group]) -> State:
    """Judged on the task's own reward, over all the groups that a step drew."""
    if not all(group.uniform for group in groups):
        return "cut-off" if all_cut_off(groups) else "learning"
    if not (unsolved := [group for group in groups if not group.solved]):
        return "solved"
    return "identical" if all(group.distinct_samples == 1 for group in unsolved) else "one-score"


def all_cut_off(groups: Sequence[Group]) -> bool:
    return all(trajectory.cut for group in groups for trajectory in group.trajectories)


class Detector:
    """Speaks when groups have stayed uniform for a few steps, and not again until it has something new.

    Of samples that are all cut off, it speaks at once, and once.
    """

    def __init__(self) -> None:
        self._uniform_steps = 0
        self._last_said: State | None = None
        self._said_cut_off = False

    def observe(self, state: State, cut_off: bool = False) -> str | None:
        said = []
        if (state == "cut-off" or (cut_off and state != "solved")) and not self._said_cut_off:
            self._said_cut_off = True
            said.append(ADVICE["cut-off"])
        self._uniform_steps = 0 if state in ("learning", "cut-off") else self._uniform_steps + 1
        if self._uniform_steps >= STEPS_BEFORE_SPEAKING and state != self._last_said:
            self._last_said = state
            said.append(f"Groups have been uniform for {self._uniform_steps} steps. {ADVICE[state]}")
        return " ".join(said) or None
