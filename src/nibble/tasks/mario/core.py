"""An NES with no picture and no sound, which keeps time as nes-py does, to the cycle.

Time matters because the game drops a frame when it has too much to do, and because a frame of nes-py ends
close to where the game reads the joypad. Everything that numba compiles is in this one file, since its
cache notices changes to no other.
"""

from enum import IntEnum
from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

Program = NDArray[np.void]  # A `decode.INSTRUCTION` for each address.
Memory = NDArray[np.uint8]  # All 64 KB.
Chips = Any  # A `fast.CHIPS` record.
widen: Any = np.int64  # numba keeps a byte unsigned, and makes a float of a sum that mixes signs.


# fmt: off
class Op(IntEnum):
    """What the game uses of the 6502, which leaves out the overflow flag."""

    ILLEGAL, NOP, LDA, LDX, LDY, STA, STX, STY, TAX, TAY, TXA, TYA, TXS, PHA, PLA = range(15)
    AND, ORA, EOR, BIT, ADC, SBC, CMP, CPX, CPY, INC, DEC, INX, INY, DEX, DEY = range(15, 30)
    ASL, LSR, ROL, ROR, ASL_A, LSR_A, ROL_A, ROR_A, CLC, SEC = range(30, 40)
    BPL, BMI, BCC, BCS, BNE, BEQ, JMP, JSR, RTS, RTI = range(40, 50)
    # Loops that only pass time: a jump to itself, and the LDA of a wait for sprite 0 to be hit or cleared.
    WAIT, AWAIT_HIT, AWAIT_CLEAR = range(50, 53)
# fmt: on


STACK, RAM_SIZE, ROM_START, NMI_VECTOR = 0x100, 0x800, 0x8000, 0xFFFA
PATTERNS = 0x6000  # The cartridge leaves these 8 KB unused, so they hold its picture ROM.
CYCLES_A_FRAME = 29_781
POLL_CYCLES = 9

# The picture processor draws three dots a cycle. These are the moments of its frame that the game can sense.
LINE = 341
TOP, FIRST_LINE, SPRITE_0, BLANK = range(4)
DOTS_TO_SPRITE_0 = 30 * LINE + 89

PLAYING, DEAD, FLAG = range(3)


@njit(cache=True)
def use_port(memory: Memory, chips: Chips, address: int, stores: bool, a: int) -> int:
    """Reads a port, or stores `a` in it. The game writes to the ports that matter here only from A."""
    value = 0
    if address == 0x2000 and stores:
        chips.interrupts = a & 0x80
    elif address == 0x2001 and stores:
        chips.drawing = a & 0x18 == 0x18
    elif address == 0x2002:
        value, chips.status = chips.status, chips.status & 0x7F
    elif address == 0x2006 and stores:
        chips.pattern_address = (chips.pattern_address << 8 | a) & 0x1FFF
    elif address == 0x2007 and not stores:  # The title screen is kept in the picture ROM. Reads lag by one.
        value, chips.pattern = chips.pattern, memory[PATTERNS + chips.pattern_address]
        chips.pattern_address = (chips.pattern_address + 1) & 0x1FFF
    elif address == 0x4016 and stores:
        chips.unread_buttons = chips.buttons
    elif address == 0x4016:
        value = 0x40 | (chips.unread_buttons & 1)
        chips.unread_buttons >>= 1
    elif address == 0x4017:
        value = 0x40  # Nobody holds the second joypad.
    return value


@njit(cache=True)
def run_processor(program: Program, memory: Memory, chips: Chips, stop: int) -> None:
    """Runs the instructions that begin before cycle `stop`."""
    pc, a, x, y, s, cycle = chips.pc, chips.a, chips.x, chips.y, chips.s, chips.cycle
    # N is bit 7 of `sign`, and Z is set when `zero` is 0.
    carry, sign, zero = chips.carry, chips.sign, chips.zero

    while cycle < stop:
        instruction = program[pc & 0xFFFF]
        op, pc, base = instruction.op, widen(instruction.next), widen(instruction.operand)
        if instruction.pointer:
            high = (base & 0xFF00) | ((base + 1) & 0xFF)  # A pointer never crosses a page.
            base = widen(memory[base]) | widen(memory[high]) << 8
        address = (base + (x & instruction.x_mask) + (y & instruction.y_mask)) & instruction.wrap
        cycle += (base ^ address) >> 8 & instruction.page_cycles
        value = widen(memory[address])
        if RAM_SIZE <= address < ROM_START:
            if address < 0x2000:
                address &= RAM_SIZE - 1
                value = widen(memory[address])
            elif address == 0x4014:  # The processor stalls while the sprites are copied.
                cycle += 514 - (cycle & 1)
            else:
                value = use_port(memory, chips, address, op == Op.STA, a)
        cycle += instruction.cycles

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
            a = sign = zero = widen(memory[STACK + s])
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
            carry, sign, zero = widen(a >= value), a - value, a - value
        elif op == Op.CPX:
            carry, sign, zero = widen(x >= value), x - value, x - value
        elif op == Op.CPY:
            carry, sign, zero = widen(y >= value), y - value, y - value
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
                pc, cycle = address, cycle + instruction.branch_cycles
        elif op == Op.BMI:
            if sign & 0x80:
                pc, cycle = address, cycle + instruction.branch_cycles
        elif op == Op.BCC:
            if not carry:
                pc, cycle = address, cycle + instruction.branch_cycles
        elif op == Op.BCS:
            if carry:
                pc, cycle = address, cycle + instruction.branch_cycles
        elif op == Op.BNE:
            if zero:
                pc, cycle = address, cycle + instruction.branch_cycles
        elif op == Op.BEQ:
            if not zero:
                pc, cycle = address, cycle + instruction.branch_cycles
        elif op == Op.JMP:
            pc = address
        elif op == Op.JSR:
            pc, s = address, push_address(memory, s, pc - 1)
        elif op == Op.RTS:
            pc, s = peek_address(memory, s) + 1, (s + 2) & 0xFF
        elif op == Op.RTI:  # It returns to a WAIT or another RTI, so the flags need not be restored.
            pc, s = peek_address(memory, s + 1), (s + 3) & 0xFF
        elif op == Op.CLC:
            carry = 0
        elif op == Op.SEC:
            carry = 1
        elif op == Op.TXS:
            s = x
        elif op == Op.WAIT:
            pc, cycle = address, max(cycle, stop + (cycle - stop) % 3)
        elif op == Op.AWAIT_HIT or op == Op.AWAIT_CLEAR:
            a = sign = zero = value
            if (value & 0x40 == 0) == (op == Op.AWAIT_HIT):  # Nothing changes until `stop`.
                cycle += (stop - 1 - (cycle - instruction.cycles)) // POLL_CYCLES * POLL_CYCLES
        elif op != Op.NOP:
            chips.crashed, cycle = True, stop

    chips.pc, chips.a, chips.x, chips.y, chips.s, chips.cycle = pc, a, x, y, s, cycle
    chips.carry, chips.sign, chips.zero = carry, sign, zero


