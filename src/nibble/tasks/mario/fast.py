"""The game on the headless core."""

import numpy as np

from nibble.tasks.mario import core
from nibble.tasks.mario.decode import decode
from nibble.tasks.mario.engine import Inputs, Outcome, Position
from nibble.tasks.mario.game_files import read_game

INES_HEADER_SIZE = 16


class FastEngine:
    state_bytes = core.RAM_SIZE

    def __init__(self, level: str) -> None:
        rom, ram = read_game(level)
        self._memory = np.zeros(0x10000, np.uint8)
        self._memory[core.ROM_START :] = np.frombuffer(rom, np.uint8, 0x8000, INES_HEADER_SIZE)
        self._program = decode(self._memory)
        self._ram = self._memory[: core.RAM_SIZE].data
        self.start = Position(ram, Outcome(ram[0x6D] << 8 | ram[0x86]))

    def advance(self, position: Position, inputs: Inputs) -> Position:
        if position.outcome.ended:
            return position
        self._ram[:] = position.state
        x, _, _, played = position.outcome
        ending = core.PLAYING
        for buttons, frames in inputs:
            reached, ending, held = core.hold(self._program, self._memory, buttons, frames)
            x, played = max(x, reached), played + held
            if ending != core.PLAYING:
                break
        return Position(bytes(self._ram), Outcome(x, ending == core.FLAG, ending == core.DEAD, played))
