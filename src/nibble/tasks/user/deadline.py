"""A time limit on a call that leaves it the main thread and SIGALRM, which many rewards need."""

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

_SIGNAL = signal.SIGVTALRM
_SECONDS_BETWEEN_TRIES = 0.1


class Overdue(BaseException):
    """Not an Exception, so that a reward's `except Exception` lets it through."""


def call_within[T](seconds: float, function: Callable[[], T]) -> T:
    """Raises Overdue inside `function` until it gives up. Off the main thread there is no limit."""
    if threading.current_thread() is not threading.main_thread():
        return function()
    deadline, thread, done = time.monotonic() + seconds, threading.get_ident(), threading.Event()
    raised: list[Overdue] = []
    running = False

    def interrupt(number: int, frame: FrameType | None) -> None:
        if running and time.monotonic() >= deadline:
            raised.append(Overdue())
            raise raised[-1]

    def watch() -> None:
        pause = min(seconds, threading.TIMEOUT_MAX)
        while not done.wait(pause):
            signal.pthread_kill(thread, _SIGNAL)
            pause = _SECONDS_BETWEEN_TRIES

    # The thread wakes a call that sleeps. The CPU timer reaches one that never lets a thread run, as a
    # regular expression or a huge power does.
    watcher = threading.Thread(target=watch, daemon=True)
    handler = signal.signal(_SIGNAL, interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS_BETWEEN_TRIES, _SECONDS_BETWEEN_TRIES)
    watcher.start()
    try:
        running = True
        result = function()
    finally:
        running = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        done.set()
        watcher.join()
        # The default would end the process if a last signal were still on its way.
        signal.signal(_SIGNAL, handler or signal.SIG_IGN)
    if raised:  # A bare `except` caught it, and the result is whatever that made up.
        raise raised[0]
    return result
