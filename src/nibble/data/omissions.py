"""Finds what a chat template would leave out, by writing the chat with a label in place of each text."""

from collections.abc import Mapping
from typing import Any

from nibble.data.dialect import Dialect, arguments_of
from nibble.data.messages import REASONING_KEYS, Message
from nibble.data.turns import Messages, Turns
from nibble.errors import Refusal

NO_TOOLS = "this chat template cannot write tools; set chat_template to a file that can"


class Omissions:
    """Chats of one shape fare alike, so each shape is tried once."""

    def __init__(self, dialect: Dialect, turns: Turns) -> None:
        self._dialect, self._turns = dialect, turns
        self._sound: set[Any] = set()

    def refuse(self, before: Messages, message: Mapping[str, Any] | None, tools: Any) -> None:
        """`message` is the turn to train on. Earlier turns may lose their reasoning, as on a server."""
        chat = [*before, message] if message else before
        shape = bool(tools), bool(message), *map(self._shape, chat)
        if shape in self._sound:
            return
        has_calls = any(m.get("tool_calls") for m in chat)
        if (has_calls or tools) and not (self._dialect.writes_calls or self._dialect.lists_tools):
            raise Refusal(NO_TOOLS)
        labels: dict[str, str] = {}
        history = [self._labelled(m, number, labels, False) for number, m in enumerate(before, 1)]
        _require(labels, self._dialect.write(history, tools, True))
        if message:
            labels = {}
            turn = self._labelled(message, len(chat), labels, True)
            _require(labels, self._turns.write(history, turn, tools, is_last=True).answer)
        self._sound.add(shape)

    def _shape(self, message: Mapping[str, Any]) -> tuple[Any, ...]:
        calls = message.get("tool_calls") or []
        if not isinstance(calls, list):
            raise Refusal(f"tool_calls must be a list, not {calls!r:.40}")
        reasoning, text = self._texts(message)
        in_field = any(message.get(key) for key in REASONING_KEYS)
        return message["role"], bool(text), bool(reasoning), in_field, *map(_has_arguments, calls)

    def _texts(self, message: Mapping[str, Any]) -> tuple[str, str]:
        content = message.get("content") or ""
        if message["role"] != "assistant" or not isinstance(content, str):
            return "", str(content).strip()
        reasoning, answer = self._dialect.split(message)
        return (reasoning or "").strip(), answer.strip()

    def _labelled(
        self, message: Mapping[str, Any], number: int, labels: dict[str, str], is_trained: bool
    ) -> Message:
        def label(part: str, must_stay: bool = True) -> str:
            text = f"label{number}x{len(labels)}x{len(part)}x"
            if must_stay:
                labels[text] = f"the {part} of message {number} ({message['role']})"
            return text

        role, has_text, reasons, in_field, *calls = self._shape(message)
        copy = {key: value for key, value in message.items() if key not in (*REASONING_KEYS, "partial")}
        # Some templates take the text beside a call for reasoning.
        copy["content"] = label("text", is_trained or not calls) if has_text else ""
        if reasons and in_field:
            copy[REASONING_KEYS[0]] = label("reasoning", is_trained)
        elif reasons:
            copy["content"] = f"<think>\n{label('reasoning', is_trained)}\n</think>\n\n{copy['content']}"
        if calls and role == "assistant":
            copy["tool_calls"] = [
                _named(call, label("tool call"))
                | {"arguments": {"key": label("tool call's arguments")} if has_arguments else {}}
                for call, has_arguments in zip(message["tool_calls"], calls, strict=True)
            ]
        elif calls:
            raise Refusal(f"message {number} has tool_calls, but is not the assistant's")
        return copy


def _named(call: Any, name: str) -> Message:
    """Kimi's template writes a call's name only as a part of its id, `functions.NAME:0`."""
    given = call.get("id", "call00001") if isinstance(call, dict) else None
    return {"id": f"functions.{name}:0" if str(given).startswith("functions.") else given, "name": name}


def _has_arguments(call: Any) -> bool:
    function = call.get("function", call) if isinstance(call, dict) else None
    return isinstance(function, dict) and arguments_of(function) not in (None, "", "{}", {})


def _require(labels: Mapping[str, str], written: str) -> None:
    for label, part in labels.items():
        if label not in written:
            if "tool call" in part and not any(x in written for x, p in labels.items() if "tool call" in p):
                raise Refusal(f"{part} would be left out: {NO_TOOLS}")
            remedy = "remove it, or set chat_template to a file that writes it"
            if "reasoning" in part:
                remedy = f"if thinking is off, try template_options.enable_thinking=true; or {remedy}"
            raise Refusal(f"the chat template would leave out {part}; {remedy}")
