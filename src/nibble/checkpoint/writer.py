"""A sharded model folder, written tensor by tensor beside its final place, and resumable."""

import fcntl
import hashlib
import json
import os
import re
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from nibble.checkpoint.folder import INDEX, WEIGHTS, require_space
from nibble.checkpoint.tensor_file import Spec, Stored, lay_out
from nibble.errors import Refusal
from nibble.system.files import DRAFT, remove, remove_from, write_json
from nibble.system.model_places import JOURNAL, UNFINISHED
from nibble.system.progress import notice

FORMAT_VERSION = 1
SHARD_BYTES = 5 * 10**9
SECONDS_BETWEEN_SAVES = 1.0

_SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.part)?")


@dataclass
class Draft:
    """An unfinished folder. It has no config.json and no *.safetensors, so nothing takes it for a model.

    Each line of its journal after the first lists steps whose tensors are safely on disk.
    """

    folder: Path
    journal: BinaryIO
    tensors: dict[str, Stored]
    done: dict[str, Any]
    _unsaved: dict[str, Any] = field(default_factory=dict)
    _files: set[Path] = field(default_factory=set)
    _saved_at: float = field(default_factory=time.monotonic)

    def record(self, step: str, result: Any, tensors: Sequence[str]) -> None:
        """Notes that `step` has written its share of `tensors`. A resumed run finds `result` in `done`."""
        self._files.update(self.tensors[name].file for name in tensors)
        self.done[step] = self._unsaved[step] = result
        if time.monotonic() - self._saved_at >= SECONDS_BETWEEN_SAVES:
            self.save()

    def save(self) -> None:
        for file in self._files:  # The values must reach the disk before the line that vouches for them.
            with file.open("rb") as handle:
                os.fsync(handle.fileno())
        if self._unsaved:
            self.journal.write(json.dumps(self._unsaved).encode() + b"\n")
        self._unsaved, self._files, self._saved_at = {}, set(), time.monotonic()

    def name_shards(self) -> None:
        """Gives the complete shards their real names, and an index if there are several."""
        self.save()
        files = {stored.file for stored in self.tensors.values()}
        for file in files:
            file.rename(file.with_suffix(""))
        if len(files) > 1:
            size = sum(stored.nbytes for stored in self.tensors.values())
            listed = {name: stored.file.stem for name, stored in self.tensors.items()}
            write_json(self.folder / INDEX, {"metadata": {"total_size": size}, "weight_map": listed})


@contextmanager
def drafting(
    target: Path, modules: Sequence[Mapping[str, Spec]], inputs: str, small_files: Collection[str] = ()
) -> Iterator[Draft]:
    """Yields the draft of `target`, and renames it to `target` if the block succeeds.

    The tensors of one of `modules` go into one shard. An interrupted draft is taken up again if it was
    to hold the same tensors, made from the same `inputs`. `small_files` are all else that the block writes.
    """
    target = target.resolve()
    folder = target.with_name(target.name + UNFINISHED)
    shards = _share_out(modules)
    plan = hashlib.sha256(inputs.encode())
    for shard in shards.values():
        plan.update(repr(shard).encode())
    heading = {"format_version": FORMAT_VERSION, "plan": plan.hexdigest()}
    if folder.is_file() or (folder.is_dir() and any(folder.iterdir()) and not _has_journal(folder)):
        raise Refusal(f"{folder} is in the way, and is not nibble's unfinished output: move or remove it")

    folder.mkdir(parents=True, exist_ok=True)
    with (folder / JOURNAL).open("a+b", buffering=0) as journal:
        try:
            fcntl.flock(journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refusal(f"another process is writing {target}") from None
        if others := sorted(_files(folder) - _own_files(folder, small_files)):
            raise Refusal(f"nibble did not write {others[0]}, which is in its unfinished output: move it")
        done = _recover(folder, journal, heading, shards)
        draft = Draft(folder, journal, {}, done)
        try:
            written = sum(file.stat().st_blocks * 512 for file in folder.glob("*.part"))
            require_space(
                target, sum(s.nbytes for shard in shards.values() for s in shard.values()) - written
            )
            for name, shard in shards.items():
                draft.tensors |= lay_out(folder / f"{name}.part", shard)
            yield draft
        except BaseException as error:
            # Bad input will be mended, which starts the work afresh. A full disk loses nothing.
            if not draft.done or (isinstance(error, Refusal) and draft.tensors):
                own = _own_files(folder, small_files)
                for parent in sorted({file.parent for file in own}, reverse=True):
                    remove_from(parent, [file.name for file in own if file.parent == parent])
            else:
                with suppress(OSError):
                    draft.save()
            raise
        folder.rename(target)
    (target / JOURNAL).unlink()


def _has_journal(folder: Path) -> bool:
    """It is empty for a moment, when the work starts afresh."""
    if not (folder / JOURNAL).is_file():
        return False
    with (folder / JOURNAL).open("rb") as journal:
        start = journal.read(40)
    return not start or bool(re.match(rb'{"format_version": \d+, "plan": ', start))


def _files(folder: Path) -> set[Path]:
    return {path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()}


def _own_files(folder: Path, small_files: Collection[str]) -> set[Path]:
    names = {JOURNAL, INDEX, *small_files}
    return {
        file
        for file in _files(folder)
        if (name := str(file.relative_to(folder))) in names or _SHARD.fullmatch(name) or DRAFT in name
    }


def _share_out(modules: Sequence[Mapping[str, Spec]]) -> dict[str, dict[str, Spec]]:
    shards: list[dict[str, Spec]] = [{}]
    filled = 0
    for module in modules:
        size = sum(spec.nbytes for spec in module.values())
        if filled and filled + size > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1].update(module)
        filled += size
    if len(shards) == 1:
        return {WEIGHTS: shards[0]}
    return {f"model-{n + 1:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards)}


def _recover(
    folder: Path, journal: BinaryIO, heading: dict[str, Any], shards: Mapping[str, Any]
) -> dict[str, Any]:
    """The steps that an earlier run of the same plan finished. Anything else in the folder is cleared."""
    lines = []
    for line in (folder / JOURNAL).read_bytes().splitlines(keepends=True):
        try:
            lines.append((json.loads(line[: line.index(b"\n")]), len(line)))
        except ValueError:  # The run died in the middle of this line.
            break
    parts = [folder / f"{name}.part" for name in shards]
    for part in parts:
        if part.with_suffix("").exists():  # The run died after naming its shards.
            part.with_suffix("").rename(part)
    resumes = bool(lines) and lines[0][0] == heading and all(part.exists() for part in parts)
    for path in set(folder.iterdir()) - {folder / JOURNAL, *(parts if resumes else ())}:
        remove(path)
    if not resumes:
        if len(lines) > 1:
            notice(f"{folder} was made from other files or options; starting afresh")
        journal.truncate(0)
        journal.write(json.dumps(heading).encode() + b"\n")
        return {}
    journal.truncate(sum(length for _, length in lines))
    return {step: result for steps, _ in lines[1:] for step, result in steps.items()}
