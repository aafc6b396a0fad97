"""The order in which data is met: a new shuffle for each pass, and a function of the seed alone."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from nibble.data.settings import RowSettings
from nibble.system.seeds import derive_seed

MOST_HELD_OUT = 256


def take[Item](items: Sequence[Item], start: int, count: int, seed: int) -> list[Item]:
    places = (divmod(place, len(items)) for place in range(start, start + count))
    return [items[_shuffle(len(items), seed, epoch)[index]] for epoch, index in places]


def hold_out(keys: ArrayLike, given: ArrayLike, settings: RowSettings) -> tuple[np.ndarray, np.ndarray]:
    """The places of the rows to train on and to evaluate: the `given`, or a share that no seed changes.

    Rows with one key are copies, and fall on one side. So a row may be in neither, if more are held out than
    are evaluated.
    """
    keys_N, given_N = np.asarray(keys), np.asarray(given, bool)
    if given_N.any():
        others = np.flatnonzero(~given_N)
        return others[_shuffle(len(others), 0, 0)], np.flatnonzero(given_N)
    order_N = _shuffle(len(keys_N), 0, 0)
    keys_N = keys_N[order_N] if settings.keep_copies_together else order_N
    _, firsts, sizes = np.unique(keys_N, return_index=True, return_counts=True)
    room = int(len(keys_N) * settings.held_out)
    chosen: list[int] = []
    for kind in np.argsort(firsts):
        if len(chosen) == MOST_HELD_OUT or not room:
            break
        if sizes[kind] <= room:
            chosen.append(firsts[kind])
            room -= sizes[kind]
    held_N = np.isin(keys_N, keys_N[chosen])
    copies = np.setdiff1d(np.flatnonzero(held_N), chosen)
    return order_N[~held_N], order_N[[*chosen, *copies[: MOST_HELD_OUT - len(chosen)]]]


@lru_cache(maxsize=4)
def _shuffle(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng(derive_seed("order", seed, epoch)).permutation(size)
