"""Rows from JSON Lines and JSON, and the choice among those, Parquet and CSV."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from nibble.data.parquet import read_parquet
from nibble.data.row import LONGEST_ROW, Row, row_of
from nibble.data.sources import Rows, Source
from nibble.data.table import read_table
from nibble.errors import Refusal
from nibble.system.text import parse_json, read_lines, read_pieces, scan_json

WINDOW = 2**20  # Characters.

_FILLED = re.compile(r"\S")
_OTHER_FORMATS = {b"PK\x03\x04": "a workbook or a zip archive", b"\x1f\x8b": "compressed"}


def read_rows(file: Source, headers: Sequence[set[str]]) -> Iterator[Row]:
    """A table's header is the line that names every column of one of `headers`, or with none, the first."""
    if isinstance(file, Rows):
        return file.read()
    if not file.is_file():
        raise Refusal(f"there is no data file {file}")
    try:
        with file.open("rb") as raw:
            magic = raw.read(4)
    except OSError as error:
        raise Refusal(f"cannot read {file}: {error.strerror}") from None
    for start, kind in _OTHER_FORMATS.items():
        if magic.startswith(start):
            raise Refusal(f"{file} is {kind}; unpack or save it as JSON Lines, JSON, CSV or Parquet")
    suffix = file.suffix.lower()
    if magic == b"PAR1" or suffix == ".parquet":
        return read_parquet(file)
    if suffix == ".json":
        return _read_json(file)
    if suffix in (".csv", ".tsv"):
        return read_table(file, headers)
    first = next(filter(None, (piece.strip() for _, piece in read_pieces(file, WINDOW))), "")
    if first.startswith("[") or first == "{":
        return _read_json(file)
    if first.startswith("{") or suffix in (".jsonl", ".ndjson"):
        return _read_json_lines(file)
    return read_table(file, headers)


def _read_json_lines(file: Path) -> Iterator[Row]:
    name = str(file)
    for number, line in enumerate(read_lines(file, LONGEST_ROW), 1):
        if not line.isspace() and line:
            origin = f"{name}, line {number}"
            yield row_of(parse_json(line.rstrip(), origin), origin)


def _read_json(file: Path) -> Iterator[Row]:
    """A list of rows, or rows one after another. Each is decoded alone, so that it knows its line."""
    window, number = _Window(file), 0
    listed = window.skip("[")
    while (first := window.peek()) and not (listed and first == "]"):
        number += 1
        origin = f"{file}, line {window.line}" + (f" (row {number})" if listed else "")
        yield row_of(window.take_value(origin), origin)
        if listed:
            window.skip(",")
    if listed and not (window.skip("]") and not window.peek()):
        cause = "more follows the list of rows" if first else "the list never ends; is the file cut?"
        raise Refusal(f"{file}, line {window.line}: not valid JSON: {cause}")


class _Window:
    """The part of a file that is being decoded."""

    def __init__(self, file: Path) -> None:
        self._pieces = read_pieces(file, WINDOW)
        self._text, self._place, self._corner = "", 0, (1, 0)
        self.line = 1

    def peek(self) -> str:
        """Passes any space, and gives the next character, or nothing at the end."""
        while True:
            if found := _FILLED.search(self._text, self._place):
                self._move(found.start())
                return found[0]
            self._move(len(self._text))
            if not self._widen():
                return ""

    def skip(self, character: str) -> bool:
        if is_next := self.peek() == character:
            self._place += 1
        return is_next

    def take_value(self, origin: str) -> Any:
        """A fault that is the same in a wider window is the file's own."""
        earlier = ""
        while True:
            try:
                value, end = scan_json(self._text, self._place, origin, self._corner)
            except Refusal as refusal:
                is_own = str(refusal) == earlier and "Unterminated string" not in earlier
                earlier, end = str(refusal), len(self._text)
                if not is_own and end - self._place <= LONGEST_ROW and self._widen():
                    continue
                if is_own or end - self._place <= LONGEST_ROW:
                    raise
            if end - self._place > LONGEST_ROW:
                raise Refusal(f"{origin}: longer than the limit of {LONGEST_ROW:,} characters")
            self._move(end)
            return value

    def _move(self, place: int) -> None:
        self.line, self._place = self.line + self._text.count("\n", self._place, place), place

    def _widen(self) -> bool:
        """Drops what was passed, and reads at least as much again as is left."""
        pieces, wanted = [], max(WINDOW, len(self._text) - self._place)
        for _, piece in self._pieces:
            pieces.append(piece)
            if (wanted := wanted - len(piece)) <= 0:
                break
        if pieces:
            last_break = self._text.rfind("\n", 0, self._place)
            self._corner = self.line, self._place - last_break - 1 + self._corner[1] * (last_break < 0)
            self._text, self._place = "".join([self._text[self._place :], *pieces]), 0
        return bool(pieces)
