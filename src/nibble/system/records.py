"""Telling a file of results that nibble wrote from someone else's file of the same name."""

import json
from collections.abc import Collection, Mapping, Set
from pathlib import Path
from typing import Any

from nibble.errors import Refusal
from nibble.system.files import write_json

LONGEST_RECORD = 64_000_000  # Bytes.

_PROVENANCE = {"commit", "versions", "hardware"}


def write_record(path: Path, record: Mapping[str, Any]) -> None:
    """Replaces only an earlier record of the same kind, which is one with mostly the same keys."""
    require_replaceable(path, is_alike(keys_of(path), record.keys()))
    write_json(path, record)


def is_alike(keys: Set[str], others: Set[str]) -> bool:
    both = keys & others
    return both >= _PROVENANCE or 0 < 2 * max(len(keys), len(others)) <= 3 * len(both)


def first_bytes(path: Path, count: int) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(count)


def require_replaceable(path: Path, is_own: bool) -> None:
    """An empty file, as `mktemp` makes one, has nothing to lose."""
    if path.exists() and not is_own and not (path.is_file() and path.stat().st_size == 0):
        raise Refusal(f"{path} is in the way: this command did not write it. Move it, or write elsewhere")


def holds_record(path: Path, keys: Collection[str]) -> bool:
    return keys_of(path) >= set(keys)


def keys_of(path: Path) -> set[str]:
    """Of the JSON object that the file starts with, or of the first in its list. Otherwise none."""
    try:
        with path.open("rb") as file:
            value, _ = json.JSONDecoder().raw_decode(file.read(LONGEST_RECORD).decode(errors="replace"))
    except (OSError, ValueError, RecursionError):
        return set()
    value = value[0] if value and isinstance(value, list) else value
    return set(value) if isinstance(value, dict) else set()
