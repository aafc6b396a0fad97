"""How a run ends: a signal that waits for the step, and the ranks' leave of each other."""

import gc
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist


class StopRequest:
    """A signal waits for the step. A second Ctrl-C abandons the step if it `can`, and a third in any case."""

    def __init__(self, can_abandon: Callable[[], bool]) -> None:
        self.signal, self._interrupts, self._can_abandon = 0, 0, can_abandon

    def listen(self, exits: ExitStack) -> None:
        if threading.current_thread() is threading.main_thread():
            is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (not is_under_nohup)):
                exits.callback(signal.signal, number, signal.signal(number, self._hear))

    @property
    def status(self) -> int:
        """To exit with. It may be another rank that was signalled."""
        return 128 + (self.signal or signal.SIGTERM)

    def _hear(self, number: int, _: Any) -> None:
        self.signal = number
        self._interrupts += number == signal.SIGINT
        if number == signal.SIGINT and self._interrupts >= (2 if self._can_abandon() else 3):
            raise KeyboardInterrupt


def leave_ranks() -> None:
    """For exit and no sooner, since a script may go on to another run."""
    if dist.is_initialized():
        gc.collect()  # NCCL waits for every graph that captured one of its calls.
        dist.destroy_process_group()
