"""What only all of a file's rows can tell about a reward's columns: their spelling, and a table's numbers."""

import json
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from nibble.data.row import Row
from nibble.system.progress import common_notice
from nibble.system.text import fold

MOST_NAMED = 5

# No leading zeros: 007 is a code, not a number.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_LIKE_A_NUMBER = re.compile(r"[-+$]?[0-9][-+0-9.,/eE ]*%?")


@dataclass
class _Cells:
    numbers: int = 0
    others: int = 0
    words: int = 0
    """Those of the others that nobody would take for a number."""
    named: tuple[str, ...] = ()


class Survey:
    def __init__(self) -> None:
        self._shapes: set[tuple[str, ...]] = set()
        self._spellings: dict[str, str] = {}
        self._varied: set[str] = set()
        self._apart: set[str] = set()
        self._cells: dict[str, _Cells] = {}

    def see(self, row: Row) -> None:
        if len(row.names) < len(row.values):
            counts = Counter(fold(name) for name, value in row.values.items() if value is not None)
            self._apart |= {name for name, count in counts.items() if count > 1}
        if (shape := tuple(row.values)) not in self._shapes:
            self._shapes.add(shape)
            for name in shape:
                if self._spellings.setdefault(fold(name), name) != name:
                    self._varied.add(fold(name))
                if name == fold(name):
                    self._spellings[name] = name
        for name, cell in row.values.items() if row.from_table else ():
            if (cell := (cell or "").strip()) and fold(name) not in ("prompt", "messages"):
                self._count(self._cells.setdefault(name, _Cells()), cell, row.origin)

    @property
    def respells(self) -> bool:
        return bool(self._varied - self._apart)

    def respelled(self, row: Row) -> Row:
        """`answer` in one row and `Answer` in another are one column. Side by side in a row, they are two."""
        values: dict[str, Any] = {}
        for name, value in row.values.items():
            spelling = name if fold(name) in self._apart else self._spellings.get(fold(name), name)
            if values.get(spelling) is None:
                values[spelling] = value
        return replace(row, values=values)

    def numbers(self) -> set[str]:
        """The columns of nothing but numbers. One that is kept from that by a few of its cells is named."""
        for name, cells in self._cells.items():
            if cells.others and cells.numbers and 2 * cells.words <= cells.numbers + cells.others:
                more = f"; and {cells.others - MOST_NAMED:,} more" * (cells.others > MOST_NAMED)
                common_notice(
                    f"Warning: the column {name!r:.40} reaches the reward as text, numbers too, because not "
                    f"every cell is a number that prints as it was typed: {'; '.join(cells.named)}{more}. "
                    "Change those cells, or use JSON Lines to choose the types yourself."
                )
        return {name for name, cells in self._cells.items() if not cells.others}

    def _count(self, cells: _Cells, cell: str, origin: str) -> None:
        """3.10 is a version, and 12e4 a part."""
        if _NUMBER.fullmatch(cell) and str(json.loads(cell)) == cell:
            cells.numbers += 1
        else:
            cells.others += 1
            cells.words += not _LIKE_A_NUMBER.fullmatch(cell)
            if len(cells.named) < MOST_NAMED:
                cells.named += (f"{origin} has {cell!r:.30}",)
