"""A 6502 that runs Super Mario Bros. with no picture and no sound.

The game does all its work in the interrupt that starts each frame, and keeps its whole state in 2 KB of
RAM. Everything that numba compiles is in this file, because its cache notices changes to no other.
"""

from enum import IntEnum

import numpy as np
from numba import njit
from numpy.typing import NDArray


# fmt: off
class Op(IntEnum):
    """The 6502 less its overflow flag, decimal mode and status pushes, which the game never uses."""

    ILLEGAL, NOP, LDA, LDX, LDY, STA, STX, STY, TAX, TAY, TXA, TYA, PHA, PLA = range(14)
    AND, ORA, EOR, BIT, ADC, SBC, CMP, CPX, CPY, INC, DEC, INX, INY, DEX, DEY = range(14, 29)
    ASL, LSR, ROL, ROR, ASL_A, LSR_A, ROL_A, ROR_A, CLC, SEC = range(29, 39)
    BPL, BMI, BCC, BCS, BNE, BEQ, JMP, JSR, RTS, RTI = range(39, 49)
# fmt: on


# One decoded instruction. It acts on the address `(operand + (X & x_mask) + (Y & y_mask)) & wrap`, which
# covers the addressing modes with no branch. If `pointer` is set, the operand is first looked up in memory.
INSTRUCTION = np.dtype(
    [
        ("op", np.uint8),
        ("pointer", np.uint8),
        ("x_mask", np.uint8),
        ("y_mask", np.uint8),
        ("operand", np.uint16),
        ("wrap", np.uint16),
        ("next", np.uint16),
    ],
    align=True,
)

RAM_SIZE = 0x800
ROM_START = 0x8000
STACK = 0x100
PICTURE_STATUS = 0x2002
JOYPAD = 0x4016
NMI_VECTOR = 0xFFFA

# A frame of nes-py ends in mid-interrupt: the game has read the joypad, and waits for the status bar to be
# drawn before it acts on it. Stopping at the same instruction gives the same RAM after every frame. No
# register is live there.
FRAME_EDGE = 0x8138
STACK_IN_INTERRUPT = 0xFC
MOST_INSTRUCTIONS_A_FRAME = 200_000
MOST_SKIPPED_FRAMES = 10_000

PLAYING, DEAD, FLAG = 0, 1, 2


