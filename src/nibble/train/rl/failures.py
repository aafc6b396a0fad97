"""What was dropped because a user's code failed: it is told, counted, and stops the run if it persists."""

from collections import deque
from collections.abc import Sequence
from statistics import fmean

from nibble.errors import Refusal
from nibble.system.progress import notice
from nibble.tasks import Fallible
from nibble.train.rl.trajectory import Group

STEPS_WATCHED, LEAST_STEPS_FAILING = 5, 3
LEAST_GROUPS_AT_FIRST = 3
MOST_WARNINGS = 10


class Failures:
    """An evaluation counts as a step. A resumed run begins to count anew, since its code may be mended."""

    def __init__(self, task: Fallible, most_share: float) -> None:
        self._task, self._most_share = task, most_share
        self._shares: deque[float] = deque(maxlen=STEPS_WATCHED)
        self._told: set[str] = set()
        self._groups, self._any_scored = 0, False

    def observe(self, groups: Sequence[Group]) -> None:
        dropped = [each for group in groups for each in group.dropped]
        scored = sum(len(group.trajectories) for group in groups)
        self._shares.append(len(dropped) / (len(dropped) + scored or 1))
        self._groups, self._any_scored = self._groups + len(groups), self._any_scored or scored > 0
        if dropped and (verdict := self._verdict()) is not None:
            raise Refusal(self._task.explain(dropped[-1]) + verdict)
        for each in dropped:
            if each.kind not in self._told and len(self._told) < MOST_WARNINGS:
                self._told.add(each.kind)
                what = "group" if each.by_reward else "episode"
                notice(f"Warning: {each.why}. That {what} is dropped. More like it are only counted.")

    def _verdict(self) -> str | None:
        if not self._most_share:
            return ""
        if not self._any_scored and self._groups >= LEAST_GROUPS_AT_FIRST:
            return f". All of the first {self._groups} groups failed"
        if sum(map(bool, self._shares)) >= LEAST_STEPS_FAILING and fmean(self._shares) > self._most_share:
            return (
                f". Failures have cost {fmean(self._shares):.0%} of the episodes of the last "
                f"{len(self._shares)} steps, and max_failure_share is {self._most_share:g}"
            )
        return None
