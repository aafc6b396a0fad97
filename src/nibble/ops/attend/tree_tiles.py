"""The tiles of attention over a tree. Hopper's were timed, and the others only compiled."""

from functools import cache
from typing import NamedTuple

import torch
import triton


class Tile(NamedTuple):
    own: int
    other: int
    """So many tokens a program owns, and so many of the other side it takes at a step."""
    warps: int
    stages: int


class Tiles(NamedTuple):
    forward: Tile
    queries: Tile
    keys: Tile
    values: Tile | None = None
    """A pass of their own, where the registers cannot hold the gradients of both keys and values."""
    in_gluon: bool = False


# By the size of both keys and values, in bf16.
IN_GLUON = {
    64: Tiles(Tile(128, 128, 4, 8), Tile(128, 128, 4, 8), Tile(128, 128, 4, 8), None, True),
    128: Tiles(Tile(128, 128, 4, 6), Tile(128, 128, 4, 5), Tile(128, 64, 4, 8), None, True),
    256: Tiles(Tile(128, 64, 4, 5), Tile(128, 64, 4, 3), Tile(128, 64, 4, 3), Tile(128, 64, 4, 5), True),
}
GLUONS_TRITON = "3.6."
"""The release that they were tested under. Gluon changes, and a miscompiled kernel gives no error."""
NARROW = Tile(32, 32, 4, 3)
"""Too few rows for `wgmma`, which Triton 3.6 has got wrong with narrow heads."""
# By the widest key or value, in bf16.
ON_HOPPER = {
    32: Tiles(NARROW, NARROW, NARROW),
    64: Tiles(Tile(128, 64, 4, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)),
    128: Tiles(Tile(64, 64, 4, 3), Tile(128, 64, 8, 3), Tile(64, 64, 4, 2)),
    256: Tiles(Tile(128, 64, 8, 2), Tile(128, 32, 8, 3), Tile(128, 32, 8, 3), Tile(128, 64, 8, 2)),
    512: Tiles(Tile(64, 32, 8, 2), Tile(32, 32, 8, 2), Tile(32, 32, 8, 2)),
}
ELSEWHERE = {
    64: Tiles(Tile(128, 64, 8, 3), Tile(64, 64, 4, 3), Tile(64, 64, 4, 3)),
    128: Tiles(Tile(128, 32, 8, 3), Tile(64, 32, 4, 3), Tile(64, 32, 4, 3)),
    256: Tiles(Tile(64, 32, 4, 2), Tile(32, 32, 4, 1), Tile(32, 32, 4, 1)),
    512: Tiles(Tile(32, 16, 8, 2), Tile(16, 16, 8, 1), Tile(16, 16, 8, 1)),
}
"""They fit 99 KiB of shared memory."""
IN_FP32 = Tiles(Tile(16, 16, 4, 1), Tile(16, 16, 4, 1), Tile(16, 16, 4, 1))


@cache
def choose(capability: tuple[int, int], key_size: int, value_size: int, dtype: torch.dtype) -> Tiles:
    if dtype == torch.float32:
        return IN_FP32
    is_hopper = capability == (9, 0)
    if is_hopper and key_size == value_size in IN_GLUON and triton.__version__.startswith(GLUONS_TRITON):
        return IN_GLUON[key_size]
    by_width = ON_HOPPER if is_hopper else ELSEWHERE
    return next(tiles for most, tiles in by_width.items() if max(key_size, value_size) <= most)
