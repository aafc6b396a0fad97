"""Which of a row's columns hold its chat, and how they are read."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from nibble.data.columns import OPTIONS_COLUMN, SYSTEM_COLUMNS
from nibble.data.flags import SKIPS, TRAINS
from nibble.data.messages import (
    REASONING_KEYS,
    Message,
    as_text,
    holds_conversation,
    read_calls,
    read_conversation,
    read_turns,
)
from nibble.data.questions import ANSWERS, BESIDE, QUESTIONS, find_question, read_answer, read_question
from nibble.data.row import Row
from nibble.data.schemas import TOOL_COLUMNS
from nibble.data.token_rows import BESIDE_TOKENS
from nibble.data.transcripts import read_transcript

CONVERSATIONS = ("messages", "conversations", "conversation", "contents", "dialog", "dialogue", "chat")
HEADERS = [
    *({"messages"}, {"conversations"}, {"prompt", "completion"}, {"instruction", "output"}),
    *({question, answer} for question in QUESTIONS for answer in ANSWERS),
    *({name} for name in ("conversation", "chat", "chosen", "input_ids", "text")),
]
KNOWN = {
    *(*CONVERSATIONS, *QUESTIONS, *ANSWERS, *BESIDE, *REASONING_KEYS, *TRAINS, *SKIPS),
    *(*SYSTEM_COLUMNS, *TOOL_COLUMNS, OPTIONS_COLUMN, "text", "input_ids", *BESIDE_TOKENS),
}

Reader = Callable[[Row], list[Message]]


class Layout(NamedTuple):
    columns: tuple[str, ...]
    """Those that a row needs."""
    read: Reader | None = None
    """None for text and tokens, which no template writes."""
    optional: tuple[str, ...] = ()


@lru_cache(maxsize=1024)
def find_layout(names: frozenset[str], chosen: frozenset[str]) -> Layout | None:
    """The first that fits and reads most of the columns `chosen` by the user."""
    fitting = [layout for layout in _layouts(names, chosen) if names.issuperset(layout.columns)]
    return max(fitting, key=lambda one: len(chosen & {*one.columns, *one.optional}), default=None)


def _layouts(names: frozenset[str], chosen: frozenset[str]) -> list[Layout]:
    """Many data sets keep a `prompt` beside the whole conversation, and `text` beside both."""

    def whole(column: str) -> Layout:
        return Layout((column,), partial(_conversation, column))

    def paired(question: str, answer: str) -> Layout:
        return Layout((question, answer), partial(_question_and_answer, question, answer), BESIDE)

    preferred = names - {n for kind in (QUESTIONS, ANSWERS) if not chosen.isdisjoint(kind) for n in kind}
    pair = find_question(preferred | (chosen & names))
    return [
        *map(whole, CONVERSATIONS[:2]),
        Layout(("prompt", "completion"), _prompt_and_completion),
        paired("instruction", "output"),
        Layout(("query", "answers", "tools"), _xlam),
        *([paired(*pair)] if pair else []),
        *map(whole, CONVERSATIONS[2:]),
        Layout(("chosen",), lambda row: _only_the_last(_conversation("chosen", row))),
        Layout(("input_ids",), optional=BESIDE_TOKENS),
        Layout(("text",)),
    ]


def _conversation(column: str, row: Row) -> list[Message]:
    if column in CONVERSATIONS[:2] or not isinstance(row.get(column), str) or holds_conversation(row, column):
        return read_conversation(row, column)
    return read_transcript(row, column)


def _prompt_and_completion(row: Row) -> list[Message]:
    prompt = read_turns(row, "prompt", "user")
    if not any(message["content"].strip() for message in prompt):
        raise row.refuse("the prompt is empty")
    return _answered(_as_context(prompt), read_turns(row, "completion", "assistant"))


def _question_and_answer(question: str, answer: str, row: Row) -> list[Message]:
    asked = read_question(row, question)
    is_conversation = isinstance(row.get(question), list)
    return _answered(_as_context(asked) if is_conversation else asked, read_answer(row, answer))


def _answered(prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Preference data often repeats the question at the start of each answer."""
    if answer[0]["role"] in ("system", "user") and prompt[-1] in answer[:-1]:
        return _only_the_last(answer)
    return prompt + answer


def _xlam(row: Row) -> list[Message]:
    asked = {"role": "user", "content": as_text(row, row.get("query"), "query")}
    if not (calls := read_calls(row, row.get("answers"), "answers")):
        raise row.refuse("answers holds no call")
    return [asked, {"role": "assistant", "content": "", "tool_calls": calls}]


def _as_context(messages: list[Message]) -> list[Message]:
    return [message | {"train": False} if message["role"] == "assistant" else message for message in messages]


def _only_the_last(messages: list[Message]) -> list[Message]:
    return _as_context(messages[:-1]) + messages[-1:]
