"""Runs a batch of rows through the model, from buffers that never move, and samples their tokens."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nibble.model.contexts.kernel_step import KernelStep, Tiled
from nibble.model.contexts.pages import EagerStep, Step
from nibble.model.language_model import LanguageModel
from nibble.nvfp4.gpus import runs_triton
from nibble.ops.score.truncation import Truncation
from nibble.sampling import Sampling
from nibble.sampling.engine.cache import Cache
from nibble.sampling.engine.graphs import Graphs
from nibble.sampling.engine.lookups import look_up
from nibble.sampling.engine.prefixes import Group, Prefixes
from nibble.sampling.engine.routes import Routes
from nibble.sampling.engine.scheduler import Batch
from nibble.sampling.engine.settings import EngineSettings
from nibble.sampling.engine.sizes import FEWEST_ROWS, padded_rows, rows_a_step
from nibble.sampling.engine.states import NO_STATE
from nibble.sampling.engine.windows import Window

Sampled = Callable[[], tuple[list[float], list[float]]]
"""Waits for a step, and gives the token and the log-probability of each row that decoded."""
FIELDS = ("token", "batch_slot", "position", "slot", "uniform", "temperature", "top_k", "top_p")
"""Of a row. They travel as one fp64 array, which holds the integers exactly."""
ROWS_WORTH_TILES, PAIRS_WORTH_TILES = 128, 2**18
"""Of prefill, and of such a row and a key. With less of either, a small step takes decoding's kernels."""
LONG_RUN = 1024
"""From so many rows of one prefill on, it pays to expand the latents that they attend over."""


class Form(NamedTuple):
    """All that a step's launches depend on. Ranks that share experts agree on it."""

    rows: int
    decoding: int
    """So many of the first rows include all that decode. Without tiles, it is all the rows."""
    has_tiles: bool
    has_groups: bool
    candidates: int
    padding: int
    has_min_p: bool


