"""Frozen experts that live in host memory, and cross to the GPU ahead of their use.

The GPU has room for two layers' experts, which the offloaded layers take in turns. So a layer's weights never
change their address, and the layers and their kernels know nothing of this.
"""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from nibble.system.pinned import pinned_copy

STAGES = 2
TOKENS_A_WAVE = 2**15
"""So many go through a layer before the next. That is twice what it takes to hide the copies on an H100."""
Key = tuple[str, torch.Size, torch.dtype]


class Offload:
    def __init__(self, layers: Sequence[int], device: torch.device) -> None:
        self.layers, self.device = list(layers), device
        self.host: dict[int, dict[Key, Tensor]] = {layer: {} for layer in layers}
        """Each has an expert in a row of its first axis."""
        self.factors: dict[int, dict[Key, Tensor]] = {layer: {} for layer in layers}
        self.published: dict[int, dict[Key, Tensor]] = {layer: {} for layer in layers}
        """Where their LoRA is offloaded too: what training reads of it, and what sampling does."""
        self.crossed = 0
        """The layers that have been copied whole."""
        self._stages: list[dict[Key, Tensor]] = [{} for _ in range(STAGES)]
        self._holds: list[tuple[int, bool] | None] = [None] * STAGES
        self._arrived: list[Any] = [None] * STAGES
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def adopt(self, layer: int, name: str, base: nn.Module) -> None:
        """Moves a stack of experts that has just been loaded."""
        for part, tensor in (*base.named_parameters(), *base.named_buffers()):
            if tensor.ndim == 3:
                # With any padding behind its rows, so that each copy is of one block of memory.
                whole = tensor.data.as_strided((*tensor.shape[:2], tensor.stride(1)), tensor.stride())
                key = f"{name}.{part}", whole.shape, whole.dtype
                self.host[layer][key] = self._pinned(key, whole)
                tensor.data = self.stage(layer).setdefault(key, whole)[..., : tensor.shape[2]]

    def adopt_factor(self, layer: int, name: str, master: Tensor) -> Tensor:
        """It is in pinned memory already. Returns where it arrives."""
        self.factors[layer][key := (name, master.shape, master.dtype)] = master
        return self._place(layer, key)

    def publish(self, layer: int, name: str, rounded: Tensor) -> Tensor:
        """Returns where its experts arrive."""
        if (key := (f"{name}.published", rounded.shape, rounded.dtype)) in self.published[layer]:
            self.published[layer][key].copy_(rounded)
        else:
            self.published[layer][key] = pinned_copy(rounded)
        return self._place(layer, key)

    def sampled(self, layer: int) -> dict[Key, Tensor]:
        """All that sampling needs of an expert."""
        return self.host[layer] | self.published[layer]

    def stage(self, layer: int) -> dict[Key, Tensor]:
        return self._stages[self.layers.index(layer) % STAGES]

    def bring(self, layer: int, backward: bool, to_sample: bool = False) -> None:
        """Later work waits for this layer, and the next one sets out."""
        self._send(number := self.layers.index(layer), to_sample)
        if arrived := self._arrived[number % STAGES]:
            arrived.wait()
        if 0 <= (following := number + (-1 if backward else 1)) < len(self.layers):
            self._send(following, to_sample)

    def forget(self) -> None:
        """For whoever writes to the stages, or may have changed the LoRA."""
        self._holds = [None] * STAGES
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)

    def seconds_a_pass(self) -> float:
        """By timing one layer."""
        self.forget()
        torch.cuda.synchronize()
        began = time.perf_counter()
        self._send(0)
        torch.cuda.synchronize()
        return (time.perf_counter() - began) * len(self.layers)

    def _place(self, layer: int, key: Key) -> Tensor:
        if key not in (stage := self.stage(layer)):
            stage[key] = torch.zeros(key[1], dtype=key[2], device=self.device)
        return stage[key]

    def _pinned(self, key: Key, whole: Tensor) -> Tensor:
        return pinned_copy(whole)

    def _send(self, number: int, to_sample: bool = False) -> None:
        if self._holds[stage := number % STAGES] == (layer := self.layers[number], to_sample):
            return
        if self._stream:  # The last use of this stage has been launched, and may not have run.
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            lora = self.published if to_sample else self.factors
            for key, tensor in (self.host[layer] | lora[layer]).items():
                self._stages[stage][key].copy_(tensor, non_blocking=True)
        self._arrived[stage] = self._stream.record_event() if self._stream else None
        self._holds[stage], self.crossed = (layer, to_sample), self.crossed + 1
