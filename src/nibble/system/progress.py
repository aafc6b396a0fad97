"""Progress bars and notices, on stderr so that stdout stays for results. No failure to print is an error.

While a bar or an activity is open, a thread shows what is under way, however long the work itself blocks.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from rich.console import Console
from rich.live import Live
from rich.text import Text

from nibble.system.terminal import Unbreakable, inert

SECONDS_BETWEEN_LINES = 5
SECONDS_BETWEEN_FRAMES = 0.5
SECONDS_UNSHOWN = 1  # Quicker work would only make a terminal flicker.
BAR_WIDTH = 20
_ranks_will_repeat = ContextVar("ranks_will_repeat", default=False)


class Advance(Protocol):
    def __call__(self, amount: int = 1, note: str = "") -> None: ...


def notice(text: str) -> None:
    """Control characters in it are shown, and not obeyed."""
    _display.say(text)


def common_notice(text: str) -> None:
    """Of what every process rank finds alike, so only the first says it."""
    if is_first_rank() and not _ranks_will_repeat.get():
        notice(text)


@contextmanager
def before_ranks() -> Iterator[None]:
    """Checks that the process ranks will make again, which leave their common notices to those."""
    token = _ranks_will_repeat.set(True)
    try:
        yield
    finally:
        _ranks_will_repeat.reset(token)


@contextmanager
def activity(title: str) -> Iterator[None]:
    """Names work of unknown length. Work that is quick leaves nothing behind."""
    with _display.showing(_Work(title, time.monotonic())):
        yield


@contextmanager
def timed(title: str) -> Iterator[None]:
    """A whole job, which is never silent, and ends by saying what it took. Inside another it does nothing."""
    if _display.is_timed:
        yield
        return
    with _display.showing(job := _Work(title, time.monotonic(), is_job=True)):
        yield
    if is_first_rank():
        notice(f"{title} took {_clock(time.monotonic() - job.began)}")


@contextmanager
def progress(title: str, total: int, done: int = 0, quiet_if_quick: bool = False) -> Iterator[Advance]:
    """A bar on a terminal, and anywhere else, such as in a log, a new line with one every few seconds.

    With `quiet_if_quick`, work that ends before the first of those lines leaves nothing behind.
    """
    bar = _Bar(title, time.monotonic(), total=total, done=done)

    def advance(amount: int = 1, note: str = "") -> None:
        if not is_first_rank():
            return
        bar.advance(amount, note, now := time.monotonic())
        if bar.done < total:
            _display.log(early=SECONDS_BETWEEN_FRAMES)
        elif not (bar.has_ended or (quiet_if_quick and now - bar.began < SECONDS_BETWEEN_LINES)):
            bar.has_ended = True
            notice(f"{bar.standing()}{'in' if _display.is_timed else 'took'} {_clock(now - bar.began)}")

    with _display.showing(bar):
        yield advance


@dataclass(eq=False)
class _Work:
    title: str
    began: float
    is_job: bool = False
    has_ended: bool = False

    def line(self, now: float) -> str:
        return f"{self.title}, {_clock(now - self.began)} so far"


@dataclass(eq=False)
class _Bar(_Work):
    total: int = 0
    done: int = 0
    note: str = ""
    first: tuple[float, int] | None = None
    """The time and the count at the first advance. Compiling and a first evaluation come before it."""
    left: float | None = None

    def advance(self, amount: int, note: str, now: float) -> None:
        self.done, self.note = self.done + amount, note
        self.first = since, before = self.first or (now, self.done)
        if self.done > before:
            self.left = (now - since) * (self.total - self.done) / (self.done - before)

    def standing(self) -> str:
        share = min(self.done / max(self.total, 1), 1.0)
        note = f"{self.note}  " if self.note else ""
        return f"{self.title} [{'#' * int(share * BAR_WIDTH):<{BAR_WIDTH}}] {share:4.0%} {note}"

    def line(self, now: float) -> str:
        clock = f"{_clock(now - self.began)} so far" if self.left is None else f"{_clock(self.left)} left"
        return self.standing() + clock


class _Stderr:
    """Whatever `sys.stderr` is at the time. Rich would exit the program at a broken pipe."""

    def __getattr__(self, name: str) -> Any:
        if name == "rich_proxied_file":
            raise AttributeError(name)
        return getattr(Unbreakable(getattr(sys.stderr, "rich_proxied_file", sys.stderr)), name)


class _Display:
    def __init__(self) -> None:
        stderr: Any = _Stderr()
        self._console = Console(file=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._open: list[_Work] = []
        self._lock = threading.RLock()
        self._last_line = 0.0
        self._live: Live | None = None
        self._idle = threading.Event()

    @property
    def is_timed(self) -> bool:
        return any(work.is_job for work in self._open)

    @property
    def _can_redraw(self) -> bool:
        return self._console.is_terminal and not self._console.is_dumb_terminal

    def say(self, text: str) -> None:
        with self._lock:
            self._last_line = time.monotonic()
            self._console.print(inert(text))

    @contextmanager
    def showing(self, work: _Work) -> Iterator[None]:
        with self._lock:
            if not self._open:
                self._last_line, self._idle = time.monotonic(), threading.Event()
                threading.Thread(target=self._keep_showing, args=(self._idle,), daemon=True).start()
            self._open.append(work)
        try:
            yield
        finally:
            with self._lock:
                self._open.remove(work)
                if not self._open:
                    self._idle.set()
                if self._live and not self._lines():
                    self._live.stop()
                    self._live = None

    def log(self, early: float = 0) -> None:
        """Off a terminal, a line if one is due. A bar with news comes `early`, and so before the thread."""
        with self._lock:
            is_due = time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES - early
            if is_due and not self._can_redraw and self._lines():
                self.say("; ".join(self._lines()))

    def _keep_showing(self, idle: threading.Event) -> None:
        while is_first_rank() and not idle.wait(SECONDS_BETWEEN_FRAMES):
            with self._lock:
                if self._can_redraw:
                    self._draw()
                self.log()

    def _draw(self) -> None:
        lines = self._lines(SECONDS_UNSHOWN)
        if not self._live and lines:
            # What is printed meanwhile goes above the bar, unless it is a result on its way to a file.
            shares_terminal = Unbreakable(sys.stdout).isatty()
            self._live = Live(
                console=self._console, auto_refresh=False, transient=True, redirect_stdout=shares_terminal
            )
            self._live.start()
        if self._live:
            self._live.update(Text(inert("\n".join(lines)), no_wrap=False, overflow="fold"), refresh=True)

    def _lines(self, least_seconds: float = 0) -> list[str]:
        """The outermost first. A job speaks only for the stretches that nothing else names."""
        now, unfinished = time.monotonic(), [work for work in self._open if not work.has_ended]
        named = [
            work.line(now) for work in unfinished if not work.is_job and now - work.began >= least_seconds
        ]
        return named or [
            f"{job.title}: working, {_clock(now - job.began)} so far" for job in unfinished if job.is_job
        ]


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def _begin_anew() -> None:
    """A forked child has no thread, and might find the lock held."""
    global _display
    _display = _Display()


_display = _Display()
os.register_at_fork(after_in_child=_begin_anew)
