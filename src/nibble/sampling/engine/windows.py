"""The cache of the layers that see only a sliding window. No tensor is here.

Those layers' stores have a pool of pages to themselves. Each page of a sequence starts with a twin in that
pool, which the sequence lets go once its window has passed. The twin then stays to be found until its room is
needed. A prefix can be shared only if the twins of its last window are all still there.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nibble.model.architecture import Architecture
from nibble.sampling.engine.pages import (
    PAGE,
    Holding,
    Name,
    Page,
    Pages,
    pages_for,
    pages_to_finish,
    slots_in,
)

SPARE_PAGES = 2
"""Beyond what a sequence needs alone, so that it can go on from a prefix whose pages are not all full."""


@dataclass(frozen=True)
class Window:
    """The sizes of that pool, which the engine and the planner both go by. With no `stores`, it is empty."""

    stores: frozenset[tuple[int, str]] = frozenset()
    tokens: int = 0
    """The widest of their windows."""
    page_bytes: int = 0
    rows: int = 0
    """The most of a step."""

    @staticmethod
    def of(
        architecture: Architecture, tp: int, longest: int, value_bytes: int, rows: int, fp8: bool = False
    ) -> "Window":
        parts, layouts = architecture.each_part(), architecture.cache(tp, longest, fp8)
        windows = {(n, name): size for n, _, part in parts for name, size in part.windows() if size < longest}
        windows = {key: size for key, size in windows.items() if key in layouts}
        page = PAGE * sum(layouts[key].token_bytes(value_bytes) for key in windows)
        return Window(frozenset(windows), max(windows.values(), default=0), page, rows)

    @property
    def most_held(self) -> int:
        """By one sequence, while it reads a prompt. The window may begin within a page."""
        return pages_to_finish(self.tokens + self.rows) + 1

    def fewest(self, pages: int) -> int:
        """For one sequence, which has so many `pages` in the other layers."""
        return min(pages, self.most_held + SPARE_PAGES) if self.stores else 0

    def wanted(self, pages: int, sequences: int, batch_slots: int) -> int:
        """So that nobody waits. Some are for sequences that have no batch slot between two turns."""
        each = pages_to_finish(self.tokens) + 1 + SPARE_PAGES
        held = min(sequences, batch_slots + batch_slots // 4) * each + pages_for(self.rows)
        return min(pages, held) if self.stores else 0

    def that_fit(self, room: float, wanted: int, pages: int, fewest_pages: int, page_bytes: int) -> int:
        """`page_bytes` are of the other layers. If `room` is short, windows may take half in any case."""
        if not self.stores:
            return 0
        share = min(room / (pages * page_bytes + wanted * self.page_bytes), 1)
        most = min(
            wanted,
            max(share * wanted, room / 2 / self.page_bytes),
            room / (page_bytes + self.page_bytes),
            (room - fewest_pages * page_bytes) / self.page_bytes,
        )
        return max(int(most), self.fewest(fewest_pages))


@dataclass(eq=False)
class Twin:
    first_slot: int
    holders: int = 1


class WindowPages(Pages):
    """Of the idle twins, those that a window has passed go before those at which a sequence ended."""

    def __init__(self, count: int, twins: int, window: Window) -> None:
        super().__init__(count)
        self.window, self.twin_count, self.twins = window, twins, dict[Page, Twin]()
        self._free_twins = [slots_in(number) for number in reversed(range(twins))]
        self._idle_twins: dict[bool, dict[Page, None]] = {True: {}, False: {}}
        """By whether they were passed, with the longest idle first."""

    @property
    def available_twins(self) -> int:
        return len(self._free_twins) + len(self._idle_twins[True]) + len(self._idle_twins[False])

    @property
    def room(self) -> int:
        return min(self.available, self.available_twins)

    def in_window(self, pages: Sequence[Page]) -> Iterator[Page]:
        """Those that the token after them sees, from the last."""
        seen = 1
        for page in reversed(pages):
            if seen >= self.window.tokens:
                return
            seen += page.length
            yield page

    def serves(self, shared: Sequence[Page]) -> bool:
        return all(page in self.twins for page in self.in_window(shared))

    def could_finish(self, shared: Sequence[Page], tokens: int) -> bool:
        fits = self._twins_for(shared, pages_to_finish(tokens)) <= self.twin_count
        return fits and super().could_finish(shared, tokens)

    def admits(self, shared: Sequence[Page], pages: int, others: int) -> bool:
        held = sum(self.twins[page].holders > 0 for page in self.in_window(shared))
        fits = self._twins_for(shared, pages) - held + others <= self.available_twins
        return fits and super().admits(shared, pages, others)

    def _twins_for(self, shared: Sequence[Page], pages: int) -> int:
        """The most that a sequence holds at once, if it goes on from `shared` by so many pages."""
        seen = list(self.in_window(shared))
        return min(len(seen) + pages, self.window.most_held + sum(page.length < PAGE for page in seen))

    def holding(self, shared: Sequence[Page]) -> Holding:
        return WindowHolding(self, shared)

    def take(self) -> Page:
        page = super().take()
        if not self._free_twins:
            self._forget(next(iter(self._idle_twins[True] or self._idle_twins[False])))
        self.twins[page] = Twin(self._free_twins.pop())
        return page

    def hold_twin(self, page: Page) -> None:
        self.twins[page].holders += 1
        for idle in self._idle_twins.values():
            idle.pop(page, None)

    def release_twin(self, page: Page, is_passed: bool) -> None:
        twin = self.twins[page]
        twin.holders -= 1
        if not twin.holders:
            self._idle_twins[is_passed][page] = None

    def name(self, page: Page, name: Name) -> None:
        """A page that has lost its twin gives way, or each of a group would compute their prompt again."""
        if (old := self._named.get(name)) and old not in self.twins and page in self.twins:
            self.hold(old)
            old.name = None
            del self._named[name]
            self.release(old)
        super().name(page, name)

    def _forget(self, page: Page) -> None:
        if twin := self.twins.pop(page, None):
            self._free_twins.append(twin.first_slot)
            for idle in self._idle_twins.values():
                idle.pop(page, None)


class WindowHolding(Holding):
    _pool: WindowPages

    def __init__(self, pages: WindowPages, shared: Sequence[Page]) -> None:
        super().__init__(pages, shared)
        seen = list(pages.in_window(shared))[::-1]
        self._passed = len(shared) - len(seen)
        self.window_slots = [pages.twins[page].first_slot + n for page in seen for n in range(page.length)]
        """Of its last positions, from those of the first twin that it holds."""
        for page in seen:
            pages.hold_twin(page)

    def grow(self, tokens: int) -> None:
        super().grow(tokens)
        added: list[int] = []
        for page in reversed(self._pages):
            if len(added) == tokens:
                break
            end = self._pool.twins[page].first_slot + page.length
            added[:0] = range(end - min(page.length, tokens - len(added)), end)
        self.window_slots += added

    def pass_on(self) -> None:
        """Lets go of the twins that its next token does not see. It still writes to its last page."""
        while self._passed < len(self._pages) - 1:
            page = self._pages[self._passed]
            if len(self.window_slots) - page.length + 1 < self._pool.window.tokens:
                return
            self._pool.release_twin(page, is_passed=True)
            del self.window_slots[: page.length]
            self._passed += 1

    def release(self, tokens: Sequence[int]) -> bytes:
        self.seal(tokens)
        for page in reversed(self._pages[self._passed :]):
            self._pool.release_twin(page, is_passed=False)
        return super().release(tokens)
