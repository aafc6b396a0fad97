"""DPO's pairs as tokens: those to train on, and those held out."""

from collections.abc import Iterable
from itertools import batched
from typing import NamedTuple

from numpy.typing import ArrayLike

from nibble.data.lengths import Limit
from nibble.data.pairs import Pair
from nibble.data.settings import RowSettings
from nibble.data.shelf import Shelf
from nibble.data.template import Example, Template
from nibble.data.tokenizing import cut, length_of, tokenize
from nibble.errors import Refusal
from nibble.train.batches import tree_tokens
from nibble.train.fitting import Fitting
from nibble.train.order import hold_out


class Sides(NamedTuple):
    chosen: list[Example]
    rejected: list[Example]

    @property
    def examples(self) -> list[Example]:
        return self.chosen + self.rejected


class DpoData:
    def __init__(
        self, rows: Shelf[Pair], template: Template, settings: RowSettings, positions: int, room: int | None
    ) -> None:
        """The limit is on each side. Both lie in one micro-batch, so each may take half of `room`."""
        limit, usable_N = Limit(settings, positions, room and room // 2), rows.usable
        fitted = FittedPairs(rows, usable_N, template, limit)
        trained, held_out = hold_out(rows.keys[usable_N], rows.held_out[usable_N], settings)
        self.pairs = fitted.pick(usable_N[trained])
        if not self.pairs:
            raise Refusal(f"the data has no pair to train on within {limit.name}")
        self.held_out = list(fitted.kept(usable_N[held_out]).values())
        self.longest = 2 * fitted.longest
        """The most tokens of a pair. For a large file it is an estimate from above."""
        if isinstance(self.pairs, list):
            self.longest = max(tree_tokens(pair.examples) for pair in (*self.pairs, *self.held_out))
        self.digest = str(rows.digest)


class FittedPairs(Fitting[Pair, Sides]):
    def __init__(self, rows: Shelf[Pair], places: ArrayLike, template: Template, limit: Limit) -> None:
        self._template = template
        super().__init__(rows, places, limit)

    def make(self, rows: Iterable[Pair]) -> Iterable[tuple[Sides | None, int]]:
        chats = (chat for pair in rows for chat in (pair.chosen, pair.rejected))
        return (_measured(Sides(*two)) for two in batched(tokenize(self._template, chats), 2))

    def cut(self, made: Sides, tokens: int) -> tuple[Sides | None, int]:
        return _measured(Sides(cut(made.chosen, tokens), cut(made.rejected, tokens)))

    def name(self, row: Pair) -> str:
        return row.chosen.origin


def _measured(sides: Sides) -> tuple[Sides | None, int]:
    return (sides, length_of(sides.examples)) if all(sides) else (None, 0)
