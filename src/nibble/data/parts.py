"""Other APIs' turns, as messages of text with `tool_calls`: content parts, and items that have no role."""

import json
from collections.abc import Iterator
from typing import Any

from nibble.data.flags import is_left_out
from nibble.data.row import Row

_TEXT = (None, "text", "input_text", "output_text", "summary_text", "reasoning_text")
_REASONING = ("thinking", "reasoning")
_PAIRS = (("input", "output"), ("human", "assistant"), ("user", "assistant"))
_RESULT_ITEM = "function_call_output"


def as_messages(row: Row, turn: Any, what: str) -> Iterator[Any]:
    """One turn may hold several: a question with its answer, or the results of several calls."""
    if not isinstance(turn, dict):
        yield turn
    elif turn.keys().isdisjoint(("role", "from")) and (found := _without_role(row, turn, what)):
        yield from found
    elif isinstance(parts := turn.get("content", turn.get("parts")), list) and (
        "parts" in turn or any(_kind(part) in ("tool_use", "tool_result", *_REASONING) for part in parts)
    ):
        rest = {key: value for key, value in turn.items() if key not in ("content", "parts")}
        yield from _of_parts(row, rest, parts, what)
    else:
        yield turn


def is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str) and part.get("type") in _TEXT


def _without_role(row: Row, turn: dict[str, Any], what: str) -> list[dict[str, Any]]:
    if turn.get("type") == "function_call":
        call = _call(turn.get("call_id"), turn.get("name"), turn.get("arguments"))
        return [{"role": "tool_call", "content": call}]
    if turn.get("type") == _RESULT_ITEM:
        return [{"role": "tool", "tool_call_id": turn.get("call_id"), "content": turn.get("output")}]
    for asked, answered in _PAIRS:
        if asked in turn and answered in turn:
            if others := [
                key for key, value in turn.items() if value and key not in (asked, answered, "system")
            ]:
                raise row.refuse(f"{what} has {others[0]!r:.40} beside {asked} and {answered}; remove it")
            texts = {"system": turn.get("system") or None, "user": turn[asked], "assistant": turn[answered]}
            return [{"role": role, "content": text} for role, text in texts.items() if text is not None]
    return []


def _kind(part: Any) -> Any:
    """Gemini tells its parts apart by their keys."""
    if not isinstance(part, dict):
        return None
    if part.get("functionCall") or part.get("function_call"):
        return "tool_use"
    if part.get("functionResponse") or part.get("function_response"):
        return "tool_result"
    return "thinking" if part.get("thought") is True else part.get("type")


def _of_parts(row: Row, rest: dict[str, Any], parts: list[Any], what: str) -> Iterator[dict[str, Any]]:
    """Results come first, since they answer the turn before."""
    texts, thoughts, calls, has_results = [], [], [], False
    for part in parts:
        if (kind := _kind(part)) in ("tool_use", *_REASONING) and is_left_out(part):
            raise row.refuse(f"{what} has a part that is flagged to be left out; only a whole turn can be")
        if kind == "tool_use":
            own = _inner(row, part, "functionCall", "function_call", what)
            calls.append(_call(own.get("id"), own.get("name"), own.get("input", own.get("args"))))
        elif kind == "tool_result":
            own, has_results = _inner(row, part, "functionResponse", "function_response", what), True
            names = {"tool_call_id": own.get("tool_use_id", own.get("id")), "name": own.get("name")}
            yield {"role": "tool", "content": own.get("content", own.get("response", "")), **names}
        elif kind in _REASONING:
            thoughts.append(_thought(row, part.get(kind, part.get("text")), what))
        else:
            texts.append({"text": part} if isinstance(part, str) else part)
    if thoughts:
        thought = "\n\n".join(thoughts)
        if rest.setdefault("reasoning_content", thought) != thought:
            raise row.refuse(f"{what} has reasoning both in a field and in a part; keep one")
    if calls:
        if rest.get("tool_calls"):
            raise row.refuse(f"{what} has calls both in tool_calls and in its parts; keep one")
        rest["tool_calls"] = calls
    if texts or thoughts or calls or not has_results:
        yield rest | {"content": texts}


def _inner(row: Row, part: dict[str, Any], key: str, other_key: str, what: str) -> dict[str, Any]:
    if not isinstance(own := part.get(key) or part.get(other_key) or part, dict):
        raise row.refuse(f"{what} must have an object as {key}, not {json.dumps(own, default=str):.40}")
    return own


def _thought(row: Row, given: Any, what: str) -> str:
    if isinstance(given, list) and all(map(is_text_part, given)):  # As Mistral has it.
        return "".join(part["text"] for part in given)
    if not isinstance(given, str):
        raise row.refuse(f"the reasoning of {what} must be text, not {given!r:.40}")
    return given


def _call(number: Any, name: Any, arguments: Any) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call if number is None else {"id": number, **call}
