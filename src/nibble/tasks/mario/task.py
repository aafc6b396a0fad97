"""The Mario task: one prompt a level, and the furthest x as the reward."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from threading import Lock
from typing import Any

from nibble.errors import Refusal
from nibble.tasks import Prompt, Score, Task
from nibble.tasks.mario.emulators import open_engine
from nibble.tasks.mario.engine import EngineName, Inputs, Position, check_level
from nibble.tasks.mario.episodes import Attempt, Attempts
from nibble.tasks.mario.language import MOVES, parse, spell
from nibble.tasks.mario.plans import Plan

CACHE_BYTES = 128_000_000
REMEMBERED_TEXTS = 16_384
LONGEST_REMEMBERED_TEXT = 1000
MOST_THREADS = 16


class _Engines:
    """A level's engine, with a copy for each thread that is emulating.

    Threads take turns at everything else, the cache of episodes above all, by holding `turn`.
    """

    def __init__(self, name: EngineName, level: str) -> None:
        self._name, self._level = name, level
        self._idle = [open_engine(name, level)]
        self.start, self.state_bytes = self._idle[0].start, self._idle[0].state_bytes
        self.turn = Lock()

    def advance(self, position: Position, inputs: Inputs) -> Position:
        engine = self._idle.pop() if self._idle else open_engine(self._name, self._level)
        if shared := self.turn.locked():
            self.turn.release()
        try:
            return engine.advance(position, inputs)
        finally:
            if shared:
                self.turn.acquire()
            self._idle.append(engine)


class MarioTask(Task):
    """`score` plays its plans in parallel, and threads may share it and `is_over`."""

    ends_early = True
    sees_special_tokens = True  # Like any other word that is no move, one ends the episode.

    def __init__(
        self, levels: Sequence[str] = ("1-1",), engine: EngineName = "fast", prompt: str = "Play {level}."
    ) -> None:
        if isinstance(levels, str) or not levels:
            raise Refusal(f"levels must be a list such as ['1-1'], not {levels!r}")
        levels = list(dict.fromkeys(map(check_level, levels)))
        self._prompts = tuple(
            Prompt(level, ({"role": "user", "content": prompt.replace("{level}", level)},))
            for level in levels
        )
        self._engines = {level: _Engines(engine, level) for level in levels}
        self._episodes = {
            level: Attempts(self._engines[level], CACHE_BYTES // len(levels)) for level in levels
        }
        self._threads = _threads() if engine == "fast" else 1
        self._remembered_is_over = lru_cache(REMEMBERED_TEXTS)(self._is_over)

    @property
    def prompts(self) -> Sequence[Prompt]:
        return self._prompts

    def score(
        self, prompt: Prompt, completions: Sequence[str], tokens: Sequence[Sequence[int]] = ()
    ) -> list[Score]:
        scores = []
        for episode in self._play_all(prompt.name, completions):
            x, flag, _, _ = episode.position.outcome
            scores.append(Score(float(x), flag, spell(episode.moves), {"clear_rate": float(flag)}))
        return scores

    def is_over(self, prompt: Prompt, text: str) -> bool:
        if len(text) > LONGEST_REMEMBERED_TEXT:
            return self._is_over(prompt.name, text)
        return self._remembered_is_over(prompt.name, text)

    def plan_file(self, prompt: Prompt, text: str) -> dict[str, Any]:
        """The buttons that `text` plays, in the form that `nibble play` reads."""
        moves = self._play(prompt.name, parse(text)[0]).moves
        inputs = [held for move in moves for held in MOVES[move]]
        return Plan(prompt.name, inputs).to_json()

    def episodes(self, prompt: Prompt) -> Attempts:
        """The prompt's level, to play move by move, from one thread."""
        return self._episodes[prompt.name]

    def _play(self, level: str, moves: Sequence[str]) -> Attempt:
        with self._engines[level].turn:
            return self._episodes[level].play(moves)

    def _play_all(self, level: str, texts: Sequence[str]) -> list[Attempt]:
        plans = [parse(text)[0] for text in texts]
        if self._threads == 1 or len(plans) < 2:
            return [self._play(level, moves) for moves in plans]
        with ThreadPoolExecutor(self._threads) as pool:
            return list(pool.map(partial(self._play, level), plans))

    def _is_over(self, level: str, text: str) -> bool:
        moves, may_grow = parse(text)
        return not may_grow or self._play(level, moves).over


def _threads() -> int:
    """OMP_NUM_THREADS is a rank's share of the cores, under Snakemake and under torchrun."""
    share = os.environ.get("OMP_NUM_THREADS", "")
    return min(max(int(share) if share.isdecimal() else os.cpu_count() or 1, 1), MOST_THREADS)
