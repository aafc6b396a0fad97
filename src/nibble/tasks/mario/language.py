"""The text in which a model writes a plan: `1:run 2:hop 3:leap`."""

import re
from collections.abc import Iterable

from nibble.tasks.mario.engine import BUTTONS, Inputs

_DASH = BUTTONS["right"] | BUTTONS["B"]
_JUMP = _DASH | BUTTONS["A"]

MOVES: dict[str, Inputs] = {
    "run": ((_DASH, 16),),
    "hop": ((_JUMP, 8), (_DASH, 24)),
    "leap": ((_JUMP, 26), (_DASH, 22)),
}
MOST_MOVES = 48

# Only ASCII counts as space: half of a wider character decodes as junk, which would end a plan for a while.
_SPACE = " \t\n\r\f\v"
# Nothing after a word is looked at (`1:running` plays `run`), so more text never takes a move back.
_WORDS = [re.compile(f"[{_SPACE}]*{number}:({'|'.join(MOVES)})") for number in range(1, MOST_MOVES + 1)]


def parse(text: str) -> tuple[tuple[str, ...], bool]:
    """The moves that `text` starts with, and whether more text could add one."""
    moves: list[str] = []
    end = 0
    for number, word in enumerate(_WORDS, start=1):
        match = word.match(text, end)
        if match is None:
            rest = text[end:].lstrip(_SPACE)
            return tuple(moves), any(f"{number}:{move}".startswith(rest) for move in MOVES)
        moves.append(match[1])
        end = match.end()
    return tuple(moves), False


def spell(moves: Iterable[str]) -> str:
    return " ".join(f"{number}:{move}" for number, move in enumerate(moves, start=1))
