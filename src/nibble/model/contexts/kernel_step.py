"""The engine's context on a GPU: which kernel takes which rows of a step."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nibble.model.contexts.pages import Step
from nibble.model.contexts.step_pools import KernelPools, Table
from nibble.model.contexts.stores import read
from nibble.ops.add_norm.reference import Norm
from nibble.ops.attend import latent
from nibble.ops.attend.mask import Mask
from nibble.ops.linear.projection import Projection
from nibble.ops.rope.rotary import Rotary


class Tiled(NamedTuple):
    """What the kernels for many rows take over from those for decoding."""

    decoding: int
    """So many of the first rows include all that are left to decoding's kernels."""
    starts_B: Tensor
    """Where those begin to read: after a group's prefix, or for a row of tiled prefill at its end."""
    prefill_B: Tensor | None
    """The batch slot of each row of prefill or of padding, and -1 for the others."""
    groups_2B: Tensor | None
    """Of the first rows; see `paged_tiles.prefixes`."""
    long_runs: Sequence[tuple[slice, int, int]] = ()
    """The rows of each long prefill, its batch slot and its length after them. A graph cannot know these."""


class KernelStep(Step):
    """Nothing here but `long_runs` depends on the rows' values, so a graph can capture it."""

    def __init__(self, *arguments: Any, tiled: Tiled | None = None) -> None:
        from nibble.ops.attend import paged, paged_latent, paged_tiles
        from nibble.ops.recur import decoding as recurrent
        from nibble.ops.recur import prefill as chunks
        from nibble.ops.rope.decoding import rope_into_cache

        super().__init__(*arguments)
        self._kernels, self._tiles, self._recurrent, self._chunks = paged, paged_tiles, recurrent, chunks
        self._tiled, self._lengths_B, self._latent = tiled, self.positions + 1, paged_latent
        self._rope_into_cache = rope_into_cache
        self._chosen: dict[int | None, Table] = {}
        """Only the latest choice is ever read."""
        self._windows: dict[Mask, tuple[Tensor, Tensor]] = {}

    def _write(self, layer: int, name: str, *parts_BX: Tensor) -> None:
        address, fp8 = self.cache.addresses[layer, name], self.cache.layouts[layer, name].is_fp8
        self._kernels.write(address, self._slots_in(layer, name), *parts_BX, fp8=fp8)

    def attend_rotated(
        self,
        layer: int,
        q_BHK: Tensor,
        k_BGK: Tensor,
        v_BGK: Tensor,
        rotary: Rotary,
        norms: Sequence[Norm],
        scale: float,
        mask: Mask,
        sinks_H: Tensor | None,
    ) -> Tensor:
        address, fp8 = self.cache.addresses[layer, "keys"], self.cache.layouts[layer, "keys"].is_fp8
        rotation = self.angles(rotary), rotary.interleaved, norms
        q_BHK = self._rope_into_cache(
            q_BHK, k_BGK, v_BGK, *rotation, address, self._slots_in(layer, "keys"), fp8
        )
        return self._attend(layer, q_BHK, scale, mask, sinks_H)

    def _select(self, layer: int, q_BHI: Tensor, weights_BH: Tensor, topk: int) -> None:
        slots_SL, batch_slots_B, lengths_B = table = self.cache.slots_SL, self.batch_slots_B, self._lengths_B
        best_BK = self._kernels.best_keys(
            q_BHI, weights_BH, self.cache.addresses[layer, "index"], *table, topk
        )
        rows_B = torch.arange(len(batch_slots_B), device=batch_slots_B.device)
        self._chosen = {
            layer: (slots_SL[batch_slots_B.unsqueeze(1), best_BK], rows_B, lengths_B.clamp(max=topk))
        }

    @cached_property
    def _pools(self) -> KernelPools:
        return KernelPools(self.cache, self.batch_slots_B, self.positions, self.slots_B)

    def _take_chosen_pools(self, layer: int, size: int) -> None:
        self._chosen = {layer: self._pools.chosen_tokens(layer, size)}

    def _attend_latent(
        self, layer: int, q_BHK: Tensor, up: Projection, rotary: int, scale: float, mask: Mask
    ) -> Tensor:
        tiled, rank = self._tiled, self.cache.layouts[layer, "keys"].value_size
        value_size = up.values // rank // q_BHK.shape[1] - (q_BHK.shape[2] - rotary)
        if not (tiled and tiled.long_runs) or mask.selected_by in self._chosen or value_size > q_BHK.shape[2]:
            return super()._attend_latent(layer, q_BHK, up, rotary, scale, mask)
        absorbed = partial(self._attend_as, self._without_long_runs, layer, scale=scale, mask=mask)
        out_BHV = latent.absorbed(q_BHK, up, rotary, absorbed)
        entries = partial(read, self.cache.stores[layer, "keys"], dtype=q_BHK.dtype)
        for rows, batch_slot, length in tiled.long_runs:
            keys = self.cache.slots_SL[batch_slot, :length], entries, partial(self.ops.linear, up), rank
            self._latent.attend(q_BHK[rows], *keys, scale, out_BHV[rows])
        return out_BHV

    @cached_property
    def _without_long_runs(self) -> Tiled:
        assert self._tiled and self._tiled.prefill_B is not None
        prefill_B = self._tiled.prefill_B.clone()
        for rows, _, _ in self._tiled.long_runs:
            prefill_B[rows].fill_(-1)
        return self._tiled._replace(prefill_B=prefill_B)

    def _attend(
        self, layer: int, q_BHK: Tensor, scale: float, mask: Mask, sinks_H: Tensor | None = None
    ) -> Tensor:
        return self._attend_as(self._tiled, layer, q_BHK, scale, mask, sinks_H)

    def _attend_as(
        self,
        tiled: Tiled | None,
        layer: int,
        q_BHK: Tensor,
        scale: float,
        mask: Mask,
        sinks_H: Tensor | None = None,
    ) -> Tensor:
        cache, lengths_B = self.cache, self._lengths_B
        store = cache.addresses[layer, "keys"], cache.layouts[layer, "keys"]
        if chosen := self._chosen.get(mask.selected_by):  # No two rows have the same keys.
            return self._kernels.attend(q_BHK, *store, *chosen, scale, sinks_H)
        slots_SL = cache.window_slots_SL if (layer, "keys") in cache.windowed else cache.slots_SL
        earliest_B, (starts_B, groups_2B) = None, (tiled.starts_B, tiled.groups_2B) if tiled else (None, None)
        if mask.reach(slots_SL.shape[1]):
            (earliest_B, starts_B), groups_2B = self._window(mask), None
        out_BHV = q_BHK.new_empty(*q_BHK.shape[:2], store[1].value_size)
        if count := tiled.decoding if tiled else len(q_BHK):
            keys = *store, slots_SL, self.batch_slots_B, lengths_B
            self._kernels.attend(q_BHK[:count], *keys, scale, sinks_H, None, starts_B, groups_2B, out_BHV)
        if tiled and tiled.prefill_B is not None:
            keys = *store, slots_SL, tiled.prefill_B, lengths_B
            self._tiles.prefill(q_BHK, *keys, scale, sinks_H, earliest_B, out_BHV)
        return out_BHV

    def _window(self, mask: Mask) -> tuple[Tensor, Tensor]:
        """The first position that each row sees, and the first that decoding's kernel reads for it."""
        if mask not in self._windows:
            starts_B = earliest_B = mask.earliest(self.positions).clamp(min=0).int()
            if self._tiled and self._tiled.prefill_B is not None:
                starts_B = earliest_B.where(self._tiled.prefill_B < 0, self._tiled.starts_B)
            self._windows[mask] = earliest_B, starts_B
        return self._windows[mask]

    def convolve(self, layer: int, x_BC: Tensor, weight_CW: Tensor, store: str = "tail") -> Tensor:
        return self._recurrent.convolve(x_BC, weight_CW, self.cache.addresses[layer, store], self.runs_3B)

    def recur(self, layer: int, *inputs_B: Tensor) -> Tensor:
        return self._recur(self.cache.addresses[layer, "matrix"], *inputs_B)

    def scan(self, layer: int, q_BGK: Tensor, k_BGK: Tensor, v_BHV: Tensor, decay_BH: Tensor) -> Tensor:
        return self._recur(self.cache.addresses[layer, "scanned"], q_BGK, k_BGK, v_BHV, decay_BH)

    def _recur(
        self,
        address: Tensor,
        q_BGK: Tensor,
        k_BGK: Tensor,
        v_BHV: Tensor,
        decay_BH: Tensor,
        rate_BH: Tensor | None = None,
    ) -> Tensor:
        """With a decay for each channel, prefill too goes a token at a time."""
        inputs = q_BGK, k_BGK, v_BHV, decay_BH, rate_BH, address
        if not self._tiled or self._tiled.prefill_B is None or decay_BH.ndim == 3:
            return self._recurrent.recur(*inputs, self.runs_3B)
        decoding_3B, prefill_3B, firsts_B = self._runs_apart
        out_BHV = self._recurrent.recur(*inputs, decoding_3B)
        self._chunks.recur(*inputs, prefill_3B, firsts_B, out_BHV)
        return out_BHV

    @cached_property
    def _runs_apart(self) -> tuple[Tensor, Tensor, Tensor]:
        """Those that decode, those of prefill, and the first rows of the latter."""
        assert self._tiled and self._tiled.prefill_B is not None
        decoding_3B, prefill_3B = self.runs_3B.clone(), self.runs_3B.clone()
        prefill_3B[0].mul_(self._tiled.prefill_B >= 0)
        decoding_3B[0].sub_(prefill_3B[0])
        return decoding_3B[:, : self._tiled.decoding], prefill_3B, self._chunks.longest_first(prefill_3B[0])
