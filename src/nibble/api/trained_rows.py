"""Which of the rows that `nibble eval` is given were among those that an adapter was trained on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from nibble import migration
from nibble.checkpoint.folder import read_json
from nibble.data.chats import Chat, open_chats
from nibble.data.digests import as_json, plain
from nibble.data.prompts import Prompt, Prompts, open_prompts
from nibble.data.settings import RowSettings
from nibble.data.shelf import Shelf
from nibble.data.sources import open_evaluation, open_source
from nibble.errors import Refusal
from nibble.system.progress import common_notice
from nibble.train.order import hold_out
from nibble.train.run.ownership import RECORD

MOST_ANCESTORS = 8


def say_if_trained_on(adapter: Path, rows: Shelf[Any], places: Sequence[int]) -> int:
    """How many, by the records of the run that wrote it and of those whose adapters that started from."""
    found: set[int] = set()
    share = None
    for record in _records(adapter):
        with suppress(Refusal, KeyError, TypeError):
            stored: dict[str, Any] = {"columns": {}} | migration.with_former_defaults(record["settings"])
            settings = RowSettings.parse(
                {k: stored[k] for k in ("held_out", "keep_copies_together", "columns")}
            )
            is_same = record["digests"]["the data"] == str(rows.digest)
            theirs = rows if is_same else _read_again(record, settings, rows)
            usable_N = theirs.usable
            trained_N = usable_N[hold_out(theirs.keys[usable_N], theirs.held_out[usable_N], settings)[0]]
            key = _likeness(rows, theirs)
            known = {key(theirs, int(place)) for place in trained_N}
            found |= {place for place in places if key(rows, place) in known}
            share = settings.held_out if is_same and len(trained_N) < len(usable_N) else share
    if found:
        remedy = f"--set held_out={share} takes only the rows that its run kept back" if share else ""
        common_notice(
            f"Warning: {adapter} was trained on {len(found):,} of these {len(places):,} rows, so they say "
            f"little about new ones. {remedy or 'Give rows that it has not seen'}."
        )
    return len(found)


def _records(adapter: Path) -> Iterator[dict[str, Any]]:
    """A run keeps its adapters in its folder, or one folder further down."""
    for _ in range(MOST_ANCESTORS):
        out = adapter.resolve().parent
        try:
            record = read_json((out.parent if out.name == "adapters" else out) / RECORD)
        except (Refusal, OSError):
            return
        yield record
        if not isinstance(record.get("adapter"), str):
            return
        adapter = Path(record["adapter"])


def _read_again(record: dict[str, Any], settings: RowSettings, ours: Shelf[Any]) -> Shelf[Any]:
    """Only a file that is here, and only if it is still what the run read."""
    if not Path(record["data"]).is_file():
        raise KeyError("data")
    data, eval_data = open_source(Path(record["data"])), None
    if record.get("eval_data"):
        eval_data = open_evaluation(Path(record["eval_data"]))
    if record["kind"] == "sft":
        theirs: Shelf[Any] = open_chats(data, eval_data, settings.columns)
    else:
        theirs = open_prompts(
            data, eval_data, settings.columns, isinstance(ours, Prompts) and ours.for_environment
        )
    if str(theirs.digest) != record["digests"]["the data"]:
        raise KeyError("data")
    return theirs


def _likeness(ours: Shelf[Any], theirs: Shelf[Any]) -> Callable[[Shelf[Any], int], int]:
    """A chat and a prompt are alike if they open with the same question."""
    if type(ours[0]) is type(theirs[0]):
        return lambda rows, place: rows.key(place)

    def opening(rows: Shelf[Chat] | Shelf[Prompt], place: int) -> int:
        messages = list(takewhile(lambda message: message["role"] != "assistant", rows[place].messages))
        return hash(as_json(plain(messages or id(rows))))

    return opening
