"""Who runs next. No tensor is here.

A step is a list of rows, each one token of one sequence. A row of prefill only writes to the cache. The row
of a sequence's newest token decodes: it also samples the next. So one step serves prompts and answers alike.

With a recurrent state, a sequence either prefills or decodes in a step, so no row waits for another's state.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from nibble.sampling import Rollout, Sampling
from nibble.sampling.engine.pages import Holding, Page, Pages, pages_for
from nibble.sampling.engine.states import State, States, Track
from nibble.sampling.engine.windows import WindowHolding


@dataclass(frozen=True, eq=False)
class Request:
    tokens: Sequence[int]
    sampling: Sampling
    seed: int | np.ndarray
    """Or in its place the random state that a seed would give: a number from 0 to 1 for each token."""
    is_over: Callable[[Sequence[int]], bool] | None = None
    known: int = 0
    """As a `Question`'s."""
    earlier: Sequence[Page] = ()
    """Those of its episode's last turn. Finding them again would take longer than a step."""

    @property
    def length(self) -> int:
        """The most slots that it fills. Its last token is never computed."""
        return len(self.tokens) + self.sampling.max_tokens - 1


class Progress:
    """A request on its way: waiting, running, or preempted and waiting again."""

    holding: Holding
    track: Track | None = None

    def __init__(self, request: Request, version: int) -> None:
        self.request, self.tokens, self.rollout = request, list(request.tokens), Rollout(version=version)
        # Fixed beforehand, so that it does not depend on its neighbours or on being preempted.
        seed, count = request.seed, request.sampling.max_tokens
        self.random_state = (
            seed if isinstance(seed, np.ndarray) else np.random.default_rng(seed).random(count)
        )
        self.batch_slot = 0
        """From 1 while it runs."""
        self.row = 0
        """Where in its last step it decoded."""
        self.done = False
        self.unread = len(request.tokens) - request.known if request.known else None
        """About how many of its tokens the cache lacks, once that is known."""


class Decode(NamedTuple):
    progress: Progress
    batch_slot: int
    position: int
    slot: int
    token: int
    """Or, if the host has not seen it yet, -1 minus the row that sampled it in the step before."""


class Prefill(NamedTuple):
    batch_slot: int
    start: int
    tokens: list[int]
    slots: list[int]


