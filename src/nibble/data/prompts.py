"""Prompts for RL, each with the columns that its reward function will be given."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nibble.data.formats import read_rows
from nibble.data.messages import holds_conversation, read_conversation, read_turns
from nibble.data.row import Row
from nibble.errors import Refusal
from nibble.system.text import fold

# No leading zeros: 007 is a code, not a number.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")


@dataclass(frozen=True)
class Prompt:
    name: str
    messages: Sequence[Mapping[str, str]]
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The rest of its row in a data file."""


def read_prompts(file: Path) -> list[Prompt]:
    """`columns["prompt"]` is text or a conversation, whichever the row held."""
    rows = list(read_rows(Path(file), [{"prompt"}, {"messages"}]))
    if not rows:
        raise Refusal(f"{file} has no prompts")
    if rows[0].from_table:
        _restore_numbers(rows)
    return [_prompt(row) for row in rows]


def _prompt(row: Row) -> Prompt:
    columns = {name: value for name, value in row.values.items() if fold(name) != "prompt"}
    if row.get("prompt") is not None:
        messages = read_turns(row, "prompt", "user")
        columns["prompt"] = messages if holds_conversation(row, "prompt") else messages[0]["content"]
    elif row.get("messages") is not None:
        whole = read_conversation(row, "messages")
        messages = whole[:-1] if whole[-1]["role"] == "assistant" else whole  # The model writes that one.
        columns |= {name: whole for name in columns if fold(name) == "messages"} | {"prompt": messages}
    else:
        raise row.refuse(f"a row needs a prompt or messages; this one has {row.list_columns()}")
    if not any(message["content"].strip() for message in messages):
        raise row.refuse("the prompt is empty")
    if messages[-1]["role"] == "assistant":
        raise row.refuse("the prompt ends with the assistant's turn, so there is nothing to answer")
    return Prompt(row.origin, messages, columns)


def _restore_numbers(rows: Sequence[Row]) -> None:
    """A column of nothing but numbers reaches the reward as numbers, as it does through `datasets`."""
    for name in [name for name in rows[0].values if fold(name) not in ("prompt", "messages")]:
        cells = [row.values[name].strip() for row in rows]
        if any(cells) and all(_NUMBER.fullmatch(cell) for cell in cells if cell):
            for row, cell in zip(rows, cells, strict=True):
                row.values[name] = json.loads(cell) if cell else None
