"""What went wrong in a user's code, and on which of its lines."""

import math
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from nibble.system.terminal import inert

LIMIT = "; the setting reward_seconds is that limit"
LARGEST = 3e38  # Advantages are fp32 in the end.

Frames = Sequence[tuple[str, int]]
"""Files and lines, the outermost first."""


class Misfit(Exception):
    """The user's code ran, but is not what it has to be. The text follows that code's name."""


@dataclass(frozen=True)
class Failure:
    kind: str
    """Equal for two calls that failed in the same way."""
    cause: str
    place: str
    sample: int | None = None
    is_final: bool = False
    """It is not worth another try."""


@dataclass(frozen=True)
class Origin:
    """Of some code."""

    file: Path | None
    place: str

    def line_in(self, frames: Frames) -> str:
        """The innermost of `frames` that is in this file or in one beside it."""
        for name, line in reversed(frames):
            file = Path(name)
            if self.file and (file == self.file or (file.parent == self.file.parent and file.is_file())):
                return f"{name}, line {line}"
        return self.place

    def raised(self, error: BaseException) -> Failure:
        if isinstance(error, RuntimeError) and isinstance(error.__cause__, StopIteration):
            error = error.__cause__  # A generator, as every call is here, turns it into the other.
        place = self.line_in(frames_of(error))
        cause = str(error) if isinstance(error, Misfit) else f"raised {describe(error)}"
        return Failure(f"{type(error)} {place}", cause, place)

    def overdue(self, seconds: float, frames: Frames) -> Failure:
        return Failure("overdue", f"did not return within {seconds:g} seconds", self.line_in(frames))

    def lost(self) -> Failure:
        """Of a call that is not to blame."""
        return Failure("lost", "was started anew after another call hung or ended its process", self.place)


def describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return inert(
            f"SystemExit, by calling sys.exit({'' if error.code is None else repr(error.code):.200})"
        )
    return inert(" ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")[:300])


def frames_of(error: BaseException) -> list[tuple[str, int]]:
    return [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]


def frames_up_to(frame: FrameType | None) -> Frames:
    stack = traceback.walk_stack(frame) if frame else ()
    return [(each.f_code.co_filename, line) for each, line in stack][::-1]


def is_finite_number(value: Any) -> bool:
    return fault_of_number(value) is None


def fault_of_number(value: Any) -> str | None:
    try:
        if math.isfinite(value):
            return None if abs(value) < LARGEST else f"which overflows fp32 (the limit is {LARGEST:g})"
    except OverflowError:
        return f"which overflows fp32 (the limit is {LARGEST:g})"
    except (TypeError, ValueError, RuntimeError):
        pass
    return "not a finite number"
