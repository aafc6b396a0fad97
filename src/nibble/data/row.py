"""One record of a data file, in whichever format it was stored."""

from dataclasses import dataclass
from typing import Any

from nibble.errors import Refusal
from nibble.system.text import look_up

LONGEST_ROW = 16_000_000  # Characters. A context of a million tokens is about a quarter of this.


@dataclass
class Row:
    values: dict[str, Any]
    origin: str
    from_table: bool = False
    """CSV stores every value as text, numbers and lists too."""
    mended: bool = False
    """Read otherwise than release 0.1 did, whose saved runs then hold another digest of the same file."""

    def get(self, name: str) -> Any:
        return look_up(self.values, name, self.origin)

    def refuse(self, cause: str) -> Refusal:
        return Refusal(f"{self.origin}: {cause}")

    def list_columns(self) -> str:
        names = [f"{name!r:.30}" for name, value in self.values.items() if value is not None]
        return ", ".join(names[:12]) or "none"


def row_of(value: Any, origin: str) -> Row:
    if not isinstance(value, dict):
        raise Refusal(f'{origin}: a row must be an object, such as {{"prompt": ...}}, not {value!r:.40}')
    return Row(value, origin)
