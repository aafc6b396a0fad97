"""Writing files and folders so that a reader sees the old content or the new, never a part."""

import ctypes
import errno
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

DRAFT = ".draft-of-nibble"

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def atomic_path(path: Path, stale: Collection[str] = ()) -> Iterator[Path]:
    """Yields a place to write a file or make a folder. It replaces `path` if the block succeeds.

    A folder that is there keeps its other files, apart from those named in `stale`.
    """
    path = path.resolve() if path.is_dir() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    # The suffix stays last, because some writers choose their format by it.
    draft = path.with_name(f".{path.stem}{DRAFT}{path.suffix}")
    try:
        remove(draft)
        yield draft
        _flush(draft)
        if draft.is_dir() and path.is_dir() and any(path.iterdir()):
            _replace_files(draft, path, stale)
        else:
            draft.replace(path)
    except OSError as error:
        if error.errno:  # A failed write names no file, and the draft's name means nothing to a user.
            error.filename = os.fsdecode(error.filename or path).replace(str(draft), str(path))
        raise
    finally:
        remove(draft)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def remove(path: Path) -> None:
    """Removes a file or a folder, if it is there. Only for one that nobody else would put a file in."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_from(folder: Path, names: Iterable[str]) -> None:
    """Removes these files, and then the folder if nothing else is in it."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def move_from(folder: Path, names: Collection[str], target: Path) -> None:
    """Moves these files into the new folder `target`, by one rename if they are all that `folder` holds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    present = [entry.name for entry in folder.iterdir()]
    if set(present) <= set(names) and not folder.is_symlink():
        folder.rename(target)
        return
    target.mkdir()
    for name in set(present) & set(names):
        shutil.move(folder / name, target / name)


def _replace_files(draft: Path, folder: Path, stale: Collection[str]) -> None:
    """A rename cannot replace a folder that holds files, and two renames leave a moment with neither."""
    written = {file.name for file in draft.iterdir()}
    changed = [name for name in sorted(written) if not _is_same(draft / name, folder / name)]
    others = [entry for entry in folder.iterdir() if entry.name not in written]
    gone, kept = [e for e in others if e.name in stale], [e for e in others if e.name not in stale]
    if len(changed) + len(gone) > 1 and not any(entry.is_dir() for entry in kept):
        with suppress(OSError):  # NFS cannot exchange. There the files change one by one.
            for entry in kept:
                os.link(entry, draft / entry.name, follow_symlinks=False)
            _exchange(draft, folder)
            for late in draft.iterdir():
                if late.name not in stale and not os.path.lexists(folder / late.name):
                    late.rename(folder / late.name)
            return
    for name in changed:
        (draft / name).replace(folder / name)
    for entry in gone:
        entry.unlink()


def _is_same(new: Path, old: Path) -> bool:
    if not old.is_file() or new.stat().st_size != old.stat().st_size:
        return False
    with new.open("rb") as one, old.open("rb") as other:  # filecmp's small reads would vie with training.
        return all(block == other.read(len(block)) for block in iter(lambda: one.read(2**22), b""))


def _exchange(one: Path, other: Path) -> None:
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if not rename or rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno() if rename else errno.ENOSYS, f"cannot exchange {one} and {other}")


def _flush(path: Path) -> None:
    for file in path.rglob("*") if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as handle:
                os.fsync(handle.fileno())
