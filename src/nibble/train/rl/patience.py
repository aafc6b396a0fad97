"""Whether the sampler waits for an environment's reply.

A batch's make-up changes the last bits of its arithmetic. So a run repeats exactly only if each reply joins
the batch at a set time, and the sampler must then wait for one that is late. On a CPU that is the default. A
GPU's time is worth more: it keeps to the set times only while they cost next to nothing.
"""

import math
import time

from nibble.system.progress import notice
from nibble.tasks.environment import EpisodicTask
from nibble.train.settings import RlSettings

SPARE_SECONDS, SPARE_SHARE = 0.25, 0.02
"""What a round may spend on waiting, if it need not be exact: so long, and this share of its time so far."""
SHARE_OF_THE_LIMIT = 0.5
"""Of `reward_seconds`. A call that waits for another episode must be freed before it is taken to hang."""

SLOW = (
    "Episodes now go on as their replies come, so that the sampler never waits. Such a run repeats only up "
    "to rounding. With model.deterministic=true it waits, and repeats exactly."
)
STUCK = (
    "No episode replied for {:g} s, which is half of reward_seconds, so some may be waiting for others. They "
    "now go on as their replies come, and the run repeats only up to rounding."
)


class Patience:
    """It lasts for a run. Once it has run out, replies are taken as they come."""

    def __init__(self, task: EpisodicTask, settings: RlSettings, on_cpu: bool, on_server: bool) -> None:
        """A server makes its own batches, so waiting would not make it exact."""
        asked = settings.model.deterministic
        self._is_exact = not on_server and (on_cpu if asked is None else asked)
        # Plain code on the sampler's own thread holds it up in any case.
        self._is_exact |= task.takes_turns and (not task.is_apart or (on_cpu and not on_server))
        self._silence = math.inf if task.takes_turns else SHARE_OF_THE_LIMIT * settings.reward_seconds
        self._is_quiet = on_server or asked is False
        self.waits_for_turn = self._is_exact and not task.takes_turns
        """Whether replies are due only when no episode is being sampled, so that their waits overlap. If not,
        each is due one exchange after it was asked for."""
        self.has_run_out = False
        self.begin_round()

    def begin_round(self) -> None:
        self._began, self._waited = time.monotonic(), 0.0

    def seconds(self, silent_for: float) -> float:
        """How long to wait for one more reply."""
        if self._is_exact:
            return max(self._silence - silent_for, 0)
        return max(SPARE_SECONDS + SPARE_SHARE * (time.monotonic() - self._began) - self._waited, 0)

    def spend(self, seconds: float, was_heard: bool) -> None:
        self._waited += seconds
        self.has_run_out = not was_heard
        if self.has_run_out and not self._is_quiet:
            notice(STUCK.format(self._silence) if self._is_exact else SLOW)
