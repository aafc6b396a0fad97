"""Preference pairs for DPO, from rows of `chosen` and `rejected`, with a prompt or without."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from os.path import commonprefix
from typing import Any

from nibble.data.chats import Chat, ChatReading, teaches
from nibble.data.columns import OPTIONS_COLUMN, SYSTEM_COLUMNS, Renaming
from nibble.data.digests import as_json
from nibble.data.messages import as_text, holds_conversation, read_conversation
from nibble.data.overlap import warn_of_overlap
from nibble.data.questions import BESIDE, QUESTIONS, read_question
from nibble.data.row import Row
from nibble.data.schemas import TOOL_COLUMNS
from nibble.data.shelf import Label, Shelf
from nibble.data.sources import Source
from nibble.data.transcripts import is_transcript, read_transcript
from nibble.errors import Refusal
from nibble.system.progress import activity, common_notice
from nibble.system.text import fold

SIDES = ("chosen", "rejected")
_PROMPTS = ("prompt", *QUESTIONS, "conversations")
_OF_BOTH = (*SYSTEM_COLUMNS, *TOOL_COLUMNS, OPTIONS_COLUMN)


@dataclass(frozen=True)
class Pair:
    """Two chats with one prompt. Only what follows it is trained on."""

    chosen: Chat
    rejected: Chat


def open_pairs(data: Source, eval_data: Source | None, columns: Mapping[str, str]) -> Shelf[Pair]:
    """Those to train on and then those to evaluate."""
    known = {*SIDES, *_PROMPTS, *BESIDE, *_OF_BOTH}
    if unknown := [name for name in columns if fold(name) not in known]:
        raise Refusal(
            f"columns.{unknown[0]} is no part of a pair; give the file's name for prompt, chosen, rejected, "
            "system or tools, as in columns.chosen=NAME"
        )
    shelf = Shelf[Pair]()
    for source, held_out in [(data, False), *([(eval_data, True)] if eval_data else [])]:
        reading, first, alike = ChatReading(source, None, held_out), len(shelf), []
        has_answer = False
        with activity(f"reading {source}"):
            for row in Renaming(columns, keeps_old=False).read(source, [set(SIDES)]):
                chosen, rejected = map(reading.chat, _as_two_rows(row))
                has_answer = has_answer or any(map(teaches, chosen.messages))
                if not (differs := chosen.messages != rejected.messages):
                    alike.append(row.origin)
                likeness = as_json((chosen.messages, rejected.messages, chosen.tools, chosen.options))
                content = as_json((likeness.decode(), "held out")) if held_out else likeness
                shelf.add(Pair(chosen, rejected), Label(content, likeness, held_out, differs))
        if len(alike) == len(shelf) - first:
            raise Refusal(f"{source} has no row whose chosen and rejected differ")
        if not has_answer:
            raise Refusal(f"{source} has no chosen answer to train on")
        if alike:
            more = f", and {len(alike) - 1:,} more" * (len(alike) > 1)
            common_notice(
                f"Warning: rows whose chosen and rejected are the same are left out: {alike[0]}{more}."
            )
        reading.name_oddities()
    warn_of_overlap(shelf, eval_data)
    return shelf


def _as_two_rows(row: Row) -> list[Row]:
    """Of `prompt` and `completion`, as SFT reads them."""
    if not row.names.issuperset(SIDES):
        raise row.refuse(
            f"a row needs chosen and rejected; this one has {row.list_columns()}. "
            "Name others as in columns.chosen=NAME"
        )
    answers = [_side(row, side) for side in SIDES]
    column = next((name for name in _PROMPTS if name in row.names), None)
    are_whole = [isinstance(one, list) and one[0]["role"] in ("system", "user") for one in answers]
    if all(are_whole) or column is None:
        prompt, answers = _common_start(row, *answers)
        given = _prompt(row, column) if column else []
        if given and given[-1]["role"] != "user" and given[-1] not in prompt:  # Or it repeats their question.
            prompt = [*given, *prompt]
    else:
        prompt = _prompt(row, column)
    for side, answer in zip(SIDES, answers, strict=True):
        if isinstance(answer, list) and not (answer and answer[0]["role"] == "assistant"):
            raise row.refuse(f"after the prompt that both share, {side} must go on with the assistant's turn")
    shared = {name: row.given(name) for name in _OF_BOTH if name in row.names} | {"prompt": prompt}
    turns = ([{"role": "assistant", "content": one}] if isinstance(one, str) else one for one in answers)
    return [replace(row, values=shared | {"completion": answer}) for answer in turns]


def _side(row: Row, column: str) -> Any:
    """Text, or messages."""
    if isinstance(value := row.get(column), dict):  # LLaMA-Factory's lone message.
        return read_conversation(replace(row, values={column: [value]}), column)
    if holds_conversation(row, column) and (row.from_table or isinstance(value, list)):
        return read_conversation(row, column)
    text = as_text(row, value, column)
    return read_transcript(row, column) if is_transcript(text) else text


def _prompt(row: Row, column: str) -> list[dict[str, Any]]:
    if column == "conversations" or holds_conversation(row, column):
        return read_conversation(row, column)
    if is_transcript(text := as_text(row, row.get(column), column)):
        return [
            turn for turn in read_transcript(row, column) if turn["content"]
        ]  # It ends with "Assistant:".
    return [{"role": "user", "content": text}] if column == "prompt" else read_question(row, column)


def _common_start(row: Row, chosen: Any, rejected: Any) -> tuple[list[dict[str, Any]], list[Any]]:
    if type(chosen) is not type(rejected):
        raise row.refuse("with no prompt, chosen and rejected must both be text, or both be messages")
    most = min(len(chosen), len(rejected)) - 1
    if isinstance(chosen, str):  # Never inside a word.
        start = commonprefix([chosen, rejected])  # noqa: RUF071 (they are no paths)
        length = len(start[: max(map(start.rfind, " \n\t")) + 1].rstrip())
        prompt = [{"role": "user", "content": chosen[:length]}]
    else:
        length = next((n for n in range(most) if chosen[n] != rejected[n]), most)
        prompt = chosen[:length]
    if not length:
        raise row.refuse("there is no prompt, and chosen and rejected do not begin alike")
    return prompt, [chosen[length:], rejected[length:]]
