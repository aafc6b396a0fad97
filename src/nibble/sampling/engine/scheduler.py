"""Who runs next. No tensor is here.

A step is a list of rows, each one token of one sequence. A row that reads a prompt only fills the cache. The
row of a sequence's newest token also draws the next. So one step serves prompts and answers alike.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nibble.sampling import Rollout, Sampling
from nibble.sampling.engine.pages import Holding, Pages, pages_for, pages_to_finish


@dataclass(frozen=True, eq=False)
class Request:
    tokens: Sequence[int]
    sampling: Sampling
    seed: int | np.ndarray
    """Or in its place the luck that a seed would give: a number from 0 to 1 for each token."""
    is_over: Callable[[Sequence[int]], bool] | None = None

    @property
    def length(self) -> int:
        """The most slots that it fills. Its last token is never computed."""
        return len(self.tokens) + self.sampling.max_tokens - 1


class Progress:
    """A request on its way: waiting, running, or preempted and waiting again."""

    holding: Holding

    def __init__(self, request: Request, version: int) -> None:
        self.request, self.tokens, self.rollout = request, list(request.tokens), Rollout(version=version)
        # Drawn beforehand, so that its luck does not depend on its neighbours or on being preempted.
        seed, count = request.seed, request.sampling.max_tokens
        self.luck = seed if isinstance(seed, np.ndarray) else np.random.default_rng(seed).random(count)
        self.seat = 0
        """From 1 while it runs."""
        self.row = 0
        """Where in its last step it drew."""
        self.done = False


class Draw(NamedTuple):
    progress: Progress
    seat: int
    position: int
    slot: int
    token: int
    """Or, if the host has not seen it yet, -1 minus the row that drew it in the step before."""


class Fill(NamedTuple):
    seat: int
    start: int
    tokens: list[int]
    slots: list[int]


@dataclass
class Batch:
    draws: list[Draw] = field(default_factory=list)
    fills: list[Fill] = field(default_factory=list)
    found: list[tuple[int, list[int]]] = field(default_factory=list)
    """The seats that were just taken, each with the slots of the prefix that was there already."""
    rows: int = 0


class Scheduler:
    """First come, first served. When pages run out, the youngest gives its own up and waits."""

    def __init__(self, pages: Pages, seats: int, rows: int) -> None:
        assert rows >= seats
        self.pages, self.most_rows = pages, rows
        self.waiting: deque[Progress] = deque()
        self.running: list[Progress] = []
        self.preemptions = 0
        self._seats = list(range(seats, 0, -1))

    def schedule(self) -> Batch:
        """At most one step's tokens may be unseen, that of the batch before."""
        for progress in [p for p in self.running if len(p.holding.slots) == p.request.length]:
            self._unseat(progress)  # Its last token is on its way.
        batch, preemptions = Batch(), self.preemptions
        for progress in self.running:  # Preempting shortens the list from its end.
            self._advance(progress, batch)
        while self.preemptions == preemptions and batch.rows < self.most_rows and self._admit(batch):
            self._advance(self.running[-1], batch)
        return batch

    def finish(self, progress: Progress) -> None:
        progress.done = True
        if progress.seat:
            self._unseat(progress)
        elif len(progress.rollout.tokens) < progress.request.sampling.max_tokens:
            self.waiting.remove(progress)  # It was preempted with its last token on the way.

    def _admit(self, batch: Batch) -> bool:
        if not (self.waiting and self._seats):
            return False
        progress = self.waiting[0]
        shared = self.pages.find(progress.tokens[:-1])
        known = sum(page.length for page in shared)
        if len(shared) + pages_to_finish(progress.request.length - known) > self.pages.count:
            shared, known = [], 0  # So many of them are part empty that it could not finish.
        needed = sum(not page.holders for page in shared) + pages_for(len(progress.tokens) - 1 - known) + 1
        if needed + len(self.running) > self.pages.available:  # Each of the others may need a page soon.
            return False
        progress.seat, progress.holding = self._seats.pop(), Holding(self.pages, shared)
        self.running.append(self.waiting.popleft())
        if shared:
            batch.found.append((progress.seat, progress.holding.slots.copy()))
        return True

    def _advance(self, progress: Progress, batch: Batch) -> None:
        holding, tokens = progress.holding, progress.tokens
        start, newest = len(holding.slots), len(tokens) - 1
        if start < newest:
            count = min(newest - start, self.most_rows - batch.rows)
            if not self._grow(progress, count, batch):
                return
            batch.fills.append(
                Fill(progress.seat, start, tokens[start : start + count], holding.slots[start:])
            )
            if (start := start + count) == newest:
                # The rest of its group can share it at once: a layer writes all rows before any attends.
                holding.seal(tokens)
            if batch.rows == self.most_rows:
                return
        if self._grow(progress, 1, batch):
            token = tokens[start] if start == newest else -1 - progress.row
            progress.row = len(batch.draws)
            batch.draws.append(Draw(progress, progress.seat, start, holding.slots[start], token))

    def _grow(self, progress: Progress, rows: int, batch: Batch) -> bool:
        """False if it had to be preempted itself."""
        needed = progress.holding.pages_to_grow(rows)
        while needed and needed > self.pages.available:
            self._unseat(youngest := self.running[-1])
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is progress:
                return False
        progress.holding.grow(rows)
        batch.rows += rows
        return True

    def _unseat(self, progress: Progress) -> None:
        self.running.remove(progress)
        progress.holding.release(progress.tokens)
        self._seats.append(progress.seat)
        progress.seat = 0
