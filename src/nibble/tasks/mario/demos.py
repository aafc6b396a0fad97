"""Chats that teach the plan language but not the level: random plans, none of which reaches x = 1000."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

from nibble.errors import Refusal
from nibble.tasks import Prompt
from nibble.tasks.mario.episodes import Attempt
from nibble.tasks.mario.language import MOST_MOVES, MOVES, spell
from nibble.tasks.mario.task import MarioTask

Chat = dict[str, list[dict[str, Any]]]

X_LIMIT = 1000
DRAWN_FOR_EACH_KEPT = 500 / 64
OPENINGS_DRAWN = 500
SLIPS = 0.25
"""The share of an opening's moves that a copy draws at random."""
MOST_MISSES = 2000
_NAMES = tuple(MOVES)

_LINE = re.compile(
    rb'{"messages": \[.*{"role": "assistant", "content": "(\d+:[^\s"]+( |(?=")))*"(, "partial": \w+)?}\]}\n'
)


def pretraining_chats(task: MarioTask, count: int, seed: int) -> list[Chat]:
    """Plans that die early, padded with random moves so that every numbered move is seen."""
    random = Random(f"pretraining {seed}")
    chats = []
    for prompt, share in _shares(task, count):
        deaths = _random_episodes(task, prompt, random, lambda episode: episode.position.outcome.dead)
        for episode in islice(deaths, share):
            padding = random.choices(_NAMES, k=MOST_MOVES - len(episode.moves))
            chats.append(_chat(prompt, content=spell([*episode.moves, *padding])))
    random.shuffle(chats)
    return chats


def sft_chats(task: MarioTask, seed: int, count: int = 64) -> list[Chat]:
    """The best 64 of every 500 plans that end early, less the move that ended them.

    They are marked `partial`, so that the model does not learn to stop where they do.
    """
    random = Random(f"sft {seed}")
    chats = []
    for prompt, share in _shares(task, count):
        episodes = _random_episodes(task, prompt, random, lambda episode: len(episode.moves) > 1)
        drawn = islice(episodes, math.ceil(share * DRAWN_FOR_EACH_KEPT))
        plans = [(episode.position.outcome.x, episode.moves) for episode in drawn]
        for _, moves in sorted(plans, key=lambda plan: -plan[0])[:share]:
            chats.append(_chat(prompt, content=spell(moves[:-1]), partial=True))
    random.shuffle(chats)
    return chats


def opening_chats(task: MarioTask, seed: int, count: int = 64) -> list[Chat]:
    """Careless copies of one opening, the best of 500 random plans that end early, less its last move.

    Unlike random plans, they have something in common that a base cannot know, so held-out loss can fall.
    """
    random = Random(f"opening {seed}")
    chats = []
    for prompt, share in _shares(task, count):
        drawn = _random_episodes(task, prompt, random, lambda episode: len(episode.moves) > 1)
        best = max(islice(drawn, OPENINGS_DRAWN), key=lambda episode: episode.position.outcome.x)
        copies = _careless_copies(task, prompt, best.moves[:-1], random)
        chats += [_chat(prompt, content=spell(moves), partial=True) for moves in islice(copies, share)]
    random.shuffle(chats)
    return chats


def holds_demos(file: Path) -> bool:
    """Whether every line is a chat of one plan, as these functions make them."""
    return holds_lines(file, _LINE)


def holds_lines(file: Path, line: re.Pattern[bytes]) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as lines:
        return all(map(line.fullmatch, lines))


def check_count(count: int) -> None:
    if count < 1:
        raise Refusal(f"the count of examples must be 1 or more, not {count}")


def _shares(task: MarioTask, count: int) -> list[tuple[Prompt, int]]:
    check_count(count)
    each, extra = divmod(count, len(task.prompts))
    return [(prompt, each + (index < extra)) for index, prompt in enumerate(task.prompts)]


def _random_episodes(
    task: MarioTask, prompt: Prompt, random: Random, wanted: Callable[[Attempt], bool]
) -> Iterator[Attempt]:
    """Uniformly random plans that end before `X_LIMIT`, cut where they end."""
    episodes = task.episodes(prompt)
    misses = 0
    while misses < MOST_MISSES:
        episode = episodes.start
        while not episode.over and episode.position.outcome.x < X_LIMIT:
            episode = episodes.extend(episode, random.choice(_NAMES))
        misses += 1
        if episode.position.outcome.x < X_LIMIT and wanted(episode):
            misses = 0
            yield episode
    raise Refusal(
        f"level {prompt.name} gives no such examples: {MOST_MISSES} random plans in a row were unfit"
    )


def _careless_copies(
    task: MarioTask, prompt: Prompt, opening: Sequence[str], random: Random
) -> Iterator[Sequence[str]]:
    """Each stops before a move that would end the game or reach `X_LIMIT`."""
    episodes = task.episodes(prompt)
    while True:
        episode = episodes.start
        for move in opening:
            after = episodes.extend(episode, random.choice(_NAMES) if random.random() < SLIPS else move)
            if after.over or after.position.outcome.x >= X_LIMIT:
                break
            episode = after
        if episode.moves:
            yield episode.moves


def _chat(prompt: Prompt, **answer: Any) -> Chat:
    return {"messages": [*map(dict, prompt.messages), {"role": "assistant", **answer}]}
