"""The names under which a server offers its base and its adapters."""

from collections.abc import Sequence
from pathlib import Path

from nibble.errors import Refusal
from nibble.system.model_places import require_adapter


def name_adapters(base: str, adapters: Sequence[str]) -> dict[str, Path | None]:
    """The base comes first. A model's name is as it was typed, or what stands before `=`."""
    named: dict[str, Path | None] = {base: None}
    for given in adapters:
        name, _, place = given.partition("=")
        name, place = (given, given) if Path(given).is_dir() or not (name and place) else (name, place)
        require_adapter(folder := Path(place).expanduser())
        if name in named:
            raise Refusal(f"two models are named {name!r}; give an adapter another name, as NAME=FOLDER")
        named[name] = folder
    return named
