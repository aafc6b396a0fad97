"""A reward function with the signature of TRL's GRPOTrainer: what it is given, and what a failure names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from nibble.errors import Refusal
from nibble.system.progress import notice
from nibble.tasks import Prompt
from nibble.tasks.environment import Messages
from nibble.tasks.user.columns import spelling
from nibble.tasks.user.function import LIMIT, Failure, RewardFunction, Values, is_finite_number
from nibble.tasks.user.process import UserProcess
from nibble.tasks.user.source import UserCode

_SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_WITHHELD_COLUMNS = ("prompt", "completion")
_NOT_TEXT = "; here each completion is a list of messages, and its last text is completion[-1]['content']"


@dataclass
class TrainerState:
    """What reward schedules read of transformers' TrainerState. The training loop keeps it current."""

    global_step: int = 0
    """Steps finished."""
    max_steps: int = 0
    epoch: float = 0.0


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: Sequence[int] = ()
    opening: Messages | None = None
    messages: Messages | None = None
    environment: Any = None
    """These three are of an episode of many turns."""


class Reward:
    def __init__(self, source: UserCode, columns: Sequence[str], seconds: float, environments: bool) -> None:
        """`environments` says that the episodes' instances live in this process, and so can be shown."""
        self.name, self._columns, self._seconds = source.name, columns, seconds
        self._code = source.code if isinstance(source.code, UserProcess) else RewardFunction(source.code)
        self._said: set[str | None] = set()
        shown = environments and isinstance(self._code, RewardFunction)
        self._sources = self._match_parameters((*_SUPPLIED, "environments") if shown else _SUPPLIED)

    def values(
        self, prompt: Prompt, completions: Sequence[Completion], state: TrainerState
    ) -> tuple[list[float | None], dict[str, float]]:
        """With the figures that it gave to `log_metric`, whose names may differ between calls."""
        result = self._call(prompt, completions, state) if completions else Values([])
        if isinstance(result, Failure):
            raise self._explain(result, prompt, completions, state)
        if result.values and all(value is None for value in result.values):
            self._warn(None, f"gave only None on {prompt.name}, which teaches nothing")
        return result.values, self._figures(result.metrics)

    def close(self) -> None:
        self._code.close()

    def _figures(self, metrics: Mapping[str, Sequence[float]]) -> dict[str, float]:
        figures = {}
        for name, values in metrics.items():
            if all(map(is_finite_number, values)):
                figures[f"reward/{name.encode(errors='replace').decode()}"] = fmean(values)
            else:
                self._warn(name, f"logged {name!a} as not finite, which is left out")
        return figures

    def _warn(self, about: str | None, text: str) -> None:
        if about not in self._said:
            self._said.add(about)
            notice(f"Warning: the reward {self.name} {text}.")

    def _match_parameters(self, supplied: Sequence[str]) -> dict[str, str]:
        """For each keyword that the function gets, the column or the supplied value that fills it."""
        parameters = self._code.parameters
        offered = [*supplied, *(name for name in self._columns if name not in _WITHHELD_COLUMNS)]
        sources = {name: name for name in offered} if parameters.takes_any else {}
        for name in parameters.named:
            if source := spelling(name, offered):
                sources[name] = source
            elif name in parameters.required:
                apart = "; to share a process, both must come from Python" if name == "environments" else ""
                raise Refusal(
                    f"the reward {self.name} ({self._code.place}) needs {name!r}, "
                    f"but can be given only {', '.join(offered)}{apart}"
                )
        return sources

    def _call(
        self, prompt: Prompt, completions: Sequence[Completion], state: TrainerState
    ) -> Values | Failure:
        count, asked = len(completions), prompt.columns.get("prompt")
        values: dict[str, Any] = {name: [prompt.columns.get(name)] * count for name in self._columns}
        if _is_text(prompt, completions[0]):
            values |= {"prompts": [asked] * count, "completions": [each.text for each in completions]}
        else:
            values["prompts"] = [
                list(map(dict, each.opening or asked or prompt.messages)) for each in completions
            ]
            values["completions"] = [
                list(each.messages or [{"role": "assistant", "content": each.text}]) for each in completions
            ]
        values["completion_ids"] = [list(map(int, each.tokens)) for each in completions]
        values.setdefault("environments", Uncopied(each.environment for each in completions))
        # The two loggers are filled in where the function runs.
        values |= {"trainer_state": state, "log_extra": None, "log_metric": None}
        arguments = {keyword: values[source] for keyword, source in self._sources.items()}
        return self._code.call(arguments, count, self._seconds)

    def _explain(
        self, failure: Failure, prompt: Prompt, completions: Sequence[Completion], state: TrainerState
    ) -> Refusal:
        sample = 0 if len(completions) == 1 else failure.sample
        for number in range(len(completions)) if sample is None else ():
            alone = self._call(prompt, completions[number : number + 1], state)
            if isinstance(alone, Failure) and alone.kind == failure.kind:
                sample, failure = number, failure if failure.kind == "count" else alone
                break
        which, completion = "the completion", completions[sample or 0]
        if sample is None:
            which = f"{len(completions)} completions, of which none fails so alone; the first is"
        advice = LIMIT if failure.kind == "overdue" else ""
        if failure.cause.startswith(("raised TypeError", "raised AttributeError")):
            advice = "" if _is_text(prompt, completion) else _NOT_TEXT
        return Refusal(
            f"the reward {self.name} ({failure.place}) {failure.cause}, on the prompt "
            f"{quote((completion.opening or prompt.messages)[-1]['content'])} ({prompt.name}) and {which} "
            f"{quote(completion.text)}{advice}"
        )


def _is_text(prompt: Prompt, completion: Completion) -> bool:
    """Whether a reward gets them as texts, and not as messages."""
    return isinstance(prompt.columns.get("prompt"), str) and completion.messages is None


class Uncopied(list[Any]):
    """A reward gets a copy of its arguments, but an environment may hold a lock or a connection."""

    def __deepcopy__(self, memo: Any) -> list[Any]:
        return list(self)


def quote(text: str) -> str:
    return repr(text) if len(text) <= 600 else f"{text[:300]!r} ... {text[-300:]!r}"
