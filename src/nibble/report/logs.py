"""One training folder: its settings, and its log as far as that is whole."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nibble.report.records import RunRecord, Unreadable, read_record


@dataclass(frozen=True)
class RunLog:
    record: RunRecord
    lines: list[dict[str, Any]]
    # Why the log stops short, if it does. `lines` then holds the steps before that point.
    fault: str | None = None

    def series(self, key: str, prompt: str | None = None) -> np.ndarray:
        """A value for each step, NaN where none was logged. `prompt` picks from a by-prompt field."""
        values = [line.get(key) for line in self.lines]
        if prompt is not None:
            values = [value.get(prompt) if isinstance(value, dict) else None for value in values]
        return np.array([value if is_number(value) else np.nan for value in values], dtype=float)

    @property
    def steps(self) -> np.ndarray:
        return np.arange(1, len(self.lines) + 1)

    @property
    def reward(self) -> np.ndarray:
        return self.series("reward_mean")

    @property
    def solved(self) -> np.ndarray:
        said_so = np.array([line.get("state") == "solved" for line in self.lines])
        return said_so | (self.series("clear_rate") == 1)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def read_run(folder: Path, kind: str | None = None) -> RunLog:
    """Reads up to the first line that is torn or out of order. A log with no whole line is unreadable."""
    path = folder / "metrics.jsonl"
    if not path.is_file():
        raise Unreadable(f"{path} is missing")
    record = read_record(folder / "run.json", RunRecord)
    if kind not in (None, record.kind):
        raise Unreadable(f"{folder} holds an {record.kind} run, not an {kind} run")
    planned = record.settings.get("steps")
    if not isinstance(planned, int) or planned < 1:
        raise Unreadable(f"{folder / 'run.json'} does not say how many steps were planned")

    lines: list[dict[str, Any]] = []
    fault = None
    for step, text in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            lines.append(_parse(text, step, "reward_mean" if record.kind == "rl" else "step"))
        except ValueError as error:
            fault = f"{path}: line {step} {error}"
            break
    if fault is None and len(lines) < (record.ended_by_callback or planned):
        fault = f"{path} ends after {len(lines)} of {planned} steps"
    if not lines:
        raise Unreadable(fault)
    return RunLog(record, lines, fault)


def _parse(text: bytes, step: int, needed: str) -> dict[str, Any]:
    try:
        line = json.loads(text)
    except ValueError:
        raise ValueError("is torn") from None
    if not isinstance(line, dict) or line.get("step") != step:
        raise ValueError(f"is not step {step}")
    if not is_number(line.get(needed)) and not (line.get("groups") == 0 and line.get("dropped_groups")):
        raise ValueError(f"has no finite {needed}")
    return line
