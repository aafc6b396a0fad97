"""Chats from a JSON Lines file."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nibble.errors import Refusal

ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    origin: str
    """Where it came from, for messages: `data.jsonl, line 7`."""


def read_chats(file: Path) -> list[Chat]:
    if not file.is_file():
        raise Refusal(f"there is no data file {file}")
    chats = []
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                origin = f"{file}, line {number}"
                try:
                    chats.append(Chat(_messages(json.loads(line)), origin))
                except (ValueError, RecursionError) as error:
                    raise Refusal(f"{origin}: {error}") from None
    if not any(message["role"] == "assistant" for chat in chats for message in chat.messages):
        raise Refusal(f"{file} has no assistant message to train on")
    return chats


def _messages(row: Any) -> list[dict[str, Any]]:
    messages = row.get("messages") if isinstance(row, dict) else None
    if not isinstance(messages, list):
        raise ValueError('a line must look like {"messages": [{"role": ..., "content": ...}, ...]}')
    for message in messages:
        if not isinstance(message, dict) or message.get("role") not in ROLES:
            raise ValueError(f"each message needs a role, one of {', '.join(ROLES)}")
        if not isinstance(message.get("content"), str):
            raise ValueError("each message needs text as its content")
    if messages and messages[0]["role"] == "assistant":
        raise ValueError("the assistant speaks first, with no prompt")
    return messages
