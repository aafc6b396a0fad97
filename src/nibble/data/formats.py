"""Rows from JSON Lines and JSON, and the choice among those, Parquet and CSV."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from nibble.data.parquet import read_parquet
from nibble.data.row import LONGEST_ROW, Row, row_of
from nibble.data.sources import Rows, Source
from nibble.data.table import read_table
from nibble.errors import Refusal
from nibble.system.text import parse_json, read_lines, read_text, scan_json

LONGEST_JSON = 2_000_000_000  # Characters. Unlike the other formats, it is decoded whole.

_SPACE = re.compile(r"\s*")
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
    first = next(filter(None, map(str.strip, read_lines(file, LONGEST_ROW))), "")
    if first.startswith("[") or first == "{":
        return _read_json(file)
    if first.startswith("{") or suffix in (".jsonl", ".ndjson"):
        return _read_json_lines(file)
    return read_table(file, headers)


def _read_json_lines(file: Path) -> Iterator[Row]:
    for number, line in enumerate(read_lines(file, LONGEST_ROW), 1):
        if not line.isspace() and line:
            origin = f"{file}, line {number}"
            yield row_of(parse_json(line.rstrip(), origin), origin)


def _read_json(file: Path) -> Iterator[Row]:
    """A list of rows, or rows one after another. Each is decoded alone, so that it knows its line."""
    text = read_text(file, LONGEST_JSON)

    def after_space(place: int) -> int:
        return match.end() if (match := _SPACE.match(text, place)) else place

    place = after_space(0)
    if listed := text.startswith("[", place):
        place = after_space(place + 1)
    line, counted, number = 1, 0, 0
    while place < len(text) and not (listed and text[place] == "]"):
        line, counted, number = line + text.count("\n", counted, place), place, number + 1
        origin = f"{file}, line {line}" + (f" (row {number})" if listed else "")
        value, end = scan_json(text, place, origin)
        if end - place > LONGEST_ROW:
            raise Refusal(f"{origin}: longer than the limit of {LONGEST_ROW:,} characters")
        yield row_of(value, origin)
        place = after_space(end)
        if listed and text.startswith(",", place):
            place = after_space(place + 1)
    if listed and text[place:].rstrip() != "]":
        line += text.count("\n", counted, place)
        cause = "more follows the list of rows" if text[place:] else "the list never ends; is the file cut?"
        raise Refusal(f"{file}, line {line}: not valid JSON: {cause}")
