"""RL's prompts: those to train on, and those held out."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from nibble.data.digests import RowsDigest, as_json, key_of, plain
from nibble.data.lengths import Limit, LongRow
from nibble.data.template import Template
from nibble.errors import Refusal
from nibble.system.progress import progress
from nibble.tasks import Prompt, Task
from nibble.tasks.environment import EpisodicTask
from nibble.train.order import hold_out
from nibble.train.settings import RlSettings

SHORTEST_CUT = 16  # Characters of a message.


class RlData:
    """The limit does not move the split."""

    def __init__(
        self,
        task: Task | EpisodicTask,
        template: Template,
        settings: RlSettings,
        positions: int,
        memory_limit: int | None = None,
    ) -> None:
        limit, digest, rows = Limit(settings, positions, memory_limit), RowsDigest(), task.prompts
        for row in rows:
            digest.add(as_json(plain((row.messages, row.columns, *["held out"] * row.held_out))))
        self.digest = str(digest)
        fitted, self.longest = fit_prompts(task, rows, template, settings.max_tokens, limit)
        """`longest` is the most tokens of a prompt that is kept, with its answer."""
        keys = [prompt_key(task, row) for row in rows]
        trained, held_out = hold_out(keys, [row.held_out for row in rows], settings)
        self.held_out = [prompt for place in held_out if (prompt := fitted[place])]
        places = trained if len(held_out) else range(len(rows))
        self.prompts = [prompt for place in places if (prompt := fitted[place])]
        if not self.prompts:
            raise Refusal(f"no prompt to train on leaves room for its answer within {limit.name}")


def prompt_key(task: Task | EpisodicTask, prompt: Prompt) -> int:
    """An environment may make another problem of each row, whatever its prompt."""
    rest = prompt.columns if isinstance(task, EpisodicTask) else prompt.tools
    return key_of(as_json(plain((prompt.messages, rest))))


def fit_prompts(
    task: Task | EpisodicTask, prompts: Sequence[Prompt], template: Template, max_tokens: int, limit: Limit
) -> tuple[Sequence[Prompt | None], int]:
    """Each prompt with room for its answer, or None, and the most tokens of both. Episodes are cut."""
    if isinstance(task, EpisodicTask):
        return prompts, limit.tokens
    room = limit.tokens - max_tokens
    if room < 1:
        raise Refusal(f"max_tokens={max_tokens} leaves no room for a prompt within {limit.name}; lower it")
    fitted: list[Prompt | None] = []
    long, longest = [], 0
    with progress("tokenizing", len(prompts), quiet_if_quick=True) as advance:
        for prompt in prompts:
            kept: Prompt | None = prompt
            if (length := _length(prompt, template)) > room:
                long.append(LongRow(prompt.name, length))
                kept = _cut(prompt, template, room) if limit.cuts else None
                length = _length(kept, template) if kept else 0
            fitted.append(kept)
            longest = max(longest, length)
            advance()
    limit.settle(long, len(prompts), max_tokens)
    return fitted, longest + max_tokens


def _length(prompt: Prompt, template: Template) -> int:
    try:
        return len(template.prompt(prompt.messages, prompt.tools))
    except Refusal as refusal:
        raise Refusal(f"{prompt.name}: {refusal}") from None


def _cut(prompt: Prompt, template: Template, room: int) -> Prompt | None:
    """Its longest messages lose their middles, since a task is stated at the start or at the end."""

    def within(most: int) -> Prompt:
        def shortened(text: str) -> str:
            return text if len(text) <= most else text[: most // 2] + text[most // 2 - most :]

        return replace(prompt, messages=[{**m, "content": shortened(m["content"])} for m in prompt.messages])

    sizes = range(SHORTEST_CUT, max(len(message["content"]) for message in prompt.messages))
    fitting = bisect_right(sizes, room, key=lambda most: _length(within(most), template))
    return within(sizes[fitting - 1]) if fitting else None
