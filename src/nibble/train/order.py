"""The order in which data is met: a new shuffle for each pass, and a function of the seed alone."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from nibble.seeds import derive_seed


def take[Item](items: Sequence[Item], start: int, count: int, seed: int) -> list[Item]:
    places = (divmod(place, len(items)) for place in range(start, start + count))
    return [items[_shuffle(len(items), seed, epoch)[index]] for epoch, index in places]


@lru_cache(maxsize=4)
def _shuffle(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed("order", seed, epoch)).permutation(size)
