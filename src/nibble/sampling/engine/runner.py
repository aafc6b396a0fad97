"""Runs a batch of rows through the model, from buffers that never move, and samples their tokens."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nibble.model.contexts.pages import EagerStep, KernelStep
from nibble.model.language_model import LanguageModel
from nibble.nvfp4.gpus import runs_triton
from nibble.ops.score.truncation import Truncation
from nibble.sampling.engine.cache import Cache
from nibble.sampling.engine.graphs import Graphs
from nibble.sampling.engine.lookups import look_up
from nibble.sampling.engine.scheduler import Batch
from nibble.sampling.engine.sizes import padded_rows, rows_a_step
from nibble.sampling.engine.states import NO_STATE
from nibble.sampling.engine.windows import Window

Sampled = Callable[[], tuple[list[float], list[float]]]
"""Waits for a step, and gives the token and the log-probability of each row that decoded."""
FIELDS = ("token", "batch_slot", "position", "slot", "uniform", "temperature", "top_k", "top_p")
"""Of a row. They travel as one fp64 array, which holds the integers exactly."""


class Runner:
    def __init__(
        self, model: LanguageModel, batch_slots: int, longest: int, graphs: bool, window: Window
    ) -> None:
        self.model, self.batch_slots, self.longest = model, batch_slots, longest
        self.cache, device = Cache(model, batch_slots, longest, window), model.ranks.device
        self._rows_FB = torch.zeros(
            len(FIELDS), padded_rows(rows_a_step(batch_slots)), dtype=torch.float64, device=device
        )
        self._runs_3B = torch.zeros_like(self._rows_FB[:3], dtype=torch.int64)
        self._window_slots_B = torch.zeros_like(self._rows_FB[0], dtype=torch.int32)
        self._sampled_2S = self._rows_FB.new_zeros(2, batch_slots)
        self._padding = 0
        self._min_p_S: Tensor | None = None
        """Made when a row first asks for it, so that other steps do none of its work."""
        self.graphs = Graphs(model.ranks.is_first) if graphs and device.type == "cuda" else None
        if self.graphs and not runs_triton(device):
            self.graphs.give_up("they need Triton and a GPU of compute capability 8.0 or more")

    def run(self, batch: Batch) -> Sampled:
        """Returns at once. Ranks that share experts call in step, even with an empty batch."""
        rows_FB, decodes = self._lay_out(batch), len(batch.decodes)
        vocabulary = self.model.architecture.vocabulary
        samplings = [each.progress.request.sampling for each in batch.decodes]
        kinds = {id(sampling): sampling for sampling in samplings}.values()  # Mostly one.
        known = [sampling.known_tokens or vocabulary for sampling in kinds]
        rows, candidates, padding, has_min_p = self.model.replica.largest_in_step(
            batch.rows,
            int(rows_FB[FIELDS.index("top_k")].max()),
            vocabulary - min([vocabulary, *known]),
            int(any(sampling.min_p for sampling in kinds)),
        )
        self._padding = padding = max(
            padding, self._padding
        )  # A step that samples nothing needs no other graph.
        # Clients choose top_k freely, and each size has its graphs.
        candidates = candidates and min(1 << (candidates - 1).bit_length(), vocabulary)
        if not rows:
            return lambda: ([], [])
        for batch_slot, slots in batch.found:
            _send(np.array(slots, np.int32), self.cache.slots_SL[batch_slot, : len(slots)])
        for batch_slot, start, slots in batch.found_windows:
            _send(
                np.array(slots, np.int32), self.cache.window_slots_SL[batch_slot, start : start + len(slots)]
            )
        _send(rows_FB, self._rows_FB)
        if self.cache.windowed:
            _send(self._lay_out_window_slots(batch), self._window_slots_B)
        if has_min_p and self._min_p_S is None:
            self._min_p_S = torch.zeros_like(self._sampled_2S[0])
        if self._min_p_S is not None:
            min_p = [sampling.min_p if sampling.temperature else 0.0 for sampling in samplings]
            _send(np.pad(np.array(min_p, float), (0, self.batch_slots - decodes)), self._min_p_S)
        if self.cache.state_shapes:
            _send(self._lay_out_runs(batch), self._runs_3B)
        if self.cache.looked_up:
            look_up(batch, self._sampled_2S[0], self.cache.looked_up)
        if self.graphs:
            rows = padded_rows(rows)
            self.graphs.run(
                (rows, candidates, padding, self._min_p_S is not None),
                partial(self._step, rows, min(rows, self.batch_slots), candidates, batch),
            )
        else:
            self._step(rows, decodes, candidates, batch)
        if self._sampled_2S.is_cpu:
            tokens, logprobs = self._sampled_2S[:, :decodes].tolist()
            return lambda: (tokens, logprobs)
        sampled_2S, arrived = self._sampled_2S.to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record()

        def wait() -> tuple[list[float], list[float]]:
            arrived.synchronize()
            return sampled_2S[0, :decodes].tolist(), sampled_2S[1, :decodes].tolist()

        return wait

    def _lay_out(self, batch: Batch) -> np.ndarray:
        """The rows that decode come first. A row of zeros pads."""
        rows_FB, vocabulary = np.zeros(tuple(self._rows_FB.shape)), self.model.architecture.vocabulary
        decoding = []
        for progress, batch_slot, position, slot, token in batch.decodes:
            request, sampling = progress.request, progress.request.sampling
            random_state = progress.random_state[position + 1 - len(request.tokens)]
            top_k = (
                Truncation(sampling.top_k, sampling.top_p).candidates(vocabulary)
                if sampling.temperature
                else 0
            )
            decoding.append(
                (token, batch_slot, position, slot, random_state, sampling.temperature, top_k, sampling.top_p)
            )
        rows_FB[:, : (row := len(decoding))] = np.array(decoding).T
        for batch_slot, start, tokens, slots in batch.prefills:
            count = len(tokens)
            rows_FB[:4, row : row + count] = tokens, [batch_slot] * count, range(start, start + count), slots
            row += count
        return rows_FB

    def _lay_out_window_slots(self, batch: Batch) -> np.ndarray:
        slots = [batch.window_slots[decode.batch_slot][-1] for decode in batch.decodes]
        for prefill in batch.prefills:
            slots += batch.window_slots[prefill.batch_slot][: len(prefill.tokens)]
        return np.pad(np.array(slots, np.int32), (0, len(self._window_slots_B) - len(slots)))

    def _lay_out_runs(self, batch: Batch) -> np.ndarray:
        runs_3B, row = np.zeros(tuple(self._runs_3B.shape), np.int64), 0
        runs_3B[1] = NO_STATE
        runs = [(decode.batch_slot, 1) for decode in batch.decodes] + [
            (f.batch_slot, len(f.tokens)) for f in batch.prefills
        ]
        for batch_slot, length in runs:
            runs_3B[:, row] = length, *batch.states[batch_slot]
            row += length
        return runs_3B

    def _step(self, rows: int, decodes: int, candidates: int, batch: Batch) -> None:
        """Under a graph, nothing of `batch` is read."""
        rows_4B, kernels = self._rows_FB[:4, :rows].long(), self.model.kernels
        sampled_B = self._sampled_2S[0][(-1 - rows_4B[0]).clamp(min=0)].long()
        torch.where(rows_4B[0] >= 0, rows_4B[0], sampled_B, out=rows_4B[0])
        if self.cache.windowed:
            self.cache.window_slots_SL[rows_4B[1], rows_4B[2]] = self._window_slots_B[:rows]
        inputs = kernels.decoding, self.model.replica, self.cache, rows_4B, self._runs_3B[:, :rows]
        if kernels.needs.has_triton:
            hidden_BD = self.model(KernelStep(*inputs))
        else:
            blocks = [
                (len(batch.decodes), 1),
                *((1, len(prefill.tokens)) for prefill in batch.prefills),
                (1, rows - batch.rows),
            ]
            hidden_BD = self.model(EagerStep(*inputs, blocks=[block for block in blocks if min(block)]))
        if decodes and self.model.stage.is_last:
            uniform_B, temperature_B, top_k_B, top_p_B = self._rows_FB[4:, :decodes]
            logits_BV = self.model.head.logits(hidden_BD[:decodes], as_published=True)
            min_p_B = None if self._min_p_S is None else self._min_p_S[:decodes]
            sampled = kernels.decoding.sample(
                logits_BV, uniform_B, temperature_B, top_k_B, top_p_B, candidates, self._padding, min_p_B
            )
            self._sampled_2S[0, :decodes], self._sampled_2S[1, :decodes] = sampled
        if decodes:
            self.model.replica.agree(self._sampled_2S)


def _send(values: np.ndarray, target: Tensor) -> None:
    source = torch.from_numpy(values)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)
