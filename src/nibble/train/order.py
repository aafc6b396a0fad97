"""The order in which data is met: a new shuffle for each pass, and a function of the seed alone."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from nibble.system.seeds import derive_seed

MOST_HELD_OUT = 256


def take[Item](items: Sequence[Item], start: int, count: int, seed: int) -> list[Item]:
    places = (divmod(place, len(items)) for place in range(start, start + count))
    return [items[_shuffle(len(items), seed, epoch)[index]] for epoch, index in places]


def hold_out[Item](items: Sequence[Item], share: float) -> tuple[list[Item], list[Item]]:
    """Those to train on and those held out, which are the same under every seed."""
    count = min(int(len(items) * share), MOST_HELD_OUT)
    shuffled = take(items, 0, len(items), seed=0)
    return shuffled[count:], shuffled[:count]


@lru_cache(maxsize=4)
def _shuffle(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed("order", seed, epoch)).permutation(size)
