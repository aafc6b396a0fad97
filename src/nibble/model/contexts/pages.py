"""The engine's context: each row is a token, which sees the earlier ones of its sequence in a paged cache.

Prefill and decoding share a step. Every tensor rank holds all its B rows.
"""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nibble.model.contexts.interface import Context, Route, Run
from nibble.model.contexts.lookup import Lookup
from nibble.model.contexts.step_pools import EagerPools, KernelPools
from nibble.model.contexts.stores import Cache, read, write
from nibble.model.parallel.replica import Replica
from nibble.ops.attend import latent, pools, sinks
from nibble.ops.attend.mask import Mask
from nibble.ops.attend.pools import Pooling
from nibble.ops.attend.reference import best_keys, narrow
from nibble.ops.attend.shared_kv import Sight
from nibble.ops.choose import Operations
from nibble.ops.linear.projection import Projection
from nibble.ops.recur.reference import TOKENS_A_CHUNK, advance
from nibble.ops.recur.scan import scan_chunk


class Step(Context):
    """What the eager form and the kernels' have in common."""

    def __init__(
        self, ops: Operations, replica: Replica, cache: Cache, rows_4B: Tensor, runs_3B: Tensor
    ) -> None:
        """A row is a token, its batch slot, position and cache slot. For runs, see `ops.recur.decoding`."""
        tokens_B, self.batch_slots_B, positions_B, self.slots_B = rows_4B
        super().__init__(ops, tokens_B, positions_B)
        self.cache, self.runs_3B, self._replica = cache, runs_3B, replica
        self.live = replica.gather(self.batch_slots_B > 0)
        cache.slots_SL[self.batch_slots_B, positions_B] = self.slots_B.int()
        if cache.windowed:
            self._window_slots_B = cache.window_slots_SL[self.batch_slots_B, positions_B].long()

    def _slots_in(self, layer: int, name: str) -> Tensor:
        """Where the rows go in this store."""
        return self._window_slots_B if (layer, name) in self.cache.windowed else self.slots_B

    def gather(self, x_BD: Tensor) -> Tensor:
        return x_BD

    def scatter(self, partial_BD: Tensor) -> Tensor:
        return self._replica.sum(partial_BD)

    def through_experts(self, route: Route, run: Run, x_BD: Tensor) -> Tensor:
        x_ND = self._replica.gather(x_BD)
        return self._replica.sum_over_experts(run(x_ND, *route(x_ND)))

    def attend(
        self,
        layer: int,
        q_BHK: Tensor,
        k_BGK: Tensor,
        v_BGV: Tensor,
        scale: float,
        mask: Mask,
        sinks_H: Tensor | None = None,
    ) -> Tensor:
        self._write(layer, "keys", k_BGK.flatten(1), v_BGV.flatten(1))
        return self._attend(layer, q_BHK, scale, mask, sinks_H)

    def attend_carried(self, layer: int, source: int, q_BHK: Tensor, scale: float, mask: Mask) -> Tensor:
        return self._attend(source, q_BHK, scale, mask)

    def attend_latent(
        self,
        layer: int,
        q_BHK: Tensor,
        latent_BC: Tensor,
        k_B1R: Tensor,
        up: Projection,
        scale: float,
        mask: Mask,
    ) -> Tensor:
        self._write(layer, "keys", latent_BC, *[k_B1R.squeeze(1)] * bool(k_B1R.shape[2]))
        return self._attend_latent(layer, q_BHK, up, k_B1R.shape[2], scale, mask)

    def _attend_latent(
        self, layer: int, q_BHK: Tensor, up: Projection, rotary: int, scale: float, mask: Mask
    ) -> Tensor:
        return latent.absorbed(q_BHK, up, rotary, lambda q_BHX: self._attend(layer, q_BHX, scale, mask))

    def look_up(self, lookup: Lookup, dtype: torch.dtype) -> Tensor:
        return self.cache.looked_up[lookup][: len(self.tokens)]

    def selects(self, layer: int, topk: int) -> bool:
        return (layer, "index") in self.cache.layouts

    def select(
        self, layer: int, q_BHI: Tensor, k_BI: Tensor, weights_BH: Tensor, topk: int, pool: int = 1
    ) -> None:
        if pool == 1:
            self._write(layer, "index", k_BI)
            self._select(layer, q_BHI, weights_BH, topk)
        else:
            self.select_pools(layer, q_BHI, k_BI, weights_BH, topk // pool, pool)
            self._take_chosen_pools(layer, pool)

    def select_pools(
        self, layer: int, q_BHI: Tensor, k_BI: Tensor, weights_BH: Tensor, count: int, size: int
    ) -> None:
        self._pools.select(layer, q_BHI, k_BI, weights_BH, count, size)

    def _pool(
        self, layer: int, name: str, pooling: Pooling, inputs_BX: Tensor, bias_SY: Tensor | None
    ) -> Tensor:
        self._write(layer, name := pools.inputs_of(name), inputs_BX)
        return self._pools.pool((layer, name), pooling, inputs_BX, bias_SY)

    def attend_shared(
        self, layer: int, q_BHK: Tensor, kv_BK: Tensor, pools_BK: Tensor | None, sight: Sight, sinks_H: Tensor
    ) -> Tensor:
        self._write(layer, "keys", kv_BK)
        return self._pools.attend(layer, q_BHK, pools_BK, sight, sinks_H)

    @cached_property
    def routed_tokens(self) -> Tensor:
        return self._replica.gather(self.tokens)

    @property
    @abstractmethod
    def _pools(self) -> EagerPools | KernelPools: ...

    @abstractmethod
    def _take_chosen_pools(self, layer: int, size: int) -> None: ...

    @abstractmethod
    def _write(self, layer: int, name: str, *parts_BX: Tensor) -> None: ...

    @abstractmethod
    def _attend(
        self, layer: int, q_BHK: Tensor, scale: float, mask: Mask, sinks_H: Tensor | None = None
    ) -> Tensor: ...

    @abstractmethod
    def _select(self, layer: int, q_BHI: Tensor, weights_BH: Tensor, topk: int) -> None: ...


class EagerStep(Step):
    """Rows go in blocks of [sequences, rows of each]: all that decode, each prompt's, the padding."""

    def __init__(self, *arguments: Any, blocks: list[tuple[int, int]]) -> None:
        super().__init__(*arguments)
        cache, batch_slots_B, positions_B = self.cache, self.batch_slots_B, self.positions
        self._shapes, self._slots, self._window_slots, self._visible = blocks, [], [], []
        self._narrowed: dict[int | None, list[Tensor]] = {}
        for batch_slots_NQ, positions_NQ in zip(
            self._split(batch_slots_B), self._split(positions_B), strict=True
        ):
            places_L = torch.arange(int(positions_NQ.max()) + 1, device=positions_B.device)
            # Beyond its end a sequence repeats its last slot: a slot never written may hold NaN.
            self._slots.append(cache.slots_SL[batch_slots_NQ[:, :1], places_L.minimum(positions_NQ[:, -1:])])
            if cache.windowed:  # Before its window, likewise, it repeats the first.
                last_N1, first_N1 = positions_NQ[:, -1:], positions_NQ[:, :1] + 1 - cache.window
                self._window_slots.append(
                    cache.window_slots_SL[batch_slots_NQ[:, :1], places_L.clamp(first_N1, last_N1)]
                )
            self._visible.append(places_L <= positions_NQ.unsqueeze(2))

    def _write(self, layer: int, name: str, *parts_BX: Tensor) -> None:
        write(self.cache.stores[layer, name], self._slots_in(layer, name), torch.cat(parts_BX, 1))

    def _select(self, layer: int, q_BHI: Tensor, weights_BH: Tensor, topk: int) -> None:
        store, blocks = (
            self.cache.stores[layer, "index"],
            zip(self._split(q_BHI), self._split(weights_BH), self._slots, self._visible, strict=True),
        )
        self._narrowed[layer] = [
            narrow(visible, best_keys(q, functional.embedding(slots, store), weights, visible, topk))
            if slots.shape[1] > topk
            else visible
            for q, weights, slots, visible in blocks
        ]

    @cached_property
    def _pools(self) -> EagerPools:
        return EagerPools(self.cache, self.batch_slots_B, self.positions, self.slots_B, split=self._split)

    def _take_chosen_pools(self, layer: int, size: int) -> None:
        self._narrowed[layer] = self._pools.chosen_tokens(layer, size, self._visible)

    def _attend(
        self, layer: int, q_BHK: Tensor, scale: float, mask: Mask, sinks_H: Tensor | None = None
    ) -> Tensor:
        store, (heads, key_size, value_size, values_at, _) = (
            self.cache.stores[layer, "keys"],
            self.cache.layouts[layer, "keys"],
        )
        sharers, results = q_BHK.shape[1] // heads, []
        masks = self._narrowed.get(mask.selected_by, self._visible)
        masks = self._within(mask, masks) if mask.reach(self.cache.slots_SL.shape[1]) else masks
        slots = self._window_slots if (layer, "keys") in self.cache.windowed else self._slots
        for q_NQHK, slots_NL, visible_NQL in zip(self._split(q_BHK), slots, masks, strict=True):
            entries_NLX, (count, rows) = read(store, slots_NL, q_BHK.dtype), q_NQHK.shape[:2]
            # A latent's value keeps the rest of its key, since fused attention wants them equally wide.
            k, v = (
                entries_NLX[..., start : start + heads * key_size].unflatten(2, (heads, -1))
                for start in (0, values_at)
            )
            if sinks_H is not None:
                q_NQHK, k, v = sinks.as_first_key(q_NQHK, k, v, sinks_H, scale)
                visible_NQL = sinks.seeing_first_key(visible_NQL)
            k, v = k.transpose(1, 2), v.transpose(1, 2)
            # The heads that share a key go in as that head's queries, so it is read once.
            q = q_NQHK.view(count, rows, heads, sharers, -1).transpose(1, 2).flatten(2, 3)
            visible = visible_NQL if rows == 1 else visible_NQL.repeat_interleave(sharers, 1)
            out = functional.scaled_dot_product_attention(q, k, v, visible.unsqueeze(1), scale=scale)
            results.append(
                out.unflatten(2, (rows, sharers)).transpose(1, 2).reshape(count * rows, -1, out.shape[-1])
            )
        return (results[0] if len(results) == 1 else torch.cat(results))[..., :value_size]

    def convolve(self, layer: int, x_BC: Tensor, weight_CW: Tensor, store: str = "tail") -> Tensor:
        def run(tail_NWC: Tensor, x_NQC: Tensor) -> tuple[Tensor, Tensor]:
            seen_NLC, rows = torch.cat((tail_NWC, x_NQC), 1), x_NQC.shape[1]
            taps = [seen_NLC[:, n : n + rows] * tap_C for n, tap_C in enumerate(weight_CW.unbind(1))]
            return sum(taps[1:], taps[0]).to(x_NQC.dtype), seen_NLC[:, rows:]

        return self._from_states(self.cache.stores[layer, store], run, x_BC)

    def recur(self, layer: int, *inputs_B: Tensor) -> Tensor:
        return self._in_chunks(advance, self.cache.stores[layer, "matrix"], *inputs_B)

    def scan(self, layer: int, q_BGK: Tensor, k_BGK: Tensor, v_BHV: Tensor, decay_BH: Tensor) -> Tensor:
        return self._in_chunks(scan_chunk, self.cache.stores[layer, "scanned"], q_BGK, k_BGK, v_BHV, decay_BH)

    def _in_chunks(
        self, rule: Callable[..., tuple[Tensor, Tensor]], store: Tensor, *inputs_B: Tensor
    ) -> Tensor:
        def run(state_NHKV: Tensor, *inputs_NQ: Tensor) -> tuple[Tensor, Tensor]:
            results, size = [], TOKENS_A_CHUNK[state_NHKV.device.type]
            for inputs_NC in zip(*(x.split(size, 1) for x in inputs_NQ), strict=True):
                out_NCHV, state_NHKV = rule(*inputs_NC, state_NHKV)
                results.append(out_NCHV)
            return torch.cat(results, 1), state_NHKV

        return self._from_states(store, run, *inputs_B)

    def _from_states(
        self, store: Tensor, run: Callable[..., tuple[Tensor, Tensor]], *inputs_B: Tensor
    ) -> Tensor:
        """Gives `run` each block with its sequences' states, and stores the states that it returns."""
        results = []
        for runs_NQ3, *inputs_NQ in zip(*map(self._split, (self.runs_3B.T, *inputs_B)), strict=True):
            lengths_N, sources_N, targets_N = runs_NQ3[:, 0].T
            states_N = store[sources_N]
            states_N[sources_N < 0] = 0
            out_NQ, states_N = run(states_N, *inputs_NQ)
            if lengths_N[0]:  # Otherwise the block only pads.
                store[targets_N] = states_N
            results.append(out_NQ.flatten(0, 1))
        return torch.cat(results)

    def _within(self, mask: Mask, masks: list[Tensor]) -> list[Tensor]:
        return [
            visible_NQL & (torch.arange(visible_NQL.shape[2]).to(first_NQ) >= first_NQ.unsqueeze(2))
            for visible_NQL, first_NQ in zip(masks, self._split(mask.earliest(self.positions)), strict=True)
        ]

    def _split(self, x_B: Tensor) -> list[Tensor]:
        parts = x_B.split_with_sizes([count * rows for count, rows in self._shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes, strict=True)]
