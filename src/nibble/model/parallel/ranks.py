"""The ranks that hold a model, which part of each weight is whose, and the exchanges between them."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from nibble.errors import Refusal
from nibble.model.parallel.dispatch import Dispatch
from nibble.model.part import Weight
from nibble.model.settings import ModelSettings

PATIENCE = timedelta(hours=4)
"""How long ranks wait for one that is saving, loading or scoring. NCCL's own ten minutes are too few for a
state of 120 GB. A rank that has died is not waited for, since torchrun then ends the others."""
BUCKET_VALUES = 40_000_000
"""Of gradients that are summed in one call, as in Megatron."""
GROUPS = ("tp", "dp", "pp", "ep", "expt_tp", "expt_dp", "tp_ep")


@dataclass(frozen=True)
class Shard:
    """One rank's part of a tensor."""

    whole_shape: tuple[int, ...]
    pieces: tuple[tuple[slice, ...], ...]
    """Joined along the first axis. Only a weight with sections has more than one."""
    copies: tuple[dist.ProcessGroup, ...]
    """The groups across which this part repeats. Its gradient is the sum over them."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(part.stop - part.start if isinstance(part, slice) else len(part) for part in self.index)

    @property
    def index(self) -> tuple[Any, ...]:
        """Into the whole tensor."""
        if len(self.pieces) == 1:
            return self.pieces[0]
        return [n for rows, *_ in self.pieces for n in range(rows.start, rows.stop)], *self.pieces[0][1:]

    def cut(self, whole: Any) -> Tensor:
        """From a stored tensor, which takes only slices."""
        parts = [whole[piece] for piece in self.pieces]
        return torch.cat(parts) if parts[1:] else parts[0]

    def emptied(self) -> Self:
        """For a rank of another pipeline stage."""
        return type(self)(self.whole_shape, ((slice(0, 0), *self.pieces[0][1:]),), ())

    @property
    def is_first_copy(self) -> bool:
        return all(group.rank() == 0 for group in self.copies)


class Ranks:
    def __init__(self, device: torch.device, groups: Any, experts: int = 1) -> None:
        """`groups` has the fields of Megatron's `ProcessGroupCollection`."""
        self.device, self.groups, self._experts = device, groups, experts
        self.tp: int = groups.tp.size()
        self.dp: int = groups.dp.size()
        self.pp: int = groups.pp.size()
        self.size = self.tp * self.dp * self.pp
        self.is_first = groups.tp.rank() == groups.dp.rank() == groups.pp.rank() == 0

    @classmethod
    def join(cls, settings: ModelSettings, experts: int = 1) -> Self:
        """Joins the other ranks if torchrun started this process, and stands alone if not."""
        device = choose_device(settings)
        size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
        if size % (layout := settings.parallel).ranks:
            raise Refusal(
                f"tp={layout.tp}, ep={layout.ep}, etp={layout.etp}{f', pp={layout.pp}' * (layout.pp > 1)} "
                f"needs a multiple of {layout.ranks} ranks, not {size}; start them with --gpus"
            )
        if size == 1:  # A group with no back end: a lone process opens no socket and sets no global state.
            alone = dist.ProcessGroup(dist.HashStore(), 0, 1)
            return cls(device, SimpleNamespace(**dict.fromkeys(GROUPS, alone)), experts)
        from nibble.model.parallel.megatron import groups_for, use_device

        use_device(meet(settings))
        ranks = cls(device, groups_for(layout, PATIENCE // timedelta(minutes=1)), experts)
        ranks.from_last_stage(torch.zeros(1, device=device))  # NCCL needs all of a group in its first call.
        return ranks

    @cached_property
    def mappings(self) -> Any:
        """Megatron's. Importing it takes seconds, which a lone process and a plan are spared."""
        from nibble.model.parallel.megatron import tensor_parallel

        return tensor_parallel

    @cached_property
    def dispatch(self) -> Dispatch:
        return Dispatch(self.groups, self._experts)

    def sum_gradients(self, gradients: Iterable[tuple[Tensor, Shard]]) -> None:
        """Over each one's copies, in place."""
        buckets, values = defaultdict(list), defaultdict[dist.ProcessGroup, int](int)
        for gradient, shard in gradients:
            for group in shard.copies:
                buckets[group, values[group] // BUCKET_VALUES].append(gradient)
                values[group] += gradient.numel()
        for (group, _), bucket in buckets.items():
            from nibble.model.parallel.megatron import sum_bucket

            sum_bucket(bucket, group)

    def shard(self, weight: Weight) -> Shard:
        groups = self.groups
        divider, copies = (groups.expt_tp, [groups.expt_dp]) if weight.experts else (groups.tp, [groups.dp])
        index = [slice(0, size) for size in weight.shape]
        if weight.split is None:
            copies.append(divider)
        else:
            index[weight.split] = _part(weight.shape[weight.split], divider)
        if weight.experts == 1:
            index.insert(0, slice(0, 1))
            copies.append(groups.ep)
        elif weight.experts:
            index.insert(0, _part(weight.experts, groups.ep))
        whole_shape = (weight.experts, *weight.shape) if weight.experts else weight.shape
        pieces = [tuple(index)]
        if weight.sections and divider.size() > 1:
            spans = pairwise(accumulate(weight.sections, initial=0))
            pieces = [(_part(stop - start, divider, start), *index[1:]) for start, stop in spans]
        return Shard(whole_shape, tuple(pieces), tuple(group for group in copies if group.size() > 1))

    def experts(self, count: int) -> range:
        """Those of this rank."""
        return range(count)[_part(count, self.groups.ep)]

    def assemble(self, part: Tensor, shard: Shard) -> Tensor:
        """The whole tensor, on the CPU of the first rank; the others get nothing. Every rank must call."""
        if self.size == 1:
            return part.detach().to("cpu", copy=True)
        whole = part.new_zeros(shard.whole_shape, device=self.device)
        if shard.is_first_copy:
            whole[shard.index] = part.detach().to(self.device)
        dist.reduce(whole, dst=0)
        return whole.cpu() if self.is_first else torch.empty(0)

    def total(self, value: Tensor) -> Tensor:
        """The sum over all ranks."""
        if self.size > 1:
            dist.all_reduce(value := value.to(self.device, copy=True))
        return value

    def over_batches(self, value: Tensor) -> Tensor:
        """The sum over all micro-batches. Tensor ranks have the same ones, and the last stage scores them."""
        is_last = self.groups.pp.rank() == self.pp - 1
        return self.total(value if is_last else torch.zeros_like(value)) / self.tp

    def from_last_stage(self, value: Tensor) -> Tensor:
        """In place."""
        if self.pp > 1:
            dist.broadcast(value, group=self.groups.pp, group_src=self.pp - 1)
        return value

    def agree(self, value: Tensor) -> Tensor:
        """The first rank's value, for a decision that rounding or a clock could make the ranks take apart."""
        if self.size > 1:
            dist.broadcast(value := value.to(self.device, copy=True), src=0)
        return value

    @cached_property
    def hosts(self) -> Any:
        """All ranks, by a way that does not wait for their GPUs. All must ask for it together."""
        return dist.new_group(backend="gloo", timeout=PATIENCE) if dist.get_backend() == "nccl" else None

    def from_first[Result](self, work: Callable[[], Result], passed: type[Exception] = Refusal) -> Result:
        """Does `work` on the first rank alone. Every rank gets its result, or its failure.

        The others get a failure as a refusal, unless it is of the kind that is `passed` as it is.
        """
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = work() if self.is_first else None
        except Exception as error:
            outcome[1] = error if isinstance(error, passed) else Refusal(str(error))
            dist.broadcast_object_list(outcome, src=0, group=self.hosts)
            raise
        dist.broadcast_object_list(outcome, src=0, group=self.hosts)
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def sum_for_each(self, partial: Tensor) -> Tensor:
        """The sum over the tensor ranks, of which each makes its own use. So its gradient is summed too."""
        total = self.mappings.reduce_from_tensor_model_parallel_region(partial, group=self.groups.tp)
        return self.mappings.copy_to_tensor_model_parallel_region(total, group=self.groups.tp)

    def join_columns(self, x_NV: Tensor) -> Tensor:
        if self.tp == 1:
            return x_NV
        return self.mappings.gather_from_tensor_model_parallel_region(x_NV, group=self.groups.tp)

    def gather_tokens(self, x_SD: Tensor, count: int | None = None) -> Tensor:
        """Between layers a rank holds S of the padded tokens. This gives all, or the first `count`."""
        if self.tp > 1:
            x_SD = self.mappings.gather_from_sequence_parallel_region(x_SD, group=self.groups.tp)
        return x_SD if count in (None, x_SD.shape[0]) else x_SD[:count]

    def scatter_tokens(self, partial_TD: Tensor, share: int) -> Tensor:
        """Sums the ranks' partial results, and keeps this rank's `share` of the padded tokens."""
        if padding := share * self.tp - partial_TD.shape[0]:
            partial_TD = functional.pad(partial_TD, (0, 0, 0, padding))
        if self.tp == 1:
            return partial_TD
        return self.mappings.reduce_scatter_to_sequence_parallel_region(partial_TD, group=self.groups.tp)


def meet(settings: ModelSettings) -> torch.device:
    """The other ranks, that torchrun has started."""
    device = choose_device(settings)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
    return device


def least_of_all(settings: ModelSettings, value: float) -> float:
    """For what ranks must agree on before they have a model, though their nodes may differ."""
    if os.environ.get("WORLD_SIZE", "1") == "1" or "MASTER_ADDR" not in os.environ:
        return value
    least = torch.tensor(value, dtype=torch.float64, device=meet(settings))
    dist.all_reduce(least, dist.ReduceOp.MIN)
    return float(least)


def choose_device(settings: ModelSettings) -> torch.device:
    if settings.device == "cpu" or (settings.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= (gpus := torch.cuda.device_count()):
        raise Refusal(f"this needs {index + 1} GPU(s) and sees {gpus}; model.device=cpu runs without")
    return torch.device("cuda", index)


def _part(size: int, group: dist.ProcessGroup, start: int = 0) -> slice:
    share = size // group.size()
    return slice(start + group.rank() * share, start + (group.rank() + 1) * share)
