"""A user's file in a process of its own, which can be killed however it hangs."""

import contextlib
import re
import signal
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from pathlib import Path
from typing import IO, Any

from nibble.errors import Refusal
from nibble.system.processes import ProcessTree
from nibble.tasks.environment import Reply, Request
from nibble.tasks.user.function import Failure, Values, overdue, user_line
from nibble.tasks.user.play import Cast

LOADING_SECONDS = 300
DUMP_SECONDS = 0.3
GRACE_SECONDS = 2.0
"""How long after its own deadline the process has to report, before it is killed."""

# Not multiprocessing: `spawn` would run the user's script again, and `fork` is unsafe beside torch's threads.
_START = "import sys; sys.path[:] = sys.argv[5:]; from nibble.tasks.user.worker import serve; serve()"
_DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+)')


class UserProcess:
    """It answers calls of a reward function, or from `host` on, plays episodes."""

    def __init__(self, file: Path, name: str) -> None:
        self.file, self.name = file, name
        self._start()

    def call(self, arguments: Mapping[str, Any], count: int, seconds: float) -> Values | Failure:
        if not self._stop.alive:
            self._start()
        reply = self._ask((arguments, count, seconds), seconds)
        if isinstance(reply, Failure) and reply.kind == "overdue":
            self.close()  # Its threads and children may still be at work.
        return reply

    def host(self, cast: Cast) -> tuple[bool, bool] | Failure:
        """As `Host.check`."""
        self._sender = ThreadPoolExecutor(1)  # A process that is stuck reads nothing, and `send` would wait.
        return self._ask(cast, LOADING_SECONDS)

    def send(self, episode: int, request: Request) -> None:
        self._sender.submit(self._connection.send, (episode, request))

    def receive(self, seconds: float) -> tuple[int | None, Reply | Failure] | None:
        """The episode is None if the whole process has ended."""
        try:
            return self._connection.recv() if self._connection.poll(seconds) else None
        except (EOFError, ConnectionError):
            return None, self._ended()

    def place_of(self, episode: int) -> str:
        """Of some thread that is in the user's code, since the dump does not tell the episodes apart."""
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(DUMP_SECONDS)
        return self._last_line()

    def close(self) -> None:
        self._stop()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        self._dump = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        descriptors = [theirs.fileno(), self._dump.fileno()]
        with theirs:
            tree = ProcessTree(
                [
                    sys.executable,
                    "-uc",
                    _START,
                    str(self.file),
                    self.name,
                    *map(str, descriptors + sys.path),
                ],
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the trainer, which may finish its step first.
            )
        self._process = tree.command
        self._stop = weakref.finalize(self, _stop, tree, self._connection, self._dump)
        self.place = str(self.file)
        reply = self._ask(None, LOADING_SECONDS)
        if isinstance(reply, Failure):
            self.close()
            raise Refusal(f"cannot load {self.name} ({reply.place}): the file {reply.cause}")
        self.parameters, self.place, self.is_environment = reply

    def _ask(self, request: Any, seconds: float) -> Any:
        try:
            self._connection.send(request)
            if self._connection.poll(min(seconds + GRACE_SECONDS, 1e6)):
                return self._connection.recv()
            failure = overdue(seconds, self._last_line())
        except (EOFError, ConnectionError):
            failure = self._ended()
        except BaseException:  # The reply to this request must not be taken for the next one's.
            self._kill()
            raise
        self._kill()
        return failure

    def _ended(self) -> Failure:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE_SECONDS)
        status = self._process.returncode or 0
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        return Failure("ended", f"ended its process ({how})", self._last_line())

    def _kill(self) -> None:
        self._process.kill()
        self.close()

    def _last_line(self) -> str:
        """From the stacks that faulthandler wrote, innermost frame first and with escapes for non-ASCII."""
        self._dump.seek(0)
        frames = _DUMPED_FRAME.findall(self._dump.read().decode("unicode_escape", errors="replace"))
        return user_line([(name, int(line)) for name, line in reversed(frames)], self.file) or self.place


def _stop(tree: ProcessTree, connection: Any, dump: IO[bytes]) -> None:
    connection.close()  # An idle worker then exits by itself, and flushes the files that the reward wrote.
    tree.end(GRACE_SECONDS)
    dump.close()
