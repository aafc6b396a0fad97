"""Chats for SFT, from rows of any layout."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nibble.data.columns import OPTIONS_COLUMN, SYSTEM_COLUMNS, Renaming, read_template_options, with_system
from nibble.data.digests import as_json
from nibble.data.flags import SKIPS, TRAINS, is_left_out, is_read
from nibble.data.layouts import HEADERS, KNOWN, Layout, find_layout
from nibble.data.messages import REASONING_KEYS, Message, as_text
from nibble.data.overlap import warn_of_overlap
from nibble.data.row import Row
from nibble.data.schemas import TOOL_COLUMNS, read_tools
from nibble.data.shelf import Label, Shelf
from nibble.data.sources import Source, open_source
from nibble.data.token_rows import Tokens, read_tokens
from nibble.data.transcripts import read_glaive_system
from nibble.errors import Refusal
from nibble.system.progress import activity, common_notice
from nibble.system.text import fold

_FLAGS = frozenset((*TRAINS, *SKIPS))
_NOTES = {
    "id",
    "idx",
    "index",
    "uuid",
    "source",
    "dataset",
    "category",
    "split",
    "url",
    "license",
    "metadata",
}
_NOTES |= {"meta", "language", "lang", "timestamp", "model", "unnamed: 0", "__index_level_0__"}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    """An assistant message with `"train": False` is context. One with `"partial": True` has no stop token."""
    origin: str
    """Where it came from, for messages: `data.jsonl, line 7`."""
    tools: list[Any] | None = None
    """The schemas of the row's `tools` column, for the chat template."""
    options: dict[str, Any] | None = field(default=None, repr=False)
    """The row's `chat_template_kwargs`, which go before the run's `template_options`."""
    held_out: bool = field(default=False, repr=False)
    """It came as `eval_data`."""
    document: str | Tokens | None = field(default=None, repr=False)
    """Plain text or tokens, in place of messages. No template writes them."""


def read_chats(file: Any, columns: Mapping[str, str] | None = None) -> list[Chat]:
    """`file` is a path, or anything else that `open_source` takes. `columns` is as the setting."""
    return [chat for _, chat in ChatReading(open_source(file), columns, held_out=False)]


def open_chats(data: Source, eval_data: Source | None, columns: Mapping[str, str]) -> Shelf[Chat]:
    """Those to train on and then those to evaluate, however many they are."""
    shelf = Shelf[Chat]()
    for source, held_out in [(data, False), *([(eval_data, True)] if eval_data else [])]:
        for _, chat in ChatReading(source, columns, held_out):
            shelf.add(chat, _label(chat))
    warn_of_overlap(shelf, eval_data)
    return shelf


def shelve_chats(chats: Sequence[Chat]) -> Shelf[Chat]:
    if isinstance(chats, Shelf):
        return chats
    shelf = Shelf[Chat](may_spill=False)
    for chat in chats:
        shelf.add(chat, _label(chat))
    return shelf


def _label(chat: Chat) -> Label:
    parts: tuple[Any, ...] = (chat.messages, chat.tools)
    if chat.options or chat.document:
        parts += (chat.options, chat.document)
    likeness = as_json(parts)
    content = as_json((*parts, "held out")) if chat.held_out else likeness
    return Label(content, likeness, chat.held_out, _is_usable(chat))


def _is_usable(chat: Chat) -> bool:
    if chat.document is not None:
        return bool(chat.document.strip()) if isinstance(chat.document, str) else any(chat.document.trained)
    for message in reversed(chat.messages):
        if message["role"] == "assistant" and message.get("train", True):
            return True
    return False


