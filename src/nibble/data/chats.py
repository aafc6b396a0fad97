"""Chats for SFT, from `messages`, prompt and completion, ShareGPT or Alpaca rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nibble.data.flags import is_left_out
from nibble.data.formats import read_rows
from nibble.data.messages import (
    Message,
    as_text,
    read_conversation,
    read_list,
    read_tools,
    read_turns,
    with_system,
)
from nibble.data.row import Row
from nibble.data.sources import open_source
from nibble.errors import Refusal
from nibble.system.text import fold


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    """An assistant message with `"train": False` is context. One with `"partial": True` has no stop token."""
    origin: str
    """Where it came from, for messages: `data.jsonl, line 7`."""
    tools: list[Any] | None = None
    """The schemas of the row's `tools` column, for the chat template."""
    mended: bool = field(default=False, compare=False, repr=False)
    """As in `Row`."""
    held_out: bool = field(default=False, repr=False)
    """It came as `eval_data`."""


def read_chats(file: Any) -> list[Chat]:
    """`file` is a path, or anything else that `open_source` takes."""
    file = open_source(file)
    chats = [_chat(row) for row in read_rows(file, [columns for columns, _ in _LAYOUTS])]
    if not any(_teaches(message) for chat in chats for message in chat.messages):
        raise Refusal(f"{file} has no assistant message to train on")
    return chats


def _chat(row: Row) -> Chat:
    present = {fold(name) for name, value in row.values.items() if value is not None}
    read = next((read for columns, read in _LAYOUTS if columns <= present), None)
    if read is None:
        raise row.refuse(
            "a row needs messages, or conversations, or prompt and completion, or instruction and output; "
            f"this one has {row.list_columns()}"
        )
    messages = with_system(row, read(row))
    if row.from_table and not _teaches(messages[-1]) and read in (_prompt_and_completion, _alpaca):
        raise row.refuse("the answer's cell is empty; fill it or remove the row")  # It may be a footer.
    if messages[0]["role"] == "assistant":
        raise row.refuse("the assistant speaks first, with no prompt")
    if is_left_out(row.values):
        messages, row.mended = (
            [m | {"train": False} if m["role"] == "assistant" else m for m in messages],
            True,
        )
    return Chat(messages, row.origin, read_tools(row) if "tools" in present else None, row.mended)


def _teaches(message: Message) -> bool:
    says_something = message["content"].strip() or message.get("tool_calls")
    return bool(message["role"] == "assistant" and message.get("train", True) and says_something)


def _prompt_and_completion(row: Row) -> list[Message]:
    prompt = read_turns(row, "prompt", "user")
    if not any(message["content"].strip() for message in prompt):
        raise row.refuse("the prompt is empty")
    context = [
        message | {"train": False} if message["role"] == "assistant" else message for message in prompt
    ]
    return context + read_turns(row, "completion", "assistant")


def _alpaca(row: Row) -> list[Message]:
    parts = [
        as_text(row, row.get(name), name) for name in ("instruction", "input") if row.get(name) is not None
    ]
    question = "\n\n".join(part for part in parts if part.strip())
    if not question:
        raise row.refuse("the instruction is empty")
    messages = []
    for pair in [*read_list(row, "history"), [question, as_text(row, row.get("output"), "output")]]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise row.refuse(f"history must hold pairs of a question and its answer, not {pair!r:.40}")
        for role, text in zip(("user", "assistant"), pair, strict=True):
            messages.append({"role": role, "content": as_text(row, text, "a turn of history")})
    return messages


# The first that fits a row wins: many data sets keep a `prompt` beside the whole conversation.
_LAYOUTS: list[tuple[set[str], Callable[[Row], list[Message]]]] = [
    ({"messages"}, lambda row: read_conversation(row, "messages")),
    ({"conversations"}, lambda row: read_conversation(row, "conversations")),
    ({"prompt", "completion"}, _prompt_and_completion),
    ({"instruction", "output"}, _alpaca),
]
