"""The cache's tensors."""

import torch
from torch import Tensor

from nibble.model.contexts.lookup import Lookup
from nibble.model.language_model import LanguageModel
from nibble.sampling.engine.pages import slots_in
from nibble.sampling.engine.windows import Window


class Cache:
    def __init__(
        self,
        model: LanguageModel,
        batch_slots: int,
        longest: int,
        window: Window | None = None,
        rows: int = 0,
        fp8: bool = False,
    ) -> None:
        self.layouts, self.dtype = (
            model.stage.own(model.architecture.cache(model.ranks.tp, longest, fp8)),
            model.dtype,
        )
        self.state_shapes = model.stage.own(model.architecture.state(model.ranks.tp))
        self.slots_SL = torch.zeros(1 + batch_slots, longest, dtype=torch.int32, device=model.ranks.device)
        """The slot of each position of each batch slot. Rows that pad a step have batch slot 0."""
        window = window or Window()
        self.windowed, self.window = window.stores, window.tokens
        self.window_slots_SL = torch.zeros_like(self.slots_SL) if self.windowed else self.slots_SL
        """The same for the stores that are `windowed`. Only a sequence's last `window` entries hold."""
        self.stores: dict[tuple[int, str], Tensor] = {}
        keys = [*self.layouts, *self.state_shapes]
        self._addresses = self.slots_SL.new_zeros(len(keys), 2, dtype=torch.int64)  # 16 bytes apart.
        self.addresses = dict(zip(keys, self._addresses, strict=True))
        self.looked_up = {
            lookup: self.slots_SL.new_zeros(rows, lookup.width, dtype=self.dtype)
            for lookup in model.modules()
            if isinstance(lookup, Lookup)
        }
        """What the host has found for each row of this step."""

    def allocate(self, pages: int, states: int = 0, twins: int = 0) -> None:
        self.stores = {
            key: self.slots_SL.new_empty(
                slots_in(twins if key in self.windowed else pages),
                layout.width,
                dtype=torch.float8_e4m3fn if layout.is_fp8 else self.dtype,
            )
            for key, layout in self.layouts.items()
        } | {
            key: self.slots_SL.new_empty(states, *shape, dtype=torch.float32)
            for key, shape in self.state_shapes.items()
        }
        self._addresses[:, 0] = torch.tensor([store.data_ptr() for store in self.stores.values()])

    def free(self) -> None:
        self.stores = {}
