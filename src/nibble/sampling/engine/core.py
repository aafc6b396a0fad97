"""The engine: requests go in, and each step schedules, runs and collects."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch

from nibble.errors import Refusal
from nibble.model.language_model import LanguageModel
from nibble.model.loading.offload import TOKENS_A_WAVE
from nibble.nvfp4.gpus import capability
from nibble.sampling import Rollout, check_prompt
from nibble.sampling.engine import sizes
from nibble.sampling.engine.pages import PAGE, Pages, pages_for, pages_to_finish
from nibble.sampling.engine.routes import can_replay
from nibble.sampling.engine.runner import Runner, Sampled
from nibble.sampling.engine.scheduler import Batch, Progress, Request, Scheduler
from nibble.sampling.engine.settings import EngineSettings
from nibble.sampling.engine.states import FEWEST_STATES, States
from nibble.sampling.engine.windows import Window, WindowPages
from nibble.system.free_memory import free_bytes

SHARE_OF_FREE_MEMORY = {"cuda": 0.9, "cpu": 0.5}
SHARE_FOR_PREFILL = 0.1
"""Of the cache's room, the most that it gives up for larger steps."""
CPU_CACHE_TO_SERVE = 2e9

Finished = list[tuple[Request, Rollout]]


class Engine:
    """Every rank has one. The tensor ranks of one replica submit the same requests."""

    def __init__(self, model: LanguageModel, settings: EngineSettings, scratch_gb: float = 1.0) -> None:
        self.model, self.settings, self.scratch_bytes = model, settings, scratch_gb * 1e9
        if settings.fp8 and (8, 0) <= (found := capability(model.ranks.device)) < (8, 9):
            raise Refusal(
                "engine.cache_dtype=fp8 needs compute capability 8.9 or more, not {}.{}".format(*found)
            )
        if model.ranks.device.type == "cuda":
            self.scratch_bytes = 0  # Merged weights are made anew each time, and a graph would keep the old.
        self.looks_ahead = model.ranks.device.type == "cuda"
        """Whether a step starts before the last one's tokens are seen, so that the GPU never waits."""
        self.runner: Runner | None = None
        self.scheduler: Scheduler | None = None
        self._keeps_routes = False
        self.watchers: list[Callable[[Batch], None]] = []
        """Each is shown a step before it runs."""
        self._unseen: tuple[Batch, Sampled] | None = None
        self._unfinished = self._longest = 0
        self.publish(0)

    def publish(self, version: int) -> None:
        if self.scheduler:
            raise RuntimeError("the engine is open, and its pages would outlive the adapter that filled them")
        self.model.publish()
        self.version = version

    def keep_routes(self) -> None:
        """From now on a rollout has its `routes`, if the settings and the model call for them."""
        if self.settings.replay and can_replay(self.model) and not self._keeps_routes:
            self._keeps_routes, self.runner = True, None

    @contextmanager
    def open(self, longest: int, pages: int, sequences: int | None = None) -> Iterator[None]:
        """Holds a cache of `pages`, or as many as there is room for, for sequences of up to `longest` tokens.

        Recurrent states and sliding windows are for so many `sequences`, or else for all batch slots.
        Every rank enters with the same sizes. Afterwards the memory is the trainer's, and the graphs stay.
        """
        batch_slots, width = (
            self.settings.seats,
            max(sizes.padded_length(longest), self.runner.longest if self.runner else 0),
        )
        try:
            with self.model.merged(self.scratch_bytes):
                rows = self._most_rows(longest, width)
                pages, states, twins = self._what_fits(longest, pages, sequences or batch_slots, width, rows)
                window = self._window(width, rows)
                if self.runner is None or self.runner.longest < width or self.runner.most_rows < rows:
                    self.runner = None  # Its graphs' memory goes first.
                    self.runner = Runner(
                        self.model,
                        self.settings,
                        width,
                        window,
                        self._rows_in_a_graph(width),
                        self._keeps_routes,
                    )
                self.runner.cache.allocate(pages, states, twins)
                if self.runner.routes:
                    self.runner.routes.allocate(pages)
                pool = WindowPages(pages, twins, window) if twins else Pages(pages)
                # Without a graph the host takes long over a step, but not as long as experts take to cross.
                quick = 0 if (experts := self.model.expert_cache) else self.runner.rows_in_a_graph
                self.scheduler = Scheduler(pool, batch_slots, rows, States(states) if states else None, quick)
                self._longest = longest
                with experts.holding(self._free_bytes(width, rows)) if experts else nullcontext():
                    yield
        finally:
            if self.runner:
                self.runner.cache.free()
            if self.runner and self.runner.routes:
                self.runner.routes.allocate(0)
            self.scheduler, self._unseen, self._unfinished = None, None, 0

    def submit(self, request: Request) -> Progress:
        assert self.scheduler, "the engine is not open"
        check_prompt(request.tokens, self.model.architecture.vocabulary)
        if request.length > self._longest:
            raise Refusal(
                f"{len(request.tokens):,} prompt tokens and max_tokens={request.sampling.max_tokens:,} "
                f"pass the {self._longest:,} tokens that the engine was opened for"
            )
        self.scheduler.waiting.append(progress := Progress(request, self.version))
        self._unfinished += 1
        return progress

    def cancel(self, progress: Progress) -> None:
        """Of a request that has not finished. No step returns it."""
        assert self.scheduler and not progress.done
        self.scheduler.cancel(progress)
        self._unfinished -= 1

    def pages_to_serve(self, longest: int) -> int:
        """For requests that nobody knows yet. A CPU's memory is shared with other programs."""
        model, pages = self.model, self.settings.seats * pages_to_finish(longest)
        if model.ranks.device.type == "cuda" or self.settings.cache_gb:
            return pages
        width = sizes.padded_length(longest)
        page = sizes.page_bytes(
            model.architecture, model.ranks.tp, width, model.dtype.itemsize, self.settings.fp8
        )
        return min(pages, int(CPU_CACHE_TO_SERVE // (page or 1)))

    def longest_that_fits(self, tokens: int) -> int:
        """`tokens`, or the largest power of two below that the cache has room for. Every rank must call."""
        while True:
            try:
                self._what_fits(
                    tokens - 1, 0, 1, sizes.padded_length(tokens), sizes.rows_a_step(self.settings.seats)
                )
                return tokens
            except Refusal:
                if (tokens := sizes.padded_length(tokens) // 2) < sizes.SHORTEST_TABLE:
                    raise

    @property
    def busy(self) -> bool:
        """Ranks that share experts must all ask, and step for as long as any of them has work."""
        return bool(self.model.replica.largest_in_step(self._unfinished)[0])

    @torch.inference_mode()
    def step(self) -> Finished:
        assert self.runner and self.scheduler, "the engine is not open"
        batch = self.scheduler.schedule()
        if self.model.expert_cache:
            small = max(self.runner.rows_in_a_graph, sizes.rows_a_step(self.settings.seats))
            self.model.expert_cache.before_step(is_large=batch.rows > small)
        for watch in self.watchers:
            watch(batch)
        started: tuple[Batch, Sampled] | None = batch, self.runner.run(batch)
        if self.looks_ahead:
            started, self._unseen = self._unseen, started
        return self._collect(*started) if started else []

    def _collect(self, batch: Batch, wait: Sampled) -> Finished:
        assert self.runner and self.scheduler
        finished = []
        for (progress, *_), token, logprob in zip(batch.decodes, *wait(), strict=True):
            if progress.done:  # It stopped while this step was on its way.
                continue
            request, tokens = progress.request, progress.rollout.tokens
            tokens.append(int(token))
            progress.tokens.append(int(token))
            progress.rollout.logprobs.append(logprob)
            if (
                len(tokens) == request.sampling.max_tokens
                or request.sampling.has_stopped(tokens)
                or (request.is_over and request.is_over(tokens))
            ):
                if routes := self.runner.routes:
                    slots = progress.holding.slots[request.known : len(progress.tokens) - 1]
                    progress.rollout.routes = routes.of(slots)
                self.scheduler.finish(progress)
                finished.append((request, progress.rollout))
        self._unfinished -= len(finished)
        return finished

    def _window(self, width: int, rows: int) -> Window:
        return Window.of(
            self.model.architecture,
            self.model.ranks.tp,
            width,
            self.model.dtype.itemsize,
            rows,
            self.settings.fp8,
        )

    def _most_rows(self, longest: int, width: int) -> int:
        """Of a step. More make prefill quicker, and take only memory that one sample can do without."""
        model, rows = self.model, sizes.rows_a_step(self.settings.seats)
        if not model.kernels.needs.has_triton:
            return rows
        window, needed, free = (
            self._window(width, rows),
            pages_to_finish(longest),
            self._free_bytes(width, rows),
        )
        room = self.settings.cache_gb * 1e9 if self.settings.cache_gb else free
        least = needed * self._page_bytes(width, window) + window.fewest(needed) * window.page_bytes
        least += FEWEST_STATES * sizes.state_bytes(model.architecture, model.ranks.tp)
        share = model.stage.share_of_cache(model.ranks.tp, width)

        def cost(count: int) -> float:
            return self._working_bytes(width, count) / share + (pages_for(count) + 1) * window.page_bytes

        budget = cost(rows) + min(SHARE_FOR_PREFILL * min(room, free), room - least - window.page_bytes)
        most = TOKENS_A_WAVE if model.expert_cache else sizes.MOST_ROWS
        while (more := sizes.padded_rows(rows + 1)) <= most and cost(more) <= budget:
            rows = more
        return model.replica.least_of_all(rows)

    def _rows_in_a_graph(self, width: int) -> int:
        model = self.model
        return sizes.rows_in_a_graph(
            model.architecture, self.settings.seats, width, model.dtype.itemsize, model.replica.gathered
        )

    def _page_bytes(self, width: int, window: Window) -> int:
        """In the layers that have no window."""
        model = self.model
        return (
            sizes.page_bytes(
                model.architecture, model.ranks.tp, width, model.dtype.itemsize, self.settings.fp8
            )
            - window.page_bytes
        )

    def _what_fits(
        self, longest: int, wanted: int, sequences: int, width: int, rows: int
    ) -> tuple[int, int, int]:
        """How many pages, how many recurrent states, and how many pages for sliding windows."""
        model, needed, window = self.model, pages_to_finish(longest), self._window(width, rows)
        page = self._page_bytes(width, window) or 1
        room = self.settings.cache_gb * 1e9 if self.settings.cache_gb else self._free_bytes(width, rows)
        wanted, states = max(wanted, needed), 0
        if state := sizes.state_bytes(model.architecture, model.ranks.tp):
            states = sizes.states_to_sample(sequences, self.settings.seats)
            states = sizes.states_that_fit(room, states, state, wanted * page, needed * page)
            states = model.replica.least_of_all(states)
        if twins := window.wanted(wanted, sequences, self.settings.seats):
            twins = window.that_fit(room - states * state, twins, wanted, needed, page)
            twins = model.replica.least_of_all(twins)
        beside = states * state + twins * window.page_bytes
        if (pages := model.replica.least_of_all(min(wanted, int((room - beside) // page)))) < needed:
            if pages < twins:  # A shorter sample would need fewer of both.
                pages = max(int((room - states * state) // (page + window.page_bytes)), 0)
            source, remedy = (
                "the free memory, less what a step of that length works in,",
                "shorten the prompt",
            )
            if self.settings.cache_gb:
                source, remedy = "engine.cache_gb", "raise engine.cache_gb"
            raise Refusal(
                f"a sample of up to {longest + 1:,} tokens, prompt included, needs a cache of "
                f"{(needed * page + beside) / 1e9:.3g} GB, and {source} is "
                f"{self.settings.cache_gb or room / 1e9:.3g} GB, "
                f"enough for {max(pages - 1, 0) * PAGE:,} tokens; {remedy}, or lower max_tokens"
            )
        return pages, states, twins

    def _working_bytes(self, width: int, rows: int) -> int:
        """Twice: the graphs keep theirs, and a step that is larger or of a new size runs outside them."""
        model, batch_slots = self.model, self.settings.seats
        return sum(
            sizes.working_bytes(
                model.architecture, count * model.replica.gathered, batch_slots, width, model.dtype.itemsize
            )
            for count in (
                rows,
                sizes.rows_of_all_graphs(min(rows, self._rows_in_a_graph(width)), batch_slots),
            )
        )

    def _free_bytes(self, width: int, rows: int) -> float:
        model, device, batch_slots = self.model, self.model.ranks.device, self.settings.seats
        free = free_bytes(device)
        if device.type == "cuda":  # What the trainer has freed is still with torch's allocator.
            free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        else:
            free //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        working = self._working_bytes(width, rows)
        tables = 4 * batch_slots * width * (1 + bool(self._window(width, rows).stores))
        room = SHARE_OF_FREE_MEMORY[device.type] * max(free - working - tables, 0)
        return room / model.stage.share_of_cache(model.ranks.tp, width)  # The sizes are of all stages.
