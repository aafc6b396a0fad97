"""Rows from Parquet and Arrow, as they were before Arrow gave every object the keys of all the others."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nibble.data.row import Row
from nibble.errors import Refusal
from nibble.system.text import fold, parse_json

BUFFER = 2**20  # Bytes. With none, a whole group of rows is read at once, which may be the file.

# A reward's columns keep their padding, as they do through `datasets`.
_SEEN_BY_THE_MODEL: tuple[str, ...] = (
    "messages",
    "conversations",
    "prompt",
    "completion",
    "tools",
    "functions",
)
_SEEN_BY_THE_MODEL += ("conversation", "contents", "dialog", "dialogue", "chat", "chosen")


def read_parquet(file: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with (
            file.open("rb") as raw,
            pyarrow.parquet.ParquetFile(raw, buffer_size=BUFFER, pre_buffer=False) as parquet,
        ):
            names = parquet.schema_arrow.names
            if len(set(names)) < len(names):
                raise Refusal(f"{file}: the column {max(names, key=names.count)!r:.40} is given twice")
            yield from read_arrow(parquet.iter_batches(batch_size=1024, use_threads=False), str(file))
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise Refusal(f"{file} is not valid Parquet: {' '.join(str(error).split()):.200}") from None


def read_arrow(batches: Iterable[Any], name: str) -> Iterator[Row]:
    rows = ((row, batch.schema) for batch in batches for row in batch.to_pylist())
    for number, (stored, schema) in enumerate(rows, 1):
        origin = f"{name}, row {number}"
        values = {
            field.name: _restore(
                stored[field.name], field.type, fold(field.name) in _SEEN_BY_THE_MODEL, origin
            )
            for field in schema
        }
        yield Row(values, origin)


def _restore(value: Any, kind: Any, unpad: bool, origin: str) -> Any:
    from pyarrow import types

    if isinstance(value, str):
        return parse_json(value, origin) if getattr(kind, "extension_name", None) == "arrow.json" else value
    if isinstance(value, dict) and types.is_struct(kind):
        # A key that has a value in no row cannot be padding.
        return {
            field.name: _restore(value[field.name], field.type, unpad, origin)
            for field in kind
            if value[field.name] is not None or not unpad or types.is_null(field.type)
        }
    if isinstance(value, list) and types.is_map(kind):
        pairs = [(key, _restore(item, kind.item_type, unpad, origin)) for key, item in value]
        return {str(key): item for key, item in pairs} if unpad else pairs
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_restore(item, kind.value_type, unpad, origin) for item in value]
    return value
