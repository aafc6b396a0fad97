"""Sequences as a prefix tree: what several of them share is computed once, and nothing is padded."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np


class TokenTree:
    """Nodes are in depth-first order, so node j is an ancestor of node i exactly when j <= i < ends[j]."""

    def __init__(self, sequences: Sequence[Sequence[int]]) -> None:
        self.paths = [np.empty(0, np.int64)] * len(sequences)
        """The nodes of each sequence."""
        tokens, depths, count = [], [], 0
        previous = path = np.empty(0, np.int64)
        ends = np.empty(sum(map(len, sequences)), np.int64)
        # In sorted order, a sequence shares most with the one before it.
        for number in sorted(range(len(sequences)), key=lambda n: tuple(sequences[n])):
            sequence = np.asarray(sequences[number], np.int64)
            overlap = min(len(previous), len(sequence))
            differing = np.flatnonzero(previous[:overlap] != sequence[:overlap])
            shared = int(differing[0]) if len(differing) else overlap
            added = len(sequence) - shared
            path = np.concatenate((path[:shared], np.arange(count, count + added)))
            tokens.append(sequence[shared:])
            depths.append(np.arange(shared, len(sequence)))
            count += added
            ends[path] = count
            self.paths[number], previous = path, sequence
        self.tokens, self.depths = np.concatenate(tokens), np.concatenate(depths)
        self.ends = ends[:count]
        self.parents = np.full(count, -1)
        for path in self.paths:
            self.parents[path[1:]] = path[:-1]

    def __len__(self) -> int:
        return len(self.tokens)

    def run_bounds(self) -> list[int]:
        """Where each run of nodes that does not branch starts, and where the last one ends."""
        goes_on = (self.parents[1:] == np.arange(len(self) - 1)) & (self.ends[1:] == self.ends[:-1])
        return [0, *(1 + np.flatnonzero(~goes_on)).tolist(), len(self)]

    def after(self, count: int) -> Self:
        """Without its first `count` nodes, from which all the others descend. It has no paths."""
        tree = copy.copy(self)
        tree.tokens, tree.depths, tree.paths = self.tokens[count:], self.depths[count:], []
        tree.ends, tree.parents = self.ends[count:] - count, np.maximum(self.parents[count:] - count, -1)
        return tree

    def below(self, count: int) -> Self:
        """With `count` zeros before every sequence. It has no paths."""
        tree, added = copy.copy(self), np.arange(count)
        tree.tokens, tree.paths = np.append(0 * added, self.tokens), []
        tree.depths = np.append(added, self.depths - self.depths[0] + count)
        tree.ends = np.append(np.full_like(added, count + len(self)), self.ends + count)
        tree.parents = np.append(added - 1, self.parents + count)
        return tree

    def padded(self, length: int) -> Self:
        """With one more sequence, of zeros, which shares nothing and has no path."""
        tree, added = copy.copy(self), np.arange(length - len(self))
        tree.tokens, tree.depths = np.append(self.tokens, 0 * added), np.append(self.depths, added)
        tree.ends = np.append(self.ends, np.full_like(added, length))
        tree.parents = np.append(self.parents, np.where(added, len(self) + added - 1, -1))
        return tree
