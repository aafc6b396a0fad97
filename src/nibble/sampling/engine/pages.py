"""Which pages of the cache a sequence holds, and which prefixes can be shared. No tensor is here.

A page has PAGE slots, and a slot holds one token. A sealed page is never written again, even if it is not
full, so sharing needs no copy: whoever goes on from it starts a page of their own.
"""

import hashlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

PAGE = 16

Name = tuple[int, bytes]
"""The position of a page's first token, and a digest of all tokens up to its last."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def pages_to_finish(tokens: int) -> int:
    """What a sequence needs if it is alone. One page may stay part empty, where its prompt was sealed."""
    return pages_for(tokens) + 1


def slots_in(pages: int) -> int:
    """With slot 0, which is in no page. Rows that pad a step write there."""
    return 1 + pages * PAGE


@dataclass(eq=False)
class Page:
    first_slot: int
    length: int = 0
    holders: int = 0
    name: Name | None = None
    reservations: int = 0
    """Of episodes that will go on from it."""


class Pages:
    """A sealed page that nobody holds stays to be found, until its room is needed. Reserved ones go last."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._unused = 0
        """The number of the first page that was never taken."""
        self._free: list[int] = []
        self._idle: dict[bool, dict[Page, None]] = {False: {}, True: {}}
        """By whether they are reserved, with the longest idle first."""
        self._named: dict[Name, Page] = {}

    @property
    def available(self) -> int:
        return self.count - self._unused + len(self._free) + len(self._idle[False]) + len(self._idle[True])

    @property
    def room(self) -> int:
        """How many can be taken now."""
        return self.available

    def serves(self, shared: Sequence[Page]) -> bool:
        """Whether a sequence can go on from these."""
        return True

    def could_finish(self, shared: Sequence[Page], tokens: int) -> bool:
        """Whether one that is alone could go on from these by so many tokens."""
        return len(shared) + pages_to_finish(tokens) <= self.count

    def admits(self, shared: Sequence[Page], pages: int, others: int) -> bool:
        """Whether there is room to hold these and take `pages` more, and for a page to each of `others`."""
        return sum(not page.holders for page in shared) + pages + others <= self.available

    def holding(self, shared: Sequence[Page]) -> "Holding":
        return Holding(self, shared)

    def find(self, tokens: Sequence[int], earlier: Sequence[Page] = ()) -> list[Page]:
        """Sealed pages that spell a prefix of `tokens`. It goes on from `earlier` ones that still do."""
        found, start = list(earlier), sum(page.length for page in earlier)
        digest = hashlib.blake2b(array("q", tokens[:start]))
        if found and not (all(page.name for page in found) and digest.digest() in (found[-1].name or ())):
            return self.find(tokens)
        while True:
            for stop in range(min(start + PAGE, len(tokens)), start, -1):
                (longer := digest.copy()).update(array("q", tokens[start:stop]))
                if page := self._named.get((start, longer.digest())):
                    found.append(page)
                    start, digest = stop, longer
                    break
            else:
                return found

    def take(self) -> Page:
        if self._free:
            return Page(self._free.pop(), holders=1)
        if self._unused < self.count:
            self._unused += 1
            return Page(slots_in(self._unused - 1), holders=1)
        oldest = next(iter(self._idle[False] or self._idle[True]))
        assert oldest.name is not None
        del self._idle[oldest.reservations > 0][oldest], self._named[oldest.name]
        oldest.name = None
        self._forget(oldest)
        return Page(oldest.first_slot, holders=1)

    def hold(self, page: Page) -> None:
        page.holders += 1
        self._idle[page.reservations > 0].pop(page, None)

    def release(self, page: Page) -> None:
        page.holders -= 1
        if not page.holders and page.name:
            self._idle[page.reservations > 0][page] = None
        elif not page.holders:
            self._free.append(page.first_slot)
            self._forget(page)

    def reserve(self, pages: Sequence[Page], change: int) -> None:
        """With 1, for an episode that waits for its environment. -1 takes that back."""
        for page in reversed(pages):  # So a prefix outlasts what follows it.
            idle, page.reservations = self._idle[page.reservations > 0], page.reservations + change
            if page in idle:
                del idle[page]
                self._idle[page.reservations > 0][page] = None

    def name(self, page: Page, name: Name) -> None:
        """If another page has the same tokens already, this one stays private."""
        if self._named.setdefault(name, page) is page:
            page.name = name

    def _forget(self, page: Page) -> None:
        """Nobody will find it again."""


class Reservations:
    """The pages of episodes that go on. Those of ended ones give way first, however recent they are."""

    def __init__(self, pages: Pages) -> None:
        self._pool, self._reserved = pages, dict[int, list[Page]]()

    def of(self, episode: int) -> list[Page]:
        return self._reserved.get(episode, [])

    def keep(self, episode: int, tokens: Sequence[int]) -> None:
        """In place of what it kept before."""
        earlier = self.of(episode)
        self._reserved[episode] = found = self._pool.find(tokens, earlier)
        self._pool.reserve(earlier, -1)
        self._pool.reserve(found, 1)


class Holding:
    """One sequence's pages."""

    def __init__(self, pages: Pages, shared: Sequence[Page]) -> None:
        self._pool, self._pages, self._sealed = pages, list(shared), len(shared)
        self._room = 0
        """In the last page."""
        self.slots: list[int] = []
        """Of each position that is computed, or is being computed."""
        for page in shared:
            pages.hold(page)
            self.slots += range(page.first_slot, page.first_slot + page.length)

    def pages_to_grow(self, tokens: int) -> int:
        return pages_for(tokens - self._room) if tokens > self._room else 0

    def grow(self, tokens: int) -> None:
        while tokens > 0:
            if not self._room:
                self._pages.append(self._pool.take())
                self._room = PAGE
            page, count = self._pages[-1], min(tokens, self._room)
            self.slots += range(end := page.first_slot + page.length, end + count)
            page.length += count
            self._room, tokens = self._room - count, tokens - count

    def seal(self, tokens: Sequence[int]) -> bytes:
        """Lets others find what is held, and returns its digest. `tokens` begin with those of the slots."""
        start = sum(page.length for page in self._pages[: self._sealed])
        digest = hashlib.blake2b(array("q", tokens[:start]))
        for page in self._pages[self._sealed :]:
            digest.update(array("q", tokens[start : start + page.length]))
            self._pool.name(page, (start, digest.digest()))
            start += page.length
        self._sealed, self._room = len(self._pages), 0
        return digest.digest()

    def release(self, tokens: Sequence[int]) -> bytes:
        digest = self.seal(tokens)
        for page in reversed(self._pages):  # So a prefix outlasts what follows it.
            self._pool.release(page)
        return digest
