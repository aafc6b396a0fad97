"""A column's text or conversation, as the messages that chat templates take."""

import json
import re
from contextlib import suppress
from typing import Any

from nibble.data.flags import is_left_out, read_flags
from nibble.data.parts import as_messages, is_text_part
from nibble.data.row import Row
from nibble.errors import Refusal
from nibble.system.text import fold, look_up, parse_json, parse_loosely

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_CALLERS = ("function_call", "function-call", "tool_call")
_ROLES_BY_NAME = {
    **{role: role for role in ROLES},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "function-response"), "tool"),
    **dict.fromkeys(("ipython", "tool_response", "tool_result"), "tool"),
}
_SPOKEN_KEYS = {"role", "content", "from", "value"}
_KNOWN_KEYS = {"tool_calls", "function_call", "tool_call_id", "name", *REASONING_KEYS}
_CAMEL_KEYS = {key.replace("_", ""): key for key in _KNOWN_KEYS if "_" in key}
_STORED_CONVERSATION = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""", re.IGNORECASE)


def holds_conversation(row: Row, column: str) -> bool:
    """Outside a table, text is one only as a prompt, and only if it is all JSON and ends with a question."""
    value = row.get(column)
    if not isinstance(value, str) or not _STORED_CONVERSATION.match(value):
        return isinstance(value, list)
    if row.from_table or column not in ("prompt", "completion"):
        return True
    with suppress(Refusal):
        return column == "prompt" and read_conversation(row, column)[-1]["role"] == "user"
    return False


def read_turns(row: Row, column: str, role: str) -> list[Message]:
    """The column's conversation, or its text as one message from `role`."""
    if holds_conversation(row, column):
        return read_conversation(row, column)
    return [{"role": role, "content": as_text(row, row.get(column), column)}]


def read_conversation(row: Row, column: str) -> list[Message]:
    messages: list[Message] = []
    for number, turn in enumerate(read_list(row, column), 1):
        if _is_simple(turn):
            messages.append({"role": turn["role"], "content": turn["content"]})
            continue
        for given in as_messages(row, turn, what := f"message {number} of {column}"):
            message = _message(row, given, what)
            if messages and _role(row, given) in _CALLERS and _is_one_turn(messages[-1], message):
                messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", []), *message["tool_calls"]]
            else:
                messages.append(message)
    if not messages:
        raise row.refuse(f"{column} holds no message")
    return messages


def read_list(row: Row, column: str, one_will_do: bool = False) -> list[Any]:
    """A list, which a table or a Parquet column may hold as text. Empty if the column is."""
    value = row.get(column)
    if isinstance(value, str):
        value = parse_loosely(value, f"{row.origin}, in {column}") if value.strip() else None
    if one_will_do and isinstance(value, dict):
        return [value] if value else []
    if value is not None and not isinstance(value, list):
        raise row.refuse(f"{column} must be a list, not {value!r:.40}")
    return value or []


def as_text(row: Row, value: Any, what: str) -> str:
    if type(value) not in (str, int):  # A whole number has one spelling. 2.50 and true have several.
        raise row.refuse(f"{what} must be text, not {value!r:.40}")
    return str(value)


def read_calls(row: Row, given: Any, what: str) -> list[Message]:
    """One call or several, as objects or as JSON text."""

    def parsed(value: Any) -> Any:
        return parse_json(value, f"{row.origin}, in {what}") if isinstance(value, str) else value

    calls = list(map(parsed, value if isinstance(value := parsed(given), list) else [value]))
    if not all(isinstance(call, dict) and call.keys() & {"name", "function"} for call in calls):
        raise row.refuse(f'{what} must hold a call such as {{"name": ..., "arguments": ...}}')
    return [call if "function" in call else _wrapped(call) for call in calls]


def _wrapped(call: Message) -> Message:
    function = {key: value for key, value in call.items() if key not in ("id", "type")}
    return {**({"id": call["id"]} if "id" in call else {}), "type": "function", "function": function}


