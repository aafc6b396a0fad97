"""Which of a step's decoding rows share a prefix that is worth reading once for all of them."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from nibble.sampling.engine.pages import Holding
from nibble.sampling.engine.scheduler import Decode

SHORTEST, LEAST_SAVED = 1024, 2**15
"""In tokens: of a prefix, and of what a step's groups spare it. Less may not pay for two more launches."""
LARGEST_GROUP = 16
STRIDE = 64
"""Prefixes are compared at every so many positions. Equal slots there mean equal tokens up to there."""


class Group(NamedTuple):
    rows: list[int]
    length: int


class Prefixes:
    """It looks again only when other sequences decode."""

    def __init__(self) -> None:
        self._holdings: list[Holding] = []
        self._groups: list[Group] = []

    def of(self, decodes: Sequence[Decode]) -> list[Group]:
        if (holdings := [decode.progress.holding for decode in decodes]) != self._holdings:
            prompts = (len(decode.progress.request.tokens) - 1 for decode in decodes)
            marks = {
                row: holding.slots[STRIDE - 1 : prompt : STRIDE]
                for row, (holding, prompt) in enumerate(zip(holdings, prompts, strict=True))
                if prompt >= SHORTEST
            }
            self._holdings, self._groups = holdings, _groups(marks)
        return self._groups


def _groups(marks: dict[int, list[int]]) -> list[Group]:
    """Those that save the most reading, of the rows in an order in which neighbours share the most."""
    rows = sorted(marks, key=marks.__getitem__)
    shared = [STRIDE * _in_common(marks[row], marks[other]) for row, other in pairwise(rows)]
    best = [(0, 0, 0)]  # For so many rows: what they save, and the first row and length of their last group.
    for last in range(len(rows)):
        choices, length = [(best[last][0], last, 0)], shared[last - 1] if last else 0
        for first in range(last - 1, max(last - LARGEST_GROUP, -1), -1):
            if (length := min(length, shared[first])) < SHORTEST:
                break
            choices.append((best[first][0] + (last - first) * length, first, length))
        best.append(max(choices))
    groups, stop = [], len(rows) if best[-1][0] >= LEAST_SAVED else 0
    while stop:
        _, first, length = best[stop]
        groups += [Group(rows[first:stop], length)] if length else []
        stop = first
    return groups[::-1]


def _in_common(one: list[int], other: list[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((number for number, (a, b) in pairs if a != b), min(len(one), len(other)))
