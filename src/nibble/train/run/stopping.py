"""How a run ends: a signal that waits for the step, and the ranks' leave of each other."""

import gc
import signal
import threading
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0

    def listen(self, exits: ExitStack) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                exits.callback(signal.signal, number, signal.signal(number, self._hear))

    @property
    def status(self) -> int:
        """To exit with. It may be another rank that was signalled."""
        return 128 + (self.signal or signal.SIGTERM)

    def _hear(self, number: int, _: Any) -> None:
        if self.signal == number == signal.SIGINT:  # A second Ctrl-C does not wait.
            raise KeyboardInterrupt
        self.signal = number


def leave_ranks() -> None:
    """For exit and no sooner, since a script may go on to another run."""
    if dist.is_initialized():
        gc.collect()  # NCCL waits for every graph that captured one of its calls.
        dist.destroy_process_group()
