"""A column's text or conversation, as the messages that chat templates take."""

import ast
import json
import re
import warnings
from typing import Any

from nibble.data.row import Row
from nibble.errors import Refusal
from nibble.system.text import fold, look_up, parse_json

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLES_BY_NAME = {role: role for role in ROLES} | {"human": "user", "gpt": "assistant", "observation": "tool"}
_SPOKEN_KEYS = {"role", "content", "from", "value"}
_LONGEST_LITERAL = 1_000_000  # Python's parser needs some hundred bytes for each character.
_STORED_CONVERSATION = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", re.IGNORECASE)


def holds_conversation(row: Row, column: str) -> bool:
    value = row.get(column)
    return isinstance(value, list) or (row.from_table and bool(_STORED_CONVERSATION.match(value or "")))


def read_turns(row: Row, column: str, role: str) -> list[Message]:
    """The column's conversation, or its text as one message from `role`."""
    if holds_conversation(row, column):
        return read_conversation(row, column)
    return [{"role": role, "content": as_text(row, row.get(column), column)}]


def read_conversation(row: Row, column: str) -> list[Message]:
    messages = read_list(row, column)
    if not messages:
        raise row.refuse(f"{column} holds no message")
    return [_message(row, message, f"message {n} of {column}") for n, message in enumerate(messages, 1)]


def read_list(row: Row, column: str) -> list[Any]:
    """A list, which a table or a Parquet column may hold as text. Empty if the column is."""
    value = row.get(column)
    if isinstance(value, str):
        value = _parse_cell(value, f"{row.origin}, in {column}") if value.strip() else None
    if value is not None and not isinstance(value, list):
        raise row.refuse(f"{column} must be a list, not {value!r:.40}")
    return value or []


def as_text(row: Row, value: Any, what: str) -> str:
    if type(value) not in (str, int):  # A whole number has one spelling. 2.50 and true have several.
        raise row.refuse(f"{what} must be text, not {value!r:.40}")
    return str(value)


def with_system(row: Row, messages: list[Message]) -> list[Message]:
    """Puts the row's `system` column first, unless the conversation has a system message of its own."""
    system = row.get("system")
    if system in (None, "") or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": as_text(row, system, "system")}, *messages]


def _message(row: Row, given: Any, what: str) -> Message:
    if not isinstance(given, dict):
        raise row.refuse(f'{what} must look like {{"role": ..., "content": ...}}, not {given!r:.40}')
    role, content = look_up(given, "role", row.origin), look_up(given, "content", row.origin)
    if role is None:  # ShareGPT's names.
        role, content = look_up(given, "from", row.origin), look_up(given, "value", row.origin)
    if not isinstance(role, str) or fold(role) not in _ROLES_BY_NAME:
        raise row.refuse(f"{what} has the role {role!r:.40}; use one of {', '.join(ROLES)}")
    # Parquet gives every message the keys of all the others, as nulls.
    rest = {key: value for key, value in given.items() if value is not None and fold(key) not in _SPOKEN_KEYS}
    for flag in ("train", "partial"):
        if rest.get(flag, True) not in (True, False):
            raise row.refuse(f"{what} must have true or false as {flag}, not {rest[flag]!r:.40}")
    if rest.get("weight") == 0 or rest.get("train") == 0:
        rest["train"] = False
    if content is None and rest.get("tool_calls"):
        content = ""
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise row.refuse(f"{what} has a part that is not text, and nibble trains on text alone")
        content = "".join(part["text"] for part in content)
    text = as_text(row, content, f"the content of {what}")
    return {"role": _ROLES_BY_NAME[fold(role)], "content": text, **rest}


def _parse_cell(text: str, origin: str) -> Any:
    """JSON, or the Python notation in which pandas writes a list."""
    try:
        return parse_json(text, origin)
    except Refusal as refusal:
        if len(text) > _LONGEST_LITERAL or not re.match(r"[\s\[{(]*'", text):
            raise
        try:
            with warnings.catch_warnings(action="ignore"):
                return parse_json(json.dumps(ast.literal_eval(text.strip())), origin)
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            raise refusal from None