class ChatReading:
    """One pass over a source, which ends by naming what it did not use."""

    def __init__(self, source: Source, columns: Mapping[str, str] | None, held_out: bool) -> None:
        self._source, self._renaming, self._held_out = source, Renaming(columns, keeps_old=False), held_out
        self._plans: dict[frozenset[str], tuple[Layout, str | None, str | None]] = {}
        self._unread: dict[str, None] = {}
        self._oddities = Counter[str]()
        self._firsts: dict[str, str] = {}

    def __iter__(self) -> Iterator[tuple[Row, Chat]]:
        has_answer = False
        with activity(f"reading {self._source}"):
            for row in self._renaming.read(self._source, HEADERS):
                chat = self.chat(row)
                has_answer = has_answer or (
                    _is_usable(chat) if chat.document else any(map(teaches, chat.messages))
                )
                yield row, chat
        if not has_answer:
            raise Refusal(f"{self._source} has no assistant message to train on")
        if unread := [f"{name!r:.40}" for name in self._unread if name not in _NOTES]:
            advice = "The setting `columns` can give one a part, such as columns.reasoning=NAME."
            if "rejected" in self._unread:
                advice = "SFT learns only the chosen answers. `nibble dpo` learns to prefer them."
            common_notice(
                f"These columns of {self._source} are not trained on: {', '.join(unread[:20])}. {advice}"
            )
        self.name_oddities()

    def name_oddities(self) -> None:
        for oddity, count in self._oddities.items():
            common_notice(
                f"Warning: {oddity}: {self._firsts[oddity]}{f', and {count - 1:,} more' * (count > 1)}."
            )

    def chat(self, row: Row) -> Chat:
        layout, system, reasoning = self._plans.get(names := row.names) or self._plan(row)
        is_flagged = not _FLAGS.isdisjoint(names) and self._is_flagged(row, layout)
        if layout.read is None:
            document = read_tokens(row) if layout.optional else as_text(row, row.get("text"), "text")
            return Chat([], row.origin, held_out=self._held_out, document="" if is_flagged else document)
        messages, tools = layout.read(row), None if names.isdisjoint(TOOL_COLUMNS) else read_tools(row)
        if layout.columns == ("chat",) and system == "system" and str(row.get(system)).startswith("SYSTEM:"):
            text, listed = read_glaive_system(row)
            messages, tools = [{"role": "system", "content": text}, *messages], tools or listed or None
        elif system:
            if messages[0]["role"] == "system" and row.get(system) not in ("", messages[0]["content"]):
                self._note(
                    f"{system} is not read where the conversation has a system message of its own", row
                )
            messages = with_system(row, messages, system)
        if row.from_table and len(layout.columns) > 1 and not teaches(messages[-1]):
            raise row.refuse("the answer's cell is empty; fill it or remove the row")  # It may be a footer.
        if messages[0]["role"] == "assistant":
            if all(message["role"] != "user" for message in messages):
                raise row.refuse("the assistant speaks first, with no prompt")
            messages[0] = messages[0] | {"train": False}  # A greeting, which no prompt asks for.
        if reasoning and (thought := as_text(row, row.get(reasoning), reasoning)).strip():
            messages[-1] = messages[-1] | {"reasoning_content": thought}
        if messages[-1]["role"] == "user":
            self._note("a chat's last turn is the user's, and so is not trained on", row)
        if is_flagged:
            messages = [m | {"train": False} if m["role"] == "assistant" else m for m in messages]
        options = read_template_options(row) if OPTIONS_COLUMN in names else None
        return Chat(messages, row.origin, tools, options, self._held_out)

    def _plan(self, row: Row) -> tuple[Layout, str | None, str | None]:
        """For rows with these columns: the layout, and the columns of the system text and the reasoning."""
        names, renamed = row.names, self._renaming.columns
        if unknown := [name for name in renamed if fold(name) not in KNOWN]:
            raise Refusal(
                f"columns.{unknown[0]} is no part of a chat; give the file's name for messages, prompt, "
                "completion, context, system, tools, reasoning, text or input_ids, as in columns.prompt=NAME"
            )
        chosen = frozenset(map(fold, renamed))
        layout = find_layout(names, chosen)
        needed = [name for name in renamed if fold(name) in ("messages", "prompt", "completion", "text")]
        if lacking := [name for name in needed if fold(name) not in names]:
            raise row.refuse(f"{self._renaming.lacks(lacking[0])}; this row has {row.list_columns()}")
        if layout is None:
            raise row.refuse(
                "a row needs messages, prompt and completion, question and answer, text or input_ids; "
                f"this one has {row.list_columns()}. Name others as in columns.prompt=NAME"
            )
        system, reasoning, read = None, None, {*layout.columns, *layout.optional, *_FLAGS}
        if layout.read:
            system = next(
                (n for among in (chosen, names) for n in SYSTEM_COLUMNS if n in among & names), None
            )
            reasoning = next((name for name in REASONING_KEYS if name in chosen & names), None)
            read |= {*TOOL_COLUMNS, OPTIONS_COLUMN, *filter(None, (system, reasoning))}
        self._unread |= dict.fromkeys(sorted(names - read)[: 100 - min(len(self._unread), 100)])
        if len(self._plans) < 1024:
            self._plans[names] = layout, system, reasoning
        return layout, system, reasoning

    def _is_flagged(self, row: Row, layout: Layout) -> bool:
        flags = {name: row.given(name) for name in _FLAGS & row.names if name not in layout.optional}
        self._unread |= {name: None for name, value in flags.items() if not is_read(name, value)}
        return is_left_out(flags)

    def _note(self, oddity: str, row: Row) -> None:
        self._oddities[oddity] += 1
        self._firsts.setdefault(oddity, row.origin)


def teaches(message: Message) -> bool:
    says_something = message["content"].strip() or message.get("tool_calls")
    return bool(message["role"] == "assistant" and message.get("train", True) and says_something)
