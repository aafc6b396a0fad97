"""The order in which data is met: a new shuffle for each pass, and a function of the seed alone."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np

from nibble.system.seeds import derive_seed

MOST_HELD_OUT = 256


def take[Item](items: Sequence[Item], start: int, count: int, seed: int) -> list[Item]:
    places = (divmod(place, len(items)) for place in range(start, start + count))
    return [items[_shuffle(len(items), seed, epoch)[index]] for epoch, index in places]


class Holdable(Protocol):
    @property
    def held_out(self) -> bool: ...


def hold_out[Item: Holdable](items: Sequence[Item], share: float) -> tuple[list[Item], list[Item]]:
    """Those to train on and those held out: the ones that came so, or else a share that no seed changes."""
    if given := [item for item in items if item.held_out]:
        return hold_out([item for item in items if not item.held_out], 0)[0], given
    count = min(int(len(items) * share), MOST_HELD_OUT)
    shuffled = take(items, 0, len(items), seed=0)
    return shuffled[count:], shuffled[:count]


@lru_cache(maxsize=4)
def _shuffle(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed("order", seed, epoch)).permutation(size)
