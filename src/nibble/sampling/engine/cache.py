"""The KV cache: a `Context` for reading prompts, and one for adding a token to each row."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from nibble.model.context import TreeContext, best_keys, narrow
from nibble.model.tree import TokenTree


class Cache:
    """Rows are aligned on the right, so that all of them write to the same column."""

    def __init__(self, lengths: Sequence[int], new_tokens: int, device: torch.device) -> None:
        self.column = max(lengths) - 1
        self.longest = max(lengths) + new_tokens - 1
        self.positions = torch.tensor(lengths, device=device) - 1
        self.real_BL = torch.arange(self.longest, device=device) >= (self.column - self.positions).unsqueeze(
            1
        )
        self._ragged = len(set(lengths)) > 1
        self._stores: dict[tuple[str, int], Tensor] = {}
        self._visible: dict[int | None, Tensor] = {}

    def fill(self, kind: str, layer: int, prompts_BHPX: Tensor) -> None:
        self._stores[kind, layer] = functional.pad(prompts_BHPX, (0, 0, 0, self.longest - self.column - 1))

    def advance(self) -> None:
        self.column += 1
        self.positions += 1

    def keep(self, rows: Tensor) -> None:
        self.positions, self.real_BL = self.positions[rows], self.real_BL[rows]
        for key, store in self._stores.items():
            self._stores[key] = store[rows]

    def select(self, layer: int, q_THI: Tensor, k_TI: Tensor, say_TH: Tensor, topk: int) -> None:
        k_BLI = self._append("index", layer, k_TI.unsqueeze(1)).squeeze(1)
        real_B1L = self.real_BL[:, None, : self.column + 1]
        chosen = best_keys(q_THI.unsqueeze(1), k_BLI, say_TH.unsqueeze(1), real_B1L, topk)
        self._visible[layer] = narrow(real_B1L, chosen).unsqueeze(1)

    def attend(
        self, layer: int, q_THK: Tensor, k_THK: Tensor, v_THV: Tensor, scale: float, selected_by: int | None
    ) -> Tensor:
        visible = self._visible.get(selected_by)
        if visible is None and self._ragged:
            visible = self.real_BL[:, None, None, : self.column + 1]
        k, v = self._append("key", layer, k_THK), self._append("value", layer, v_THV)
        # The heads that share a key go in as that head's queries, so it is stored once and read once.
        q = q_THK.view(*k.shape[:2], -1, k.shape[3])
        return functional.scaled_dot_product_attention(q, k, v, visible, scale=scale).flatten(1, 2)

    def _append(self, kind: str, layer: int, x_BHX: Tensor) -> Tensor:
        store = self._stores[kind, layer]
        store.select(2, self.column).copy_(x_BHX)
        return store.narrow(2, 0, self.column + 1)


class Prefill(TreeContext):
    """Computes each distinct prompt once, and copies its keys and values to every row that starts with it."""

    def __init__(self, tree: TokenTree, count: int, new_tokens: int, device: torch.device) -> None:
        super().__init__(tree, device)
        paths = [torch.from_numpy(path) for path in tree.paths for _ in range(count)]
        self.nodes_BP = torch.nn.utils.rnn.pad_sequence(paths, batch_first=True, padding_side="left").to(
            device
        )
        self.cache = Cache([len(path) for path in paths], new_tokens, device)
        self.longest = self.cache.longest  # The indexer's keys are needed if attention ever turns sparse.

    def select(self, layer: int, q_THI: Tensor, k_TI: Tensor, say_TH: Tensor, topk: int) -> None:
        self.cache.fill("index", layer, k_TI[self.nodes_BP].unsqueeze(1))
        super().select(layer, q_THI, k_TI, say_TH, topk)

    def attend(
        self, layer: int, q_THK: Tensor, k_THK: Tensor, v_THV: Tensor, scale: float, selected_by: int | None
    ) -> Tensor:
        self.cache.fill("key", layer, k_THK[self.nodes_BP].transpose(1, 2))
        self.cache.fill("value", layer, v_THV[self.nodes_BP].transpose(1, 2))
        return super().attend(layer, q_THK, k_THK, v_THV, scale, selected_by)
