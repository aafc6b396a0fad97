"""A command and every process that it starts, which all end together."""

import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, Self

import psutil

SECONDS_TO_TIDY_UP = 5


class ProcessTree:
    """Ranks sit in sessions of their own, where a signal to a process group would miss them."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], log: IO[bytes] | None = None) -> None:
        self._command = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self._root = psutil.Process(self._command.pid)
        self._seen = {self._root}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        if self.status() is None:
            self._command.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._command.wait(SECONDS_TO_TIDY_UP)
        self.status()
        for process in self._seen:
            with suppress(psutil.Error):
                process.kill()
        self._command.wait()

    def status(self) -> int | None:
        """As a shell gives it, or None while the command runs. Notes its descendants, who may outlive it."""
        with suppress(psutil.Error):
            self._seen.update(self._root.children(recursive=True))
        self._seen = {process for process in self._seen if process.is_running()}
        code = self._command.poll()
        return code if code is None or code >= 0 else 128 - code

    def ask_to_stop(self, launcher: bool) -> None:
        """A launcher's children are asked in its place: torchrun would give them only 30 s to save."""
        with suppress(psutil.Error):
            for process in (launcher and self._root.children()) or [self._root]:
                process.send_signal(signal.SIGTERM)
