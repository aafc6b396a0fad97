"""Hermes rows, which spell their tools, calls and results in tags, as the messages that a template writes."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from nibble.data.messages import Message
from nibble.data.schemas import as_schema
from nibble.errors import Refusal
from nibble.system.text import parse_loosely, scan_json

_LIST = re.compile(r"<tools>\s*([\[{].*?)</tools>", re.S)
_EXAMPLE = re.compile(r"<tool_(call|response)>\s*\{.*?</tool_\1>", re.S)
_CALL = re.compile(r"<tool_call>\s*(\{.*?\})\s*(?:</tool_call>|\Z)", re.S)
_RESULT = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.S)
_SENTENCE = re.compile(r"[^\n]*?(?:[.!?:](?= )|\n|\Z) ?")
_ON_THE_FORM = re.compile(
    r"</?tool(s|_call|_response)>|pydantic model json schema|^# Tools$|You may call one or"
)
_KEPT = "NIBBLEqLISTqMARK"


def listed_tools(messages: Sequence[Message]) -> list[Any] | None:
    """Those between the tags of the system text: one list, or one schema after another."""
    system = messages[0].get("content") if messages and messages[0]["role"] == "system" else None
    if not (isinstance(system, str) and (found := _LIST.search(system))):
        return None
    rest = found[1].strip()
    with suppress(Refusal):
        tools: list[Any] = parse_loosely(rest, "") if rest.startswith("[") else []
        while rest.startswith("{"):
            tool, end = scan_json(rest, 0, "")
            tools.append(tool)
            rest = rest[end:].lstrip(", \n")
        if tools and all(isinstance(tool, dict) and tool.keys() & {"name", "function"} for tool in tools):
            return [as_schema(tool, "the system text") for tool in tools]
    return None


def without_tags(messages: Sequence[Message], keeps_list: bool) -> list[Message]:
    """`keeps_list` is for a template that writes no list of tools itself."""
    found: list[Message] = []
    for number, message in enumerate(messages, 1):
        role, text = message["role"], message.get("content")
        if not isinstance(text, str) or "<tool" not in text:
            found.append(message)
        elif role == "system":
            if text := _without_the_form(text, keeps_list):
                found.append(message | {"content": text})
        elif role == "assistant":
            found.append(_with_calls(message, text, number))
        elif _RESULT.sub("", text) or (role == "user" and not (found and found[-1].get("tool_calls"))):
            found.append(message)
        else:
            results = _RESULT.findall(text)
            rest = message if len(results) == 1 else {}  # An id or a name is that of one result.
            found += [rest | {"role": "tool", "content": result} for result in results]
    return found


def _without_the_form(system: str, keeps_list: bool) -> str:
    """What it says on how to write a call goes too, since the template has its own form."""
    if not (listed := _LIST.search(system)):
        return system
    marked = _EXAMPLE.sub("\n", _LIST.sub(f"\n{_KEPT}\n" if keeps_list else "\n", system))
    kept = "".join(each for each in _SENTENCE.findall(marked) if not _ON_THE_FORM.search(each))
    return re.sub(r"\s*\n\s*\n", "\n\n", kept).strip().replace(_KEPT, listed[0])


def _with_calls(message: Message, text: str, number: int) -> Message:
    """A call inside reasoning is no call."""
    reasoning, closed, answer = text.rpartition("</think>")
    calls = [parse_loosely(call, f"a call in message {number}") for call in _CALL.findall(answer)]
    if not calls:
        return message
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise Refusal(f'a call in message {number} must look like {{"name": ..., "arguments": ...}}')
    calls = message.get("tool_calls") or [{"type": "function", "function": call} for call in calls]
    return message | {"content": reasoning + closed + _CALL.sub("", answer).rstrip(), "tool_calls": calls}
