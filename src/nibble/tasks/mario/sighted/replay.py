"""Games whose moves or buttons are fixed beforehand."""

from collections.abc import Iterable, Mapping
from typing import Any

from nibble.tasks.mario.engine import Inputs
from nibble.tasks.mario.sighted.environment import SightedMario


def play_moves(row: Mapping[str, Any], moves: Iterable[str]) -> SightedMario:
    """Until the moves or the game end."""
    game = SightedMario()
    game.reset(options=row)
    for move in moves:
        if game.step(move)[2]:
            break
    return game


def play_buttons(row: Mapping[str, Any], inputs: Inputs) -> SightedMario:
    game = play_moves(row, ())
    game.hold(inputs)
    return game
