"""The experts that each cached token chose, kept on the host so that the trainer can take them again.

Where two experts nearly tie, rounding decides, and one changed choice changes those of later layers.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from nibble.model.language_model import LanguageModel
from nibble.sampling.engine.pages import slots_in
from nibble.sampling.engine.scheduler import Batch


def can_replay(model: LanguageModel) -> bool:
    """In fp32 the two sides agree without it. A pipeline's stage sees only its own layers' choices."""
    return bool(model.architecture.experts) and model.dtype != torch.float32 and model.ranks.pp == 1


class Routes:
    """Z counts the cache's slots, L all layers, and K a token's choices."""

    def __init__(self, model: LanguageModel, rows: int) -> None:
        experts = model.architecture.experts
        assert experts
        shape, self._replica = (model.architecture.layers, experts.topk), model.replica
        dtype = torch.uint8 if experts.count <= 256 else torch.int16
        self._step_BLK = torch.zeros(rows, *shape, dtype=dtype, device=model.ranks.device)
        self._kept_ZLK = torch.empty(0, *shape, dtype=dtype).numpy()

    def allocate(self, pages: int) -> None:
        self._kept_ZLK = np.empty((slots_in(pages), *self._kept_ZLK.shape[1:]), self._kept_ZLK.dtype)

    def note(self, chosen: Mapping[int, Tensor], rows: int) -> None:
        """Part of a step, and so of its graph. A dense layer's entries repeat another's."""
        start = rows * self._replica.number if self._replica.shares_experts else 0
        other_NK = next(iter(chosen.values()))
        layers = (chosen.get(layer, other_NK) for layer in range(self._step_BLK.shape[1]))
        self._step_BLK[:rows] = torch.stack(list(layers), 1)[start : start + rows]

    def fetch(self, batch: Batch) -> Callable[[], None]:
        """Starts the step's copy to the host. What it returns keeps that, once it has arrived."""
        copy_BLK = self._step_BLK[: batch.rows].to("cpu", non_blocking=True, copy=True)

        def keep() -> None:
            slots = [decode.slot for decode in batch.decodes]
            self._kept_ZLK[slots + [slot for each in batch.prefills for slot in each.slots]] = (
                copy_BLK.numpy()
            )

        return keep

    def of(self, slots: Sequence[int]) -> np.ndarray:
        return self._kept_ZLK.take(slots, 0)
