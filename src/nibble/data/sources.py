"""Where rows come from, besides a file: a list, a `datasets.Dataset`, a data set's folder, or the Hub."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os.path import isdir, lexists
from pathlib import Path
from typing import Any

from nibble.data.parquet import read_arrow
from nibble.data.row import Row, row_of
from nibble.errors import Refusal
from nibble.system.extras import install_extra

_WITH_SPLIT = re.compile(
    r"(?P<path>.+?)(:(?P<subset>\w[\w.-]*))??(:(?P<split>\w+(\[[-\d%]*:[-\d%]*\])?))?", re.S
)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w*\Z")  # OpenHermes-2.5 has none.


@dataclass(frozen=True)
class Rows:
    name: str
    """For messages, and for a run's record."""
    read: Callable[[], Iterator[Row]]
    is_from_python: bool = False
    """Its values may be the caller's own objects."""

    def __str__(self) -> str:
        return self.name


Source = Path | Rows


def open_source(data: Any, what: str = "data", split: str = "train") -> Source:
    """`what` is the argument's name, and `split` the one to take from a data set if `data` names none."""
    if isinstance(data, Rows):
        return data
    if isinstance(data, str | os.PathLike) and "\0" not in (name := os.fsdecode(data)):
        return _named(os.path.expanduser(name), split, may_download=isinstance(data, str))  # noqa: PTH111
    if isinstance(data, list | tuple):
        return Rows(what, lambda: _listed(data, what), is_from_python=True)
    if datasets := sys.modules.get("datasets"):  # Whoever holds a data set has imported it.
        if isinstance(data, datasets.Dataset):
            return Rows(what, lambda: _of_dataset(data, what), data.format["type"] == "custom")
        if isinstance(data, datasets.DatasetDict):
            raise Refusal(f"{what} holds the splits {', '.join(data)}; give one, as in dataset[{split!r}]")
        if isinstance(data, datasets.IterableDataset):
            raise Refusal(f"{what} is a stream, which cannot be shuffled whole; give list(dataset.take(N))")
    raise Refusal(
        f"{what} must be a file's path, a Hub name, a list of rows or a datasets.Dataset, "
        f"not a {type(data).__name__}"
    )


def open_evaluation(eval_data: Any) -> Source | None:
    return None if eval_data is None else open_source(eval_data, "eval_data", "test")


def _named(name: str, default_split: str, may_download: bool) -> Source:
    """Whatever could be a mistyped file is left to be refused as one, without a wait for the network."""
    if isdir(name):  # noqa: PTH112 (Path raises on a name that is too long)
        path, subset, split = name, None, None
    elif (parts := _WITH_SPLIT.fullmatch(name)) and not lexists(name):
        path, subset, split = parts.group("path", "subset", "split")
    else:
        return Path(name)
    is_remote = may_download and _HUB_NAME.fullmatch(path) and not lexists(path.partition("/")[0])
    if not (isdir(path) or (is_remote and (split or not _FILE_SUFFIX.search(path)))):  # noqa: PTH112
        return Path(name)
    return Rows(name, lambda: _of_dataset(_load(name, path, subset, split or default_split), name))


def _load(name: str, path: str, subset: str | None, split: str) -> Any:
    folder, lead = Path(path), f"there is no data file {name}, and"
    try:
        import datasets
    except ImportError:
        lack = "a data set from a folder or the Hub needs nibble's extra `datasets`"
        raise Refusal(f"{lead} {lack}: {install_extra('datasets')}") from None
    try:
        if not ((folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file()):
            # The library would take a folder called json or csv for the name of a format.
            return datasets.load_dataset(
                str(folder.resolve()) if folder.is_dir() else path, subset, split=split
            )
        saved = datasets.load_from_disk(path)
        if isinstance(saved, datasets.DatasetDict) and split in saved and not subset:
            return saved[split]
        if isinstance(saved, datasets.Dataset) and name == path:
            return saved
        cause = f"it has the splits {', '.join(saved)}" if isinstance(saved, dict) else "it has no splits"
    except Exception as error:  # Each format, and the network, has errors of its own.
        cause = " ".join(f"{error} {error.__cause__ or ''}".split())
    raise Refusal(f"{lead} it does not load as a data set: {cause:.400}")


def _of_dataset(dataset: Any, name: str) -> Iterator[Row]:
    if dataset.format["type"] == "custom":  # `with_transform` acts only as rows are read.
        return _listed(dataset, name)
    return read_arrow(dataset.with_format("arrow", dataset.format["columns"]).iter(1024), name)


def _listed(rows: Sequence[Any], name: str) -> Iterator[Row]:
    for number, given in enumerate(rows, 1):
        values = {str(key): value for key, value in given.items()} if isinstance(given, Mapping) else given
        yield row_of(values, f"{name}, row {number}", from_python=True)
