"""What earlier releases stored, brought to today's form as it is read. No other module knows of them.

No file is rewritten. The tests open folders that each release wrote.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nibble.data.chats import ChatReading
from nibble.data.columns import OPTIONS_COLUMN, SYSTEM_COLUMNS
from nibble.data.messages import holds_conversation
from nibble.data.prompts import PromptReading
from nibble.data.row import Row
from nibble.data.schemas import TOOL_COLUMNS
from nibble.data.sources import Source
from nibble.system.progress import notice

FORMER_DEFAULTS = {
    **{"lora.rank": 64, "lora.experts": "each", "steps": 100, "batch_size": 16, "groups": 1},
    **{"max_length": 4096, "max_step_kl": None, "keep_copies_together": False},
    **{"replace_untrained_stop": False, "engine.replay": False},
}
"""What a record means by not having one of these."""

_FORMER_MICRO_BATCHES = (4096, 8192)
_COLUMNS_READ_SINCE = frozenset((*SYSTEM_COLUMNS, *TOOL_COLUMNS, OPTIONS_COLUMN, "context", "choices"))


def run_record(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of run.json or state.json. An earlier one gains `given`, and the defaults that it `implied`."""
    if not record or "given" in record:
        return record
    tokens = (record.get("settings") or {}).get("micro_batch_tokens")
    given = [] if tokens in (None, *_FORMER_MICRO_BATCHES) else ["micro_batch_tokens"]
    return {**record, "given": given, "implied": FORMER_DEFAULTS}


def with_former_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` are a run's settings, by dotted name."""
    return {**FORMER_DEFAULTS, **values}


def saved_identity(
    state: Mapping[str, Any], now: Mapping[str, Any], data_key: str, data: Source | None
) -> dict[str, Any]:
    """A state's identity, to compare with that of the run which would resume it.

    The digest of the data is of its rows as they were read, and some rows are now read otherwise. So another
    digest shows that an earlier release had another file only if this one has no such row.
    """
    saved = with_former_defaults(state["identity"])
    renames = any(name.startswith("columns.") for name in now)  # No earlier run did, so it is another.
    is_in_doubt = "given" not in state and not renames and saved.get(data_key) != now.get(data_key)
    if is_in_doubt and data and not all(_rows_read_alike(data, now["command"])):
        saved[data_key] = now[data_key]
        notice(
            "Warning: this release may read some rows of the data better than the one that saved the "
            "run, and so cannot tell whether the file has changed."
        )
    return saved


def adapter_template(folder: Path, metadata: Mapping[str, str]) -> dict[str, Any] | None:
    """For an adapter with no template settings in its header. The first release kept them in run.json."""
    if "base_fingerprint" not in metadata:  # Another program made it.
        return None
    try:
        record = json.loads((folder.resolve().parent / "run.json").read_bytes())
        return {"options": dict(record["settings"]["template_options"])}
    except (OSError, KeyError, TypeError, ValueError, RecursionError):
        return {"options": {"enable_thinking": False}}


def _rows_read_alike(data: Source, kind: str) -> Iterator[bool]:
    if kind == "sft":
        yield from (_is_plain(row, chat.messages) for row, chat in ChatReading(data, None, held_out=False))
    else:
        reading = PromptReading(data, None, for_environment=True)
        yield from (_is_plain(row, prompt.messages) for row, prompt in reading)
        yield reading.is_settled  # Or it is a table, or spells a column in several ways.


def _is_plain(row: Row, messages: Sequence[Mapping[str, Any]]) -> bool:
    """Whether it is nothing but texts and their roles, which every release has read alike."""
    has_more_keys = any(len(message) != 2 for message in messages)
    if row.from_table or has_more_keys or not _COLUMNS_READ_SINCE.isdisjoint(row.names):
        return False
    if "prompt" not in row.names:
        return True
    is_chat_as_text = isinstance(row.given("prompt"), str) and holds_conversation(row, "prompt")
    return not (is_chat_as_text or isinstance(row.given("completion"), list))