class Runner:
    def __init__(
        self,
        model: LanguageModel,
        settings: EngineSettings,
        longest: int,
        window: Window,
        rows_in_a_graph: int,
        keeps_routes: bool = False,
    ) -> None:
        self.model, self.batch_slots, self.longest = model, settings.seats, longest
        self.most_rows, device = padded_rows(window.rows), model.ranks.device
        self.cache, self._prefixes = (
            Cache(model, self.batch_slots, longest, window, self.most_rows, settings.fp8),
            Prefixes(),
        )
        self.routes = Routes(model, self.most_rows) if keeps_routes else None
        # A step takes the start of each, which `_first` gives its shape.
        self._rows_FB = torch.zeros(len(FIELDS), self.most_rows, dtype=torch.float64, device=device)
        self._runs_3B = torch.zeros_like(self._rows_FB[:3], dtype=torch.int64)
        self._tiled_4B = torch.zeros_like(self._rows_FB[:4], dtype=torch.int32)
        self._window_slots_B = torch.zeros_like(self._rows_FB[0], dtype=torch.int32)
        self._sampled_2S = self._rows_FB.new_zeros(2, self.batch_slots)
        self._padding = 0
        self.is_in_long_step = False
        """Whether the step that was last started has much prefill. Ranks that share experts agree on it."""
        self._min_p_S: Tensor | None = None
        """Made when a row first asks for it, so that other steps do none of its work."""
        self.graphs = Graphs(model.ranks.is_first) if settings.graphs and device.type == "cuda" else None
        self.rows_in_a_graph = rows_in_a_graph if self.graphs else 0
        if self.graphs and not runs_triton(device):
            self.graphs.give_up("they need Triton and a GPU of compute capability 8.0 or more")

    def run(self, batch: Batch) -> Sampled:
        """Returns at once. Ranks that share experts call in step, even with an empty batch."""
        groups = self._prefixes.of(batch.decodes) if self.model.kernels.needs.has_triton else []
        form, decodes = self._form(batch, bool(groups)), len(batch.decodes)
        self.is_in_long_step = form.has_tiles
        if not (rows := form.rows):
            return lambda: ([], [])
        for batch_slot, slots in batch.found:
            _send(np.array(slots, np.int32), self.cache.slots_SL[batch_slot, : len(slots)])
        for batch_slot, start, slots in batch.found_windows:
            _send(
                np.array(slots, np.int32), self.cache.window_slots_SL[batch_slot, start : start + len(slots)]
            )
        _send(self._lay_out(batch, rows), _first(self._rows_FB, rows))
        if form.has_tiles or form.has_groups:
            _send(_lay_out_tiled(batch, form, groups), _first(self._tiled_4B, rows))
        if self.cache.windowed:
            _send(_lay_out_window_slots(batch, rows), self._window_slots_B[:rows])
        if self._min_p_S is not None:
            samplings = (each.progress.request.sampling for each in batch.decodes)
            min_p = [sampling.min_p if sampling.temperature else 0.0 for sampling in samplings]
            _send(np.pad(np.array(min_p, float), (0, self.batch_slots - decodes)), self._min_p_S)
        if self.cache.state_shapes:
            _send(_lay_out_runs(batch, rows), _first(self._runs_3B, rows))
        if self.cache.looked_up:
            look_up(batch, self._sampled_2S[0], self.cache.looked_up)
        if self.graphs and rows <= self.rows_in_a_graph:
            self.graphs.run(form, partial(self._step, form, min(form.decoding, self.batch_slots), batch))
        else:
            self._step(form, decodes, batch)
        keep_routes = self.routes.fetch(batch) if self.routes else None
        sampled_2S = self._sampled_2S.to("cpu", non_blocking=True, copy=True)
        if arrived := None if self._sampled_2S.is_cpu else torch.cuda.Event():
            arrived.record()

        def wait() -> tuple[list[float], list[float]]:
            if arrived:
                arrived.synchronize()
            if keep_routes:
                keep_routes()
            return sampled_2S[0, :decodes].tolist(), sampled_2S[1, :decodes].tolist()

        return wait

    def _form(self, batch: Batch, has_groups: bool) -> Form:
        vocabulary = self.model.architecture.vocabulary
        samplings = (each.progress.request.sampling for each in batch.decodes)
        kinds = {id(sampling): sampling for sampling in samplings}.values()  # Mostly one.
        pairs = sum(len(each.tokens) * (each.start + len(each.tokens)) for each in batch.prefills)
        is_long = batch.rows - len(batch.decodes) >= ROWS_WORTH_TILES and pairs > PAIRS_WORTH_TILES
        rows, decodes, wants_tiles, shares, candidates, padding, has_min_p = (
            self.model.replica.largest_in_step(
                batch.rows,
                len(batch.decodes),
                int(is_long or batch.rows > rows_a_step(self.batch_slots)),
                int(has_groups),
                max((_candidates(sampling, vocabulary) for sampling in kinds), default=0),
                vocabulary - min([vocabulary, *(sampling.known_tokens or vocabulary for sampling in kinds)]),
                int(any(sampling.min_p for sampling in kinds)),
            )
        )
        self._padding = max(padding, self._padding)  # A step that samples nothing needs no other graph.
        if has_min_p and self._min_p_S is None:
            self._min_p_S = torch.zeros_like(self._sampled_2S[0])
        # Clients choose top_k freely, and each size has its graphs.
        candidates = candidates and min(1 << (candidates - 1).bit_length(), vocabulary)
        has_tiles = self.model.kernels.needs.has_triton and bool(wants_tiles)
        if 0 < rows <= self.rows_in_a_graph:
            rows = padded_rows(rows)
        elif has_tiles:  # Triton would compile again for buffers that are aligned otherwise.
            rows += -rows % FEWEST_ROWS
        decoding = decodes and padded_rows(decodes) if has_tiles else rows
        sampling = candidates, self._padding, self._min_p_S is not None
        return Form(rows, min(decoding, rows), has_tiles, bool(shares), *sampling)

    def _lay_out(self, batch: Batch, rows: int) -> np.ndarray:
        """The rows that decode come first. A row of zeros pads."""
        rows_FB, vocabulary = np.zeros((len(FIELDS), rows)), self.model.architecture.vocabulary
        decoding = []
        for progress, batch_slot, position, slot, token in batch.decodes:
            request, sampling = progress.request, progress.request.sampling
            random_state = progress.random_state[position + 1 - len(request.tokens)]
            top_k = _candidates(sampling, vocabulary)
            decoding.append(
                (token, batch_slot, position, slot, random_state, sampling.temperature, top_k, sampling.top_p)
            )
        rows_FB[:, : (row := len(decoding))] = np.array(decoding).T
        for batch_slot, start, tokens, slots in batch.prefills:
            count = len(tokens)
            rows_FB[:4, row : row + count] = tokens, [batch_slot] * count, range(start, start + count), slots
            row += count
        return rows_FB

    def _step(self, form: Form, decodes: int, batch: Batch) -> None:
        """Under a graph, nothing of `batch` is read."""
        rows, kernels = form.rows, self.model.kernels
        rows_4B = (rows_FB := _first(self._rows_FB, rows))[:4].long()
        sampled_B = self._sampled_2S[0][(-1 - rows_4B[0]).clamp(min=0)].long()
        torch.where(rows_4B[0] >= 0, rows_4B[0], sampled_B, out=rows_4B[0])
        if self.cache.windowed:
            self.cache.window_slots_SL[rows_4B[1], rows_4B[2]] = self._window_slots_B[:rows]
        inputs = kernels.decoding, self.model.replica, self.cache, rows_4B, _first(self._runs_3B, rows)
        if kernels.needs.has_triton:
            step: Step = KernelStep(*inputs, tiled=self._tiled(form, batch))
        else:
            blocks = [
                (len(batch.decodes), 1),
                *((1, len(prefill.tokens)) for prefill in batch.prefills),
                (1, rows - batch.rows),
            ]
            step = EagerStep(*inputs, blocks=[block for block in blocks if min(block)])
        step.chosen = {} if self.routes else None
        hidden_BD = self.model(step)
        if self.routes and step.chosen:
            self.routes.note(step.chosen, rows)
        if decodes and self.model.stage.is_last:
            uniform_B, temperature_B, top_k_B, top_p_B = rows_FB[4:, :decodes]
            logits_BV = self.model.head.logits(hidden_BD[:decodes], as_published=True)
            min_p_B = None if self._min_p_S is None else self._min_p_S[:decodes]
            sampled = kernels.decoding.sample(
                logits_BV, uniform_B, temperature_B, top_k_B, top_p_B, form.candidates, form.padding, min_p_B
            )
            self._sampled_2S[0, :decodes], self._sampled_2S[1, :decodes] = sampled
        if decodes:
            self.model.replica.agree(self._sampled_2S)

    def _tiled(self, form: Form, batch: Batch) -> Tiled | None:
        if not (form.has_tiles or form.has_groups):
            return None
        tiled_4B = _first(self._tiled_4B, form.rows)
        prefill_B, groups_2B = (
            tiled_4B[1] if form.has_tiles else None,
            tiled_4B[2:] if form.has_groups else None,
        )
        long_runs, row = [], len(batch.decodes)
        for batch_slot, start, tokens, _ in batch.prefills if form.rows > self.rows_in_a_graph else ():
            rows = slice(row, row := row + len(tokens))
            long_runs += [(rows, batch_slot, start + len(tokens))] * (len(tokens) >= LONG_RUN)
        return Tiled(form.decoding, tiled_4B[0], prefill_B, groups_2B, long_runs)


