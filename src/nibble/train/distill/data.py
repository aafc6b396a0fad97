"""What is distilled on: prompts that the student answers, or chats as they are."""

from contextlib import suppress
from typing import Any

from nibble.data import layouts, prompts
from nibble.data.chats import open_chats
from nibble.data.columns import Renaming
from nibble.data.shelf import Shelf
from nibble.data.sources import Source
from nibble.errors import Refusal
from nibble.system.text import fold
from nibble.train.settings import DistillSettings


def open_rows(
    data: Source, eval_data: Source | None, settings: DistillSettings
) -> tuple[Shelf[Any], DistillSettings]:
    """Prompts or chats, and the settings with `on_policy` decided."""
    on_policy = not _holds_chats(data, settings) if settings.on_policy is None else settings.on_policy
    rows = (prompts.open_prompts if on_policy else open_chats)(data, eval_data, settings.columns)
    return rows, settings.model_copy(update={"on_policy": on_policy})


def _holds_chats(data: Source, settings: DistillSettings) -> bool:
    """By the first row. A `prompt` with its `answer` is RL's row, whose answer is only for checking."""
    rows = Renaming(settings.columns, keeps_old=False).read(data, [*layouts.HEADERS, {"prompt"}])
    if (row := next(rows, None)) is None:
        raise Refusal(f"{data} has no rows")
    layout = layouts.find_layout(row.names, frozenset(map(fold, settings.columns)))
    if layout is None or layout.columns == ("prompt", "answer"):
        return False
    if layout.read is None:
        return "prompt" not in row.names
    with suppress(Refusal):  # Reading it as a chat will name the fault.
        return layout.read(row)[-1]["role"] == "assistant"
    return True
