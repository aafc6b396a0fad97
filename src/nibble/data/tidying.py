"""A chat in the terms of one template: its roles, its calls and its tools. Doing it twice changes nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

from nibble.data.dialect import Dialect
from nibble.data.hermes import listed_tools, without_tags
from nibble.data.messages import REASONING_KEYS, Message
from nibble.data.pairing import in_order_of_calls, with_ids
from nibble.data.schemas import wrapped


def tidy(
    dialect: Dialect, given: Sequence[Mapping[str, Any]], tools: Any, is_prompt: bool
) -> tuple[list[Message], Any]:
    """A prompt that only spells tools in its text stays as typed: its reward may look for that form."""
    messages = list(map(dict, given))
    roles = {message["role"] for message in messages}
    if "developer" in roles and not dialect.knows_developer:
        messages = _as_system(messages)
    listed = listed_tools(messages)
    if tools or "tool" in roles or (listed and not is_prompt):
        if dialect.writes_calls:
            messages = without_tags(messages, keeps_list=not dialect.lists_tools)
            tools = None if listed and not dialect.lists_tools else tools or listed
        elif listed and not dialect.lists_tools:  # The tags are then the only form that there is.
            tools = None
    if any(message.get("tool_calls") for message in messages):
        messages = _with_calls_joined(messages) if dialect.joins_calls else messages
        messages = with_ids(in_order_of_calls(messages), dialect.id_form or "any")
    if isinstance(tools, list) and any(map(_is_flat, tools)) and dialect.takes_wrapped_tools:
        tools = [wrapped(tool) if _is_flat(tool) else tool for tool in tools]
    return messages, tools


def _as_system(messages: list[Message]) -> list[Message]:
    """Beside a system message it joins that, since many templates take only one."""
    found: list[Message] = []
    for message in messages:
        if message["role"] not in ("system", "developer"):
            found.append(message)
        elif (
            found
            and found[-1]["role"] == "system"
            and {type(found[-1]["content"]), type(message["content"])} == {str}
        ):
            found[-1]["content"] = f"{found[-1]['content']}\n\n{message['content']}"
        else:
            found.append(message | {"role": "system"})
    return found


def _with_calls_joined(messages: list[Message]) -> list[Message]:
    """Logs keep a turn's text and each of its calls as messages apart. No stop token came between them."""
    found: list[Message] = []
    for message in messages:
        earlier, calls = found[-1] if found else {}, message.get("tool_calls")
        is_bare = not any(message.get(key) for key in ("content", *REASONING_KEYS))
        is_alike = earlier.get("role") == "assistant" and earlier.get("train") == message.get("train")
        if is_bare and is_alike and calls and isinstance(calls, list):
            found[-1] = earlier | {"tool_calls": [*(earlier.get("tool_calls") or []), *calls]}
        else:
            found.append(message)
    return found


def _is_flat(tool: Any) -> bool:
    return isinstance(tool, dict) and "name" in tool and "function" not in tool
