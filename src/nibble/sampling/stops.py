"""Strings that end a sample. They are looked for in its text, so they may span tokens or end inside one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:  # It imports transformers, which the planner does without.
    from nibble.data.template import Template

# A tail's first tokens may decode otherwise than they do in place: half a character, or a dropped space.
SPARE_TOKENS = 4


@dataclass(frozen=True)
class StopStrings:
    strings: tuple[str, ...]
    decode: Callable[[Sequence[int]], str]
    tokens: frozenset[int] = frozenset()
    """The special tokens that a stop string spells whole. The text may leave those out."""

    @classmethod
    def of(
        cls, strings: Sequence[str], template: "Template", sees_special_tokens: bool = False
    ) -> Self | None:
        if not strings:
            return None
        added = template.tokenizer.get_added_vocab()
        tokens = frozenset(added[string] for string in strings if string in added)
        return cls(tuple(strings), partial(template.decode, special_tokens=sees_special_tokens), tokens)

    def just_came(self, tokens: Sequence[int]) -> bool:
        """For asking after each token. It reads the whole text only once the tail has a match."""
        return self.are_in(tokens[-self._tail :]) and self.are_in(tokens)

    def cut(self, text: str) -> str:
        """Up to the end of the stop string that ends first."""
        ends = (start + len(string) for string in self.strings if (start := text.find(string)) >= 0)
        return text[: min(ends, default=len(text))]

    def are_in(self, tokens: Sequence[int]) -> bool:
        text = self.decode(tokens)
        return any(string in text for string in self.strings) or not self.tokens.isdisjoint(tokens)

    @cached_property
    def _tail(self) -> int:
        return max(len(string.encode()) for string in self.strings) + SPARE_TOKENS
