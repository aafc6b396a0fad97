"""The exchanges of one data-parallel replica while it decodes. Its tensor ranks all hold the same rows.

Replicas draw sequences of their own. Those that share experts must step together.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nibble.model.parallel.ranks import Ranks


class Replica:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._groups = ranks, ranks.groups
        self.number: int = ranks.groups.dp.rank()
        self.shares_experts = ranks.tp % ranks.groups.tp_ep.size() != 0
        self.gathered = ranks.dp if self.shares_experts else 1
        """How many replicas' rows this rank's experts may serve."""

    def sum(self, partial_BD: Tensor) -> Tensor:
        """Over the tensor ranks, in place."""
        if self._ranks.tp > 1:
            dist.all_reduce(partial_BD, group=self._groups.tp)
        return partial_BD

    def agree(self, value: Tensor) -> None:
        """Overwrites it with the first tensor rank's, of the last pipeline stage."""
        if self._ranks.tp > 1:
            dist.broadcast(value, group=self._groups.tp, group_src=0)
        self._ranks.from_last_stage(value)

    def gather(self, x_B: Tensor) -> Tensor:
        """The rows that this rank's experts may serve."""
        if not self.shares_experts:
            return x_B
        x_N = x_B.new_empty(self._ranks.dp * len(x_B), *x_B.shape[1:])
        dist.all_gather_into_tensor(x_N, x_B, group=self._groups.dp)
        return x_N

    def sum_over_experts(self, partial_ND: Tensor) -> Tensor:
        """From the gathered rows back to this replica's."""
        if self._groups.tp_ep.size() > 1:
            dist.all_reduce(partial_ND, group=self._groups.tp_ep)
        return partial_ND.chunk(self._ranks.dp)[self.number] if self.shares_experts else partial_ND

    def largest_in_step(self, *sizes: int) -> list[int]:
        """Among the replicas that step together."""
        return self._on_hosts(sizes, dist.ReduceOp.MAX) if self.shares_experts else list(sizes)

    def least_of_all(self, size: int) -> int:
        return self._on_hosts((size,), dist.ReduceOp.MIN)[0] if self._ranks.size > 1 else size

    def join[Item](self, items: list[Item]) -> list[Item]:
        """Every replica's, in order."""
        if self._ranks.dp == 1:
            return items
        shares: list[Any] = [None] * self._ranks.dp
        dist.all_gather_object(shares, items, group=self._groups.dp)
        return [item for share in shares for item in share]

    def _on_hosts(self, sizes: tuple[int, ...], operation: Any) -> list[int]:
        dist.all_reduce(values := torch.tensor(sizes), operation, self._ranks.hosts)
        return values.tolist()
