"""Decodes the ROM once, at every address, so that the core looks instructions up and never parses them."""

import numpy as np
from numpy.typing import NDArray

from nibble.tasks.mario.core import ROM_START, Op

# An instruction acts on the address `(operand + (X & x_mask) + (Y & y_mask)) & wrap`, which covers the
# addressing modes with no branch. If `pointer` is set, the operand is first looked up in memory.
INSTRUCTION = np.dtype(
    [(name, np.uint16) for name in ("operand", "wrap", "next")]
    + [(name, np.uint8) for name in ("op", "pointer", "x_mask", "y_mask")]
    + [(name, np.uint8) for name in ("cycles", "page_cycles", "branch_cycles")]
    + [("padding", "S3")],  # To 16 bytes, so that an index is a shift.
    align=True,
)

OPCODES = """
       #n  zp  zp,x  zp,y  abs  abs,x  abs,y  (zp),y  (abs)
LDA    A9  A5  B5    .     AD   BD     B9     B1      .
LDX    A2  A6  .     B6    AE   .      BE     .       .
LDY    A0  A4  B4    .     AC   BC     .      .       .
STA    .   85  95    .     8D   9D     99     91      .
STX    .   86  .     96    8E   .      .      .       .
STY    .   84  94    .     8C   .      .      .       .
AND    29  25  35    .     2D   3D     39     31      .
ORA    09  05  15    .     0D   1D     19     11      .
EOR    49  45  55    .     4D   5D     59     51      .
ADC    69  65  75    .     6D   7D     79     71      .
SBC    E9  E5  F5    .     ED   FD     F9     F1      .
CMP    C9  C5  D5    .     CD   DD     D9     D1      .
CPX    E0  E4  .     .     EC   .      .      .       .
CPY    C0  C4  .     .     CC   .      .      .       .
BIT    .   24  .     .     2C   .      .      .       .
INC    .   E6  F6    .     EE   FE     .      .       .
DEC    .   C6  D6    .     CE   DE     .      .       .
ASL    .   06  16    .     0E   1E     .      .       .
LSR    .   46  56    .     4E   5E     .      .       .
ROL    .   26  36    .     2E   3E     .      .       .
ROR    .   66  76    .     6E   7E     .      .       .
JMP    .   .   .     .     4C   .      .      .       6C
JSR    .   .   .     .     20   .      .      .       .
"""
IMPLIED = {
    0x0A: Op.ASL_A, 0x4A: Op.LSR_A, 0x2A: Op.ROL_A, 0x6A: Op.ROR_A,
    0xAA: Op.TAX, 0xA8: Op.TAY, 0x8A: Op.TXA, 0x98: Op.TYA,
    0xE8: Op.INX, 0xC8: Op.INY, 0xCA: Op.DEX, 0x88: Op.DEY,
    0x48: Op.PHA, 0x68: Op.PLA, 0x60: Op.RTS, 0x40: Op.RTI,
    0x18: Op.CLC, 0x38: Op.SEC, 0x9A: Op.TXS,
    0xEA: Op.NOP, 0x78: Op.NOP, 0xD8: Op.NOP,  # SEI and CLD change nothing on an NES without IRQs.
}  # fmt: skip
BRANCHES = {0x10: Op.BPL, 0x30: Op.BMI, 0x90: Op.BCC, 0xB0: Op.BCS, 0xD0: Op.BNE, 0xF0: Op.BEQ}
# LDA $2002; AND #$40; and a BEQ or BNE back to the LDA.
POLLS = {bytes.fromhex("AD0220 2940 F0F9"): Op.AWAIT_HIT, bytes.fromhex("AD0220 2940 D0F9"): Op.AWAIT_CLEAR}

READ_CYCLES = {"zp": 3, "zp,x": 4, "zp,y": 4, "abs": 4, "abs,x": 4, "abs,y": 4, "(zp),y": 5, "(abs)": 5}
FIXED_CYCLES = {Op.PHA: 3, Op.PLA: 4, Op.JSR: 6, Op.RTS: 6, Op.RTI: 6}
MAY_CROSS_A_PAGE = ("abs,x", "abs,y", "(zp),y")


def instruction_set() -> dict[int, tuple[Op, str]]:
    """The operation and addressing mode of each opcode."""
    modes, *rows = (line.split() for line in OPCODES.strip().splitlines())
    table = {opcode: (op, "implied") for opcode, op in IMPLIED.items()}
    table |= {opcode: (op, "branch") for opcode, op in BRANCHES.items()}
    for name, *opcodes in rows:
        for mode, opcode in zip(modes, opcodes, strict=True):
            if opcode != ".":
                table[int(opcode, 16)] = (Op[name], mode)
    return table


def cycles(op: Op, mode: str) -> int:
    if op == Op.JMP and mode == "abs":
        return 3
    modifies = op in (Op.INC, Op.DEC, Op.ASL, Op.LSR, Op.ROL, Op.ROR)
    always_crosses = mode in MAY_CROSS_A_PAGE and (modifies or op == Op.STA)
    return FIXED_CYCLES.get(op, READ_CYCLES.get(mode, 2) + 2 * modifies + always_crosses)


def decode(memory: NDArray[np.uint8]) -> NDArray[np.void]:
    """The instruction that starts at each address of the ROM. Any other address holds an illegal one."""
    program = np.zeros(len(memory), INSTRUCTION)
    for opcode, (op, mode) in instruction_set().items():
        at = ROM_START + np.flatnonzero(memory[ROM_START:-2] == opcode)
        byte = memory[at + 1].astype(np.int64)
        if mode == "implied":
            size, operand = 1, np.zeros_like(at)
        elif mode == "#n":
            size, operand = 2, at + 1
        elif mode == "branch":
            size, operand = 2, at + 2 + byte.astype(np.int8)
        elif "zp" in mode:
            size, operand = 2, byte
        else:
            size, operand = 3, byte | memory[at + 2].astype(np.int64) << 8
        program["op"][at] = np.where((op == Op.JMP) & (mode == "abs") & (operand == at), Op.WAIT, op)
        program["pointer"][at] = mode.startswith("(")
        program["x_mask"][at] = 0xFF if mode.endswith(",x") else 0
        program["y_mask"][at] = 0xFF if mode.endswith(",y") else 0
        program["operand"][at] = operand
        program["wrap"][at] = 0xFF if mode.startswith("zp") else 0xFFFF
        program["next"][at] = at + size
        program["cycles"][at] = cycles(op, mode)
        # These two follow nes-py, which charges more than a real 6502 for some crossings of a page.
        program["page_cycles"][at] = mode in MAY_CROSS_A_PAGE and op != Op.STA
        program["branch_cycles"][at] = np.where(operand >> 8 == (at + size) >> 8, 1, 3)
    for loop, op in POLLS.items():
        program["op"][memory.tobytes().index(loop)] = op
    return program