@njit(cache=True)
def run_frame(program: NDArray[np.void], memory: NDArray[np.uint8], buttons: int) -> bool:
    """Runs one frame on the 64 KB of `memory`. False if the game has crashed."""
    pc, s = FRAME_EDGE, STACK_IN_INTERRUPT
    a = x = y = carry = 0
    sign = zero = 1  # The last results: N is bit 7 of `sign`, and Z is set when `zero` is 0.
    unread_buttons = executed = 0

    while True:
        instruction = program[pc & 0xFFFF]
        op = instruction.op
        pc = np.int64(instruction.next)
        address = np.int64(instruction.operand)
        if instruction.pointer:
            high = (address & 0xFF00) | ((address + 1) & 0xFF)  # A pointer never crosses a page.
            address = np.int64(memory[address]) | np.int64(memory[high]) << 8
        address = (address + (x & instruction.x_mask) + (y & instruction.y_mask)) & instruction.wrap

        if RAM_SIZE <= address < ROM_START:
            if address < 0x2000:
                address &= RAM_SIZE - 1
            elif address == PICTURE_STATUS:
                memory[address] ^= 0x40  # Sprite 0 is hit at every other look, so both waits for it end.
            elif address == JOYPAD and op == Op.STA:
                unread_buttons = buttons
            elif address == JOYPAD:
                memory[address] = 0x40 | (unread_buttons & 1)
                unread_buttons >>= 1
            elif address == JOYPAD + 1:
                memory[address] = 0x40  # Nobody holds the second joypad.
        value = np.int64(memory[address])

        # LLVM turns this chain into one jump table.
        if op == Op.LDA:
            a = sign = zero = value
        elif op == Op.LDX:
            x = sign = zero = value
        elif op == Op.LDY:
            y = sign = zero = value
        elif op == Op.STA:
            memory[address] = a
        elif op == Op.STX:
            memory[address] = x
        elif op == Op.STY:
            memory[address] = y
        elif op == Op.TAX:
            x = sign = zero = a
        elif op == Op.TAY:
            y = sign = zero = a
        elif op == Op.TXA:
            a = sign = zero = x
        elif op == Op.TYA:
            a = sign = zero = y
        elif op == Op.PHA:
            memory[STACK + s] = a
            s = (s - 1) & 0xFF
        elif op == Op.PLA:
            s = (s + 1) & 0xFF
            a = sign = zero = np.int64(memory[STACK + s])
        elif op == Op.AND:
            a = sign = zero = a & value
        elif op == Op.ORA:
            a = sign = zero = a | value
        elif op == Op.EOR:
            a = sign = zero = a ^ value
        elif op == Op.BIT:
            sign, zero = value, a & value
        elif op == Op.ADC:
            total = a + value + carry
            carry = total >> 8
            a = sign = zero = total & 0xFF
        elif op == Op.SBC:
            total = a + (value ^ 0xFF) + carry
            carry = total >> 8
            a = sign = zero = total & 0xFF
        elif op == Op.CMP:
            carry, sign, zero = np.int64(a >= value), a - value, a - value
        elif op == Op.CPX:
            carry, sign, zero = np.int64(x >= value), x - value, x - value
        elif op == Op.CPY:
            carry, sign, zero = np.int64(y >= value), y - value, y - value
        elif op == Op.INC:
            memory[address] = sign = zero = (value + 1) & 0xFF
        elif op == Op.DEC:
            memory[address] = sign = zero = (value - 1) & 0xFF
        elif op == Op.INX:
            x = sign = zero = (x + 1) & 0xFF
        elif op == Op.INY:
            y = sign = zero = (y + 1) & 0xFF
        elif op == Op.DEX:
            x = sign = zero = (x - 1) & 0xFF
        elif op == Op.DEY:
            y = sign = zero = (y - 1) & 0xFF
        elif op == Op.ASL:
            memory[address] = sign = zero = (value << 1) & 0xFF
            carry = value >> 7
        elif op == Op.LSR:
            memory[address] = sign = zero = value >> 1
            carry = value & 1
        elif op == Op.ROL:
            memory[address] = sign = zero = (value << 1 | carry) & 0xFF
            carry = value >> 7
        elif op == Op.ROR:
            memory[address] = sign = zero = value >> 1 | carry << 7
            carry = value & 1
        elif op == Op.ASL_A:
            carry, a = a >> 7, (a << 1) & 0xFF
            sign = zero = a
        elif op == Op.LSR_A:
            carry, a = a & 1, a >> 1
            sign = zero = a
        elif op == Op.ROL_A:
            carry, a = a >> 7, (a << 1 | carry) & 0xFF
            sign = zero = a
        elif op == Op.ROR_A:
            carry, a = a & 1, a >> 1 | carry << 7
            sign = zero = a
        elif op == Op.BPL:
            if not sign & 0x80:
                pc = address
        elif op == Op.BMI:
            if sign & 0x80:
                pc = address
        elif op == Op.BCC:
            if not carry:
                pc = address
        elif op == Op.BCS:
            if carry:
                pc = address
        elif op == Op.BNE:
            if zero:
                pc = address
        elif op == Op.BEQ:
            if not zero:
                pc = address
        elif op == Op.JMP:
            pc = address
        elif op == Op.JSR:
            memory[STACK + s] = (pc - 1) >> 8
            memory[STACK + ((s - 1) & 0xFF)] = (pc - 1) & 0xFF
            pc, s = address, (s - 2) & 0xFF
        elif op == Op.RTS:
            low = np.int64(memory[STACK + ((s + 1) & 0xFF)])
            s = (s + 2) & 0xFF
            pc = (low | np.int64(memory[STACK + s]) << 8) + 1
        elif op == Op.RTI:  # It returns to an empty loop, so the next interrupt may as well begin.
            pc = np.int64(memory[NMI_VECTOR]) | np.int64(memory[NMI_VECTOR + 1]) << 8
        elif op == Op.CLC:
            carry = 0
        elif op == Op.SEC:
            carry = 1
        elif op != Op.NOP:
            return False

        executed += 1
        if pc == FRAME_EDGE or executed > MOST_INSTRUCTIONS_A_FRAME:
            return pc == FRAME_EDGE


@njit(cache=True)
def ending(ram: NDArray[np.uint8]) -> int:
    """Whether the level is lost or won, by the signs that gym-super-mario-bros reads."""
    if ram[0x770] == 2:  # A castle's bridge has fallen.
        return FLAG
    if ram[0x1D] == 3:  # Climbing: a flagpole if the flag or Bowser is near, and otherwise a vine.
        for enemy in range(0x16, 0x1B):
            if ram[enemy] == 0x31 or ram[enemy] == 0x2D:
                return FLAG
    return DEAD if ram[0x0E] == 0x06 or ram[0x0E] == 0x0B or ram[0xB5] > 1 else PLAYING


@njit(cache=True)
def skip_scenes(program: NDArray[np.void], memory: NDArray[np.uint8]) -> bool:
    """Hurries through pipes and vines as gym-super-mario-bros does. A plan does not count those frames."""
    if 1 < memory[0x6DE] < 255:  # The timer of a change of area.
        memory[0x6DE] = 1
    for _ in range(MOST_SKIPPED_FRAMES):
        if memory[0x0E] > 7 or memory[0x0E] == 6:
            return True
        memory[0x7A0] = 0  # The timer of the black screen before an area.
        if not run_frame(program, memory, 0):
            break
    return False


@njit(cache=True)
def hold(
    program: NDArray[np.void], memory: NDArray[np.uint8], buttons: int, frames: int
) -> tuple[int, int, int]:
    """Holds buttons until the frames or the game end. Returns the furthest x, the ending and the frames."""
    furthest = 0
    for frame in range(1, frames + 1):
        if not run_frame(program, memory, buttons):
            return furthest, DEAD, frame
        if memory[0x6D] < 0x80:  # Left of the level's start, the page is negative.
            furthest = max(furthest, np.int64(memory[0x6D]) << 8 | np.int64(memory[0x86]))
        end = ending(memory)
        if end != PLAYING:
            return furthest, end, frame
        if not skip_scenes(program, memory):
            return furthest, DEAD, frame
    return furthest, PLAYING, frames
