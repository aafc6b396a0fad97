"""Rows as tokens within the length limit: all at once, or for a large file each when it is first needed."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nibble.data.lengths import Limit, LongRow
from nibble.data.shelf import Shelf
from nibble.errors import Refusal
from nibble.system.progress import notice, progress
from nibble.train.order import take

SAMPLE_ROWS, SAMPLE_BYTES, LARGEST_BYTES = 2000, 2_000_000, 4_000_000
DENSER = 1.5  # No row is expected to have more tokens to a byte than this many times the densest one seen.
MOST_NAMED = 20
MOST_IN_A_ROW = 1000


class Fitting[Row, Made](ABC):
    def __init__(self, rows: Shelf[Row], places: ArrayLike, limit: Limit, max_tokens: int = 0) -> None:
        """`max_tokens` must fit after each row."""
        self._rows, self._limit, self._max_tokens = rows, limit, max_tokens
        self._room = limit.tokens - max_tokens
        self._made: dict[int, Made | None] = {}
        self._long: dict[int, LongRow] = {}
        self._late: set[int] = set()
        self._longest = 0
        places_N = np.asarray(places, np.int64)
        if rows.is_large and rows.sizes[places_N].sum() > SAMPLE_BYTES + LARGEST_BYTES:
            self._survey(places_N)
        else:
            self._made = dict(zip(places_N.tolist(), self._fit_all(places_N)[0], strict=True))
            limit.settle(list(self._long.values()), len(places_N), max_tokens)
        self.longest = self._longest + max_tokens
        """The most tokens of a sequence that is kept. For a large file it is an estimate from above."""

    @abstractmethod
    def make(self, rows: Iterable[Row]) -> Iterable[tuple[Made | None, int]]:
        """With the tokens of each."""

    @abstractmethod
    def cut(self, made: Made, tokens: int) -> tuple[Made | None, int]: ...

    @abstractmethod
    def name(self, row: Row) -> str: ...

    def kept(self, places: Iterable[int]) -> dict[int, Made]:
        """By place, and without those that are left out."""
        return {int(place): made for place in places if (made := self.at(int(place))) is not None}

    def pick(self, places_N: np.ndarray) -> Sequence[Made]:
        if self._made or not len(places_N):
            return list(self.kept(places_N).values())
        return _Lazy(self, places_N)

    def at(self, place: int) -> Made | None:
        """A fault that shows only hours into a run must not end it, since resuming would meet it again."""
        if self._made:
            return self._made[place]
        try:
            [found] = self.make([self._rows[place]])
            made, cause = self._fit(place, *found), None
            if made is None and (long := self._long.get(place)):
                cause = self._limit.explain(long, self._max_tokens)
        except Refusal as refusal:
            made, cause = None, str(refusal)
        if cause and place not in self._late:
            self._late.add(place)
            if (count := len(self._late)) <= MOST_NAMED or count.bit_count() == 1:
                notice(f"Warning: {cause}. The row is left out, which makes {count:,} so far.")
        return made

    def _fit(self, place: int, made: Made | None, tokens: int) -> Made | None:
        if made is not None and tokens > self._room:
            made, kept = self.cut(made, self._room) if self._limit.cuts else (None, 0)
            self._long[place], tokens = LongRow(self.name(self._rows[place]), tokens, made is None), kept
        self._longest = max(self._longest, tokens)
        return made

    def _fit_all(self, places_N: np.ndarray, keeps: bool = True) -> tuple[list[Made | None], np.ndarray]:
        """With the tokens that each had."""
        places, fitted, lengths = places_N.tolist(), [], []
        with progress("tokenizing", len(places), quiet_if_quick=True) as advance:
            for place, (made, tokens) in zip(places, self.make(self._rows[p] for p in places), strict=True):
                made = self._fit(place, made, tokens)
                fitted.append(made if keeps else None)
                lengths.append(tokens)
                advance()
        return fitted, np.array(lengths)

    def _survey(self, places_N: np.ndarray) -> None:
        """Tokenizes a random sample and the largest rows, and judges the others by their bytes."""
        sizes_N = self._rows.sizes

        def first(places: np.ndarray, budget: int) -> np.ndarray:
            return places[: np.searchsorted(sizes_N[places].cumsum(), budget) + 1]

        sample = first(
            places_N[take(range(len(places_N)), 0, min(SAMPLE_ROWS, len(places_N)), seed=0)], SAMPLE_BYTES
        )
        tokens = self._fit_all(sample, keeps=False)[1]
        by_size = places_N[np.argsort(-sizes_N[places_N], kind="stable")]
        largest = first(by_size[:SAMPLE_ROWS], LARGEST_BYTES)
        density = DENSER * (self._fit_all(largest, keeps=False)[1] / sizes_N[largest]).max()
        rest = by_size[len(largest) :]
        # No token is shorter than a byte, so this holds for any text.
        beside_text = max(int((tokens - sizes_N[sample]).max()), 0)
        unsure = rest[sizes_N[rest] + beside_text > self._room]
        if self._limit.refuses_any and not self._long:
            self._fit_all(unsure, keeps=False)
            unsure = unsure[:0]
        if len(rest):
            bound = min(sizes_N[rest[0]] * density, sizes_N[rest[0]] + beside_text, self._room)
            self._longest = max(self._longest, int(bound))
        seen, count = np.isin(sample, unsure), None
        if len(unsure) and self._long:
            share = (tokens[seen] > self._room).mean() if seen.any() else 0
            count = max(len(self._long.keys() & set(largest)) + round(share * len(unsure)), len(self._long))
        self._limit.settle(
            [self._long[p] for p in sorted(self._long)], len(places_N), self._max_tokens, count
        )


class _Lazy[Made](Sequence[Made]):
    """A row that is left out gives its place to a random other, so that no step comes short."""

    def __init__(self, fitting: Fitting[Any, Made], places_N: np.ndarray) -> None:
        self._fitting, self._places_N = fitting, places_N

    def __len__(self) -> int:
        return len(self._places_N)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        if (made := self._fitting.at(int(self._places_N[index]))) is not None:
            return made
        for place in np.random.default_rng(index % len(self)).choice(self._places_N, MOST_IN_A_ROW):
            if (made := self._fitting.at(int(place))) is not None:
                return made
        raise Refusal(f"{MOST_IN_A_ROW:,} rows in a row were left out, so there is nothing to train on")
