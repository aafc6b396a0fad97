"""Functions that a model may call, as TRL takes them: described by their type hints and docstrings."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nibble.data.arguments import typed_arguments
from nibble.data.messages import Message
from nibble.errors import Refusal
from nibble.tasks.environment import Action, Feedback, ToolUse
from nibble.tasks.user.failure import Misfit
from nibble.tasks.user.function import origin_of
from nibble.tasks.user.runner import Steps, finish

NOT_TOOLS = ("reset", "get_reward")


class Toolbox:
    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self.functions: dict[str, Callable[..., Any]] = {}
        self.schemas = []
        for function in functions:
            self.schemas.append(schema := _schema(getattr(function, "__func__", function)))
            if self.functions.setdefault(name := schema["function"]["name"], function) is not function:
                raise Misfit(f"has two tools named {name}")

    def answer(self, action: Action) -> Steps[Feedback]:
        """Whatever goes wrong is the model's to read."""
        results = []
        for call in action.calls:
            use, text = yield from self._call(call["function"]["name"], call["function"]["arguments"])
            results.append((use, text, call.get("id")))
        if action.problem:
            results.append((ToolUse("tool", is_valid=False), action.problem, None))
        # Mistral's templates want an id of nine characters.
        messages = [
            _message(use, text, given or f"call{number:05d}")
            for number, (use, text, given) in enumerate(results, action.earlier_calls + 1)
        ]
        return Feedback(messages, tool_uses=[use for use, _, _ in results])

    def _call(self, name: str, arguments: Mapping[str, Any]) -> Steps[tuple[ToolUse, str]]:
        if not (function := self.functions.get(name)):
            return ToolUse(name, is_valid=False), f"Tool {name} not found."
        try:
            arguments = typed_arguments(arguments, _schema(getattr(function, "__func__", function)))
        except Refusal as refusal:
            return ToolUse(name, is_valid=False), str(refusal)
        try:
            return ToolUse(name), str((yield from finish(function(**arguments))))
        except (Exception, SystemExit) as error:
            failure = origin_of(function).raised(error)
            use = ToolUse(name, _fits(function, arguments), f"{failure.cause} ({failure.place})")
            return use, str(error) or type(error).__name__


def methods_of(instance: Any) -> list[Callable[..., Any]]:
    names = (name for name, _ in inspect.getmembers(type(instance), inspect.isfunction))
    return [getattr(instance, name) for name in names if name not in NOT_TOOLS and not name.startswith("_")]


def _fits(function: Callable[..., Any], arguments: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError:
        return False
    return True


def _message(use: ToolUse, text: str, number: str) -> Message:
    text = str({"error": text}) if use.failed else text
    content = text.encode(errors="replace").decode()  # The model chose the arguments, so it must not stop.
    return {"role": "tool", "name": use.name, "tool_call_id": number, "content": content}


@functools.lru_cache(maxsize=1024)
def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:
        raise Misfit(
            f"has a tool that cannot be described to the model: {error} A tool needs type hints, and a "
            "docstring with an `Args:` line for each parameter"
        ) from None
