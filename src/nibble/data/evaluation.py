"""The callers of `read_both` are moving to `open_chats` and `open_prompts`."""

from collections.abc import Callable
from typing import Any

from nibble.data.chats import open_chats, read_chats
from nibble.data.prompts import open_prompts, read_prompts
from nibble.data.sources import Source


def read_both(read: Callable[..., Any], data: Source, eval_data: Source | None) -> Any:
    if read is read_chats:
        return open_chats(data, eval_data, {})
    return open_prompts(data, eval_data, {}, for_environment=read is not read_prompts)
