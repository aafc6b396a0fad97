"""One call of a reward function: its checked rewards, or what went wrong and on which line."""

import asyncio
import copy
import functools
import inspect
import math
import traceback
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nibble.tasks.user.deadline import Overdue, call_within

LIMIT = "; the setting reward_seconds is that limit"


@dataclass(frozen=True)
class Values:
    values: list[float | None]
    metrics: dict[str, list[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Failure:
    kind: str
    """Equal for two calls that failed in the same way."""
    cause: str
    place: str
    sample: int | None = None


@dataclass(frozen=True)
class Parameters:
    named: tuple[str, ...]
    required: tuple[str, ...]
    takes_any: bool


class RewardFunction:
    """Runs in the process that made it."""

    def __init__(self, function: Callable[..., Any], file: Path | None = None) -> None:
        self._function = function
        code = code_of(function)
        self.place = f"{code.co_filename}, line {code.co_firstlineno}" if code else str(file or "no file")
        self.file = file or (Path(code.co_filename) if code else None)
        self.parameters = parameters_of(function)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiting_at: list[tuple[str, int]] = []

    def call(self, arguments: Mapping[str, Any], count: int, seconds: float) -> Values | Failure:
        metrics: dict[str, list[float]] = {}
        given = copy.deepcopy(dict(arguments))  # A reward may change what it is given.
        if "log_metric" in given:
            given["log_metric"] = lambda name, value: metrics.setdefault(str(name), []).append(float(value))
        if "log_extra" in given:
            given["log_extra"] = lambda column, values: None
        self._waiting_at = []
        try:
            result = call_within(seconds, lambda: self._check(self._run(given), count))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            place = user_line([*frames_of(error), *self._waiting_at], self.file) or self.place
            if isinstance(error, Overdue):
                return overdue(seconds, place)
            return Failure(f"{type(error)} {place}", f"raised {describe(error)}", place)
        return result if isinstance(result, Failure) else Values(result, metrics)

    def close(self) -> None:
        if self._loop:
            self._loop.close()
            self._loop = None

    def _run(self, arguments: Mapping[str, Any]) -> Any:
        result = self._function(**arguments)
        return self._wait_for(result) if inspect.isawaitable(result) else result

    def _wait_for(self, awaitable: Awaitable[Any]) -> Any:
        if self._loop is None:  # One for all calls: a client's connections belong to their loop.
            self._loop = asyncio.new_event_loop()
            weakref.finalize(self, self._loop.close)
        future = asyncio.ensure_future(awaitable, loop=self._loop)
        try:
            return self._loop.run_until_complete(future)
        except Overdue:
            waiting: Any = awaitable
            while frame := getattr(waiting, "cr_frame", None):
                self._waiting_at.append((frame.f_code.co_filename, frame.f_lineno))
                waiting = waiting.cr_await
            future.cancel()
            self._loop.run_until_complete(asyncio.wait([future]))
            raise

    def _check(self, result: Any, count: int) -> list[float | None] | Failure:
        if hasattr(result, "tolist"):  # An array or a tensor.
            result = result.tolist()
        if not isinstance(result, Iterable) or isinstance(result, str | bytes | Mapping | set):
            return Failure("no list", f"returned {result!r:.60}, not a list of rewards", self.place)
        values = list(result)
        if len(values) != count:
            return Failure("count", f"returned {len(values)} rewards for {count} completions", self.place)
        for sample, value in enumerate(values):
            if value is not None and not is_finite_number(value):
                return Failure("value", f"returned {value!r:.60}, not a finite number", self.place, sample)
        return [None if value is None else float(value) for value in values]


def overdue(seconds: float, place: str) -> Failure:
    return Failure("overdue", f"did not return within {seconds:g} seconds", place)


def describe(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")[:300]


def frames_of(error: BaseException) -> list[tuple[str, int]]:
    return [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]


def user_line(frames: Sequence[tuple[str, int]], file: Path | None) -> str | None:
    """The innermost of `frames` that is in the reward's file or in one beside it."""
    for name, line in reversed(frames):
        if file and (Path(name) == file or (Path(name).parent == file.parent and Path(name).is_file())):
            return f"{name}, line {line}"
    return None


def is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value) and abs(value) < 3e38  # Advantages are float32 in the end.
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return False


def name_of(code: Any) -> str:
    return getattr(bare(code), "__name__", type(code).__name__)


def is_environment(code: Any) -> bool:
    return inspect.isclass(bare(code)) and (hasattr(bare(code), "reset") or hasattr(bare(code), "step"))


def bare(code: Any) -> Any:
    return bare(code.func) if isinstance(code, functools.partial) else code


def code_of(function: Any) -> Any:
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    return getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)


def parameters_of(function: Callable[..., Any]) -> Parameters:
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Compiled code need not tell.
        return Parameters((), (), takes_any=True)
    named = [p for p in listed if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return Parameters(
        tuple(p.name for p in named),
        tuple(p.name for p in named if p.default is p.empty),
        any(p.kind is p.VAR_KEYWORD for p in listed),
    )
