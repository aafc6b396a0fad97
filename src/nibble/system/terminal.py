"""Text for a terminal: tables, other people's text made harmless, and output that outlives its reader."""

import atexit
import errno
import fcntl
import os
import re
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from nibble.errors import Refusal

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_GONE_FOR_GOOD = (errno.EPIPE, errno.EIO, errno.EBADF, errno.ECONNRESET)


def inert(text: str) -> str:
    """A terminal would obey an escape sequence in it. Tabs and new lines stay."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def print_text(text: str, end: str = "\n") -> None:
    """A result that is someone else's text: inert on a terminal, and exact for a file or a program."""
    print(inert(text) if sys.stdout.isatty() else text, end=end, flush=True)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    cells = [[inert(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


@contextmanager
def only_results_on_stdout() -> Iterator[None]:
    """Meanwhile whatever is printed, by this process or by one that it starts, goes to stderr."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


class Unbreakable:
    """A stream that drops what it cannot write. A closed pipe or terminal is no reason to lose work."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with self._forgiving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._forgiving():
            self._stream.flush()

    def isatty(self) -> bool:
        with self._forgiving():
            return self._stream.isatty()
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in _GONE_FOR_GOOD:
                _discard(self._stream)
            else:  # A full disk may clear. But Python exits with 120 if its own last flush fails.
                atexit.unregister(_flush_or_discard)
                atexit.register(_flush_or_discard)
        except (ValueError, AttributeError):  # It is closed, or the process began without it.
            pass


def _flush_or_discard() -> None:
    for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
        try:
            stream.flush()
        except (OSError, ValueError):
            _discard(stream)


def _discard(stream: Any) -> None:
    """Sends it to the null device, and under `2>&1` its twin too, so that no later `print` fails."""
    with suppress(OSError, ValueError), open(os.devnull, "wb") as null:  # noqa: PTH123
        broken = os.fstat(number := stream.fileno())
        for twin in {number, 1, 2}:
            with suppress(OSError):
                if os.path.samestat(os.fstat(twin), broken):
                    os.dup2(null.fileno(), twin)


@contextmanager
def unbreakable_output() -> Iterator[None]:
    """Meanwhile nobody's `print` fails, be it a library's or a reward's."""
    before = {name: getattr(sys, name) for name in ("stdout", "stderr")}
    wrapped = {name: Unbreakable(stream) for name, stream in before.items()}
    for name, stream in wrapped.items():
        setattr(sys, name, stream)
    try:
        yield
    finally:
        for name, stream in wrapped.items():
            stream.flush()
            if getattr(sys, name) is stream:
                setattr(sys, name, before[name])


def print_error(error: BaseException) -> None:
    """A refusal or a failed system call as one line, and anything else with its traceback."""
    is_expected = isinstance(error, Refusal | OSError)
    text = f"nibble: {error}\n" if is_expected else "".join(traceback.format_exception(error))
    with _once_among_ranks(text) if is_expected else nullcontext(True) as is_new:
        if is_new:
            print(inert(text), end="", file=Unbreakable(sys.stderr), flush=True)


@contextmanager
def _once_among_ranks(text: str) -> Iterator[bool]:
    """Whether no other rank on this node has said it. Most refusals reach all, but any rank may be alone.

    torchrun gives each rank a folder for errors, within one of the run's own. It ends all ranks when one
    exits, so the others wait while the first speaks.
    """
    with ExitStack() as exits:
        is_new = True
        if own := os.environ.get("TORCHELASTIC_ERROR_FILE"):
            with suppress(OSError, IndexError):
                file = exits.enter_context((Path(own).parents[1] / "nibble-refusals").open("a+b", 0))
                fcntl.flock(file, fcntl.LOCK_EX)
                file.seek(0)
                is_new = (said := text.encode(errors="replace")) not in file.read()
                file.write(said)
        yield is_new
