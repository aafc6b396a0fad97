"""What the two emulators have in common."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Protocol

from nibble.errors import Refusal
from nibble.system.extras import install_extra

EngineName = Literal["fast", "nes-py"]
Inputs = Sequence[tuple[int, int]]
"""Joypad bytes, each with the number of frames for which it is held."""

BUTTONS = {"right": 0x80, "left": 0x40, "down": 0x20, "up": 0x10, "start": 8, "select": 4, "A": 1, "B": 2}
LEVELS = tuple(f"{world}-{stage}" for world in range(1, 9) for stage in range(1, 5))
LONGEST_SCENE = 2000
"""Frames. A game that is paused inside a pipe would never come out, and counts as lost after this long."""


class Outcome(NamedTuple):
    x: int
    """The furthest reached."""
    flag: bool = False
    dead: bool = False
    frames: int = 0

    @property
    def ended(self) -> bool:
        return self.flag or self.dead


class Position(NamedTuple):
    state: Any
    """The engine's own snapshot."""
    outcome: Outcome
    """Since the start of the level."""


class Emulator(Protocol):
    state_bytes: int
    start: Position

    def advance(self, position: Position, inputs: Inputs) -> Position:
        """Plays on from a position, which stays valid, until the inputs or the game end."""
        ...


def check_level(level: object) -> str:
    if not isinstance(level, str) or level not in LEVELS:
        raise Refusal(f"unknown level {level!r:.40}: levels run from 1-1 to 8-4")
    return level


@contextmanager
def needs_extra(user: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise Refusal(f"{user} needs {error.name}: {install_extra('mario')}{advice}") from None
