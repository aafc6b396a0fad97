"""Inside a user's process: load the file, then answer calls or play episodes until the trainer leaves."""

import contextlib
import difflib
import faulthandler
import functools
import importlib.util
import os
import signal
import sys
import threading
import time
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

from nibble.tasks.environment import Ending, Reply
from nibble.tasks.user.function import Failure, RewardFunction, describe, frames_of, is_environment, user_line
from nibble.tasks.user.host import Host
from nibble.tasks.user.play import Cast


def serve() -> None:
    file, name, pipe, dump = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
    sys.argv = [str(file)]
    os.set_inheritable(pipe, False)
    connection = Connection(pipe)
    faulthandler.enable(dump)
    _live_as_long_as_the_trainer()
    with contextlib.suppress(EOFError, ConnectionError):
        connection.recv()
        if isinstance(code := _load(file, name), Failure):
            connection.send(code)
            return
        function = RewardFunction(code, file)
        connection.send((function.parameters, function.place, is_environment(code)))
        while not isinstance(request := connection.recv(), Cast):
            arguments, count, seconds = request
            faulthandler.dump_traceback_later(min(seconds + 0.5, 1e6), file=dump)
            reply = function.call(arguments, count, seconds)
            faulthandler.cancel_dump_traceback_later()
            connection.send(reply)
        faulthandler.register(signal.SIGUSR1, dump)
        _host(request, connection, file)


def _host(cast: Cast, connection: Connection, file: Path) -> None:
    """The cast names its code as (file, name)."""
    environment, tools = cast.environment and _load(*cast.environment), [_load(*tool) for tool in cast.tools]
    if failure := next((code for code in (environment, *tools) if isinstance(code, Failure)), None):
        connection.send(failure)
        return
    turn = threading.Lock()

    def deliver(episode: int, reply: Reply | Failure) -> None:
        with turn, contextlib.suppress(OSError):
            connection.send((episode, replace(reply, instance=None) if isinstance(reply, Ending) else reply))

    host = Host(replace(cast, environment=environment, tools=tools), file, deliver)
    connection.send(host.check())
    while True:
        host.send(*connection.recv())


def _load(file: Path, name: str) -> Any:
    """Or a Failure."""
    try:
        module = _run_as_module(file)
    except BaseException as error:
        frames = frames_of(error)
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            frames.append((error.filename, error.lineno))
        return Failure("load", f"raised {describe(error)}", user_line(frames, file) or str(file))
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
def _run_as_module(file: Path) -> ModuleType:
    """Its neighbours can be imported by name and, inside a package, relatively."""
    parts, root = [file.stem], file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        parts, root = [root.name, *parts], root.parent
    sys.path[:0] = [str(file.parent), str(root)]
    name, package = ".".join(parts), ".".join(parts[:-1])
    if name not in sys.modules:
        try:
            return _run(file, name, package)
        except ImportError as error:
            if not package or error.name != name:
                raise
            del sys.modules[name]  # Its package's __init__.py imports it, and found it half run.
    return _run(file, f"{name}_reward", package)


def _run(file: Path, name: str, package: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__ = str(file), package
    module.__spec__ = importlib.util.spec_from_file_location(name, file)
    # From the source, since cached bytecode can miss an edit that the digest has seen.
    exec(compile(file.read_bytes(), str(file), "exec"), vars(module))
    return module


def _live_as_long_as_the_trainer() -> None:
    # A scheduler sends SIGTERM to every process of a job, and the trainer needs rewards to finish its step.
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    trainer = os.getppid()

    def watch() -> None:
        while os.getppid() == trainer:
            time.sleep(1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
