"""Plays moves by the rules of an episode, and remembers prefixes, which the rollouts of RL mostly share."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from nibble.tasks.mario.engine import Emulator, Position
from nibble.tasks.mario.language import MOST_MOVES, MOVES

MOST_IDLE_MOVES = 2
MOST_ENTRIES = 10_000  # A dozen groups of the longest plans. RL seldom returns to an older prefix.
ENTRY_BYTES = 1000  # What Python spends on an entry besides the engine's state, rounded up.


class Attempt(NamedTuple):
    moves: tuple[str, ...]
    position: Position
    idle_moves: int

    @property
    def over(self) -> bool:
        return (
            self.position.outcome.ended or self.idle_moves >= MOST_IDLE_MOVES or len(self.moves) >= MOST_MOVES
        )


class Attempts:
    """The episodes of one level. Those used longest ago are forgotten to stay within `cache_bytes`."""

    def __init__(self, engine: Emulator, cache_bytes: int) -> None:
        self._engine = engine
        self._capacity = min(cache_bytes // (engine.state_bytes + ENTRY_BYTES), MOST_ENTRIES)
        self._cache: OrderedDict[tuple[str, ...], Attempt] = OrderedDict()
        self.start = Attempt((), engine.start, 0)

    def play(self, moves: Sequence[str]) -> Attempt:
        """Plays until the moves or the episode end."""
        moves = tuple(moves)
        # While a rollout is being sampled, all but its last move have been played before.
        episode = self._cache.get(moves[:-1], self.start)
        for move in moves[len(episode.moves) :]:
            if episode.over:
                break
            episode = self.extend(episode, move)
        return episode

    def extend(self, episode: Attempt, move: str) -> Attempt:
        moves = (*episode.moves, move)
        if known := self._cache.get(moves):
            self._cache.move_to_end(moves)
            return known
        position = self._engine.advance(episode.position, MOVES[move])
        progressed = position.outcome.x > episode.position.outcome.x
        longer = self._cache[moves] = Attempt(moves, position, 0 if progressed else episode.idle_moves + 1)
        if len(self._cache) > self._capacity:
            self._cache.popitem(last=False)
        return longer
