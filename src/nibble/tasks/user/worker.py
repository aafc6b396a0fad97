"""Inside a user's process: load the file, then answer calls or play episodes until the trainer leaves."""

import contextlib
import difflib
import faulthandler
import functools
import importlib.util
import itertools
import os
import pickle
import signal
import struct
import subprocess
import sys
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from subprocess import DEVNULL
from types import ModuleType
from typing import Any, NamedTuple

from nibble.system.terminal import Unbreakable
from nibble.tasks.environment import Ending
from nibble.tasks.user.failure import Failure, Origin, describe, frames_of
from nibble.tasks.user.function import RewardFunction, is_environment
from nibble.tasks.user.host import EpisodeHost, Host, RewardHost
from nibble.tasks.user.play import Cast
from nibble.tasks.user.runner import LONGEST_WAIT, Runner

STATUS = struct.Struct("qq")
"""What the trainer can read of a process that hangs or has died: a count of its turns, and whose it is."""
SECONDS_AS_AN_ORPHAN = 2
UNSENT = "cannot be given the row, since a file runs in a process of its own"


class Named(NamedTuple):
    file: Path
    name: str
    source: bytes
    """As the digest saw it. A process that is started anew must not pick up an edit."""


class Duty(NamedTuple):
    seconds: float
    threads: int
    cast: Cast | None = None
    """Of `Named` code. Without one, the process's own is a reward."""


def serve() -> None:
    pipe, dump, status, lifeline = map(int, sys.argv[1:5])
    os.set_inheritable(pipe, False)
    connection, turns = Connection(pipe), itertools.count()
    sys.stdout, sys.stderr = Unbreakable(sys.stdout), Unbreakable(sys.stderr)
    faulthandler.enable(dump)
    faulthandler.register(signal.SIGUSR1, dump)
    _live_as_long_as_the_trainer(lifeline)

    def note_turn(key: int) -> None:
        with contextlib.suppress(OSError):
            os.pwrite(status, STATUS.pack(next(turns), key), 0)

    with contextlib.suppress(EOFError, ConnectionError):
        named = connection.recv()
        sys.argv = [str(named.file)]
        if isinstance(code := load_named(named), Failure):
            connection.send(code)
            return
        function = RewardFunction(code, named.file)
        connection.send((function.parameters, function.origin, is_environment(code)))
        duty = connection.recv()
        runner = Runner(duty.threads, note_turn)
        host = (
            _open_host(duty, runner, named.file) if duty.cast else RewardHost(function, runner, duty.seconds)
        )
        connection.send(host if isinstance(host, Failure) else host.check())
        if not isinstance(host, Failure):
            with contextlib.closing(host):
                _answer(host, connection)


def _open_host(duty: Duty, runner: Runner, file: Path) -> Host | Failure:
    cast = duty.cast or Cast()
    environment, tools = cast.environment and load_named(cast.environment), list(map(load_named, cast.tools))
    if failure := next((code for code in (environment, *tools) if isinstance(code, Failure)), None):
        return failure
    return EpisodeHost(replace(cast, environment=environment, tools=tools), runner, duty.seconds, file)


def _answer(host: Host, connection: Connection) -> None:
    while True:
        while connection.poll(0 if host.is_busy else None):
            key, pickled = connection.recv()
            try:
                request = pickle.loads(pickled)  # The trainer's own.
            except Exception as error:
                cause = f"{UNSENT}: {describe(error)}"
                connection.send((key, Failure("unsent", cause, host.origin.place, is_final=True)))
            else:
                host.send(key, request)
        for key, reply in host.receive(LONGEST_WAIT, wake=connection.fileno()):
            connection.send((key, replace(reply, instance=None) if isinstance(reply, Ending) else reply))


def load_named(named: Named) -> Any:
    """Or a Failure."""
    file, name, source = named
    try:
        module = _run_as_module(file, source)
    except BaseException as error:
        frames = frames_of(error)
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            frames.append((error.filename, error.lineno))
        return Failure("load", f"raised {describe(error)}", Origin(file, str(file)).line_in(frames))
    if not hasattr(module, name):
        names = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        close = difflib.get_close_matches(name, names, n=1)
        advice = f"did you mean {close[0]!r}?" if close else "it has " + (", ".join(names[:12]) or "none")
        return Failure("load", f"has no such function or class; {advice}", str(file))
    if not callable(function := getattr(module, name)):
        advice = "; give its class, since each episode gets its own" if hasattr(function, "reset") else ""
        cause = f"makes it an instance of {type(function).__name__}, not a function or a class{advice}"
        return Failure("load", cause, str(file))
    return function


@functools.cache
def _run_as_module(file: Path, source: bytes) -> ModuleType:
    """Its neighbours can be imported by name and, inside a package, relatively."""
    parts, root = [file.stem], file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        parts, root = [root.name, *parts], root.parent
    sys.path[:0] = [str(file.parent), str(root)]
    name, package = ".".join(parts), ".".join(parts[:-1])
    if name not in sys.modules:
        try:
            return _run(file, source, name, package)
        except ImportError as error:
            if not package or error.name != name:
                raise
            del sys.modules[name]  # Its package's __init__.py imports it, and found it half run.
    return _run(file, source, f"{name}_reward", package)


def _run(file: Path, source: bytes, name: str, package: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__ = str(file), package
    module.__spec__ = importlib.util.spec_from_file_location(name, file)
    exec(compile(source, str(file), "exec"), vars(module))
    return module


def _live_as_long_as_the_trainer(lifeline: int) -> None:
    # A scheduler signals every process of a job, and the trainer needs rewards to finish its step.
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    usual = [signal.signal(number, lambda number, frame: None) for number in stops]
    os.register_at_fork(after_in_child=lambda: list(map(signal.signal, stops, usual)))
    # The guard is a process, since native code that hangs would let no thread run. Its input closes when
    # the trainer ends, however that ends.
    script = f"trap '' INT TERM HUP; read _; sleep {SECONDS_AS_AN_ORPHAN}; kill -s KILL 0"
    guard = subprocess.Popen(script, shell=True, stdin=lifeline, stdout=DEVNULL, stderr=DEVNULL)
    guard.returncode = 0  # Nobody waits for it.
    os.close(lifeline)
