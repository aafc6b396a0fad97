"""A time limit on a call that leaves it the main thread and SIGALRM, which many rewards need."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

_SIGNAL = signal.SIGVTALRM
_SECONDS_BETWEEN_TRIES = 0.1


class Overdue(BaseException):
    """Not an Exception, so that a reward's `except Exception` lets it through."""


def own_time(process: int | None = None) -> float:
    """A clock that stands still while a process's main thread waits for a core, where Linux tells that."""
    with suppress(OSError, IndexError, ValueError):
        waited = int(Path(f"/proc/{process or os.getpid()}/schedstat").read_bytes().split()[1])
        return time.monotonic() - waited / 1e9
    return time.monotonic()


@contextmanager
def interrupting(is_overdue: Callable[[], bool], interrupt: Callable[[FrameType], None]) -> Iterator[None]:
    """Calls `interrupt` inside the main thread's work while that is overdue. Other threads have no limit."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    thread, done = threading.get_ident(), threading.Event()

    def handle(number: int, frame: FrameType | None) -> None:
        if frame and is_overdue():
            interrupt(frame)

    def watch() -> None:
        while not done.wait(_SECONDS_BETWEEN_TRIES):
            if is_overdue():
                signal.pthread_kill(thread, _SIGNAL)

    # The thread wakes a call that sleeps. The CPU timer reaches one that never lets a thread run, as a
    # regular expression or a huge power does.
    watcher = threading.Thread(target=watch, daemon=True)
    handler = signal.signal(_SIGNAL, handle)
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS_BETWEEN_TRIES, _SECONDS_BETWEEN_TRIES)
    watcher.start()
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        done.set()
        watcher.join()
        # The default would end the process if a last signal were still on its way.
        signal.signal(_SIGNAL, handler or signal.SIG_IGN)
