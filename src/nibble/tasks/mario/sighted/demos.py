"""Chats that teach the form of a turn and nothing of the game, which has no part in making them."""

import re
from pathlib import Path
from random import Random

from nibble.tasks.mario.demos import Chat, check_count, holds_lines
from nibble.tasks.mario.sighted.environment import MOVES
from nibble.tasks.mario.sighted.sight import FIELDS, NOTHING

READING = {"role": "system", "content": "Read."}
READING_SHARE = 0.75

_LINE = re.compile(
    rb'{"messages": \[({"role": "system", "content": "Read."}, )?{"role": "user", "content": "speed:[^"]+"}, '
    rb'{"role": "assistant", "content": " ?[^\s"]+"}\]}\n'
)


def form_chats(count: int, seed: int) -> list[Chat]:
    """Each field has a random value. The answer is a random move or, asked to read, one of those words.

    On random moves alone a model learns to ignore the words, and RL then settles on one move for everything.
    """
    check_count(count)
    random = Random(f"form {seed}")
    return [_chat(random) for _ in range(count)]


def holds_form_chats(file: Path) -> bool:
    return holds_lines(file, _LINE)


def _chat(random: Random) -> Chat:
    words = [
        f"{field}:{NOTHING if NOTHING in values and random.random() < 0.5 else random.choice(values)}"
        for field, values in FIELDS.items()
    ]
    sight = {"role": "user", "content": " ".join(words)}
    if random.random() < READING_SHARE:
        # With its space, a word is the very token that was read.
        spaced = [words[0], *(f" {word}" for word in words[1:] if not word.endswith(NOTHING))]
        return {"messages": [READING, sight, {"role": "assistant", "content": random.choice(spaced)}]}
    return {"messages": [sight, {"role": "assistant", "content": random.choice(list(MOVES))}]}
