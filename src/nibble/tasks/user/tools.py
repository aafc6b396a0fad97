"""Functions that a model may call, as TRL takes them: described by their type hints and docstrings."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nibble.data.messages import Message

NOT_TOOLS = ("reset", "get_reward")


class Misfit(Exception):
    """The user's code ran, but is not what it has to be. The text follows that code's name."""


class Toolbox:
    def __init__(self, functions: Iterable[Callable[..., Any]]) -> None:
        self._functions: dict[str, Callable[..., Any]] = {}
        self.schemas = []
        self.calls = self.failures = 0
        for function in functions:
            self.schemas.append(schema := _schema(getattr(function, "__func__", function)))
            if self._functions.setdefault(name := schema["function"]["name"], function) is not function:
                raise Misfit(f"has two tools named {name}")

    def call(self, call: Mapping[str, Any]) -> Message:
        """Whatever goes wrong is the model's to read."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if name not in self._functions:
            return self.complain(f"Tool {name} not found.", name, call.get("id"))
        try:
            result = str(finish(self._functions[name](**arguments)))
        except (Exception, SystemExit) as error:
            return self.complain(str(error) or type(error).__name__, name, call.get("id"))
        return self._message(result, name, call.get("id"))

    def complain(self, problem: str, name: str = "tool", number: str | None = None) -> Message:
        self.failures += 1
        return self._message(str({"error": problem}), name, number)

    def _message(self, text: str, name: str, number: str | None) -> Message:
        self.calls += 1
        number = number or f"call{self.calls:05d}"  # Mistral's templates want nine characters.
        content = text.encode(
            errors="replace"
        ).decode()  # The model chose the arguments, so it must not stop.
        return {"role": "tool", "name": name, "tool_call_id": number, "content": content}


def methods_of(instance: Any) -> list[Callable[..., Any]]:
    names = (name for name, _ in inspect.getmembers(type(instance), inspect.isfunction))
    return [getattr(instance, name) for name in names if name not in NOT_TOOLS and not name.startswith("_")]


def finish(result: Any) -> Any:
    """What an `async` function comes to. All share one loop, to which a client's connections belong."""
    if not inspect.iscoroutine(result):
        return result
    with _making:
        loop = _loop()
    return asyncio.run_coroutine_threadsafe(result, loop).result()


_making = threading.Lock()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    threading.Thread(target=(loop := asyncio.new_event_loop()).run_forever, daemon=True).start()
    return loop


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