@njit(cache=True)
def push_address(memory: Memory, s: int, address: int) -> int:
    memory[STACK + (s & 0xFF)] = address >> 8
    memory[STACK + ((s - 1) & 0xFF)] = address & 0xFF
    return (s - 2) & 0xFF


@njit(cache=True)
def peek_address(memory: Memory, s: int) -> int:
    return widen(memory[STACK + ((s + 1) & 0xFF)]) | widen(memory[STACK + ((s + 2) & 0xFF)]) << 8


@njit(cache=True)
def run_frame(program: Program, memory: Memory, chips: Chips, buttons: int) -> None:
    chips.buttons = buttons
    chips.frame_end += CYCLES_A_FRAME
    while chips.dot // 3 < chips.frame_end:
        run_processor(program, memory, chips, chips.dot // 3)
        if chips.moment == TOP:
            chips.status = 0
            chips.dot += LINE - 2
        elif chips.moment == FIRST_LINE:  # Every other frame that is drawn is one dot shorter.
            chips.dot += (1 if chips.odd_frame and chips.drawing else 2) + DOTS_TO_SPRITE_0
            chips.odd_frame = not chips.odd_frame
        elif chips.moment == SPRITE_0:  # It lies on the coin of the status bar, which never moves.
            chips.status = 0x40 if chips.drawing else 0
            chips.dot += 241 * LINE - DOTS_TO_SPRITE_0
        else:
            chips.status |= 0x80
            chips.dot += 20 * LINE
            if chips.interrupts:
                chips.s = (push_address(memory, chips.s, chips.pc) - 1) & 0xFF
                chips.pc = widen(memory[NMI_VECTOR]) | widen(memory[NMI_VECTOR + 1]) << 8
                chips.cycle += 7
        chips.moment = (chips.moment + 1) % 4
    run_processor(program, memory, chips, chips.frame_end)


@njit(cache=True)
def ending(ram: Memory) -> int:
    """Whether the level is lost or won, by the signs that gym-super-mario-bros reads."""
    if ram[0x770] == 2:  # A castle's bridge has fallen.
        return FLAG
    if ram[0x1D] == 3:  # Climbing: a flagpole if the flag or Bowser is near, and otherwise a vine.
        for enemy in range(0x16, 0x1B):
            if ram[enemy] == 0x31 or ram[enemy] == 0x2D:
                return FLAG
    return DEAD if ram[0x0E] == 0x06 or ram[0x0E] == 0x0B or ram[0xB5] > 1 else PLAYING


@njit(cache=True, nogil=True)
def hold(
    program: Program, memory: Memory, chips: Chips, buttons: int, frames: int, longest_scene: int
) -> tuple[int, int, int]:
    """Holds buttons until the frames or the game end. Returns the furthest x, the ending and the frames."""
    furthest = 0
    for frame in range(1, frames + 1):
        run_frame(program, memory, chips, buttons)
        if memory[0x6D] < 0x80:  # Left of the level's start, the page is negative.
            furthest = max(furthest, widen(memory[0x6D]) << 8 | widen(memory[0x86]))
        end = DEAD if chips.crashed else ending(memory)
        if end != PLAYING:
            return furthest, end, frame

        # gym-super-mario-bros hurries through pipes and vines, in frames that a plan does not count.
        if 1 < memory[0x6DE] < 255:  # The timer of a change of area.
            memory[0x6DE] = 1
        for _ in range(longest_scene):
            if memory[0x0E] > 7 or memory[0x0E] == 6:
                break
            memory[0x7A0] = 0  # The timer of the black screen before an area.
            run_frame(program, memory, chips, 0)
        else:
            return furthest, DEAD, frame
    return furthest, PLAYING, frames
