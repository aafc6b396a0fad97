"""Where an episode starts: after some buttons that the model did not choose, so nes-py can replay it all."""

from itertools import product
from random import Random
from typing import NamedTuple

from nibble.tasks.mario.engine import BUTTONS, Inputs

WAITS, WALKS, RUNS = range(32), range(48), range(24)  # The longest stops short of 1-1's first enemy.
ONE_UNSEEN_IN = 5


class Start(NamedTuple):
    """Frames of each. Waiting shifts the game's clocks, and the rest Mario's place and speed."""

    wait: int
    walk: int
    run: int

    @property
    def inputs(self) -> Inputs:
        return (0, self.wait), (BUTTONS["right"], self.walk), (BUTTONS["right"] | BUTTONS["B"], self.run)


# Starts that differ only in the wait are much alike, so they all fall on one side.
_APPROACHES = Random("approaches").sample(list(product(WALKS, RUNS)), len(WALKS) * len(RUNS))
MOST_UNSEEN = len(_APPROACHES) // ONE_UNSEEN_IN


def training_start(seed: int | None) -> Start:
    random = Random(seed)
    return Start(random.choice(WAITS), *random.choice(_APPROACHES[MOST_UNSEEN:]))


def unseen_start(number: int) -> Start:
    """Each of `range(MOST_UNSEEN)` has a walk and run of its own, which no training start has."""
    return Start(Random(f"wait {number}").choice(WAITS), *_APPROACHES[number])