@dataclass
class Batch:
    decodes: list[Decode] = field(default_factory=list)
    prefills: list[Prefill] = field(default_factory=list)
    found: list[tuple[int, list[int]]] = field(default_factory=list)
    """The batch slots that were just taken, each with the slots of the prefix that was there already."""
    states: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By batch slot, the slots of the recurrent states that its rows start from and end in."""
    tokens: dict[int, list[int]] = field(default_factory=dict)
    """By batch slot, those of its sequence that the host has seen."""
    window_slots: dict[int, list[int]] = field(default_factory=dict)
    """By batch slot, the slots of its rows in the stores that hold only a window."""
    found_windows: list[tuple[int, int, list[int]]] = field(default_factory=list)
    """As `found`, for those stores, with the position of the first slot."""
    rows: int = 0


class Scheduler:
    """First come, first served. When pages run out, the youngest gives its own up and waits."""

    def __init__(
        self, pages: Pages, batch_slots: int, rows: int, states: States | None = None, quick_rows: int = 0
    ) -> None:
        """A step of more than `quick_rows` has a cost of its own, which only twice as many repay."""
        assert rows >= batch_slots
        self.pages, self.states, self.most_rows = pages, states, rows
        self._quick_rows, self._rows = min(quick_rows or rows, rows), rows
        self.waiting: deque[Progress] = deque()
        self.running: list[Progress] = []
        self.preemptions = 0
        self._batch_slots = list(range(batch_slots, 0, -1))

    def schedule(self) -> Batch:
        """At most one step's tokens may be unseen, that of the batch before."""
        if self.states:
            self.states.next_step()
        for progress in [p for p in self.running if len(p.holding.slots) == p.request.length]:
            self._evict(progress)  # Its last token is on its way.
        for progress in self.running:
            if isinstance(progress.holding, WindowHolding):
                progress.holding.pass_on()
        batch, preemptions = Batch(), self.preemptions
        is_large = self._quick_rows < self.most_rows and self._has_to_prefill(2 * self._quick_rows)
        self._rows = self.most_rows if is_large else self._quick_rows
        for progress in self.running:  # Preempting shortens the list from its end.
            self._advance(progress, batch)
        while self.preemptions == preemptions and batch.rows < self._rows and self._admit(batch):
            self._advance(self.running[-1], batch)
        return batch

    def finish(self, progress: Progress) -> None:
        progress.done = True
        if progress.batch_slot:
            self._evict(progress)
        elif len(progress.rollout.tokens) < progress.request.sampling.max_tokens:
            self.waiting.remove(progress)  # It was preempted with its last token on the way.

    def cancel(self, progress: Progress) -> None:
        progress.done = True
        if progress.batch_slot:
            self._evict(progress)
        elif progress in self.waiting:  # Or its last token is on its way.
            self.waiting.remove(progress)

    def _has_to_prefill(self, tokens: int) -> bool:
        """Whether about so many are due, of those who run or for whom there is a batch slot."""
        if self.running:  # Only the youngest can have a prompt left.
            tokens -= len(self.running[-1].tokens) - len(self.running[-1].holding.slots)
        before: list[int] = []
        for progress in islice(self.waiting, len(self._batch_slots)):
            if tokens > 0 and progress.tokens != before:  # A group's prompt is computed once.
                if progress.unread is None:
                    progress.unread = len(progress.tokens) - sum(
                        page.length for page in self._find(progress.tokens)
                    )
                tokens -= progress.unread
            before = progress.tokens
        return tokens <= 0

    def _admit(self, batch: Batch) -> bool:
        if not (self.waiting and self._batch_slots):
            return False
        progress = self.waiting[0]
        shared = self._find(progress.tokens[:-1], progress.request.earlier)
        known = sum(page.length for page in shared)
        if shared and not self.pages.could_finish(shared, progress.request.length - known):
            shared, known = [], 0  # So many of them are part empty that it could not finish.
        needed = pages_for(len(progress.tokens) - 1 - known) + 1
        if not self.pages.admits(shared, needed, len(self.running)):  # Each of them may need a page soon.
            return False
        if self.states and not self._give_track(progress, self.states, shared, batch):
            return False
        progress.batch_slot, progress.holding = self._batch_slots.pop(), self.pages.holding(shared)
        self.running.append(self.waiting.popleft())
        if shared:
            batch.found.append((progress.batch_slot, progress.holding.slots.copy()))
        if shared and isinstance(progress.holding, WindowHolding):
            slots = progress.holding.window_slots.copy()
            batch.found_windows.append((progress.batch_slot, known - len(slots), slots))
        return True

    def _find(self, tokens: Sequence[int], earlier: Sequence[Page] = ()) -> list[Page]:
        """A recurrent model can go on only from a page at whose end a state was left."""
        shared = self.pages.find(tokens, earlier)
        while shared and ((self.states and not self._state_after(shared)) or not self.pages.serves(shared)):
            shared.pop()
        return shared

    def _state_after(self, shared: list[Page]) -> State | None:
        return self.states.find(name[1]) if self.states and shared and (name := shared[-1].name) else None

    def _give_track(self, progress: Progress, states: States, shared: list[Page], batch: Batch) -> bool:
        found = self._state_after(shared)
        prefills = sum(page.length for page in shared) < len(progress.tokens) - 1
        is_idle = found is not None and not found.holders
        if 1 + prefills + is_idle > states.available:
            return False
        if prefills and found and found.written == states.step:
            return False  # It could not start, and only the youngest may have a prompt left to read.
        if prefills and states.cheap < 2 and (batch.prefills or states.read):
            return (
                False  # Spent states are about to be let go. The others may be waiting for their next turn.
            )
        progress.track = Track(states, found, 1 + prefills)
        return True

    def _advance(self, progress: Progress, batch: Batch) -> None:
        holding, track, tokens = progress.holding, progress.track, progress.tokens
        if track and not track.is_ready:
            return
        start, newest = len(holding.slots), len(tokens) - 1
        if start < newest:
            count = min(newest - start, self._rows - batch.rows)
            if not self._grow(progress, count, batch):
                return
            batch.prefills.append(
                Prefill(progress.batch_slot, start, tokens[start : start + count], holding.slots[start:])
            )
            if (start := start + count) == newest:
                # The rest of its group can share it at once: a layer writes all rows before any attends.
                digest = holding.seal(tokens)
                if track:
                    track.seal(digest)
            if track or batch.rows == self._rows:
                return
        if self._grow(progress, 1, batch):
            token = tokens[start] if start == newest else -1 - progress.row
            progress.row = len(batch.decodes)
            batch.decodes.append(Decode(progress, progress.batch_slot, start, holding.slots[start], token))

    def _grow(self, progress: Progress, rows: int, batch: Batch) -> bool:
        """False if it had to be preempted itself."""
        needed = progress.holding.pages_to_grow(rows)
        while needed and needed > self.pages.room:
            self._evict(youngest := self.running[-1])
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            if youngest is progress:
                return False
        progress.holding.grow(rows)
        batch.rows += rows
        batch.tokens[progress.batch_slot] = progress.tokens
        if rows and isinstance(progress.holding, WindowHolding):
            batch.window_slots.setdefault(progress.batch_slot, []).extend(
                progress.holding.window_slots[-rows:]
            )
        if progress.track:
            batch.states[progress.batch_slot] = progress.track.run()
        return True

    def _evict(self, progress: Progress) -> None:
        self.running.remove(progress)
        digest = progress.holding.release(progress.tokens)
        if progress.track:
            progress.track.release(digest)
        self._batch_slots.append(progress.batch_slot)
        progress.batch_slot = 0
