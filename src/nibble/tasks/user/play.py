"""One episode of a user's code: Gymnasium's class or TRL's, tools, or both. What it returns is checked."""

import copy
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nibble.tasks.environment import Action, Ending, Feedback, Messages, Opening, Reply, Request, Start
from nibble.tasks.user.function import bare, is_finite_number, parameters_of
from nibble.tasks.user.tools import Misfit, Toolbox, finish, methods_of

SUCCESS = ("solved", "is_success")
ROLES = ("system", "developer", "user", "tool")


@dataclass(frozen=True)
class Cast:
    environment: Any = None
    """Makes one. A mapping of such is chosen from by a row's `environment`."""
    tools: Sequence[Any] = ()
    is_factory: bool = False
    """As TRL's `environment_factory`, even if what it makes has a `step`."""

    @property
    def steps(self) -> bool:
        return not self.is_factory and hasattr(bare(self.environment), "step")


class Play:
    def __init__(self, cast: Cast) -> None:
        self._cast, self._steps = cast, cast.steps
        self._instance: Any = None

    def answer(self, request: Request) -> Reply:
        if isinstance(request, Start):
            return self._start(request)
        return self._act(request) if isinstance(request, Action) else self._end()

    def _start(self, start: Start) -> Opening:
        make, row = self._cast.environment, copy.deepcopy(dict(start.prompt.columns))
        if isinstance(make, Mapping):
            if (name := row.pop("environment", None)) not in make:
                raise Misfit(f"has {', '.join(map(repr, make))}, but the row's environment is {name!r:.40}")
            make = make[name]
        self._instance = instance = make and make()
        own = methods_of(instance) if make and not self._steps else []
        self._tools, messages = Toolbox([*self._cast.tools, *own]), start.prompt.messages
        if self._steps:
            result = finish(instance.reset(seed=start.seed, options=row or None))
            messages = _messages("reset", _unpack("reset", result, "observation", "info")[0])
        elif make:
            seed = {"seed": start.seed} if "seed" in parameters_of(instance.reset).named else {}
            messages = _extended(messages, finish(instance.reset(**seed | row)))
        return Opening(messages, self._tools.schemas or None, bool(getattr(instance, "keeps_history", True)))

    def _act(self, action: Action) -> Feedback:
        if action.calls or action.problem:
            results = list(map(self._tools.call, action.calls))
            return Feedback([*results, self._tools.complain(action.problem)] if action.problem else results)
        if not self._steps:
            return Feedback(is_last=True, is_answer=True)
        names = ("observation", "reward", "terminated", "truncated", "info")
        observation, reward, *ends, info = _unpack("step", finish(self._instance.step(action.text)), *names)
        for name, flag in zip(names[2:], ends, strict=False):
            if not isinstance(flag, numbers.Integral | np.bool_) or flag not in (0, 1):
                raise Misfit(f"returned {flag!r:.60} from step as {name}, not True or False")
        info = info or {}
        figures = {
            f"info/{name!a}".replace("'", ""): float(value)
            for name, value in info.items()
            if name not in SUCCESS and isinstance(value, numbers.Real | np.bool_) and is_finite_number(value)
        }
        solved = next((bool(info[name]) for name in SUCCESS if name in info), None)
        messages = () if any(ends) else _messages("step", observation)
        return Feedback(messages, _reward("step", reward), any(ends), solved, figures)

    def _end(self) -> Ending:
        instance, tools, reward = self._instance, self._tools, None
        if self._steps and hasattr(instance, "close"):
            finish(instance.close())
        if not self._steps and hasattr(instance, "get_reward"):
            reward = _reward("get_reward", finish(instance.get_reward()))
        figures = {"tool_calls": tools.calls, "tool_failures": tools.failures} if tools.schemas else {}
        return Ending(reward, figures, instance)


def _unpack(method: str, result: Any, *names: str) -> Sequence[Any]:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise Misfit(f"returned {result!r:.80} from {method}, not ({', '.join(names)})")
    if not isinstance(result[-1], Mapping | None):
        raise Misfit(f"returned {result[-1]!r:.60} from {method} as info, not a dict")
    return result


def _reward(method: str, value: Any) -> float:
    if not is_finite_number(value):
        raise Misfit(f"returned {value!r:.60} from {method} as the reward, not a finite number")
    return float(value)


def _messages(method: str, observation: Any) -> Messages:
    if isinstance(observation, str):
        return [{"role": "user", "content": str(observation)}]
    roles = (*ROLES, "assistant") if method == "reset" else ROLES
    if not (
        isinstance(observation, list) and observation and all(_is_message(m, roles) for m in observation)
    ):
        raise Misfit(
            f"returned {observation!r:.80} from {method} as the observation, not text or a list such as "
            '[{"role": "user", "content": "..."}]'
        )
    return copy.deepcopy(list(map(dict, observation)))


def _is_message(message: Any, roles: Sequence[str]) -> bool:
    return (
        isinstance(message, Mapping)
        and message.get("role") in roles
        and isinstance(message.get("content"), str)
    )


def _extended(messages: Messages, text: Any) -> Messages:
    """What TRL's `reset` returns goes at the end of the prompt."""
    if not isinstance(text, str | None):
        raise Misfit(
            f"returned {text!r:.80} from reset, not text or None; Gymnasium's form needs a step method"
        )
    if not (messages or text):
        raise Misfit("returned no text from reset, and there is no prompt in a data file")
    *earlier, last = messages or [{"role": "user", "content": ""}]
    return [*earlier, {**last, "content": last["content"] + (text or "")}]
