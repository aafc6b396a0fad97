"""Plan files: a level, and the buttons held for so many frames, counted from `env.reset()`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibble.errors import Refusal
from nibble.system.text import fold, look_up, parse_json, read_text
from nibble.tasks.mario.engine import BUTTONS, Inputs, check_level

MOST_FRAMES = 20_000  # The game's clock runs out in less than half of this.
LONGEST_FILE = 10_000_000  # Characters.

_BUTTONS_BY_LOWER_NAME = {name.lower(): bit for name, bit in BUTTONS.items()} | {"noop": 0}


@dataclass(frozen=True)
class Plan:
    level: str
    inputs: Inputs

    def to_json(self) -> dict[str, Any]:
        inputs = [
            [[name for name, bit in BUTTONS.items() if buttons & bit], frames]
            for buttons, frames in self.inputs
        ]
        return {"level": self.level, "inputs": inputs}

    @staticmethod
    def from_json(value: Any) -> "Plan":
        fields = value if isinstance(value, dict) else {}
        level, entries = look_up(fields, "level", "in the plan"), look_up(fields, "inputs", "in the plan")
        if level is None or not isinstance(entries, list):
            raise Refusal('a plan looks like {"level": "1-1", "inputs": [[["right", "B"], 24]]}')
        level = check_level(level)
        inputs = [_read_input(number, entry) for number, entry in enumerate(entries, start=1)]
        if sum(frames for _, frames in inputs) > MOST_FRAMES:
            raise Refusal(f"the plan is longer than the limit of {MOST_FRAMES:,} frames")
        return Plan(level, inputs)


def read_plan(path: Path) -> Plan:
    value = parse_json(read_text(path, LONGEST_FILE), str(path))
    try:
        return Plan.from_json(value)
    except Refusal as refusal:
        raise Refusal(f"{path}: {refusal}") from None


def _read_input(number: int, entry: Any) -> tuple[int, int]:
    if not (isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], list)):
        raise Refusal(f'input {number} must be buttons and frames, such as [["right", "B"], 24]')
    names, frames = entry
    if isinstance(frames, float) and frames.is_integer():
        frames = int(frames)
    if type(frames) is not int or frames < 0:
        raise Refusal(f"input {number} must last a whole number of frames, 0 or more, not {frames!r:.40}")
    buttons = 0
    for name in names:
        if not isinstance(name, str) or fold(name) not in _BUTTONS_BY_LOWER_NAME:
            raise Refusal(f"input {number} has the unknown button {name!r:.40}: use {', '.join(BUTTONS)}")
        buttons |= _BUTTONS_BY_LOWER_NAME[fold(name)]
    return buttons, frames
