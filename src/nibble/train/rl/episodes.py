"""Many episodes at once, between a sampler and their environments. `Patience` says when a reply is taken."""

import math
import time
from collections.abc import Callable, Sequence

from nibble.sampling import Answer, Question
from nibble.tasks import Dropped
from nibble.tasks.environment import Action, EpisodicTask, Reply, Request, Stop
from nibble.train.rl.episode import Episode
from nibble.train.rl.patience import Patience

SECONDS_TO_LISTEN = 0.001
"""At each exchange. `async` code in this process runs only then, and a request takes it many turns."""


class Episodes:
    """A sampler's `Asker`. It lives on the first rank, since an environment need not answer twice alike."""

    def __init__(
        self,
        task: EpisodicTask,
        episodes: Sequence[Episode],
        patience: Patience,
        on_end: Callable[[int], None],
    ) -> None:
        """`on_end` gets the number of each episode that is over."""
        self._task, self._episodes, self._patience, self._on_end = task, episodes, patience, on_end
        self._open: dict[int, float] = {}
        """The episodes with a request under way or a reply not yet acted on, and when each was asked."""
        self._replies: dict[int, Reply | Dropped] = {}
        self._ended: list[int] = []
        self._generating, self._has_begun, self._last_heard = 0, False, 0.0

    def exchange(self, answers: Sequence[Answer]) -> list[Question] | None:
        questions = self._go_on(answers) if self._has_begun else self._begin()
        while self._open and not self._generating:
            # Nobody could go on, so this wait costs no patience.
            if not (self._replies or self._hear(math.inf)):
                raise RuntimeError("the task was closed while its episodes were under way")
            questions = self._act_on(self._gather(set(self._open)))
        self._task.poll()
        return questions if self._generating else None

    def take_ended(self) -> list[int]:
        ended, self._ended = self._ended, []
        return ended

    def _begin(self) -> list[Question]:
        self._has_begun = True
        self._patience.begin_round()
        for episode in self._episodes:
            self._ask(episode.number, episode.start)
        return []

    def _go_on(self, answers: Sequence[Answer]) -> list[Question]:
        due, questions = set(self._open), []
        for number, rollout in answers:
            if isinstance(following := self._episodes[number].act(rollout), Question):
                questions.append(following)
            else:
                self._generating -= 1
                self._ask(number, following)
        if not self._generating:
            return []
        return questions + self._act_on(self._gather(set() if self._patience.waits_for_turn else due))

    def _gather(self, due: set[int]) -> set[int]:
        """Those to act on now."""
        patience = self._patience
        while not patience.has_run_out and (missing := due - self._replies.keys()):
            began, since = time.monotonic(), max(self._last_heard, min(map(self._open.__getitem__, missing)))
            was_heard = self._hear(patience.seconds(silent_for=began - since))
            patience.spend(time.monotonic() - began, was_heard)
        if patience.has_run_out or patience.waits_for_turn:
            seconds = 0 if self._task.is_apart else SECONDS_TO_LISTEN
            while self._hear(seconds):
                seconds = 0
        return set(self._replies) if patience.has_run_out else due

    def _ask(self, number: int, request: Request) -> None:
        self._task.ask(number, request)
        self._open[number] = time.monotonic()

    def _hear(self, seconds: float) -> bool:
        if heard := self._task.hear(seconds):
            self._replies[heard[0]], self._last_heard = heard[1], time.monotonic()
        return heard is not None

    def _act_on(self, numbers: set[int]) -> list[Question]:
        questions = []
        for number in sorted(numbers):
            following = self._episodes[number].hear(self._replies.pop(number))
            if isinstance(following, Stop | Action):
                self._ask(number, following)
                continue
            del self._open[number]
            if following:
                questions.append(following)
            else:
                self._ended.append(number)
                self._on_end(number)
        self._generating += len(questions)
        return questions
