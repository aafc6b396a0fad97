"""Progress bars and notices, on stderr so that stdout stays for results."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

SECONDS_BETWEEN_LINES = 5
BAR_WIDTH = 20

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Advance(Protocol):
    def __call__(self, amount: int = 1, note: str = "") -> None: ...


def notice(text: str) -> None:
    _console.print(text)


@contextmanager
def progress(title: str, total: int, done: int = 0, quiet_if_quick: bool = False) -> Iterator[Advance]:
    """A bar on a terminal, and anywhere else, such as in a log, a new line with one every few seconds.

    With `quiet_if_quick`, work that ends before the first of those lines leaves nothing behind.
    """
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    bar = Progress(*columns, console=_console, refresh_per_second=2, transient=quiet_if_quick)
    task = bar.add_task(title, total=total, completed=done, note="")
    began = last_line = time.monotonic()
    done_before = done

    def advance(amount: int = 1, note: str = "") -> None:
        nonlocal done, last_line
        done, now = done + amount, time.monotonic()
        # Rich's own estimate looks back 30 seconds, and has none when a step takes longer.
        left = (now - began) * (total - done) / max(done - done_before, 1)
        clock = f"{_clock(left)} left" if done < total else f"took {_clock(now - began)}"
        note = f"{note}  {clock}".lstrip()
        ends_aloud = done >= total and not (quiet_if_quick and last_line == began)
        if _console.is_terminal:
            bar.update(task, completed=done, note=note)
        elif ends_aloud or now - last_line >= SECONDS_BETWEEN_LINES:
            last_line = now
            share = min(done / max(total, 1), 1.0)
            notice(f"{title} [{'#' * int(share * BAR_WIDTH):<{BAR_WIDTH}}] {share:4.0%} {note}")

    if _console.is_terminal:
        with bar:
            yield advance
    else:
        yield advance


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
