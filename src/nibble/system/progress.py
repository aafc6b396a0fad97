"""Progress bars and notices, on stderr so that stdout stays for results."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 5
BAR_WIDTH = 20

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Advance(Protocol):
    def __call__(self, amount: int = 1, note: str = "") -> None: ...


def notice(text: str) -> None:
    _console.print(text)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Advance]:
    """A bar on a terminal, and anywhere else, such as in a log, a new line with one every few seconds."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
    )
    bar = Progress(*columns, console=_console, refresh_per_second=2)
    task = bar.add_task(title, total=total, completed=done, note="")
    last_line = time.monotonic()

    def advance(amount: int = 1, note: str = "") -> None:
        nonlocal done, last_line
        done += amount
        if _console.is_terminal:
            bar.update(task, completed=done, note=note)
        elif done >= total or time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            share = min(done / max(total, 1), 1.0)
            notice(f"{title} [{'#' * int(share * BAR_WIDTH):<{BAR_WIDTH}}] {share:4.0%} {note}".rstrip())

    if _console.is_terminal:
        with bar:
            yield advance
    else:
        yield advance
