"""Films a plan in nes-py."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from nibble.system.files import atomic_path
from nibble.system.records import first_bytes, require_replaceable
from nibble.tasks.mario.engine import Outcome, needs_extra
from nibble.tasks.mario.plans import Plan
from nibble.tasks.mario.referee import Referee

FRAMES_A_PICTURE = 3
PICTURE_MS = 60  # The ROM is the European one, which runs at 50 frames a second.
LAST_PICTURE_MS = 1500
MOST_BYTES = 1_500_000
MOST_STRIDE = 4
FRAMES_AFTER_END = 45  # Long enough to slide down the pole, and too short to leave it.
HIDDEN_ROWS = 8  # A television hides the top and bottom of the picture.


def is_film(path: Path) -> bool:
    """A GIF of the size of the game's picture."""
    return first_bytes(path, 10) == b"GIF89a" + struct.pack("<2H", 256, 240 - 2 * HIDDEN_ROWS)


def film(plan: Plan, path: Path, most_bytes: float = MOST_BYTES) -> Outcome:
    """Writes a GIF at the game's own speed, and returns nes-py's verdict."""
    require_replaceable(path, is_film(path))
    with needs_extra("a GIF"):
        from PIL import Image
    referee = Referee(plan.level)
    pictures = []
    frames = 0

    def watch(screen: Any) -> None:
        nonlocal frames
        if frames % FRAMES_A_PICTURE == 0:
            picture = Image.fromarray(np.ascontiguousarray(screen[HIDDEN_ROWS:-HIDDEN_ROWS]))
            pictures.append(picture.quantize(64, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE))
        frames += 1

    watch(referee.env.screen)
    outcome = referee.advance(referee.start, plan.inputs, watch).outcome
    if outcome.ended:
        referee.coast(FRAMES_AFTER_END, watch)
    with atomic_path(path) as draft:
        for stride in range(1, MOST_STRIDE + 1):  # A long film gets fewer pictures, at the same speed.
            first, *rest = [*pictures[:-1:stride], pictures[-1]]
            durations = [PICTURE_MS * stride] * len(rest) + [LAST_PICTURE_MS]
            first.save(draft, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
            if draft.stat().st_size < most_bytes:
                break
    return outcome
