"""What reading chats and reading prompts have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nibble.data.columns import OPTIONS_COLUMN, SYSTEM_COLUMNS
from nibble.data.messages import holds_conversation
from nibble.data.row import Row
from nibble.data.schemas import TOOL_COLUMNS
from nibble.data.shelf import Shelf
from nibble.data.sources import Source
from nibble.system.progress import notice

READING = 2
"""Rises with each release that reads some file into other rows than the release before it."""

_READ_LATER = frozenset((*SYSTEM_COLUMNS, *TOOL_COLUMNS, OPTIONS_COLUMN, "context", "choices"))


def is_plain(row: Row, messages: Sequence[Mapping[str, Any]]) -> bool:
    """Whether it is nothing but texts and their roles, which every release has read alike."""
    if (
        row.from_table
        or not _READ_LATER.isdisjoint(row.names)
        or sum(map(len, messages)) != 2 * len(messages)
    ):
        return False
    if "prompt" not in row.names:
        return True
    return not isinstance(row.given("completion"), list) and not (
        isinstance(row.given("prompt"), str) and holds_conversation(row, "prompt")
    )


def warn_of_overlap(shelf: Shelf[Any], eval_data: Source | None) -> None:
    if eval_data:
        keys_N, given_N = shelf.keys, shelf.held_out
        if shared := np.isin(keys_N[given_N], keys_N[~given_N]).sum():
            notice(f"Warning: {shared} of the {given_N.sum()} rows of {eval_data} are also trained on.")
