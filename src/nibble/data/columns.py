"""The `columns` setting, which gives a column another name, and the columns that any layout may have."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from nibble.data.formats import read_rows
from nibble.data.messages import Message, as_text
from nibble.data.parts import is_text_part
from nibble.data.row import Row
from nibble.data.settings import check_options
from nibble.data.sources import Source
from nibble.errors import Refusal
from nibble.system.text import fold, parse_loosely

SYSTEM_COLUMNS = ("system", "system_prompt", "system_message", "systeminstruction", "system_instruction")
OPTIONS_COLUMN = "chat_template_kwargs"


class Renaming:
    """From the name that nibble knows to the file's, which may go on into the value, as `answers.text.0`."""

    def __init__(self, columns: Mapping[str, str] | None, keeps_old: bool) -> None:
        self.columns, self._keeps_old = dict(columns or {}), keeps_old

    def read(self, source: Source, headers: Sequence[set[str]]) -> Iterator[Row]:
        if not self.columns:
            return read_rows(source, headers)
        sides = (self.columns.values(), self.columns)
        own = [{fold(name) for name in side} for side in sides]
        return self._renamed(source, read_rows(source, [*own, *headers] if headers else []))

    def _renamed(self, source: Source, rows: Iterable[Row]) -> Iterator[Row]:
        unseen, first = None, None
        for row in rows:
            if unseen is None:
                # `datasets` renames from the file's name to the new one, so that order is taken too.
                if all(
                    _find(row, old) is None and fold(new) in row.names for new, old in self.columns.items()
                ):
                    self.columns = {old: new for new, old in self.columns.items()}
                unseen, first = set(self.columns), row
            found = {new: _find(row, old) for new, old in self.columns.items()}
            unseen -= {new for new, value in found.items() if value is not None}
            gone = {fold(name) for name in found}
            if not self._keeps_old:
                gone |= {fold(part) for old in self.columns.values() for part in (old, old.partition(".")[0])}
            yield replace(row, values={k: v for k, v in row.values.items() if fold(k) not in gone} | found)
        if unseen and first:
            raise Refusal(f"{source}: {self.lacks(min(unseen))}; its first row has {first.list_columns()}")

    def lacks(self, name: str) -> str:
        return f"columns.{name} is {self.columns[name]!r:.40}, and there is no such column"


def _find(row: Row, name: str) -> Any:
    if fold(name) in row.names:
        return row.given(fold(name))
    first, *path = name.split(".")
    value = row.given(fold(first))
    for key in path:
        if isinstance(value, Mapping):
            value = value.get(key)
        elif isinstance(value, list | tuple) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            return None
    return value


def with_system(row: Row, messages: list[Message], column: str | None) -> list[Message]:
    """Puts the column's text first, unless the conversation has a system message of its own."""
    system = column and row.get(column)
    if isinstance(system, dict):  # Gemini's.
        system = system.get("parts", system)
    if isinstance(system, list) and all(map(is_text_part, system)):
        system = "".join(part["text"] for part in system)
    if system in (None, "") or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": as_text(row, system, str(column))}, *messages]


def read_template_options(row: Row) -> dict[str, Any] | None:
    """Arrow pads them with nulls, and those are left out."""
    if isinstance(given := row.get(OPTIONS_COLUMN), str):
        given = parse_loosely(given, f"{row.origin}, in {OPTIONS_COLUMN}") if given.strip() else None
    if not isinstance(given, dict | None):
        raise row.refuse(f"{OPTIONS_COLUMN} must be an object, not {given!r:.40}")
    options = {key: value for key, value in (given or {}).items() if value is not None}
    if "chat_template" in options:
        raise row.refuse(f"{OPTIONS_COLUMN} cannot bring a template; set chat_template=FILE")
    try:
        return check_options(options) if options else None
    except ValueError as error:
        raise row.refuse(f"in {OPTIONS_COLUMN}, {error}") from None