def _is_simple(turn: Any) -> bool:
    """Most turns are, and a large file is read twice as fast for knowing it."""
    return (
        type(turn) is dict
        and len(turn) == 2
        and type(turn.get("content")) is str
        and turn.get("role") in ROLES
    )


def _role(row: Row, given: dict[str, Any]) -> Any:
    role = look_up(given, "role", row.origin)
    role = look_up(given, "from", row.origin) if role is None else role  # ShareGPT's name.
    return fold(role) if isinstance(role, str) else role


def _message(row: Row, given: Any, what: str) -> Message:
    if not isinstance(given, dict):
        raise row.refuse(f'{what} must look like {{"role": ..., "content": ...}}, not {given!r:.40}')
    role = _role(row, given)
    if not isinstance(role, str) or role not in _ROLES_BY_NAME:
        raise row.refuse(f"{what} has the role {role!r:.40}; use one of {', '.join(ROLES)}")
    is_sharegpt = look_up(given, "role", row.origin) is None
    content = look_up(given, "value" if is_sharegpt else "content", row.origin)
    rest = {}
    for key, value in given.items():
        if value is not None and fold(key) in _KNOWN_KEYS:
            rest[fold(key)] = look_up(given, fold(key), row.origin)
        elif value and (known := _CAMEL_KEYS.get(fold(key))):
            raise row.refuse(f"{what} has {key}, which no chat template reads; name it {known}")
        elif value is not None and fold(key) not in _SPOKEN_KEYS:
            rest[key] = value
    if rest.get("reasoning_details") and not any(rest.get(key) for key in REASONING_KEYS):
        raise row.refuse(
            f"{what} has reasoning_details, which no chat template reads; put its text in reasoning_content"
        )
    if _ROLES_BY_NAME[role] == "assistant":
        rest |= read_flags(row, rest, what)
    elif rest.get("weight") == 0 or rest.get("train") == 0:
        rest["train"] = False
    if role in _CALLERS:  # ms-swift may have the call's own keys in the message.
        own = {key: rest.pop(key) for key in ("id", "name", "arguments") if content is None and key in rest}
        content, rest["tool_calls"] = "", read_calls(row, own or content, what)
    elif rest.get("function_call") and not rest.get("tool_calls"):  # OpenAI's older key.
        rest["tool_calls"] = read_calls(row, rest.pop("function_call"), what)
    elif isinstance(calls := rest.get("tool_calls"), str | dict) or _holds_text(calls):
        rest["tool_calls"] = read_calls(row, calls, what) if calls else []
    if content is None and isinstance(rest.get("refusal"), str):
        content = rest.pop("refusal")
    if content is None and rest.get("tool_calls"):
        content = ""
    return {"role": _ROLES_BY_NAME[role], "content": _content(row, content, role, what), **rest}


def _holds_text(calls: Any) -> bool:
    return isinstance(calls, list) and any(isinstance(call, str) for call in calls)


def _content(row: Row, content: Any, role: str, what: str) -> str:
    if isinstance(content, list) and all(map(is_text_part, content)):
        if _ROLES_BY_NAME[role] == "assistant" and any(map(is_left_out, content)):
            raise row.refuse(f"{what} has a part that is flagged to be left out; only a whole turn can be")
        return "".join(part["text"] for part in content)
    is_parts = isinstance(content, list) and any(isinstance(p, dict) and "type" in p for p in content)
    if _ROLES_BY_NAME[role] == "tool" and isinstance(content, dict | list) and not is_parts:
        return json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        raise row.refuse(f"{what} has a part that is not text, and nibble trains on text alone")
    return as_text(row, content, f"the content of {what}")


def _is_one_turn(earlier: Message, call: Message) -> bool:
    """ShareGPT has no way to put text and calls, or two calls, into one message."""
    can_call = earlier["role"] == "assistant" and isinstance(earlier.get("tool_calls", []), list)
    return can_call and earlier.get("train", True) == call.get("train", True)
