"""The inside of a reward's process: load the user's file, then answer calls until the trainer leaves."""

import contextlib
import difflib
import faulthandler
import importlib.util
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType

from nibble.tasks.user.function import Failure, RewardFunction, describe, frames_of, user_line


def serve() -> None:
    file, name, pipe, dump = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
    sys.argv = [str(file)]
    os.set_inheritable(pipe, False)
    connection = Connection(pipe)
    faulthandler.enable(dump)
    _live_as_long_as_the_trainer()
    with contextlib.suppress(EOFError, ConnectionError):
        connection.recv()
        function = _load(file, name)
        if isinstance(function, Failure):
            connection.send(function)
            return
        connection.send((function.parameters, function.place))
        while True:
            arguments, count, seconds = connection.recv()
            faulthandler.dump_traceback_later(min(seconds + 0.5, 1e6), file=dump)
            reply = function.call(arguments, count, seconds)
            faulthandler.cancel_dump_traceback_later()
            connection.send(reply)


def _load(file: Path, name: str) -> RewardFunction | Failure:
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
        return Failure("load", f"has no such function; {advice}", str(file))
    if not callable(function := getattr(module, name)):
        return Failure("load", f"makes it a {type(function).__name__}, not a function", str(file))
    return RewardFunction(function, file)


def _run_as_module(file: Path) -> ModuleType:
    """Its neighbours can be imported by name and, inside a package, relatively."""
    parts, root = [file.stem], file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        parts, root = [root.name, *parts], root.parent
    sys.path[:0] = [str(file.parent), str(root)]
    name = ".".join(parts)
    name += "_reward" if name in sys.modules else ""
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__package__ = str(file), ".".join(parts[:-1])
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
