"""One sequence of tokens, and which of them the loss covers."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Example:
    prompt: Sequence[int]
    completion: Sequence[int]
    """The loss covers these alone."""
    routes: np.ndarray | None = None
    """Experts to replay, as in `Rollout`."""
    mask: Sequence[bool] | None = None
    """For a completion of many turns: which of its tokens the loss covers. The last is one of them."""
    shared: int = 0
    """For a turn that branches off the example before it: how many tokens they have in common."""

    @property
    def tokens(self) -> int:
        """As a log counts them."""
        return len(self.prompt) + len(self.completion) - self.shared

    @property
    def trained(self) -> int:
        return len(self.completion) if self.mask is None else sum(self.mask)


def example_of(tokens: Sequence[int], mask: list[bool], shared: int = 0) -> Example:
    """In arrays, which take a ninth of the memory of lists."""
    start = mask.index(True)
    prompt, completion, mask = array("i", tokens[:start]), array("i", tokens[start:]), mask[start:]
    return Example(prompt, completion, mask=None if all(mask) else mask, shared=shared)