def _candidates(sampling: Sampling, vocabulary: int) -> int:
    return Truncation(sampling.top_k, sampling.top_p).candidates(vocabulary) if sampling.temperature else 0


def _lay_out_tiled(batch: Batch, form: Form, groups: list[Group]) -> np.ndarray:
    """The tensors of `Tiled`, one under the other."""
    starts_B, prefill_B, order_B, shared_B = tiled_4B = np.zeros((4, form.rows), np.int32)
    row = len(batch.decodes)
    prefill_B[:row], shared_B[:] = -1, -1
    if form.has_tiles:
        for batch_slot, start, tokens, _ in batch.prefills:
            own = slice(row, row := row + len(tokens))
            starts_B[own], prefill_B[own] = start + 1 + np.arange(len(tokens)), batch_slot
    is_alone_B, place = np.ones(form.rows, bool), 0
    for rows, length in groups:
        own = slice(place, place := place + len(rows))
        order_B[own], shared_B[own] = rows, batch.decodes[rows[0]].batch_slot
        starts_B[rows], is_alone_B[rows] = length, False
    order_B[place:] = np.flatnonzero(is_alone_B)
    return tiled_4B


def _lay_out_window_slots(batch: Batch, rows: int) -> np.ndarray:
    slots = [batch.window_slots[decode.batch_slot][-1] for decode in batch.decodes]
    for prefill in batch.prefills:
        slots += batch.window_slots[prefill.batch_slot][: len(prefill.tokens)]
    return np.pad(np.array(slots, np.int32), (0, rows - len(slots)))


def _lay_out_runs(batch: Batch, rows: int) -> np.ndarray:
    runs_3B, row = np.zeros((3, rows), np.int64), 0
    runs_3B[1] = NO_STATE
    runs = [(decode.batch_slot, 1) for decode in batch.decodes]
    for batch_slot, length in runs + [(each.batch_slot, len(each.tokens)) for each in batch.prefills]:
        runs_3B[:, row] = length, *batch.states[batch_slot]
        row += length
    return runs_3B


def _first(buffer_FB: Tensor, rows: int) -> Tensor:
    """Its first values, as a contiguous one of so many rows."""
    return buffer_FB.view(-1)[: len(buffer_FB) * rows].view(-1, rows)


def _send(values: np.ndarray, target: Tensor) -> None:
    source = torch.from_numpy(values)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)
