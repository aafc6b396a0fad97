"""A long prefill of latent attention. It expands the cached latents as the trainer does, a stretch at a time.

Attending over the latents themselves takes up to three times the arithmetic, which only few rows can afford.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from nibble.ops.attend import latent, paged_tiles
from nibble.ops.attend.sizes import CacheLayout

KEYS_IN_STEPS_OF = 512
"""A short last stretch would take the product's kernels for few rows, and compile them."""


def attend(
    q_QHK: Tensor,
    slots_L: Tensor,
    read: Callable[[Tensor], Tensor],
    up: Callable[[Tensor], Tensor],
    rank: int,
    scale: float,
    out_QHV: Tensor,
) -> None:
    """The queries are those of a sequence's last positions. `read` gives the entries of some slots."""
    (count, heads, key_size), length, device = q_QHK.shape, len(slots_L), q_QHK.device
    layout = CacheLayout(heads, key_size, out_QHV.shape[2], heads * key_size)
    size = -(-count // KEYS_IN_STEPS_OF) * KEYS_IN_STEPS_OF  # So its memory goes by the step's rows.
    store_SX, places_S = q_QHK.new_empty(size, layout.width), torch.arange(size, device=device)
    table = places_S.new_full((1,), store_SX.data_ptr()), layout, places_S.int().unsqueeze(0)
    batch_slots_Q, lengths_Q = torch.zeros_like(places_S[:count]), places_S[:count] + (length - count + 1)

    def over(first: int) -> tuple[Tensor, Tensor]:
        entries_SX = read(slots_L[(first + places_S).clamp(max=length - 1)])
        like_SHK = q_QHK[:1].expand(size, -1, -1)
        k_SHK, v_SHV = latent.expanded(up(entries_SX[:, :rank]), entries_SX[:, None, rank:], like_SHK)
        for part_SX, x in zip(store_SX.tensor_split([layout.values_at], 1), (k_SHK, v_SHV), strict=True):
            part_SX.view(x.shape).copy_(x)
        return paged_tiles.part(q_QHK, *table, batch_slots_Q, (lengths_Q - first).clamp(0, size), scale)

    total_QHV, total_QH1 = over(0)
    for part_QHV, logs_QH1 in map(over, range(size, length, size)):
        total_QHV.lerp_(part_QHV, (logs_QH1 - total_QH1).sigmoid())
        total_QH1 = total_QH1.logaddexp(logs_QH1)
    out_QHV.copy_(total_QHV)
