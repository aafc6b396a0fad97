"""The game on the headless core."""

import numpy as np

from nibble.system.progress import notice
from nibble.tasks.mario import core
from nibble.tasks.mario.decode import decode
from nibble.tasks.mario.engine import BUTTONS, LONGEST_SCENE, Inputs, Outcome, Position
from nibble.tasks.mario.game_files import read_game

PROCESSOR = ("pc", "a", "x", "y", "s", "carry", "sign", "zero", "cycle", "frame_end", "crashed")
PICTURE = ("dot", "moment", "odd_frame", "status", "interrupts", "drawing", "pattern_address", "pattern")
JOYPAD = ("buttons", "unread_buttons")
CHIPS = np.dtype([(name, np.int64) for name in (*PROCESSOR, *PICTURE, *JOYPAD)], align=True)

INES_HEADER_SIZE = 16
RESET_VECTOR = 0xFFFC
WORLDS_WITH_AN_EXTRA_AREA = (1, 2, 4, 7)  # Mario's walk to the pipe before stage 2 counts as an area.


class FastEngine:
    """A state is the 2 KB of RAM followed by `CHIPS`."""

    state_bytes = core.RAM_SIZE + CHIPS.itemsize

    def __init__(self, level: str) -> None:
        rom, expected_ram = read_game(level)
        cartridge = np.frombuffer(rom, np.uint8, offset=INES_HEADER_SIZE)
        self._memory = memory = np.zeros(0x10000, np.uint8)
        memory[core.ROM_START :], memory[core.PATTERNS : core.ROM_START] = np.split(cartridge, [0x8000])
        self._program = decode(memory)
        # The chips lie where the NES repeats its RAM, which the core never touches, so a state is one copy.
        self._chips = memory[core.RAM_SIZE : self.state_bytes].view(CHIPS)[0]
        self._state = memory[: self.state_bytes].data

        self._switch_on(*map(int, level.split("-")))
        state = bytes(self._state)
        if game_ram(state) != game_ram(expected_ram):
            notice(f"The fast engine starts {level} unlike this nes-py, so the two may disagree on a plan.")
        self.start = Position(state, Outcome(state[0x6D] << 8 | state[0x86]))

    def advance(self, position: Position, inputs: Inputs) -> Position:
        if position.outcome.ended:
            return position
        self._state[:] = position.state
        x, _, _, played = position.outcome
        ending = core.PLAYING
        for buttons, frames in inputs:
            reached, ending, held = core.hold(
                self._program, self._memory, self._chips, buttons, frames, LONGEST_SCENE
            )
            x, played = max(x, reached), played + held
            if ending != core.PLAYING:
                break
        return Position(bytes(self._state), Outcome(x, ending == core.FLAG, ending == core.DEAD, played))

    def _switch_on(self, world: int, stage: int) -> None:
        """Taps start as gym-super-mario-bros does, because nes-py shows its RAM but not its clocks."""
        ram, chips = self._memory, self._chips
        chips["pc"] = int.from_bytes(ram[RESET_VECTOR : RESET_VECTOR + 2].tobytes(), "little")
        chips["s"], chips["dot"], chips["drawing"] = 0xFD, 1, True
        area = stage + (stage > 1 and world in WORLDS_WITH_AN_EXTRA_AREA)

        def frames(*buttons: int) -> None:
            for held in buttons:
                core.run_frame(self._program, ram, chips, held)

        def clock() -> list[int]:
            return ram[0x7F8:0x7FB].tolist()

        frames(BUTTONS["start"], 0)
        while not any(clock()):
            frames(BUTTONS["start"])
            ram[[0x75F, 0x75C, 0x760]] = world - 1, stage - 1, area - 1
            frames(0)
            ram[0x7A0] = 0  # The timer of the black screen before an area.
        full = clock()
        while clock() >= full:
            full = clock()
            frames(BUTTONS["start"], 0)


def game_ram(state: bytes) -> bytes:
    """The RAM less the flags that an interrupt pushes, which nothing reads and the core does not keep."""
    return state[:0x1FA] + state[0x1FE : core.RAM_SIZE]
