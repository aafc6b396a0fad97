"""Says why groups have gone uniform, and what to change."""

from collections.abc import Sequence
from typing import Literal

from nibble.train.rl.groups import Group

State = Literal["learning", "solved", "identical", "one-score"]
STEPS_BEFORE_SPEAKING = 5

ADVICE: dict[State, str] = {
    "solved": "The task is solved: every sample succeeds. Stop, or add harder prompts.",
    "identical": (
        "The policy has frozen: a group's samples are identical and do not solve the task, so the policy "
        "gradient is zero. Start again with a lower lr or clip_grad, a higher temperature, or more prompts."
    ),
    "one-score": (
        "The policy has frozen on one score: samples differ, but the reward cannot tell them apart. Read "
        "best_sample in metrics.jsonl. If it is gibberish, lower entropy_bonus or lr; if it is a near miss, "
        "give partial credit."
    ),
}


def diagnose(groups: Sequence[Group]) -> State:
    """Judged on the task's own reward, over all the groups that a step drew."""
    if not all(group.uniform for group in groups):
        return "learning"
    if not (unsolved := [group for group in groups if not group.solved]):
        return "solved"
    return "identical" if all(group.distinct_samples == 1 for group in unsolved) else "one-score"


class Detector:
    """Speaks when groups have stayed uniform for a few steps, and not again until it has something new."""

    def __init__(self) -> None:
        self._uniform_steps = 0
        self._last_said: State | None = None

    def observe(self, state: State) -> str | None:
        self._uniform_steps = 0 if state == "learning" else self._uniform_steps + 1
        if self._uniform_steps < STEPS_BEFORE_SPEAKING or state == self._last_said:
            return None
        self._last_said = state
        return f"Groups have been uniform for {self._uniform_steps} steps. {ADVICE[state]}"
