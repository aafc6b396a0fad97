"""Which slot holds a sequence's recurrent state, and which states can be gone on from. No tensor is here.

Pages serve any prefix, but a state serves only the one that it ends. So a sequence leaves one behind where
others are likely to go on: at the end of its prompt, and where it finishes or is preempted. A state that was
left is never written again. Whoever goes on from it reads it in one step, and writes to a slot of their own.
"""

from dataclasses import dataclass

FEWEST_STATES = 3
"""For a sequence alone: the one that it goes on from, the one at its prompt's end, and one to decode in."""
NO_STATE = -1


@dataclass(eq=False)
class State:
    slot: int
    holders: int = 1
    digest: bytes | None = None
    """Of its tokens, once it can be found."""
    written: int = -1
    """The last step that wrote it."""
    is_spent: bool = False
    """Whether a sequence has gone on from it."""


class States:
    """A state that nobody holds stays to be found until its slot is needed. Spent ones go first."""

    def __init__(self, count: int) -> None:
        self.count, self.step = count, 0
        self.read: list[State] = []
        """Those that this step goes on from. Until it is over, no other sequence may write there."""
        self._free = list(reversed(range(count)))
        self._idle: dict[bool, dict[State, None]] = {True: {}, False: {}}
        """By `is_spent`, with the longest idle first."""
        self._named: dict[bytes, State] = {}

    @property
    def cheap(self) -> int:
        """The slots that can be taken without losing a state that a later turn may come for."""
        return len(self._free) + len(self._idle[True])

    @property
    def available(self) -> int:
        return self.cheap + len(self._idle[False])

    def next_step(self) -> None:
        self.step += 1
        while self.read:
            self.release(self.read.pop())

    def find(self, digest: bytes) -> State | None:
        return self._named.get(digest)

    def take(self) -> State:
        if self._free:
            return State(self._free.pop())
        oldest = next(iter(self._idle[True] or self._idle[False]))
        assert oldest.digest is not None
        del self._idle[oldest.is_spent][oldest], self._named[oldest.digest]
        return State(oldest.slot)

    def hold(self, state: State) -> None:
        state.holders += 1
        self._idle[state.is_spent].pop(state, None)

    def release(self, state: State) -> None:
        state.holders -= 1
        if not state.holders and state.digest:
            self._idle[state.is_spent][state] = None
        elif not state.holders:
            self._free.append(state.slot)

    def name(self, state: State, digest: bytes) -> None:
        """If another state has the same tokens already, this one stays private."""
        if self._named.setdefault(digest, state) is state:
            state.digest = digest


class Track:
    """One sequence's state, and the slots that it will move on to."""

    def __init__(self, states: States, found: State | None, slots: int) -> None:
        self._pool, self._current, self._is_own = states, found, False
        if found:
            states.hold(found)
        self._ahead = [states.take() for _ in range(slots)]

    @property
    def is_ready(self) -> bool:
        """False if this step writes the state that it would start from."""
        return self._current is None or self._current.written < self._pool.step

    def run(self) -> tuple[int, int]:
        """The slots that its rows of this step start from and end in."""
        source = target = self._current
        if target is None or not self._is_own:
            if source:
                source.is_spent = True
                self._pool.read.append(source)
            target, self._is_own = self._ahead.pop(), True
        self._current, target.written = target, self._pool.step
        return source.slot if source else NO_STATE, target.slot

    def seal(self, digest: bytes) -> None:
        """Lets others find the state as it is after this step."""
        if self._current and self._is_own:
            self._pool.name(self._current, digest)
        self._is_own = False

    def release(self, digest: bytes) -> None:
        self.seal(digest)
        for state in filter(None, (self._current, *self._ahead)):
            self._pool.release(state)
