"""Which result answers which call. Most templates write no id, so a model can tell only by their order."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from nibble.data.messages import Message
from nibble.errors import Refusal

IdForm = Literal["any", "nine", "named"]
"""Mistral's templates want nine letters or digits. Kimi's write `functions.NAME:0` in place of the name."""

_ID_FORMS = {"nine": re.compile(r"[A-Za-z0-9]{9}"), "named": re.compile(r"functions\..+:\d+")}


def in_order_of_calls(messages: Sequence[Message]) -> list[Message]:
    ordered = list(messages)
    for place, end in _exchanges(messages):
        calls, results = messages[place]["tool_calls"], messages[place + 1 : end]
        if len(calls) > 1 and (numbers := _answered(calls, results, place + 1)):
            if missing := set(range(max(numbers))) - set(numbers):
                raise Refusal(
                    f"call {min(missing) + 1} of message {place + 1} has no result, so the model would take "
                    "a later one for it"
                )
            ordered[place + 1 : end] = [
                results[n] for n in sorted(range(len(results)), key=numbers.__getitem__)
            ]
    return ordered


def with_ids(messages: Sequence[Message], form: IdForm) -> list[Message]:
    """In the form that the template needs, unless all have it. The results must be in order."""
    found, exchanges, count = list(messages), list(_exchanges(messages)), 0
    ids = [call.get("id") for place, _ in exchanges for call in messages[place]["tool_calls"]]
    if form == "any" or all(_ID_FORMS[form].fullmatch(str(each)) for each in ids):
        return found
    for place, end in exchanges:
        calls = [
            call | {"id": f"call{n + 1:05}" if form == "nine" else f"functions.{_name(call)}:{n}"}
            for n, call in enumerate(messages[place]["tool_calls"], count)
        ]
        found[place], count = messages[place] | {"tool_calls": calls}, count + len(calls)
        for number, result in enumerate(messages[place + 1 : end]):
            found[place + 1 + number] = result | {"tool_call_id": calls[min(number, len(calls) - 1)]["id"]}
    return found


def _exchanges(messages: Sequence[Message]) -> Iterator[tuple[int, int]]:
    """The place of each turn with calls, and the end of its results."""
    for place, message in enumerate(messages):
        calls = message.get("tool_calls")
        if calls and isinstance(calls, list) and all(isinstance(call, dict) for call in calls):
            end = place + 1
            while end < len(messages) and messages[end]["role"] == "tool":
                end += 1
            yield place, end


def _answered(calls: Sequence[Message], results: Sequence[Message], number: int) -> list[int] | None:
    """For each result the number of its call, by id or else by name. None if only their order tells."""
    ids, given = [call.get("id") for call in calls], [result.get("tool_call_id") for result in results]
    if _are_distinct(ids) and any(each in ids for each in given):
        if strays := [each for each in given if each not in ids]:
            raise Refusal(f"a result has the id {strays[0]!r:.40}, which no call of message {number} has")
        return list(map(ids.index, given))
    names, given = list(map(_name, calls)), [result.get("name") for result in results]
    if _are_distinct(names) and all(each in names for each in given):
        return list(map(names.index, given))
    return None


def _are_distinct(values: Sequence[Any]) -> bool:
    return None not in values and len(set(map(repr, values))) == len(values)


def _name(call: Message) -> Any:
    function = call.get("function", call)
    return function.get("name") if isinstance(function, dict) else None
