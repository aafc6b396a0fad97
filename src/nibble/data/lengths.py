"""The most tokens that a row may have, and what becomes of the rows that have more."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from nibble.data.settings import RowSettings
from nibble.errors import Refusal
from nibble.system.progress import common_notice

MOST_LEFT_OUT = 0.01
MOST_NAMED = 20


class LongRow(NamedTuple):
    origin: str
    tokens: int
    is_left_out: bool = False


class Limit:
    """The least of the model's positions, `max_length`, and what the memory plan has room for."""

    def __init__(self, settings: RowSettings, positions: int, memory_limit: int | None = None) -> None:
        self.tokens, self.cuts = settings.longest(positions), settings.too_long == "cut"
        self._choice, self.refuses_any, self._may_rise = (
            settings.too_long,
            settings.too_long == "refuse",
            False,
        )
        if memory_limit is not None and memory_limit < self.tokens:
            self.tokens, self.name = memory_limit, f"the {memory_limit:,} tokens that fit in memory"
            self._passed = f"over {self.name}"
        elif self.tokens < positions:
            self.name, self._may_rise = f"max_length={self.tokens}", True
            self._passed = f"over {self.name}"
        else:
            self.name = f"the model's {positions:,} positions"
            self._passed = f"and the model has {positions:,} positions"

    def settle(
        self, long: Sequence[LongRow], rows: int, max_tokens: int = 0, about: int | None = None
    ) -> None:
        """Says what becomes of these of all `rows`, or refuses them. A prompt comes with `max_tokens`.

        In a large file they are only those that were seen, and `about` is how many there are in all.
        """
        if not long:
            return
        count = f"About {about:,}" if about else f"{len(long):,}"
        found = f"{count} of {rows:,} rows {'is' if count == '1' else 'are'} too long. "
        found += self.explain(long[0], max_tokens) + _others(long)
        if self.refuses_any or (self._choice is None and (about or len(long)) > MOST_LEFT_OUT * rows):
            enough = max(row.tokens for row in long) + max_tokens
            remedies = [f"raise max_length to {enough}"] * self._may_rise + ["lower max_tokens"] * bool(
                max_tokens
            )
            remedies.append("set too_long=drop to leave such rows out, or too_long=cut to shorten them")
            raise Refusal(f"{found}. To go on, {', or '.join(remedies)}")
        fate = "cut" if self.cuts else "left out"
        if self.cuts and (emptied := sum(row.is_left_out for row in long)):
            fate += f", which leaves nothing to train on in {'at least ' * bool(about)}{emptied:,} of them"
        common_notice(f"Warning: {found}. Such rows are {fate}.")

    def explain(self, row: LongRow, max_tokens: int) -> str:
        if not max_tokens:
            return f"{row.origin} has {row.tokens:,} tokens, {self._passed}"
        lengths = f"{row.tokens:,} prompt tokens and max_tokens={max_tokens}"
        return f"{row.origin}: {lengths} pass {self.tokens:,}, which is {self.name}"


def _others(long: Sequence[LongRow]) -> str:
    """A file's name is given once."""
    named = []
    for earlier, (origin, tokens, _) in pairwise(long[:MOST_NAMED]):
        file, _, place = origin.rpartition(", ")
        named.append(f"; {place if file == earlier.origin.rpartition(', ')[0] else origin} has {tokens:,}")
    if rest := long[MOST_NAMED:]:
        named.append(f"; and {len(rest):,} more have up to {max(row.tokens for row in rest):,}")
    return "".join(named)
