"""Writing files and folders so that a reader sees the old content or the new, never a part."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yields a place to write a file or make a folder. It replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The suffix stays last, because some writers choose their format by it.
    draft = path.with_name(f".{path.stem}.draft{path.suffix}")
    old = path.with_name(f".{path.name}.old")
    remove(draft)
    try:
        yield draft
        _flush(draft)
        if draft.is_dir() and path.is_dir():  # A rename cannot replace a folder that holds files.
            remove(old)
            path.rename(old)
        draft.replace(path)
        remove(old)
    finally:
        remove(draft)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def remove(path: Path) -> None:
    """Removes a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as handle:
                os.fsync(handle.fileno())
