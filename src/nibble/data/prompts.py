"""Prompts for RL, each with the columns that its reward function will be given."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nibble.data.formats import read_rows
from nibble.data.messages import holds_conversation, read_conversation, read_tools, read_turns, with_system
from nibble.data.row import Row
from nibble.data.sources import open_source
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
    tools: list[Any] | None = None
    """The schemas of the row's `tools` column, for the chat template."""
    mended: bool = field(default=False, compare=False, repr=False)
    """As in `Row`."""
    held_out: bool = field(default=False, repr=False)
    """It came as `eval_data`."""


def read_prompts(file: Any) -> list[Prompt]:
    """`columns["prompt"]` is text or a conversation, whichever the row held."""
    rows = list(read_rows(file := open_source(file), [{"prompt"}, {"messages"}]))
    if not rows:
        raise Refusal(f"{file} has no prompts")
    _spell_columns_alike(rows)
    numbers = _columns_of_numbers(rows) if rows[0].from_table else set()
    return [_prompt(row, numbers) for row in rows]


def read_options(file: Any) -> list[Prompt]:
    """Rows for an environment, which writes the prompt itself. A row may have one all the same."""
    rows = list(read_rows(file := open_source(file), []))
    if not rows:
        raise Refusal(f"{file} has no rows")
    _spell_columns_alike(rows)
    numbers = _columns_of_numbers(rows) if rows[0].from_table else set()
    return [
        _prompt(row, numbers)
        if row.get("prompt") or row.get("messages")
        else Prompt(row.origin, (), _columns(row, numbers))
        for row in rows
    ]


def _columns(row: Row, numbers: Collection[str]) -> dict[str, Any]:
    columns = {name: value for name, value in row.values.items() if fold(name) != "prompt"}
    return columns | {name: json.loads(columns[name].strip() or "null") for name in numbers}


def _prompt(row: Row, numbers: Collection[str]) -> Prompt:
    columns = _columns(row, numbers)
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
    tools = read_tools(row) if _holds_schemas(row.get("tools")) else None
    seen = with_system(row, messages) if isinstance(row.get("system"), str | int) else messages
    return Prompt(row.origin, seen, columns, tools, row.mended or seen is not messages)


def _holds_schemas(value: Any) -> bool:
    """A `tools` column of mere names is for the reward alone."""
    return "{" in str(value)


def _spell_columns_alike(rows: Sequence[Row]) -> None:
    """`answer` in one row and `Answer` in another are one column. Side by side in a row, they are two."""
    spellings: dict[str, str] = {}
    apart = set()
    for row in rows:
        counts = Counter(fold(name) for name, value in row.values.items() if value is not None)
        apart |= {name for name, count in counts.items() if count > 1}
        for name in row.values:
            if name == fold(name) or fold(name) not in spellings:
                spellings[fold(name)] = name
    for row in rows:
        for name in [
            name for name in row.values if name != spellings[fold(name)] and fold(name) not in apart
        ]:
            value, row.mended = row.values.pop(name), True
            if row.values.get(spellings[fold(name)]) is None:
                row.values[spellings[fold(name)]] = value


def _columns_of_numbers(rows: Sequence[Row]) -> set[str]:
    """Those whose every cell is a number that prints as it was typed. 3.10 is a version, and 12e4 a part."""
    found = set()
    for name in [name for name in rows[0].values if fold(name) not in ("prompt", "messages")]:
        cells = [cell for row in rows if (cell := row.values[name].strip())]
        if cells and all(map(_NUMBER.fullmatch, cells)):
            if all(str(json.loads(cell)) == cell for cell in cells):
                found.add(name)
            else:
                rows[0].mended = True
    return found
