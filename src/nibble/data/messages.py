"""A column's text or conversation, as the messages that chat templates take."""

import ast
import json
import re
import warnings
from typing import Any

from nibble.data.flags import is_left_out, read_flags
from nibble.data.row import Row
from nibble.errors import Refusal
from nibble.system.text import fold, look_up, parse_json

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ROLES_BY_NAME = {
    **{role: role for role in ROLES},
    **{"human": "user", "gpt": "assistant", "function_call": "assistant"},
    **{"observation": "tool", "function": "tool", "function_response": "tool", "ipython": "tool"},
}
_SPOKEN_KEYS = {"role", "content", "from", "value"}
_KNOWN_KEYS = {"tool_calls", "function_call", "tool_call_id", "name", *REASONING_KEYS}
_CAMEL_KEYS = {key.replace("_", ""): key for key in _KNOWN_KEYS if "_" in key}
_TEXT_PARTS = (None, "text", "input_text", "output_text")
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
    messages: list[Message] = []
    for number, given in enumerate(read_list(row, column), 1):
        message = _message(row, given, f"message {number} of {column}")
        if messages and _role(row, given) == "function_call" and _is_one_turn(messages[-1], message):
            messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", []), *message["tool_calls"]]
        else:
            messages.append(message)
    if not messages:
        raise row.refuse(f"{column} holds no message")
    return messages


def read_tools(row: Row) -> list[Any] | None:
    """The schemas in the `tools` column. ShareGPT leaves out the wrapping that templates expect."""
    tools = []
    for given in read_list(row, "tools"):
        tool = parse_json(given, f"{row.origin}, in tools") if isinstance(given, str) else given
        if not isinstance(tool, dict):
            raise row.refuse(f"tools must hold the schema of each tool, not {tool!r:.40}")
        if "function" not in tool and row.get("conversations") is not None:
            tool = {"type": "function", "function": tool}
        row.mended |= tool is not given
        tools.append(tool)
    return tools or None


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
            row.mended |= key != fold(key)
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
    if role == "function_call":
        content, rest["tool_calls"] = "", _calls(row, content, what)
    elif rest.get("function_call") and not rest.get("tool_calls"):  # OpenAI's older key.
        rest["tool_calls"], row.mended = _calls(row, rest.pop("function_call"), what), True
    elif isinstance(calls := rest.get("tool_calls"), str | dict):
        rest["tool_calls"], row.mended = _calls(row, calls, what) if calls else [], True
    if content is None and rest.get("tool_calls"):
        content = ""
    return {"role": _ROLES_BY_NAME[role], "content": _content(row, content, role, what), **rest}


def _content(row: Row, content: Any, role: str, what: str) -> str:
    if isinstance(content, list) and all(map(_is_text_part, content)):
        if _ROLES_BY_NAME[role] == "assistant" and any(map(is_left_out, content)):
            raise row.refuse(f"{what} has a part that is flagged to be left out; only a whole turn can be")
        return "".join(part["text"] for part in content)
    is_parts = isinstance(content, list) and any(isinstance(p, dict) and "type" in p for p in content)
    if _ROLES_BY_NAME[role] == "tool" and isinstance(content, dict | list) and not is_parts:
        return json.dumps(content, ensure_ascii=False, default=str)
    if isinstance(content, list):
        raise row.refuse(f"{what} has a part that is not text, and nibble trains on text alone")
    return as_text(row, content, f"the content of {what}")


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and part.get("type") in _TEXT_PARTS


def _calls(row: Row, given: Any, what: str) -> list[Message]:
    """One call or several, as objects or as JSON text."""
    value = parse_json(given, f"{row.origin}, in {what}") if isinstance(given, str) else given
    calls = value if isinstance(value, list) else [value]
    if not all(isinstance(call, dict) and call.keys() & {"name", "function"} for call in calls):
        raise row.refuse(f'{what} must hold a call such as {{"name": ..., "arguments": ...}}')
    return [call if "function" in call else {"type": "function", "function": call} for call in calls]


def _is_one_turn(earlier: Message, call: Message) -> bool:
    """ShareGPT has no way to put text and calls, or two calls, into one message."""
    can_call = earlier["role"] == "assistant" and isinstance(earlier.get("tool_calls", []), list)
    return can_call and earlier.get("train", True) == call.get("train", True)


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
