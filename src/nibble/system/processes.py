"""A command and every process that it starts, which all end together."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

import psutil

SECONDS_TO_TIDY_UP = 5
SECONDS_TO_DIE = 30


class ProcessTree:
    """Ranks sit in sessions of their own, where a signal to a process group would miss them."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        """The options are Popen's. With `start_new_session`, orphans that stay in that session count too."""
        options.setdefault("stdin", subprocess.DEVNULL)
        self.command = subprocess.Popen(command, **options)
        self._root = psutil.Process(self.command.pid)
        self._seen, self._leads_session = {self._root}, bool(options.get("start_new_session"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        if self.status() is None:
            self.command.terminate()
        self.end(SECONDS_TO_TIDY_UP)

    def status(self) -> int | None:
        """As a shell gives it, or None while the command runs. Notes its descendants, who may outlive it."""
        self._note_descendants([self._root])
        code = self.command.poll()
        return code if code is None or code >= 0 else 128 - code

    def ask_to_stop(self, launcher: bool) -> None:
        """A launcher's children are asked in its place: torchrun would give them only 30 s to save."""
        with suppress(psutil.Error):
            for process in (launcher and self._root.children()) or [self._root]:
                process.send_signal(signal.SIGTERM)

    def end(self, seconds: float = 0) -> None:
        """Kills all, once the command has had `seconds` to exit. Returns when what they held is free."""
        with suppress(subprocess.TimeoutExpired):
            self.command.wait(seconds)
        for candidate in psutil.process_iter() if self._leads_session else ():
            with suppress(OSError):
                if os.getsid(candidate.pid) == self.command.pid:
                    self._seen.add(candidate)
        self._note_descendants(list(self._seen))
        for process in self._seen:
            with suppress(psutil.Error):
                process.kill()
        self.command.wait()
        deadline = time.monotonic() + SECONDS_TO_DIE
        while any(map(_is_alive, self._seen)) and time.monotonic() < deadline:
            time.sleep(0.02)

    def _note_descendants(self, parents: Sequence[psutil.Process]) -> None:
        for parent in parents:
            with suppress(psutil.Error):
                self._seen.update(parent.children(recursive=True))
        self._seen = {process for process in self._seen if process.is_running()}


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
