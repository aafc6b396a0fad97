"""Conversations that a data set stores as one text: Glaive's, and Anthropic's HH."""

import re
from itertools import batched
from typing import Any

from nibble.data.messages import Message, as_text
from nibble.data.row import Row
from nibble.data.schemas import as_schema
from nibble.system.text import parse_loosely, scan_json

_GLAIVE = re.compile(r"(?:\A\s*|\n\n+|(?<=<\|endoftext\|>)\s*)(USER|ASSISTANT|FUNCTION RESPONSE): ?")
_HH = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_ROLES = {"USER": "user", "Human": "user", "FUNCTION RESPONSE": "tool"}
_QUOTED_ARGUMENTS = re.compile(r"""(.*"arguments":\s*)'(.*)'(\s*\})""", re.S)
_LEAD = re.compile(r" with access to the following functions\. Use them if required -\s*\Z")
_SCHEMA = re.compile(r'\{\s*"name"')


def is_transcript(text: str) -> bool:
    """In HH's form, which begins with the user."""
    return bool((first := _HH.match(text)) and first[1] == "Human")


def read_transcript(row: Row, column: str) -> list[Message]:
    text = as_text(row, row.get(column), column)
    before, *turns = (_HH if _HH.match(text) else _GLAIVE).split(text)
    if before or not turns:
        raise row.refuse(f"{column} must be a list of messages, or text that begins with USER: or Human:")
    messages = []
    for speaker, said in batched(turns, 2):
        role, said = _ROLES.get(speaker, "assistant"), said.strip().removesuffix("<|endoftext|>").rstrip()
        said, *calls = said.split("<functioncall>") if role == "assistant" else [said]
        messages.append(message := {"role": role, "content": said.rstrip()})
        if calls:
            message["tool_calls"] = [_call(row, call.strip()) for call in calls]
    return messages


def read_glaive_system(row: Row) -> tuple[str, list[Any]]:
    """The text, and the schemas that follow it one after another."""
    text = as_text(row, row.get("system") or "", "system").strip().removeprefix("SYSTEM:").lstrip()
    tools, found = [], _SCHEMA.search(text)
    lead, rest = (text[: found.start()], text[found.start() :]) if found else (text, "")
    while rest.startswith("{"):
        tool, end = scan_json(rest, 0, f"{row.origin}, in system")
        tools.append(as_schema(tool, row.origin))
        rest = rest[end:].lstrip()
    return "\n\n".join(filter(None, (_LEAD.sub(".", lead).strip(), rest))), tools


def _call(row: Row, text: str) -> Message:
    """Glaive puts JSON arguments between single quotes, whatever quotes they hold themselves."""
    if quoted := _QUOTED_ARGUMENTS.fullmatch(text):
        text = "".join(quoted.groups()).replace("\\'", "'")
    call = parse_loosely(text, f"{row.origin}, after <functioncall>")
    if not isinstance(call, dict) or "name" not in call:
        raise row.refuse('<functioncall> must be followed by {"name": ..., "arguments": ...}')
    return {"type": "function", "function": call}
