"""Pools in the engine's cache; see `ops.attend.pools`.

A pool lies in the page of its last token. Such tokens are far apart, so a pool may take the room of several
slots: a store whose layout is `stride` times narrower than a pool has one for each `stride` slots.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from nibble.model.contexts.stores import Cache, read
from nibble.ops.attend import pools, shared_kv
from nibble.ops.attend.pools import Pooling
from nibble.ops.attend.reference import best_keys, narrow
from nibble.ops.attend.shared_kv import Sight

Store = tuple[int, str]
Table = tuple[Tensor, Tensor, Tensor]
"""Rows of a store, which line of them each row of the step takes, and how many."""


class _Pools:
    def __init__(self, cache: Cache, batch_slots_B: Tensor, positions_B: Tensor, slots_B: Tensor) -> None:
        self._cache, self._batch_slots_B, self._positions_B, self._slots_B = (
            cache,
            batch_slots_B,
            positions_B,
            slots_B,
        )
        self._lengths_B = positions_B + 1

    def _slots_of(self, store: Store) -> Tensor:
        return self._cache.window_slots_SL if store in self._cache.windowed else self._cache.slots_SL

    def _stride(self, store: Store, width: int) -> int:
        return width // self._cache.layouts[store].width


class EagerPools(_Pools):
    def __init__(self, cache: Cache, *rows_B: Tensor, split: Callable[[Tensor], list[Tensor]]) -> None:
        """`split` makes blocks of [sequences, rows of each]."""
        super().__init__(cache, *rows_B)
        self._split, self._blocks = (
            split,
            list(zip(split(self._batch_slots_B), split(self._positions_B), strict=True)),
        )
        self._chosen: dict[int, list[Tensor]] = {}

    def pool(self, store: Store, pooling: Pooling, inputs_BX: Tensor, bias_SY: Tensor | None) -> Tensor:
        """The inputs are in the store already."""
        last_P = self._last(pooling.size)
        places_PW = self._lengths_B[last_P].unsqueeze(1) + torch.arange(-pooling.span, 0).to(last_P)
        slots_PW = self._slots_of(store)[self._batch_slots_B[last_P].unsqueeze(1), places_PW.clamp(min=0)]
        inputs_PWX = functional.embedding(slots_PW, self._cache.stores[store])
        pools_PI = pools.pooled(inputs_PWX, places_PW >= 0, pooling, bias_SY)
        return pools_PI.new_zeros(len(inputs_BX), pools_PI.shape[1]).index_copy_(0, last_P, pools_PI)

    def select(
        self, layer: int, q_BHI: Tensor, k_BI: Tensor, weights_BH: Tensor, count: int, size: int
    ) -> None:
        blocks = zip(
            self._split(q_BHI), self._split(weights_BH), self._with((layer, "index"), k_BI, size), strict=True
        )
        self._chosen[layer] = [
            narrow(visible_NQP, best_keys(q, k_NPI, weights, visible_NQP, count))
            for q, weights, (k_NPI, visible_NQP) in blocks
        ]

    def chosen_tokens(self, layer: int, size: int, masks: list[Tensor]) -> list[Tensor]:
        """Of what each block sees, that in the chosen pools and in the open one."""
        found = []
        for chosen_NQP, visible_NQL, (_, positions_NQ) in zip(
            self._chosen[layer], masks, self._blocks, strict=True
        ):
            pools_L = torch.arange(visible_NQL.shape[2], device=positions_NQ.device) // size
            is_open_NQL = pools_L == (positions_NQ.unsqueeze(2) + 1) // size
            found.append(visible_NQL & (functional.pad(chosen_NQP, (0, 1))[..., pools_L] | is_open_NQL))
        return found

    def attend(
        self, layer: int, q_BHK: Tensor, pools_BK: Tensor | None, sight: Sight, sinks_H: Tensor
    ) -> Tensor:
        """The rows' own keys are in the store already."""
        window, size, scale = sight
        pooled = None if pools_BK is None else list(self._with((layer, "pools"), pools_BK, size))
        results, store = [], (layer, "keys")
        for number, (q_NQHK, (batch_slots_NQ, positions_NQ)) in enumerate(
            zip(self._split(q_BHK), self._blocks, strict=True)
        ):
            reach = min(window, int(positions_NQ.max()) + 1)
            places_NL = positions_NQ[:, :1] + torch.arange(1 - reach, q_NQHK.shape[1]).to(positions_NQ)
            back_NQL = positions_NQ.unsqueeze(2) - places_NL.unsqueeze(1)
            visible_NQL = (back_NQL >= 0) & (back_NQL < window) & (places_NL.unsqueeze(1) >= 0)
            slots_NL = self._slots_of(store)[
                batch_slots_NQ[:, :1], places_NL.clamp(min=0).minimum(positions_NQ[:, -1:])
            ]
            kv_NLK = read(self._cache.stores[store], slots_NL, q_BHK.dtype)
            if pooled:
                pools_NPK, visible_NQP = pooled[number]
                visible_NQP = self._chosen[layer][number] if layer in self._chosen else visible_NQP
                kv_NLK, visible_NQL = (
                    torch.cat((kv_NLK, pools_NPK), 1),
                    torch.cat((visible_NQL, visible_NQP), 2),
                )
            results.append(shared_kv.attend(q_NQHK, kv_NLK, visible_NQL, scale, sinks_H).flatten(0, 1))
        return torch.cat(results)

    def _last(self, size: int) -> Tensor:
        """The rows that end a pool."""
        return ((self._lengths_B % size == 0) & (self._slots_B > 0)).nonzero().squeeze(1)

    def _with(self, store: Store, pools_BK: Tensor, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Stores these pools. Gives all of each block's, and which of its rows sees which."""
        stride, last_P = self._stride(store, width := pools_BK.shape[1]), self._last(size)
        pools_RK = self._cache.stores[store][:-1].view(-1, width)
        pools_RK.index_copy_(0, (self._slots_B[last_P] - 1) // stride, pools_BK[last_P])
        for batch_slots_NQ, positions_NQ in self._blocks:
            places_P = size * torch.arange(1, (int(positions_NQ.max()) + 1) // size + 1).to(positions_NQ) - 1
            visible_NQP = (places_P <= positions_NQ.unsqueeze(2)) & (batch_slots_NQ.unsqueeze(2) > 0)
            rows_NP = (self._cache.slots_SL[batch_slots_NQ[:, :1], places_P] - 1) // stride
            exists_NP = visible_NQP[:, -1]  # A row that was never written may hold NaN.
            yield (
                functional.embedding(rows_NP * exists_NP, pools_RK).where(exists_NP.unsqueeze(2), 0),
                visible_NQP,
            )


class KernelPools(_Pools):
    """Nothing here depends on the rows' values, so a graph can capture it."""

    def __init__(self, cache: Cache, *rows_B: Tensor) -> None:
        from nibble.ops.attend import paged, paged_pools

        super().__init__(cache, *rows_B)
        self._paged, self._kernels = paged, paged_pools
        self._rows_B = torch.arange(len(self._batch_slots_B), device=self._batch_slots_B.device)
        self._tables: dict[tuple[int, int], Table] = {}
        self._chosen: dict[int, Tensor] = {}
        """Only the latest choice is ever read."""
        self._starts: dict[int, Tensor] = {}

    def pool(self, store: Store, pooling: Pooling, inputs_BX: Tensor, bias_SY: Tensor | None) -> Tensor:
        width = inputs_BX.shape[1] // (1 + (bias_SY is not None)) // (1 + pooling.overlaps)
        table = self._slots_of(store), self._batch_slots_B, self._lengths_B
        return self._kernels.pooled(
            self._cache.addresses[store], *table, pooling, bias_SY, width, inputs_BX.dtype
        )

    def select(
        self, layer: int, q_BHI: Tensor, k_BI: Tensor, weights_BH: Tensor, count: int, size: int
    ) -> None:
        address, table = self._cache.addresses[layer, "index"], self._with((layer, "index"), k_BI, size)
        self._chosen = {layer: self._paged.best_keys(q_BHI, weights_BH, address, *table, count)}

    def chosen_tokens(self, layer: int, size: int) -> Table:
        """Where a row has too few pools, the sort has put the open one next."""
        best_BN, slots_SL, lengths_B = self._chosen[layer], self._cache.slots_SL, self._lengths_B
        pools_BN1 = torch.cat((best_BN, lengths_B.unsqueeze(1) // size), 1).unsqueeze(2)
        places_BK = (size * pools_BN1 + torch.arange(size, device=lengths_B.device)).flatten(1)
        table_BK = slots_SL[self._batch_slots_B.unsqueeze(1), places_BK.clamp(max=slots_SL.shape[1] - 1)]
        return table_BK, self._rows_B, lengths_B.minimum(size * best_BN.shape[1] + lengths_B % size)

    def attend(
        self, layer: int, q_BHK: Tensor, pools_BK: Tensor | None, sight: Sight, sinks_H: Tensor
    ) -> Tensor:
        window, size, scale = sight
        addresses, more, store = self._cache.addresses, None, (layer, "keys")
        if pools_BK is not None and size <= self._cache.slots_SL.shape[1]:
            rows_SP, batch_slots_B, ended_B = table = self._with((layer, "pools"), pools_BK, size)
            if (best_BN := self._chosen.get(layer)) is not None:
                table = (
                    rows_SP[batch_slots_B.unsqueeze(1), best_BN],
                    self._rows_B,
                    ended_B.clamp(max=best_BN.shape[1]),
                )
            more = addresses[layer, "pools"], *table
        if window not in self._starts:
            self._starts[window] = (self._lengths_B - window).clamp(min=0)
        layout = self._cache.layouts[store]
        own = addresses[store], layout, self._slots_of(store), self._batch_slots_B, self._lengths_B
        return self._paged.attend(q_BHK, *own, scale, sinks_H, more, self._starts[window])

    def _with(self, store: Store, pools_BK: Tensor, size: int) -> Table:
        """Stores these pools, and gives the table of all that have ended."""
        stride = self._stride(store, pools_BK.shape[1])
        self._kernels.write(
            self._cache.addresses[store], self._slots_B, self._lengths_B, pools_BK, size, stride
        )
        if (size, stride) not in self._tables:
            rows_SP = (self._cache.slots_SL[:, size - 1 :: size] - 1).clamp(min=0) // stride
            self._tables[size, stride] = rows_SP.contiguous(), self._batch_slots_B, self._lengths_B // size
        return self._tables[size, stride]
