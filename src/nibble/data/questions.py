"""Rows with a column for the question and one for the answer, as in Alpaca, Dolly, GSM8K, SQuAD and MMLU."""

from collections.abc import Collection
from string import ascii_uppercase
from typing import Any

from nibble.data.messages import Message, as_text, read_conversation, read_list
from nibble.data.row import Row

# Of several, the first is read. A worked solution comes before its bare answer.
QUESTIONS = ("instruction", "question", "problem", "query", "prompt", "input", "inputs")
ANSWERS: tuple[str, ...] = (
    "completion",
    "output",
    "response",
    "solution",
    "chosen",
    "answerkey",
    "answer",
    "answers",
)
ANSWERS += ("target", "targets")
BESIDE = ("input", "context", "choices", "history")


def find_question(names: Collection[str]) -> tuple[str, str] | None:
    question, answer = (next((n for n in known if n in names), None) for known in (QUESTIONS, ANSWERS))
    return (question, answer) if question and answer else None


def read_question(row: Row, column: str) -> list[Message]:
    """With the turns of `history` before it. What else the row gives the model follows, after blank lines."""
    if isinstance(row.get(column), list) and column != "instruction":
        return read_conversation(row, column)
    names = dict.fromkeys((column, "input", "context"))
    parts = [_passages(row, name) for name in names if row.get(name) is not None]
    parts.append("\n".join(f"{label}. {text}" for label, text in _choices(row).items()))
    if not (question := "\n\n".join(part for part in parts if part.strip())):
        raise row.refuse(f"the {column} is empty")
    messages = []
    for pair in read_list(row, "history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise row.refuse(f"history must hold pairs of a question and its answer, not {pair!r:.40}")
        for role, text in zip(("user", "assistant"), pair, strict=True):
            messages.append({"role": role, "content": as_text(row, text, "a turn of history")})
    return [*messages, {"role": "user", "content": question}]


def read_answer(row: Row, column: str) -> list[Message]:
    value = row.get(column)
    if column == "answers" and isinstance(value, dict):  # SQuAD's, where any of several is right.
        value = value.get("text")
    if isinstance(value, list) and value and all(isinstance(each, str) for each in value):
        if column != "answers" and len(value) > 1:
            raise row.refuse(
                f"{column} holds {len(value)} texts; take one, as in columns.completion={column}.0"
            )
        value = value[0]
    elif isinstance(value, list) and column != "output":
        return read_conversation(row, column)
    if labels := list(_choices(row)):
        value = _label(row, value, labels, column)
    return [{"role": "assistant", "content": as_text(row, value, column)}]


def _passages(row: Row, name: str) -> str:
    value = row.get(name)
    return "\n\n".join(as_text(row, each, name) for each in (value if isinstance(value, list) else [value]))


def _choices(row: Row) -> dict[str, str]:
    """By label. ARC brings its own."""
    if isinstance(given := row.get("choices"), dict):
        labels, texts = given.get("label"), given.get("text")
    else:
        labels = list(ascii_uppercase[: len(texts := read_list(row, "choices"))])
    if not (isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts)):
        raise row.refuse(
            "choices must be a list of up to 26 texts, or an object with lists as text and label"
        )
    return {str(label): as_text(row, text, "a choice") for label, text in zip(labels, texts, strict=True)}


def _label(row: Row, value: Any, labels: list[str], column: str) -> Any:
    """A number counts from 0, as in MMLU. In a table it is text, and may be a choice itself."""
    if row.from_table and str(value).isdecimal() and value not in [*labels, *_choices(row).values()]:
        value = int(value)
    if type(value) is not int:
        return value
    if not 0 <= value < len(labels):
        raise row.refuse(f"{column} is {value}, but the choices are numbered from 0 to {len(labels) - 1}")
    return labels[value]
