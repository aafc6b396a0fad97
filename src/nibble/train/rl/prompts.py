"""RL's prompts: those to train on, and those held out."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from nibble.data.lengths import Limit
from nibble.data.prompts import shelve_prompts
from nibble.data.shelf import Shelf
from nibble.data.template import Template
from nibble.errors import Refusal
from nibble.tasks import Prompt, Task
from nibble.tasks.environment import EpisodicTask
from nibble.train.fitting import Fitting
from nibble.train.order import hold_out
from nibble.train.settings import DistillSettings, RlSettings

SHORTEST_CUT = 16  # Characters of a message.


class RlData:
    """The limit does not move the split."""

    def __init__(
        self,
        task: Task | EpisodicTask | Shelf[Prompt],
        template: Template,
        settings: RlSettings | DistillSettings,
        positions: int,
        memory_limit: int | None = None,
    ) -> None:
        rows = shelve_prompts(
            task if isinstance(task, Shelf) else task.prompts, isinstance(task, EpisodicTask)
        )
        limit, places_N = Limit(settings, positions, memory_limit), np.arange(len(rows))
        fitted = FittedPrompts(task, rows, places_N, template, limit, settings.max_tokens)
        trained, held_out = hold_out(rows.keys, rows.held_out, settings)
        self.prompts = fitted.pick(trained if len(held_out) else places_N)
        if not self.prompts:
            raise Refusal(f"no prompt to train on leaves room for its answer within {limit.name}")
        self.held_out = list(fitted.kept(held_out).values())
        self.longest = limit.tokens if isinstance(task, EpisodicTask) else fitted.longest
        self.limit, self.digest = limit, str(rows.digest)


class FittedPrompts(Fitting[Prompt, Prompt]):
    """Each must leave room for its answer. An episode is cut instead, and so counts for no tokens here."""

    def __init__(
        self,
        task: Task | EpisodicTask | Shelf[Prompt],
        rows: Shelf[Prompt],
        places: ArrayLike,
        template: Template,
        limit: Limit,
        max_tokens: int,
    ) -> None:
        self._template, self._is_episodic = template, isinstance(task, EpisodicTask)
        if max_tokens >= limit.tokens and not self._is_episodic:
            raise Refusal(
                f"max_tokens={max_tokens} leaves no room for a prompt within {limit.name}; lower it"
            )
        super().__init__(rows, places, limit, 0 if self._is_episodic else max_tokens)

    def make(self, rows: Iterable[Prompt]) -> Iterable[tuple[Prompt, int]]:
        return ((prompt, 0 if self._is_episodic else self._length(prompt)) for prompt in rows)

    def cut(self, made: Prompt, tokens: int) -> tuple[Prompt | None, int]:
        """Its longest messages lose their middles, since a task is stated at the start or at the end."""

        def within(most: int) -> Prompt:
            def shortened(text: str) -> str:
                return text if len(text) <= most else text[: most // 2] + text[most // 2 - most :]

            return replace(made, messages=[{**m, "content": shortened(m["content"])} for m in made.messages])

        sizes = range(SHORTEST_CUT, max(len(message["content"]) for message in made.messages))
        if fitting := bisect_right(sizes, tokens, key=lambda most: self._length(within(most))):
            return (prompt := within(sizes[fitting - 1])), self._length(prompt)
        return None, 0

    def name(self, row: Prompt) -> str:
        return row.name

    def _length(self, prompt: Prompt) -> int:
        try:
            return len(self._template.with_options(prompt.options).prompt(prompt.messages, prompt.tools))
        except Refusal as refusal:
            raise Refusal(f"{prompt.name}: {refusal}") from None
