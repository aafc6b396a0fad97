"""Rows from CSV and TSV, as spreadsheets and people write them."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

from nibble.data.row import LONGEST_ROW, Row
from nibble.errors import Refusal
from nibble.system.progress import common_notice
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
    spellings = {fold(name): name for name in names if name}
    known, warned = set[str]().union(*headers), False
    record: list[str] = []  # The lines of the present row.

    def recorded() -> Iterator[str]:
        for line in chain(top[header_line:], lines):
            record.append(line)
            yield line

    reader = csv.reader(recorded(), strict=True, **dialect)
    while True:
        origin = f"{file}, line {header_line + reader.line_num + 1}"
        record.clear()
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
        folded = [fold(cell) for cell in stripped if cell]
        if sorted(folded) == sorted(spellings):
            names = [spellings.get(fold(cell), "") for cell in stripped]
            continue
        if not known.isdisjoint(folded) and any(
            header <= set(folded) and len(header | spellings.keys() & folded) > 1 for header in headers
        ):
            raise Refusal(f"{origin}: this looks like a header, with other columns than line {header_line}")
        if _could_be_rows(record, dialect["delimiter"], len(names)):
            cause = f'{origin}: a " opens a cell of {len(record)} lines, each of which looks like a row'
            if dialect["delimiter"] == "\t":  # Much TSV has no quoting, and little text has tabs.
                raise Refusal(f'{cause}; put the cell in quotes and write its own " as "", or use JSON Lines')
            if not warned:
                common_notice(f"Warning: {cause}. They are read as one.")
            warned = True
        if len(cells) < len(names) or len(stripped) > len(names):
            raise Refusal(
                f"{origin}: {len(cells)} cells, but the header has {len(names)}; fill every cell, and put "
                f"quotes around one that holds {dialect['delimiter']!r} or a line break"
            )
        values = {name: cell for name, cell in zip(names, cells, strict=False) if name}
        yield Row(values, origin, from_table=True)


def _could_be_rows(record: Sequence[str], delimiter: str, columns: int) -> bool:
    if len(record) == 1 or columns == 1:
        return False
    lines = [line.split(delimiter) for line in record if line.strip()]
    # Indented code starts with an empty cell, and prose has a space after each comma.
    is_prose = delimiter != "\t" and all(f"{delimiter} " in line for line in record[1:] if line.strip())
    return not is_prose and all(len(cells) == columns and cells[0].strip() for cells in lines)


def _find_header(
    file: Path, top: Sequence[str], headers: Sequence[set[str]]
) -> tuple[int, list[str], dict[str, Any]]:
    """Its line, its names, and how it separates them. What stands above it is a title."""
    filled = [(number, _as_header(line, headers)) for number, line in enumerate(top, 1) if line.strip()]
    if not headers:
        del filled[1:]
    for (number, header), (next_number, next_header) in pairwise([*filled, (0, None)]):
        if header and next_header and header != next_header:
            raise Refusal(f"{file}, line {next_number}: both this and line {number} look like the header")
        if header:
            return number, *header
    if not headers:
        raise Refusal(f"{file} is empty")
    wanted = "; or ".join(" and ".join(sorted(header)) for header in headers[:4])
    raise Refusal(
        f"{file} has no header in its first {LAST_HEADER_LINE} lines with the columns {wanted}. "
        'Name others as in columns.prompt=NAME. Plain text goes in rows of {"text": ...}'
    )


def _as_header(line: str, headers: Sequence[set[str]]) -> tuple[list[str], dict[str, Any]] | None:
    for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
        # Spaces after a delimiter are part of the text, unless the header has them too.
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}
        names = _trim(next(csv.reader([line], **dialect), []))
        if not headers or any(header <= set(map(fold, names)) for header in headers):
            return names, dialect if delimiter in line else {"delimiter": _NO_DELIMITER}
    return None


def _trim(cells: Sequence[str]) -> list[str]:
    """Without spaces around a cell, and without the empty cells that a spreadsheet adds at the end."""
    trimmed = [cell.strip() for cell in cells]
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return trimmed
