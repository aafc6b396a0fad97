"""Rows from CSV and TSV, as spreadsheets and people write them."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from nibble.data.row import LONGEST_ROW, Row
from nibble.errors import Refusal
from nibble.system.text import fold, read_lines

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
        if len(cells) < len(names) or len(stripped) > len(names):
            raise Refusal(
                f"{origin}: {len(cells)} cells, but the header has {len(names)}; fill every cell, and put "
                f"quotes around one that holds {dialect['delimiter']!r} or a line break"
            )
        yield Row({name: cell for name, cell in zip(names, cells, strict=False) if name}, origin, True)


def _find_header(
    file: Path, top: Sequence[str], headers: Sequence[set[str]]
) -> tuple[int, list[str], dict[str, Any]]:
    """Its line, its names, and how it separates them. What stands above it is a title."""
    filled = [(number, _as_header(line, headers)) for number, line in enumerate(top, 1) if line.strip()]
    for (number, header), (next_number, next_header) in pairwise([*filled, (0, None)]):
        if header and next_header and header != next_header:
            raise Refusal(f"{file}, line {next_number}: both this and line {number} look like the header")
        if header:
            return number, *header
    wanted = "; or ".join(" and ".join(sorted(header)) for header in headers)
    raise Refusal(f"{file} has no header in its first {LAST_HEADER_LINE} lines with the columns {wanted}")


def _as_header(line: str, headers: Sequence[set[str]]) -> tuple[list[str], dict[str, Any]] | None:
    for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
        # Spaces after a delimiter are part of the text, unless the header has them too.
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
        names = _trim(next(csv.reader([line], **dialect), []))
        if any(header <= set(map(fold, names)) for header in headers):
            return names, dialect if delimiter in line else {"delimiter": _NO_DELIMITER}
    return None


def _trim(cells: Sequence[str]) -> list[str]:
    """Without spaces around a cell, and without the empty cells that a spreadsheet adds at the end."""
    trimmed = [cell.strip() for cell in cells]
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return trimmed
