"""A user's file in a process of its own, which can be killed however it hangs, and is then started anew."""

import contextlib
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing import Pipe
from typing import Any

from nibble.errors import Refusal
from nibble.system.processes import ProcessTree
from nibble.system.progress import activity
from nibble.tasks.user.deadline import own_time
from nibble.tasks.user.failure import Failure, Frames, Origin, describe
from nibble.tasks.user.host import LOADING_SECONDS, Replies
from nibble.tasks.user.worker import STATUS, UNSENT, Duty, Named

DUMP_SECONDS = 0.3
GRACE_SECONDS = 2.0
"""How long after its own deadline the process has to report, before it is killed."""
CLOSING_SECONDS = 30.0
"""The most that it gets to close the environments under way."""

# Not multiprocessing: `spawn` would run the user's script again, and `fork` is unsafe beside torch's threads.
_START = "import sys; sys.path[:] = sys.argv[5:]; from nibble.tasks.user.worker import serve; serve()"
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+)')


class UserProcess:
    """Once it has a duty, it takes requests as a `Host` does."""

    def __init__(self, named: Named) -> None:
        self.named, self.origin = named, Origin(named.file, str(named.file))
        self._open: set[int] = set()
        self._unsent: Replies = []
        self._stuck_for, self._is_spoilt = 0.0, False
        self._not_started: Failure | None = None
        if isinstance(loaded := self._start(), Failure):
            raise Refusal(f"cannot load {named.name} ({loaded.place}): the file {loaded.cause}")
        self.parameters, self.origin, self.is_environment = loaded

    def take_on(self, duty: Duty) -> Any:
        """As `Host.check`."""
        self._duty = duty
        with activity(f"loading {self.named.file.name}"):
            return self._ask(duty)

    def send(self, key: int, request: Any) -> None:
        if not self._open:
            self._stuck_for = 0.0
            if self._is_spoilt or self._process.poll() is not None:
                self.close()
        if not (self._stop.alive or self._not_started):
            started = self._start()
            started = started if isinstance(started, Failure) else self.take_on(self._duty)
            self._not_started = started if isinstance(started, Failure) else None
        if self._not_started:
            self._unsent.append((key, self._not_started))
            return
        try:
            pickled = pickle.dumps(request)
        except Exception as error:
            cause = f"{UNSENT}: {describe(error)}"
            self._unsent.append((key, Failure("unsent", cause, self.origin.place, is_final=True)))
            return
        self._open.add(key)
        self._sender.submit(self._connection.send, (key, pickled))

    def receive(self, seconds: float) -> Replies:
        replies, self._unsent, self._not_started = self._unsent, [], None
        try:
            while self._open and self._connection.poll(0 if replies else min(seconds, 0.1)):
                replies.append(reply := self._connection.recv())
                self._open.discard(reply[0])
                if isinstance(reply[1], Failure) and reply[1].kind == "overdue" and not self._duty.cast:
                    self._is_spoilt = True  # Its threads and children may still be at work.
        except (EOFError, OSError):
            return replies + self._lose(self._ended())
        if replies or not self._open:
            return replies
        if self._process.poll() is not None and not self._connection.poll():  # A child has its pipe.
            return self._lose(self._ended())
        return self._lose(self._hangs(self._duty.seconds)) if self._is_stuck() else []

    def close(self) -> None:
        if self._stop.alive and hasattr(self, "_duty") and self._duty.cast:
            self._hang_up()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(min(self._duty.seconds, CLOSING_SECONDS))
        self._stop()
        self._open, self._unsent, self._is_spoilt = set(), [], False

    def _start(self) -> Any:
        exits = contextlib.ExitStack()
        self._dump, self._status = (exits.enter_context(tempfile.TemporaryFile()) for _ in range(2))  # noqa: SIM115
        os.pwrite(self._status.fileno(), STATUS.pack(-1, -1), 0)
        (self._connection, theirs), (lifeline, ours) = Pipe(), Pipe(duplex=False)
        descriptors = [each.fileno() for each in (theirs, self._dump, self._status, lifeline)]
        with theirs, lifeline:
            tree = ProcessTree(
                [sys.executable, "-uc", _START, *map(str, descriptors + sys.path)],
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the trainer, which may finish its step first.
            )
        self._process, self._seen = tree.command, (b"", 0.0)
        self._sender = ThreadPoolExecutor(1)  # A process that is stuck reads nothing, and `send` would wait.
        self._hang_up = partial(_hang_up, self._connection)
        exits.callback(ours.close)
        exits.callback(self._connection.close)
        exits.callback(self._sender.shutdown, wait=False, cancel_futures=True)
        exits.callback(tree.end, GRACE_SECONDS)
        exits.callback(self._hang_up)
        self._stop = weakref.finalize(self, exits.close)
        with activity(f"loading {self.named.file.name}"):
            return self._ask(self.named)

    def _ask(self, request: Any) -> Any:
        """While it loads."""
        try:
            self._connection.send(request)
            reply = (
                self._connection.recv()
                if self._connection.poll(LOADING_SECONDS)
                else self._hangs(LOADING_SECONDS)
            )
        except (EOFError, OSError):
            reply = self._ended()
        except BaseException:
            self._kill()
            raise
        if isinstance(reply, Failure):
            self._kill()
        return reply

    def _is_stuck(self) -> bool:
        """It keeps its calls' limits itself, unless their code never lets it."""
        (status, then), self._seen = self._seen, (self._read_status(), own_time(self._process.pid))
        self._stuck_for = self._stuck_for + min(self._seen[1] - then, 1) if status == self._seen[0] else 0.0
        return self._stuck_for > self._duty.seconds + GRACE_SECONDS

    def _lose(self, failure: Failure) -> Replies:
        """The failure is of the call whose turn it was. If that is not known, it is of all."""
        _, key = STATUS.unpack(self._read_status())
        blamed = {key} if key in self._open else self._open
        replies = [(each, failure if each in blamed else self.origin.lost()) for each in sorted(self._open)]
        self._kill()
        return replies

    def _hangs(self, seconds: float) -> Failure:
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(DUMP_SECONDS)
        return self.origin.overdue(seconds, self._dumped())

    def _ended(self) -> Failure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE_SECONDS)
        status = self._process.returncode or 0
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        return Failure("ended", f"ended its process ({how})", self.origin.line_in(self._dumped()))

    def _kill(self) -> None:
        self._process.kill()
        self.close()

    def _read_status(self) -> bytes:
        return os.pread(self._status.fileno(), STATUS.size, 0)

    def _dumped(self) -> Frames:
        """From the stacks that faulthandler wrote, innermost frame first and with escapes for non-ASCII."""
        self._dump.seek(0)
        frames = _DUMPED_FRAME.findall(self._dump.read().decode("unicode_escape", errors="replace"))
        return [(name, int(line)) for name, line in reversed(frames)]


def _hang_up(connection: Any) -> None:
    """A worker then closes its environments and exits by itself, which flushes the files that it wrote."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as line:
        line.shutdown(socket.SHUT_RDWR)
