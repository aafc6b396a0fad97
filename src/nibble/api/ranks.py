"""`gpus=`: ranks that do what the caller's process tells them, over a socket in a folder of its own.

Arguments travel by value. A callback or a loss stays with the caller, and the first rank asks for its answer.
"""

import io
import marshal
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import CodeType
from typing import Any, Self

import cloudpickle
import numpy as np

from nibble.errors import Refusal
from nibble.system.processes import ProcessTree

SECONDS_BETWEEN_LOOKS = 0.1
SECONDS_TO_FOLLOW = 20
"""After one rank has failed. Those that have not done so too by then are waiting for it."""

_caller: list[Connection] = []
"""In a rank's process."""


def starts_ranks(gpus: Any) -> bool:
    """Under torchrun they are there already."""
    if isinstance(gpus, bool) or not isinstance(gpus, int) or gpus < 1:
        raise Refusal(f"gpus must be a count of 1 or more, not {gpus!r:.60}")
    return gpus > 1 and "LOCAL_RANK" not in os.environ


def on_ranks[Result](function: Callable[..., Result], arguments: dict[str, Any]) -> Result:
    """`arguments` are the function's locals as it begins."""
    arguments = dict(arguments)
    gpus, settings, kept = arguments.pop("gpus"), arguments.pop("settings"), []
    if given := arguments.get("callbacks"):
        listed = given if isinstance(given, list | tuple) else [given]
        kept = [lambda log, each=each: _is_true(each(log)) for each in listed]
        arguments["callbacks"] = [AtCaller(n) if callable(each) else each for n, each in enumerate(listed)]
    with Crew(gpus) as crew:
        return crew.call(function, arguments | settings, kept, is_last=True)


@dataclass(frozen=True)
class AtCaller:
    """Stands for one of the functions that a call has `kept`."""

    number: int

    def __call__(self, *arguments: Any) -> Any:
        [connection] = _caller
        connection.send_bytes(_pickled(("asks", (self.number, arguments))))
        answer, failure = pickle.loads(connection.recv_bytes())
        if failure:
            raise Refusal(failure)
        return answer


class Crew:
    def __init__(self, gpus: int) -> None:
        self._ranks: list[Connection] = []
        with ExitStack() as exits, tempfile.TemporaryDirectory() as folder:
            server = exits.enter_context(socket.socket(socket.AF_UNIX))
            server.bind(address := str(Path(folder, "ranks")))
            server.listen(gpus)
            command = [sys.executable, "-m", "nibble.api.torchrun", str(gpus), "nibble.api.rank", address]
            env = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            # In a session of its own, it hears of a Ctrl-C once, from here.
            launcher = ProcessTree(command, env=env, stdin=subprocess.PIPE, start_new_session=True)
            self._launcher, self._exits = launcher, ExitStack()
            self._exits.enter_context(launcher.command)
            self._exits.enter_context(launcher)
            try:
                arrived = dict(self._accept(server) for _ in range(gpus))
            except BaseException:
                self._exits.close()
                raise
        self._ranks = [arrived[rank] for rank in range(gpus)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def call(
        self,
        function: Callable[..., Any],
        arguments: dict[str, Any],
        kept: Sequence[Callable[..., Any]] = (),
        is_last: bool = False,
    ) -> Any:
        """On every rank. Returns the first one's result, or raises the failure of the first that has one."""
        if not self._ranks:
            raise Refusal("the model is closed; load it again")
        try:
            order = _pickled((Path.cwd(), function, arguments))
        except Exception as error:
            advice = "give code as FILE.py:NAME, and data as a file or a list"
            raise Refusal(
                f"with gpus, arguments go to other processes, and one cannot: {error}; {advice}"
            ) from None
        busy, ends, deadline = set(self._ranks), dict[Connection, tuple[str, Any]](), float("inf")
        ranks, raised = list(self._ranks), list[BaseException]()
        try:
            for rank in self._ranks:
                rank.send_bytes(order)
            while busy and time.monotonic() < deadline:
                for rank in self._ready(busy):
                    kind, content = pickle.loads(rank.recv_bytes())
                    if kind == "asks":
                        rank.send_bytes(_pickled(_answer(kept[content[0]], content[1], raised)))
                        continue
                    ends[rank] = kind, content
                    busy.remove(rank)
                    if kind == "failed":
                        seconds = 0 if is_last and rank is ranks[0] else SECONDS_TO_FOLLOW
                        deadline = min(deadline, time.monotonic() + seconds)
        except (EOFError, ConnectionError):
            raised.append(RuntimeError("a process rank has died; what it printed last may say why"))
        finally:
            if busy or any(isinstance(content, KeyboardInterrupt) for _, content in ends.values()):
                self.close(0)
        outcomes = [ends[rank] for rank in ranks if rank in ends]
        if failures := raised + [content for kind, content in outcomes if kind == "failed"]:
            raise failures[0]
        return outcomes[0][1]

    def close(self, seconds: float = SECONDS_TO_FOLLOW) -> None:
        """A rank leaves when its connection closes, and has so many seconds for that."""
        if not self._ranks:
            return
        while self._ranks:
            self._ranks.pop().close()
        self._launcher.status()
        self._launcher.end(seconds)
        self._exits.close()

    def _accept(self, server: socket.socket) -> tuple[int, Connection]:
        while not wait([server], SECONDS_BETWEEN_LOOKS):
            if (status := self._launcher.status()) is not None:
                raise RuntimeError(f"the process ranks ended with status {status} before they began")
        connection = Connection(server.accept()[0].detach())
        return connection.recv(), connection

    def _ready(self, busy: set[Connection]) -> list[Any]:
        """A run that is interrupted saves first, as it does in one process."""
        try:
            return wait(busy, SECONDS_BETWEEN_LOOKS)
        except KeyboardInterrupt:
            self._launcher.command.send_signal(signal.SIGINT)
            return []


def serve(address: str) -> None:
    """The life of a rank."""
    with socket.socket(socket.AF_UNIX) as own:
        own.connect(address)
        _caller.append(connection := Connection(own.detach()))
    connection.send(int(os.environ["RANK"]))
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send_bytes(_obey(connection.recv_bytes()))


def _obey(order: bytes) -> bytes:
    try:
        folder, function, arguments = pickle.loads(order)
        os.chdir(folder)
        result = function(**arguments)
        return _pickled(("returned", result if os.environ["RANK"] == "0" else None))
    except BaseException as error:
        if not isinstance(error, Refusal | SystemExit | KeyboardInterrupt):
            error.add_note(f"On rank {os.environ['RANK']}:\n{traceback.format_exc()}")
        with suppress(Exception):
            pickle.loads(message := _pickled(("failed", error)))
            return message
        return _pickled(("failed", RuntimeError(traceback.format_exc())))


def _answer(function: Callable[..., Any], arguments: Any, raised: list[BaseException]) -> tuple[Any, Any]:
    """The ranks hear of a failure as a refusal, and the caller gets it as it was raised."""
    try:
        return function(*arguments), None
    except (Exception, KeyboardInterrupt) as error:
        raised.append(error)
        return None, repr(error)


def _is_true(answer: Any) -> bool:
    return answer is True or answer is np.True_


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops its file's name, which a reward's digest goes by.
            return marshal.loads, (marshal.dumps(value),)
        if (torch := sys.modules.get("torch")) and type(value) is torch.Tensor:
            with suppress(TypeError):  # Megatron changes torch's own form into one that imports Megatron.
                return torch.tensor, (value.numpy(force=True),)
        return super().reducer_override(value)


def _pickled(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()
