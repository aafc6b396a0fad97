"""The Mario task: one prompt a level, and the furthest x as the reward."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from nibble.errors import Refusal
from nibble.tasks import Prompt, Score
from nibble.tasks.mario.engine import EngineName, check_level, open_engine
from nibble.tasks.mario.episodes import Episode, Episodes
from nibble.tasks.mario.language import MOVES, parse, spell
from nibble.tasks.mario.plans import Plan

CACHE_BYTES = 128_000_000
REMEMBERED_TEXTS = 16_384
LONGEST_REMEMBERED_TEXT = 1000


class MarioTask:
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
        self._episodes = {
            level: Episodes(open_engine(engine, level), CACHE_BYTES // len(levels)) for level in levels
        }
        self._remembered_is_over = lru_cache(REMEMBERED_TEXTS)(self._is_over)

    @property
    def prompts(self) -> Sequence[Prompt]:
        return self._prompts

    def score(
        self, prompt: Prompt, completions: Sequence[str], tokens: Sequence[Sequence[int]] = ()
    ) -> list[Score]:
        scores = []
        for text in completions:
            episode = self._play(prompt, text)
            x, flag, _, _ = episode.position.outcome
            scores.append(Score(float(x), flag, spell(episode.moves), {"clear_rate": float(flag)}))
        return scores

    def is_over(self, prompt: Prompt, text: str) -> bool:
        if len(text) > LONGEST_REMEMBERED_TEXT:
            return self._is_over(prompt.name, text)
        return self._remembered_is_over(prompt.name, text)

    def plan_file(self, prompt: Prompt, text: str) -> dict[str, Any]:
        """The buttons that `text` plays, in the form that `nibble play` reads."""
        inputs = [held for move in self._play(prompt, text).moves for held in MOVES[move]]
        return Plan(prompt.name, inputs).to_json()

    def episodes(self, prompt: Prompt) -> Episodes:
        """The prompt's level, to play move by move."""
        return self._episodes[prompt.name]

    def _play(self, prompt: Prompt, text: str) -> Episode:
        return self.episodes(prompt).play(parse(text)[0])

    def _is_over(self, level: str, text: str) -> bool:
        moves, may_grow = parse(text)
        return not may_grow or self._episodes[level].play(moves).over
