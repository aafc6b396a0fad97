"""How a user's code asks for a row's columns: by a name in any letter case."""

from collections.abc import Collection
from typing import Any

from nibble.system.text import fold


def spelling(name: Any, columns: Collection[str]) -> str | None:
    """The column that `name` means. Of two that differ only in case, it must spell one exactly."""
    if name in columns or not isinstance(name, str):
        return name if name in columns else None
    alike = [column for column in columns if fold(column) == fold(name)]
    return alike[0] if len(alike) == 1 else None


class Columns(dict[str, Any]):
    """A row. Its keys are as the file spells them, and any letter case finds them."""

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(self._key(name))

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(self._key(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self._key(name), default)

    def pop(self, name: str, *default: Any) -> Any:
        return super().pop(self._key(name), *default)

    def copy(self) -> "Columns":
        return Columns(self)

    def _key(self, name: str) -> str:
        return spelling(name, self.keys()) or name
