"""What a step needs of the engine's cache."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from nibble.model.contexts.lookup import Lookup
from nibble.ops.attend.sizes import LARGEST_FP8, CacheLayout


class Cache(Protocol):
    """Stores go by layer and name; see `Architecture.cache` and `Architecture.state`."""

    layouts: dict[tuple[int, str], CacheLayout]
    stores: dict[tuple[int, str], Tensor]
    addresses: dict[tuple[int, str], Tensor]
    slots_SL: Tensor
    windowed: frozenset[tuple[int, str]]
    """The stores that hold only the last `window` tokens of a sequence, and go by `window_slots_SL`."""
    window: int
    window_slots_SL: Tensor
    looked_up: dict[Lookup, Tensor]


def write(store: Tensor, slots_B: Tensor, entries_BX: Tensor) -> None:
    if store.dtype == torch.float8_e4m3fn:  # torch would make NaN of what is too large, and cannot index it.
        entries_BX = entries_BX.clamp(-LARGEST_FP8, LARGEST_FP8).to(store.dtype).view(torch.uint8)
        store = store.view(torch.uint8)
    store.index_copy_(0, slots_B, entries_BX)


def read(store: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    if store.dtype == torch.float8_e4m3fn:
        return functional.embedding(slots, store.view(torch.uint8)).view(store.dtype).to(dtype)
    return functional.embedding(slots, store)
