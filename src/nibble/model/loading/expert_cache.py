"""Offloaded experts while sampling: those that a step touches cross, and the most used stay on the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from nibble.model.loading.offload import Key, Offload
from nibble.nvfp4.gpus import runs_triton

STEPS_BETWEEN_CHOICES = 32
FADING = 0.75
"""Of the counts, at each choice."""
ADVANTAGE = 1.25
"""That of an expert which is already there, since replacing it costs a copy."""
LEFT_TO_CUDA = 1e9
"""For graphs, and the kernels that are loaded at their first use. A tenth of a small GPU is too little."""


class ExpertCache:
    def __init__(self, offload: Offload, held: range) -> None:
        """`held` are this rank's experts."""
        self._offload, self._held_E = offload, torch.tensor(held, device=offload.device)
        self._uses_LE = torch.zeros(len(offload.layers), len(held), device=offload.device)
        self._slots: dict[tuple[int, int], int] = {}
        """By layer and expert."""
        self._stores: dict[Key, Tensor] = {}
        self._steps, self._sends_layers = 0, False
        self._tallied_LE = self._uses_LE.clone()
        self._fetched: int | None = None
        self._addresses = {layer: self._table(layer).to(offload.device) for layer in offload.layers}

    @contextmanager
    def holding(self, room: float) -> Iterator[None]:
        """Within, up to `room` bytes of experts stay. The counts outlive it, and so do captured graphs."""
        offload = self._offload
        room = max(room - _unusable_bytes(), 0) if offload.device.type == "cuda" else room
        kinds = offload.sampled(offload.layers[0])
        count = min(int(room // sum(x[0].nbytes for x in kinds.values())), self._uses_LE.numel())
        try:
            self._stores = {
                key: offload.stage(offload.layers[0])[key].new_empty(count, *key[1][1:]) for key in kinds
            }
            self._choose()
            yield
        finally:
            self._tally()
            self._stores, self._slots = {}, {}
            self._publish()

    def take_fetched_bytes(self) -> int | None:
        """Of the experts that steps did not find on the GPU since the last call. None if nothing sampled."""
        fetched, self._fetched = self._fetched, None
        return fetched

    def before_step(self, is_large: bool = False) -> None:
        """A large step touches every expert. Unless most are here, layers cross ahead, as in training."""
        self._sends_layers = is_large and 2 * len(self._slots) < self._uses_LE.numel()
        self._offload.forget()
        self._steps += 1
        if self._steps % STEPS_BETWEEN_CHOICES == 0:
            self._choose()

    def bring(self, layer: int, chosen_NK: Tensor) -> None:
        if self._sends_layers:
            self._offload.bring(layer, backward=False, to_sample=True)
            self._fetched = (self._fetched or 0) + sum(
                x.nbytes for x in self._offload.sampled(layer).values()
            )
            return
        offload, touched_E = self._offload, (chosen_NK.view(-1, 1) == self._held_E).any(0)
        self._uses_LE[offload.layers.index(layer)].add_(touched_E)
        if runs_triton(offload.device):
            from nibble.ops.experts.fetch import fetch

            for key, addresses_E in zip(offload.sampled(layer), self._addresses[layer], strict=True):
                fetch(offload.stage(layer)[key], addresses_E, touched_E)
            return
        for expert in touched_E.nonzero().flatten().tolist():
            for key, on_host in offload.sampled(layer).items():
                slot = self._slots.get((layer, expert))
                offload.stage(layer)[key][expert] = (
                    on_host[expert] if slot is None else self._stores[key][slot]
                )

    def _tally(self) -> None:
        """Before the slots change."""
        missed_LE = (self._uses_LE - self._tallied_LE).round().tolist()
        self._tallied_LE.copy_(self._uses_LE)
        self._fetched = self._fetched or 0
        for layer, missed_E in zip(self._offload.layers, missed_LE, strict=True):
            count = sum(uses for expert, uses in enumerate(missed_E) if (layer, expert) not in self._slots)
            self._fetched += int(count) * sum(x[0].nbytes for x in self._offload.sampled(layer).values())

    def _choose(self) -> None:
        self._tally()
        offload, room = self._offload, min(map(len, self._stores.values()), default=0)
        ranked = [
            (uses * (ADVANTAGE if (layer, expert) in self._slots else 1), (layer, expert))
            for layer, uses_E in zip(offload.layers, self._uses_LE.tolist(), strict=True)
            if offload.sampled(layer).keys()
            == self._stores.keys()  # A layer in another format would not fit.
            for expert, uses in enumerate(uses_E)
            if uses
        ]
        wanted = [each for _, each in sorted(ranked, reverse=True)[:room]]
        self._tallied_LE.copy_(self._uses_LE.mul_(FADING))
        self._slots = {each: self._slots[each] for each in wanted if each in self._slots}
        free = list(set(range(room)).difference(self._slots.values()))
        for layer, expert in (each for each in wanted if each not in self._slots):
            self._slots[layer, expert] = slot = free.pop()
            for key, store in self._stores.items():
                store[slot].copy_(offload.sampled(layer)[key][expert], non_blocking=True)
        self._publish()

    def _publish(self) -> None:
        for layer, addresses_KE in self._addresses.items():
            if len(table_KE := self._table(layer)) == len(addresses_KE):
                addresses_KE.copy_(table_KE)
            else:  # The LoRA has been published for the first time, which is before any graph.
                self._addresses[layer] = table_KE.to(addresses_KE.device)

    def _table(self, layer: int) -> Tensor:
        """Where each part of each expert lies."""
        experts_E = torch.arange(len(self._held_E))
        slots_E = torch.tensor([self._slots.get((layer, expert), -1) for expert in range(len(experts_E))])
        rows = []
        for key, on_host in self._offload.sampled(layer).items():
            size, kept = on_host[0].nbytes, self._stores.get(key, on_host).data_ptr()
            rows.append(
                torch.where(slots_E < 0, on_host.data_ptr() + size * experts_E, kept + size * slots_E)
            )
        return torch.stack(rows)


def _unusable_bytes() -> float:
    """Of a GPU's free memory. The gaps between torch's tensors are too small for a store."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() - torch.cuda.memory_allocated() + LEFT_TO_CUDA
