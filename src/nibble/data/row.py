"""One record of a data file, in whichever format it was stored."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from nibble.errors import Refusal
from nibble.system.text import TOO_DEEP, fold, look_up, parse_json

LONGEST_ROW = 16_000_000  # Characters. A context of a million tokens is about a quarter of this.


@dataclass
class Row:
    values: dict[str, Any]
    origin: str
    from_table: bool = False
    """CSV stores every value as text, numbers and lists too."""
    from_python: bool = False
    """Its values are the caller's own, of any type."""
    _keys: Mapping[str, Sequence[str]] = field(init=False, repr=False)
    names: frozenset[str] = field(init=False, repr=False)
    """Of the columns that have a value, in lower case. pandas writes NaN for none."""

    def __post_init__(self) -> None:
        filled = [
            name
            for name, value in self.values.items()
            if value is not None and (type(value) is not float or not math.isnan(value))
        ]
        self._keys, self.names = _index(tuple(filled))

    def given(self, name: str) -> Any:
        """The value under `name` in any letter case, or None."""
        if not (keys := self._keys.get(name)):
            return None
        return self.values[keys[0]] if len(keys) == 1 else look_up(self.values, name, self.origin)

    def get(self, name: str) -> Any:
        """What the model is to see, and so what the row would hold in a file."""
        value = self.given(name)
        return self._through_json(name, value) if self.from_python and value is not None else value

    def refuse(self, cause: str) -> Refusal:
        return Refusal(f"{self.origin}: {cause}")

    def list_columns(self) -> str:
        names = [f"{name!r:.30}" for name, value in self.values.items() if value is not None]
        return ", ".join(names[:12]) or "none"

    def _through_json(self, name: str, value: Any) -> Any:
        try:
            text = json.dumps(value, default=_listed)
        except (TypeError, ValueError) as error:
            raise self.refuse(f"{name} takes only what JSON can hold: {error}") from None
        except RecursionError:
            raise self.refuse(TOO_DEEP) from None
        if len(text) > LONGEST_ROW:
            raise self.refuse(f"longer than the limit of {LONGEST_ROW:,} characters")
        return parse_json(text, self.origin)


@lru_cache(maxsize=1024)
def _index(names: tuple[str, ...]) -> tuple[dict[str, list[str]], frozenset[str]]:
    keys: dict[str, list[str]] = {}
    for name in names:
        keys.setdefault(fold(name), []).append(name)
    return keys, frozenset(keys)


def _listed(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and numbers.
        return value.tolist()
    raise TypeError(f"this one has a {type(value).__name__}")


def row_of(value: Any, origin: str, from_python: bool = False) -> Row:
    if not isinstance(value, dict):
        raise Refusal(f'{origin}: a row must be an object, such as {{"prompt": ...}}, not {value!r:.40}')
    return Row(value, origin, from_python=from_python)
