"""Training's context on a GPU, with one kernel for all of a layer's queries."""

from typing import Any

import torch
from torch import Tensor

from nibble.model.contexts.tree import TreeContext
from nibble.ops.attend import fused, sizes
from nibble.ops.attend.blocks import Visits, blocks_of
from nibble.ops.attend.index import as_bits, chosen_bits
from nibble.ops.attend.mask import Mask
from nibble.system.pinned import sent


class FusedContext(TreeContext):
    """Its tree is padded to whole blocks. What the kernels do not suit goes a chunk at a time."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._block, self._topk = sizes.BLOCK[self._ends.device.type], 0
        self._ends_T, self._depths_T = self._ends.int(), self.positions.int()
        self._bits: dict[int | None, Tensor] = {}
        self._masks: dict[tuple[Mask, bool, int], fused.TreeMask] = {}

    def selects(self, layer: int, topk: int) -> bool:
        return layer not in self._bits and super().selects(layer, topk)

    def select(
        self, layer: int, q_THI: Tensor, k_TI: Tensor, weights_TH: Tensor, topk: int, pool: int = 1
    ) -> None:
        needs = self._kernels.needs
        suits = all(sizes.fused_suits(*each, needs.dtype.itemsize) for each in needs.heads)
        if not (suits and sizes.takes_bits(len(k_TI), topk)):
            return super().select(layer, q_THI, k_TI, weights_TH, topk, pool)

        def of_pools(queries: slice) -> Tensor:
            nodes_QK = self._pools_of(pool).chosen_tokens(queries, q_THI, k_TI, weights_TH, topk)
            flags_QT = nodes_QK.new_zeros(len(nodes_QK), len(k_TI), dtype=torch.bool)
            return as_bits(flags_QT.scatter_(1, nodes_QK, True))

        self._topk = topk
        if pool == 1:
            self._bits[layer] = chosen_bits(q_THI, k_TI, weights_TH, self._ends_T, topk)
        else:
            self._bits[layer] = torch.cat([of_pools(queries) for queries, _ in self._chunks])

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
        suits = sizes.fused_suits(k_TGK.shape[2], v_TGV.shape[2], q_THK.itemsize)
        if mask.selected_by in self._chosen or not suits:
            return super().attend(layer, q_THK, k_TGK, v_TGV, scale, mask, sinks_H)
        chosen_TB = self._bits.get(mask.selected_by)
        if (
            kind := (mask._replace(selected_by=None), chosen_TB is not None, k_TGK.shape[1])
        ) not in self._masks:
            self._masks[kind] = self._mask(*kind)
        return fused.attend(q_THK, k_TGK, v_TGV, self._masks[kind], chosen_TB, scale, sinks_H)

    def _mask(self, mask: Mask, is_chosen: bool, key_heads: int) -> fused.TreeMask:
        on_host, on_gpu = (
            mask.earliest(depths) if mask.reach(self.longest) else None
            for depths in (self._tree.depths, self._depths_T)
        )
        topk = self._topk if is_chosen else None
        *tables, pieces = blocks_of(self._tree, self._block, on_host, topk, self.first_query).visits(
            key_heads
        )
        of_queries, of_keys, splits_S3 = (sent(each, self._ends.device) for each in tables)
        visits = Visits(of_queries, of_keys, splits_S3, pieces)
        return fused.TreeMask(visits, self._ends_T, self._depths_T, on_gpu)
