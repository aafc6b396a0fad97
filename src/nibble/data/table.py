"""Rows from CSV and TSV, as spreadsheets and people write them."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from nibble.data.row import LONGEST_ROW, Row, fold
from nibble.errors import Refusal
from nibble.text import read_lines

LAST_HEADER_LINE = 50
DELIMITERS = ",;\t|"

_NO_DELIMITER = "\0"  # No line holds one.


def read_table(file: Path, headers: Sequence[set[str]]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    lines = read_lines(file, LONGEST_ROW)
    top = list(islice(lines, LAST_HEADER_LINE))
    header_line, names, dialect = _find_header(file, top, headers)
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            raise Refusal(f"{file}, line {header_line}: the column {name!r:.40} is given twice")
    reader = csv.reader(chain(top[header_line:], lines), strict=True, **dialect)
    first = True
    while True:
        origin = f"{file}, line {header_line + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "limit" in str(error):
                raise Refusal(f"{origin}: longer than the limit of {LONGEST_ROW:,} characters") from None
            raise Refusal(f'{origin}: a quoted cell does not end properly; write a " inside as ""') from None
        if cells is None:
            return
        stripped = _trim(cells)
        if not stripped or stripped == names:  # Files that were joined have a header each.
            continue
        if first and _is_header(cells, headers):
            raise Refusal(f"{origin}: both this and line {header_line} look like the header; remove one")
        if len(cells) < len(names) or len(stripped) > len(names):
            raise Refusal(
                f"{origin}: {len(cells)} cells, but the header has {len(names)}; fill every cell, and put "
                f"quotes around one that holds {dialect['delimiter']!r} or a line break"
            )
        first = False
        yield Row({name: cell for name, cell in zip(names, cells, strict=False) if name}, origin, True)


def _find_header(
    file: Path, top: Sequence[str], headers: Sequence[set[str]]
) -> tuple[int, list[str], dict[str, Any]]:
    """Its line, its names, and how it separates them. What stands above it is a title."""
    for number, line in enumerate(top, 1):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            # Spaces after a delimiter are part of the text, unless the header has them too.
            dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
            names = _trim(next(csv.reader([line], **dialect), []))
            if _is_header(names, headers):
                return number, names, dialect if delimiter in line else {"delimiter": _NO_DELIMITER}
    wanted = "; or ".join(" and ".join(sorted(header)) for header in headers)
    raise Refusal(f"{file} has no header in its first {LAST_HEADER_LINE} lines with the columns {wanted}")


def _is_header(cells: Sequence[str], headers: Sequence[set[str]]) -> bool:
    names = set(map(fold, cells))
    return any(header <= names for header in headers)


def _trim(cells: Sequence[str]) -> list[str]:
    """Without spaces around a cell, and without the empty cells that a spreadsheet adds at the end."""
    trimmed = [cell.strip() for cell in cells]
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return trimmed
