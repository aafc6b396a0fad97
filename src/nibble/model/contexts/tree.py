"""Training's context: a prefix tree, whose tokens the tensor ranks divide between layers."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from nibble.model.contexts.interface import Context, Route, Run
from nibble.model.contexts.lookup import Lookup, latest_tokens
from nibble.model.parallel.ranks import Ranks
from nibble.ops.attend import latent, shared_kv, sizes
from nibble.ops.attend.mask import Mask
from nibble.ops.attend.pools import Pooling, TreePools
from nibble.ops.attend.reference import attend, attend_causally, best_keys, narrow
from nibble.ops.attend.shared_kv import Sight, TreeWindows
from nibble.ops.choose import REFERENCE, Kernels
from nibble.ops.linear.projection import Projection
from nibble.ops.recur.scan import TreeScan
from nibble.ops.recur.waves import TreeRecurrence
from nibble.ops.tree import TokenTree
from nibble.system.pinned import sent


class TreeContext(Context):
    """Each token sees its ancestors. Queries go a chunk at a time, so memory is linear in their number."""

    first_query = 0
    """The tokens before it serve only as keys, so attention may give anything for them."""

    def __init__(
        self,
        tree: TokenTree,
        ranks: Ranks,
        kernels: Kernels = REFERENCE,
        padded: int = 0,
        routes_TLK: Tensor | None = None,
    ) -> None:
        """Ranks that share experts must give the same `padded` length.

        `routes_TLK` fixes the experts of each token in each layer. Its entries for dense layers are ignored.
        """
        # cuDNN's attention compiles a kernel for each pair of lengths, and here hardly any pair comes twice.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.count, self.longest, device = len(tree), int(tree.depths.max()) + 1, ranks.device
        self.share = -(-kernels.padded(max(len(tree), padded)) // ranks.tp)
        self._tree = tree = tree.padded(kernels.padded(len(tree)))
        tokens_T, depths_T, self._ends = (sent(x, device) for x in (tree.tokens, tree.depths, tree.ends))
        super().__init__(kernels.training, tokens_T, depths_T)
        self._ranks, self._kernels, self._routes_SLK = ranks, kernels, None
        if routes_TLK is not None:
            padding = torch.arange(routes_TLK.shape[2], dtype=routes_TLK.dtype, device=routes_TLK.device)
            padding = padding.expand(self.share * ranks.tp - self.count, *routes_TLK.shape[1:])
            self._routes_SLK = torch.cat((routes_TLK, padding)).chunk(ranks.tp)[ranks.groups.tp.rank()]
        self._chosen: dict[int | None, list[Tensor]] = {}
        self._scans: dict[int, TreeScan] = {}
        self._looked_up: dict[Lookup, Tensor] = {}
        self._pools: dict[int, TreePools] = {}
        self._windows: dict[Sight, TreeWindows] = {}

    @cached_property
    def routed_tokens(self) -> Tensor:
        padded_T = functional.pad(self.tokens, (0, self.share * self._ranks.tp - len(self.tokens)))
        return padded_T.chunk(self._ranks.tp)[self._ranks.groups.tp.rank()]

    def routes(self, layer: int) -> Tensor | None:
        return None if self._routes_SLK is None else self._routes_SLK[:, layer]

    def gather(self, x_SD: Tensor) -> Tensor:
        return self._ranks.gather_tokens(x_SD, len(self._tree))

    def scatter(self, partial_TD: Tensor) -> Tensor:
        return self._ranks.scatter_tokens(partial_TD, self.share)

    def through_experts(self, route: Route, run: Run, x_SD: Tensor) -> Tensor:
        return self._ranks.dispatch(run, x_SD, *route(x_SD))

    def selects(self, layer: int, topk: int) -> bool:
        """A recomputed layer keeps its choice."""
        return self.longest > topk and layer not in self._chosen

    def select(
        self, layer: int, q_THI: Tensor, k_TI: Tensor, weights_TH: Tensor, topk: int, pool: int = 1
    ) -> None:
        def choose(queries: slice, keys: slice | Tensor) -> Tensor:
            if queries.stop <= self.first_query:
                return self._ends[:0]
            if pool == 1:
                return best_keys(
                    q_THI[queries], k_TI[keys], weights_TH[queries], self._visible(queries, keys), topk
                )
            nodes_QK = self._pools_of(pool).chosen_tokens(queries, q_THI, k_TI, weights_TH, topk)
            return (
                nodes_QK - keys.start if isinstance(keys, slice) else torch.searchsorted(keys, nodes_QK)
            ).int()

        self._chosen[layer] = [choose(*chunk) for chunk in self._chunks]

    def _pool(
        self, layer: int, name: str, pooling: Pooling, inputs_TX: Tensor, bias_SY: Tensor | None
    ) -> Tensor:
        return self._pools_of(pooling.size).pool(inputs_TX, pooling, bias_SY)

    def select_pools(
        self, layer: int, q_THI: Tensor, k_TI: Tensor, weights_TH: Tensor, count: int, size: int
    ) -> None:
        self._chosen[layer] = shared_kv.best_pools(self._pools_of(size), q_THI, k_TI, weights_TH, count)

    def attend_shared(
        self, layer: int, q_THK: Tensor, kv_TK: Tensor, pools_TK: Tensor | None, sight: Sight, sinks_H: Tensor
    ) -> Tensor:
        if sight not in self._windows:
            pools = self._pools_of(sight.pool) if sight.pool else None
            self._windows[sight] = TreeWindows(self._tree, sight.window, pools, self._ranks.device)
        kv_RK = kv_TK if pools_TK is None else torch.cat((kv_TK, pools_TK))
        return shared_kv.OverTree.apply(
            q_THK, kv_RK, self._windows[sight], self._chosen.get(layer), sight.scale, sinks_H
        )

    def _pools_of(self, size: int) -> TreePools:
        if size not in self._pools:
            self._pools[size] = TreePools(self._tree, size, self._ranks.device)
        return self._pools[size]

    def attend(
        self,
        layer: int,
        q_THK: Tensor,
        k_TGK: Tensor,
        v_TGV: Tensor,
        scale: float,
        mask: Mask,
        sinks_H: Tensor | None = None,
    ) -> Tensor:
        chosen, is_long = self._chosen.get(mask.selected_by), self.longest > sizes.KEYS_WORTH_RECOMPUTING
        earliest_T = mask.earliest(self.positions) if mask.reach(self.longest) else None
        is_causal = self._is_one_sequence and chosen is None and earliest_T is None
        if is_long and is_causal and q_THK.is_cpu and k_TGK.shape[2] == v_TGV.shape[2]:
            return attend_causally(q_THK, k_TGK, v_TGV, scale, sinks_H)

        # Keys and values are arguments: held by a closure, they would outlive a layer that is recomputed.
        def attend_chunk(number: int, q_QHK: Tensor, k_TGK: Tensor, v_TGV: Tensor) -> Tensor:
            queries, keys = self._chunks[number]
            if queries.stop <= self.first_query:
                return q_QHK.new_zeros(*q_QHK.shape[:2], v_TGV.shape[2])
            visible_QK = self._visible(queries, keys)
            if chosen is not None:
                visible_QK = narrow(visible_QK, chosen[number])
            if earliest_T is not None:
                visible_QK &= self.positions[keys] >= earliest_T[queries].unsqueeze(1)
            return attend(q_QHK, k_TGK[keys], v_TGV[keys], visible_QK, scale, sinks_H)

        parts = q_THK.split(sizes.QUERIES_A_CHUNK[q_THK.device.type])
        chunks = [(number, q_QHK, k_TGK, v_TGV) for number, q_QHK in enumerate(parts)]
        if is_long and torch.is_grad_enabled():
            # Kept for backward, the chunks' masks would add up to the square of the length.
            return torch.cat(
                [checkpoint(attend_chunk, *c, use_reentrant=False, preserve_rng_state=False) for c in chunks]
            )
        return torch.cat([attend_chunk(*chunk) for chunk in chunks])

    def attend_latent(
        self,
        layer: int,
        q_THK: Tensor,
        latent_TC: Tensor,
        k_T1R: Tensor,
        up: Projection,
        scale: float,
        mask: Mask,
    ) -> Tensor:
        return self.attend(
            layer, q_THK, *latent.expanded(self.ops.linear(up, latent_TC), k_T1R, q_THK), scale, mask
        )

    def convolve(self, layer: int, x_TC: Tensor, weight_CW: Tensor, store: str = "tail") -> Tensor:
        return self._recurrence.convolve(x_TC, weight_CW)

    def recur(self, layer: int, *inputs_T: Tensor) -> Tensor:
        return self._recurrence.recur(*inputs_T)

    def scan(self, layer: int, q_TGK: Tensor, k_TGK: Tensor, v_THV: Tensor, decay_TH: Tensor) -> Tensor:
        if (matrix := k_TGK.shape[2] * v_THV.shape[2]) not in self._scans:
            self._scans[matrix] = TreeScan(self._tree, matrix, self._ranks.device)
        return self._scans[matrix](q_TGK, k_TGK, v_THV, decay_TH)

    def look_up(self, lookup: Lookup, dtype: torch.dtype) -> Tensor:
        """A recomputed layer keeps its rows."""
        if lookup not in self._looked_up:
            rows_TX = lookup(latest_tokens(self._tree.tokens, self._tree.parents, lookup.reach))
            self._looked_up[lookup] = rows_TX.to(self._ranks.device, dtype, non_blocking=True)
        return self._looked_up[lookup]

    @property
    def _is_one_sequence(self) -> bool:
        """And a causal kernel, which skips no query, would waste at most a ninth of its work."""
        return self.count == self.longest and 3 * self.first_query <= self.count

    @cached_property
    def _recurrence(self) -> TreeRecurrence:
        return TreeRecurrence(self._tree, self._ranks.device, self._kernels.slow)

    @cached_property
    def _chunks(self) -> list[tuple[slice, slice | Tensor]]:
        """The queries of each, and its keys: itself, and its first token's ancestors."""
        tree, device, chunks = self._tree, self._ranks.device, []
        for start in range(0, len(tree), size := sizes.QUERIES_A_CHUNK[device.type]):
            keys = np.flatnonzero(tree.ends[: (stop := min(start + size, len(tree)))] > start)
            index: slice | Tensor = slice(int(keys[0]), stop)
            if len(keys) < stop - keys[0]:
                index = sent(keys, device)
            chunks.append((slice(start, stop), index))
        return chunks

    def _visible(self, queries: slice, keys: slice | Tensor) -> Tensor:
        numbers = torch.arange(queries.stop, device=self._ends.device)
        return (numbers[keys] <= numbers[queries, None]) & (numbers[queries, None] < self._ends[keys])
