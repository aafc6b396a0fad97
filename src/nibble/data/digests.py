"""The digest of a run's rows, which is the same in every process."""

import datetime
import enum
import hashlib
import json
import re
from collections.abc import Mapping, Set
from typing import Any

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_SCALARS = (str, int, float, type(None))


class RowsDigest:
    """Of the JSON list of all rows, taken a row at a time."""

    def __init__(self) -> None:
        self._hash, self._before = hashlib.sha256(b"["), b""

    def add(self, text: bytes) -> None:
        """`text` is from `as_json`."""
        self._hash.update(self._before + text)
        self._before = b", "

    def __str__(self) -> str:
        whole = self._hash.copy()
        whole.update(b"]")
        return whole.hexdigest()[:16]


def as_json(value: Any) -> bytes:
    """With sorted keys. The keys must be text, as `plain` makes them."""
    return _ENCODER.encode(value).encode()


def plain(value: Any, inside: tuple[int, ...] = ()) -> Any:
    """Any value as one that JSON holds, with nothing of this process: no address, and no set's order."""
    if isinstance(value, _SCALARS):
        return value
    if id(value) in inside:
        return "..."
    inside = (*inside, id(value))
    if isinstance(value, Mapping):
        return {_as_key(plain(key, inside)): plain(item, inside) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, inside) for item in value]
    if isinstance(value, Set):
        return sorted((plain(item, inside) for item in value), key=as_json)
    if hasattr(value, "__qualname__"):  # A function or a class.
        return value.__qualname__
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers.
        return plain(value.tolist(), inside)
    if not isinstance(value, datetime.date | datetime.timedelta | enum.Enum) and (fields := _fields(value)):
        return [type(value).__qualname__, plain(fields, inside)]
    return _ADDRESS.sub("", str(value))


def _fields(value: Any) -> dict[str, Any]:
    """Private ones may be caches, which come and go."""
    names = getattr(value, "__dataclass_fields__", None) or getattr(value, "__dict__", ())
    return {name: getattr(value, name, None) for name in names if not name.startswith("_")}


def _as_key(key: Any) -> str:
    return key if isinstance(key, str) else as_json(key).decode()


_ENCODER = json.JSONEncoder(sort_keys=True, default=plain, check_circular=False)
