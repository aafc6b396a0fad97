"""What a reward function computes, as far as can be told without running it.

Its whole file would be too much: a script that also sets `steps` could never resume with more.
"""

import dis
import functools
import hashlib
import inspect
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MethodType
from typing import Any


def fingerprint(function: Any) -> str:
    """Of its code, and of the constants and the functions that it names. The same in every process."""
    return hashlib.sha256(repr(list(_parts(function, set()))).encode()).hexdigest()


def _parts(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, str) and len(value) > 8 and value in os.environ.values():
        return  # A key or an address, which may well change between two starts.
    if isinstance(value, str | bytes | int | float | None):
        yield value
    elif isinstance(value, tuple):
        yield [list(_parts(item, seen)) for item in value]
    elif isinstance(value, frozenset):
        yield sorted(repr(list(_parts(item, seen))) for item in value)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, list(_parts(value.co_consts, seen))
    elif isinstance(value, functools.partial):
        yield from _parts((value.func, value.args, tuple(sorted(value.keywords.items()))), seen)
    elif isinstance(value, MethodType):
        yield from _function_parts(value.__func__, seen, getattr(value.__self__, "__dict__", {}))
    elif isinstance(value, FunctionType):
        yield from _function_parts(value, seen, {})
    elif inspect.isclass(value) and hasattr(value, "reset") and id(value) not in seen:  # An environment.
        seen.add(id(value))
        for owner in (owner for owner in value.__mro__ if owner.__module__ == value.__module__):
            members = sorted(vars(owner).items())
            yield [
                list(_parts(item, seen)) for name, item in members if name == "__init__" or name[:2] != "__"
            ]
    elif callable(value) and inspect.ismethod(value.__call__):
        yield from _parts(value.__call__, seen)
    elif callable(value) and (wrapped := getattr(value, "__wrapped__", None)):
        yield from _parts(wrapped, seen)


def _function_parts(function: Any, seen: set[int], attributes: dict[str, Any]) -> Iterator[Any]:
    if id(function) in seen or not isinstance(function, FunctionType):
        return
    seen.add(id(function))
    code = function.__code__
    yield _source(code) or list(_parts(code, seen))
    yield from _parts((function.__defaults__, tuple((function.__kwdefaults__ or {}).items())), seen)

    named = {
        name: scope[name]
        for operation, scope in (("LOAD_GLOBAL", function.__globals__), ("LOAD_ATTR", attributes))
        for name in _names(code, operation) & scope.keys()
        if not _is_imported(scope[name], function)
    }
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            named[name] = cell.cell_contents
    # What the function assigns to, such as a count of its calls, is no constant.
    for name in sorted(named.keys() - _names(code, "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")):
        yield name, list(_parts(named[name], seen))


def _source(code: CodeType) -> str | None:
    """Source outlasts a change of Python, which bytecode does not. But two lambdas can share a line."""
    with suppress(OSError):
        if code.co_name != "<lambda>" and Path(code.co_filename).is_file():
            return inspect.getsource(code)
    return None


def _names(code: CodeType, *operations: str) -> set[str]:
    inner = (_names(constant, *operations) for constant in code.co_consts if isinstance(constant, CodeType))
    return {step.argval for step in dis.get_instructions(code) if step.opname in operations}.union(*inner)


def _is_imported(value: Any, user: FunctionType) -> bool:
    return callable(value) and getattr(value, "__module__", None) not in (user.__module__, "functools")
