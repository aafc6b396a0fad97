"""The trainer's open calls of a user's code, wherever that runs, and which failures get another try."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nibble.tasks.settings import TaskSettings
from nibble.tasks.user.failure import Failure
from nibble.tasks.user.host import Host, Replies
from nibble.tasks.user.process import UserProcess

MOST_HANGS_IN_A_ROW = 3


class Calls:
    def __init__(self, host: Host | UserProcess, settings: TaskSettings) -> None:
        self._host, self._settings = host, settings
        self.retries, self._last_hang = 0, -math.inf
        self._groups: dict[int, int] = {}
        """Of each call that the host has."""
        self._paused: dict[int, tuple[float, Any, int]] = {}
        self._hung: list[int] = []
        """The groups of those that hung one after another, since the last that did not."""

    @property
    def is_busy(self) -> bool:
        return bool(self._groups or self._paused)

    def send(self, key: int, request: Any, group: int, pause: float = 0) -> None:
        if pause:
            self._paused[key] = time.monotonic() + pause, request, group
        else:
            self._groups[key] = group
            self._host.send(key, request)

    def receive(self, seconds: float) -> Replies:
        """It may return sooner, with none."""
        for key in [key for key, (due, _, _) in self._paused.items() if due <= time.monotonic()]:
            self.send(key, *self._paused.pop(key)[1:])
        if not self._groups:
            time.sleep(min(seconds, 0.02) if self._paused else 0)
            return []
        replies, hang = self._host.receive(seconds), None
        for key, reply in replies:
            group, kind = self._groups.pop(key), reply.kind if isinstance(reply, Failure) else None
            if kind not in ("overdue", "lost"):
                self._hung = []
            elif kind == "overdue" and time.monotonic() - self._last_hang > self._settings.reward_seconds / 2:
                hang, self._last_hang = reply, time.monotonic()
                self._hung.append(group)
        if hang and len(self._hung) >= MOST_HANGS_IN_A_ROW and self._groups:
            return replies + self._give_up(hang)
        return replies

    def pause_after(self, failures: Sequence[Failure]) -> float | None:
        """Before another try of a call that has failed so, or None if it gets none."""
        if failures[-1].kind == "lost":
            return 0.0
        own = [failure.kind for failure in failures if failure.kind != "lost"]
        if failures[-1].is_final or len(own) > self._settings.reward_retries or own.count("overdue") > 1:
            return None
        self.retries += 1
        return 2.0 ** (len(own) - 1) - 1

    def close(self) -> None:
        self._groups, self._paused = {}, {}
        self._host.close()

    def _give_up(self, hang: Failure) -> Replies:
        """A queue of calls that each hang in turn would take hours. If few groups hung, the others go on."""
        hung, groups, self._groups = set(self._hung), self._groups, {}
        self._host.close()
        failure, lost = replace(hang, is_final=True), self._host.origin.lost()
        is_general = len(hung) >= MOST_HANGS_IN_A_ROW
        return [(key, failure if is_general or group in hung else lost) for key, group in groups.items()]
