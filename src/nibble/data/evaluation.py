"""Rows to train on, together with those of `eval_data`, which are only evaluated."""

from collections.abc import Callable
from dataclasses import replace

from nibble.data.chats import Chat
from nibble.data.prompts import Prompt
from nibble.data.sources import Source
from nibble.system.progress import notice


def read_both[Item: (Chat, Prompt)](
    read: Callable[[Source], list[Item]], data: Source, eval_data: Source | None
) -> list[Item]:
    trained = read(data)
    if eval_data is None:
        return trained
    held_out = [replace(item, held_out=True) for item in read(eval_data)]
    known = set(map(_content, trained))
    if shared := sum(_content(item) in known for item in held_out):
        notice(f"Warning: {shared} of the {len(held_out)} rows of {eval_data} are also trained on.")
    return trained + held_out


def _content(item: Chat | Prompt) -> int:
    """An environment's row may have no messages."""
    return hash(repr(item.messages or getattr(item, "columns", None)))
